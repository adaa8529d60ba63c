"""A stand-in for Slurm's commands: sbatch, squeue, scancel, scontrol, sinfo and srun. It is not Slurm.

It runs in the test's own process, and knows only the options that ibstack and these tests use. What depends on how the real
Slurm behaves belongs in tests/cluster.
"""

import argparse
import marshal
import platform
import re
import signal
import socketserver
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from ibstack.core.units import MIB, slurm_bytes, slurm_seconds
from tests.loopback.mock_queue import (
    CPUS,
    GPUS,
    MAX_SECONDS,
    MEMORY_MIB,
    NODES,
    PARTITIONS,
    Job,
    Queue,
    signal_families,
)

PROGRAMS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun")


class Refusal(Exception):
    pass


def parse(words, *, flags="", values=""):
    """The options, with the other words in `rest`. A name is written --long, or -s/--long."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in flags.split():
        parser.add_argument(*name.split("/"), action="store_true")
    for name in values.split():
        parser.add_argument(*name.split("/"))
    parser.add_argument("rest", nargs=argparse.REMAINDER)
    options, unknown = parser.parse_known_args(words)
    if unknown:
        raise Refusal(f"unrecognized option '{unknown[0]}'")
    return options


def clock(seconds):
    minutes, seconds = divmod(max(seconds, 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def is_among(value, listed):
    """An option that is left out lets everything through."""
    return listed in (None, "all") or value in listed.split(",")


class MockSlurm:
    def __init__(self, folder):
        self.queue = Queue(folder / "spool")
        self.lock = threading.Condition()
        self._next_time_left = {}

    def set_time_left(self, job_id, seconds):
        """Gives a job a limit of seconds, where Slurm counts in minutes.

        They begin when squeue next shows the job's time left, because a scheduler may let a minute pass between two looks.
        """
        with self.lock:
            self._next_time_left[job_id] = seconds

    def advance(self):
        with self.lock:
            self.queue.advance()
            self.lock.notify_all()

    def answer(self, program, words, variables, folder, pid):
        with self.lock:
            try:
                if program == "sbatch":
                    return self.sbatch(words, variables, folder)
                if program == "srun":
                    return self.srun(words, variables, pid)
                lines = getattr(self, program)(words)
            except Refusal as refusal:
                return {"errors": f"{program}: error: {refusal}\n", "status": 1}
        return {"output": "".join(f"{line}\n" for line in lines)}

    def sbatch(self, words, variables, folder):
        options = parse(
            words,
            flags="--parsable --requeue --no-requeue --exclusive --hold --wait --test-only",
            values="--job-name --chdir --output --array --partition --nodes -w/--nodelist --exclude --ntasks --ntasks-per-node "
            "--cpus-per-task --mem --gres --time --dependency --begin --licenses --wrap --export --propagate",
        )
        if options.licenses:
            raise Refusal("Batch job submission failed: Invalid license specification")
        if options.partition not in (None, *PARTITIONS):
            raise Refusal(f"invalid partition specified: {options.partition}")
        if options.test_only:
            return {"errors": "sbatch: Job 0 to start at 2030-01-01T00:00:00 on nodes n1 in partition batch\n"}
        tasks = [None]
        if options.array:
            ends = options.array.split("-")
            tasks = range(int(ends[0]), int(ends[-1]) + 1)
        first_id = len(self.queue.jobs) + 1
        jobs = [self._job(options, first_id + n, first_id, task, variables, folder) for n, task in enumerate(tasks)]
        self.queue.jobs += jobs
        self.queue.advance()
        answer = {"output": f"{first_id}\n" if options.parsable else f"Submitted batch job {first_id}\n"}
        if options.wait:
            self.lock.wait_for(lambda: all(job.has_ended for job in jobs))
            answer["status"] = int(any(job.state != "COMPLETED" for job in jobs))
        return answer

    def _job(self, options, job_id, array_id, task, variables, folder):
        cpus = int(options.ntasks_per_node or 1) * int(options.cpus_per_task or 1)
        workdir = Path(folder, options.chdir or ".")
        kind, _, earlier = (options.dependency or "").partition(":")
        return Job(
            id=job_id,
            array_id=array_id,
            task=task,
            name=options.job_name or "wrap",
            script=options.wrap or Path(folder, options.rest[0]).read_text(),
            arguments=options.rest[1:],
            variables=variables,
            folder=str(workdir),
            log=workdir / (options.output or f"slurm-{job_id}.out").replace("%a", str(task)),
            partition=options.partition or "batch",
            node_count=int(options.nodes or 1),
            allowed_nodes=[
                n for n in NODES if is_among(n, options.nodelist) and n not in (options.exclude or "").split(",")
            ],
            cpus=CPUS if options.exclusive else cpus,
            memory_mib=slurm_bytes(options.mem) // MIB if options.mem else cpus * 1000,
            gpus=int(options.gres.rpartition(":")[2]) if options.gres else 0,
            seconds=slurm_seconds(options.time) if options.time else MAX_SECONDS,
            after=int(earlier) if kind == "after" else None,
            after_end_of=int(earlier) if kind == "afterany" else None,
            begin=time.time() + int(options.begin.removeprefix("now+")) if options.begin else 0,
            is_held=options.hold,
            may_requeue=options.requeue,
        )

    def srun(self, words, variables, pid):
        """Only a step of one task, in an allocation that is running."""
        options = parse(
            words,
            flags="--overlap --whole",
            values="--jobid --nodelist --job-name --nodes --ntasks --mpi --input --export --propagate",
        )
        jobs = self.queue.find(options.jobid or variables.get("SLURM_JOB_ID"))
        if not jobs or jobs[0].state != "RUNNING":
            raise Refusal("Unable to confirm allocation: Invalid job id specified")
        job = jobs[0]
        node = options.nodelist or job.nodes[0]
        if node not in job.nodes or options.ntasks != "1":
            raise Refusal("Unable to create step: Requested node configuration is not available")
        step = {"SLURM_STEP_ID": str(len(job.steps))}
        job.steps.append(psutil.Process(pid))
        return {"step": options.rest, "variables": variables | job.node_variables(node) | step}

    def squeue(self, words):
        options = parse(words, flags="-h/--noheader -r/--array --all --me", values="--user --name --states -o/--format")
        for job in self.queue.jobs:
            is_shown = is_among(job.state, options.states) if options.states else not job.has_ended
            if is_shown and is_among(job.name, options.name):
                yield self._row(job, options.format)

    def _row(self, job, columns):
        if "%L" in columns and job.slurm_id in self._next_time_left:
            job.seconds = job.seconds_used + self._next_time_left.pop(job.slurm_id)
        fields = {
            "%i": job.slurm_id,
            "%F": job.array_id,
            "%K": "N/A" if job.task is None else job.task,
            "%j": job.name,
            "%T": job.state,
            "%r": job.reason,
            "%E": f"after:{job.after}(unfulfilled)" if job.reason == "Dependency" else "(null)",
            "%L": clock(job.seconds - job.seconds_used),
            "%S": time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(job.started)) if job.started else "N/A",
            "%N": ",".join(job.nodes),
        }
        return re.sub("%.", lambda column: str(fields[column[0]]), columns)

    def scancel(self, words):
        options = parse(words, values="--user --name --state")
        jobs = [] if options.rest else self.queue.jobs
        for word in options.rest:
            job_id, _, step = word.partition(".")
            if step:
                signal_families([self.queue.find(job_id)[0].steps[int(step)]], signal.SIGKILL)
            else:
                jobs += self.queue.find(job_id)
        for job in jobs:
            if is_among(job.name, options.name) and is_among(job.state, options.state):
                job.end("CANCELLED")
        return []

    def scontrol(self, words):
        match [word for word in words if not word.startswith("--")]:
            case ["show", "config"]:
                return ["ClusterName = mock", "DefMemPerCPU = 1000", "MaxArraySize = 1001"]
            case ["show", "partition"]:
                size = f"Nodes={','.join(NODES)} TotalNodes={len(NODES)} TotalCPUs={len(NODES) * CPUS}"
                rest = f"MaxTime={clock(MAX_SECONDS)} State=UP {size}"
                return [f"PartitionName=batch Default=YES {rest}", f"PartitionName=urgent Default=NO {rest}"]
            case ["show", "node"]:
                size = f"CPUTot={CPUS} Sockets=1 CoresPerSocket={CPUS} RealMemory={MEMORY_MIB} Gres=gpu:a100:{GPUS}"
                rest = f"Arch={platform.machine()} {size} Partitions={','.join(PARTITIONS)}"
                return [f"NodeName={node} {rest}" for node in NODES]
            case ["show", "job", job_id]:
                return [self._description(job) for job in self.queue.find(job_id)]
            case ["release", *job_ids]:
                for job_id in job_ids:
                    for job in self.queue.find(job_id):
                        job.is_held = False
            case ["update", job_id, "Dependency="]:
                for job in self.queue.find(job_id.removeprefix("JobId=")):
                    job.after = None
            case ["update", node, "State=DOWN", _]:
                self.queue.down_nodes.add(node.removeprefix("NodeName="))
                for job in self.queue.on_node(node.removeprefix("NodeName=")):
                    job.end("NODE_FAIL")
            case ["update", node, "State=RESUME"]:
                self.queue.down_nodes.discard(node.removeprefix("NodeName="))
            case _:
                raise Refusal(f"the mock does not know {words}")
        return []

    def _description(self, job):
        times = f"RunTime={clock(job.seconds_used)} TimeLimit={clock(job.seconds)}"
        share = f"CPU_IDs=0-{job.cpus - 1} Mem={job.memory_mib} GRES=gpu:{job.gpus}"
        nodes = "".join(f"     Nodes={node} {share}\n" for node in job.nodes)
        return f"JobId={job.id} JobName={job.name}\n   JobState={job.state} {times}\n{nodes}"

    def sinfo(self, words):
        options = parse(words, flags="--all --noheader --exact", values="--nodes --format")
        if options.format == "%t":
            return ["down" if options.nodes in self.queue.down_nodes else "idle"]
        return [f"{name}|{CPUS}|{MEMORY_MIB}|{len(NODES)}|gpu:a100:{GPUS}|(null)" for name in PARTITIONS]


@contextmanager
def running_mock(folder):
    """Writes the commands to folder/bin. They find this mock through SLURM_CONF, which must be folder/socket."""
    slurm = MockSlurm(folder)
    command = Path(__file__).with_name("mock_command.py").read_text()
    (folder / "bin").mkdir()
    for program in PROGRAMS:
        (folder / "bin" / program).write_text(f"#!{sys.executable} -IS\n{command}")
        (folder / "bin" / program).chmod(0o755)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            marshal.dump(slurm.answer(*marshal.load(self.rfile)), self.wfile)

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True

        def service_actions(self):
            slurm.advance()

    with Server(str(folder / "socket"), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield slurm
        finally:
            server.shutdown()
