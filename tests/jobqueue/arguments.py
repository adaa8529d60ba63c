"""Random arguments for SLURMCluster, which the lab's Slurm can all grant."""

import random


def random_arguments(seed):
    dice = random.Random(seed)
    cores = dice.choice([1, 2, 3, 4, 5, 6, 8, 12, 16, 24])
    memory = dice.choice([f"{cores}GB", f"{cores * 700} MiB", f"{cores * 1.5}G", cores * 2**29, f"{cores * 128} MB"])
    choices = {
        "processes": [1, min(2, cores), cores],
        "queue": ["batch", "urgent", "batch,urgent"],
        "account": ["ocean"],
        "project": ["ice"],
        "walltime": ["00:30:00", "5", 45, "10:30", "1:00:01", "0-1"],
        "job_cpu": [1, 4, cores + 2],
        "job_mem": ["3G", "700M", 2000, "0"],
        "nanny": [True],
        "death_timeout": [45, 900],
        "local_directory": ["$TMPDIR"],
    }
    arguments = {"cores": cores, "memory": memory}
    arguments |= {name: dice.choice(values) for name, values in choices.items() if dice.random() < 0.35}
    skipped = dice.sample(
        ["--mem", "--cpus-per-task", "-n 1", "-t 00:30:00", "-t ", "-p", "-A", "task="], dice.randrange(3)
    )
    extra = [
        *(
            "-N 1",
            "--nodes=2",
            "-n 2",
            "--ntasks-per-node=1",
            "--ntasks-per-node 2",
            "-c 3",
            "--exclusive",
            "--mincpus=5",
        ),
        *(
            "-t 15",
            "--time=20:00 # in a hurry",
            "--partition urgent",
            "-A air",
            "--nice=7",
            '--comment="a b"',
            "--time-min=3",
        ),
    ]
    directives = dice.sample(extra, dice.randrange(4))
    # sbatch refuses two kinds of memory option, and more nodes than tasks.
    directives += dice.choice([[], ["--mem-per-cpu=300"], ["--mem 5G"]]) if "--mem" in skipped else []
    if "--nodes=2" in directives:
        skipped.append("-n 1")
    arguments[dice.choice(["job_directives_skip", "header_skip"])] = skipped
    arguments[dice.choice(["job_extra_directives", "job_extra"])] = directives
    return arguments
