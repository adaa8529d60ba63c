"""SLURMCluster's arguments, held against what the real dask-jobqueue makes of them."""

import inspect
import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import dask.config
import pytest
from dask_jobqueue.core import Job, JobQueueCluster
from dask_jobqueue.pbs import PBSJob
from dask_jobqueue.runner import BaseRunner
from dask_jobqueue.slurm import SLURMJob, SLURMRunner

import ibstack
from ibstack.core.errors import InputError
from ibstack.core.slurm import jobs
from ibstack.core.units import slurm_bytes, slurm_seconds
from ibstack.deploy.calling_python import callers_settings
from ibstack.deploy.jobqueue_arguments import ClusterArguments, read_arguments
from ibstack.host.settings import layers
from tests.jobqueue.arguments import random_arguments
from tests.lab.accounts import REPOSITORY, TOOLS
from tests.pure.login_node import LoginNode
from tests.pure.simulation import plan

SMALL = {"cores": 2, "memory": "2GB"}


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


def read(job_cls=ibstack.SLURMJob, **arguments):
    own = {field.name: arguments.pop(field.name) for field in fields(ClusterArguments) if field.name in arguments}
    return read_arguments(job_cls, {"config_name": "slurm"} | arguments, ClusterArguments(**own))


def checked(**arguments):
    reading = read(**SMALL | arguments)
    assert reading.warnings == []
    return layers.check(reading.settings, "test")


def planned_job(settings):
    spec = layers.check(settings | {"workers": 0}, "test")
    group = plan(spec).record.groups[0]
    (array,) = jobs.split(group, group.workers_per_node, 0)
    words = jobs.array_request(spec.slurm, Path("/r"), "x", group, array).sbatch
    return group, dict(word.partition("=")[::2] for word in words)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "arguments",
    [
        {"cores": 1, "memory": "500MB"},
        {"cores": 36, "memory": "109GB", "queue": "regular", "project": "p1", "walltime": "1-00:00:00"},
        {"cores": 8, "processes": 4, "memory": "28GB", "walltime": "30:00", "account": "a", "project": "b"},
        {"cores": 5, "processes": 2, "memory": "4 GiB", "walltime": 90},
        {"cores": 128, "processes": 128, "memory": 250 * 10**9},
        {"cores": 8, "memory": "28GB", "job_cpu": 16, "job_mem": "100G"},
        {"cores": 24, "memory": "100GB", "header_skip": ["--mem"]},
    ],
)
def test_a_job_asks_for_what_dask_jobqueues_does(arguments):
    peer = SLURMJob(**arguments)
    theirs = dict(line[8:].replace(" ", "=", 1).partition("=")[::2] for line in peer.job_header.splitlines())
    group, ours = planned_job(read(**arguments).settings)
    assert (ours.get("--partition"), ours.get("--account")) == (theirs.get("-p"), theirs.get("-A"))
    assert ours["--cpus-per-task"] == theirs["--cpus-per-task"]
    assert slurm_bytes(ours.get("--mem", "")) == slurm_bytes(theirs.get("--mem", ""))
    assert slurm_seconds(ours["--time"]) == slurm_seconds(theirs["-t"])
    assert (group.workers_per_node, group.threads) == (peer.worker_processes, peer.worker_process_threads)
    assert group.memory_per_worker == peer.worker_memory // peer.worker_processes


def test_the_signatures_are_dask_jobqueues():
    def named(*classes):
        parameters = (p for cls in classes for p in inspect.signature(cls.__init__).parameters.values())
        return {p.name: p.default for p in parameters if p.kind != p.VAR_KEYWORD and p.kind != p.VAR_POSITIONAL}

    assert list(named(ibstack.SLURMCluster).items()) == [*named(JobQueueCluster).items(), ("settings", None)]
    assert named(ibstack.SLURMJob) == named(SLURMJob, Job) | {"job_script_epilogue": None}
    assert named(ibstack.SLURMRunner) == named(BaseRunner, SLURMRunner) | {"settings": None}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_both_job_classes_write_the_same_script_and_every_one_is_planned():
    for seed in range(100):
        # Some of the arguments lie in jobqueue.yaml, under others.
        configured = {f"jobqueue.slurm.{name}": value for name, value in random_arguments(-seed - 1).items()}
        configured = {key: value for key, value in configured.items() if seed % 2 and "processes" not in key}
        with dask.config.set(configured):
            ours, theirs = (cls("tcp://a:1", "w", **random_arguments(seed)) for cls in (ibstack.SLURMJob, SLURMJob))
        assert ours.job_script() == theirs.job_script()
        planned_job(read(**random_arguments(seed)).settings)


@pytest.mark.parametrize("base", [SLURMJob, ibstack.SLURMJob])
def test_a_subclass_changes_the_job(base):
    class SiteJob(base):
        submit_command = "ssh login sbatch --qos=long"

        def __init__(self, *arguments, tasks, **options):
            super().__init__(*arguments, **options)
            self.job_header = self.job_header.replace("-n 1", f"-n {tasks}")
            self._command_template += " \\\n --resources slots=2"

        def job_script(self):
            return super().job_script().replace(sys.executable, f"module load mpi\n{sys.executable}")

        async def close(self): ...

    reading = read(SiteJob, **SMALL, tasks=3)
    spec = layers.check(reading.settings, "test")
    assert planned_job(reading.settings)[1]["--ntasks"] == "3"
    assert (spec.slurm.submit_command, spec.slurm.qos) == (("ssh", "login", "sbatch"), "long")
    assert (spec.resources, "module load mpi" in spec.prologue) == ({"slots": 2}, True)
    assert ["SiteJob.close" in warning for warning in reading.warnings] == [True]


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (
            {"job_cpu": 4, "job_directives_skip": ["--cpus-per-task"]},
            {"--cpus-per-task", "--mincpus", "--ntasks-per-node"},
        ),
        ({"job_directives_skip": ["-t 00:30:00"]}, {"--time"}),
        ({"job_mem": "9G", "queue": "batch", "job_directives_skip": ["9G", "-p "]}, {"--mem", "--partition"}),
    ],
)
def test_a_skipped_directive_is_not_submitted(arguments, absent):
    assert absent.isdisjoint(planned_job(read(**SMALL, **arguments).settings)[1])


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        ({"cores": 4, "memory": "512 MB"}, 128_000_000),
        ({"worker_extra_args": ["--memory-limit 0"]}, 0),
        ({"worker_extra_args": ["--memory-limit", "0.25"]}, 500_000_000),
        ({"worker_extra_args": ["--memory-limit=3e9"]}, 3 * 10**9),
        ({"job_mem": "1G"}, 10**9),
    ],
)
def test_a_workers_limit_need_not_fit_its_job(arguments, limit):
    spec = checked(**arguments)
    assert spec.dask.get("ibstack.memory-limit", plan(spec).record.groups[0].memory_per_worker) == limit


def test_python_may_name_an_image():
    spec = checked(python="singularity -q exec --nv -B /a,/b:/c --env A=1,2,B=3 'my image.sif' /venv/bin/python3")
    assert (spec.image, spec.python_env) == ("my image.sif", "/venv/bin/python3")
    assert (spec.bind, spec.env) == (("/a", "/b:/c"), {"A": "1,2", "B": "3"})


def test_the_prologue_does_what_the_shebang_and_the_directives_ask(tmp_path):
    (tmp_path / ".profile").write_text("export FROM_PROFILE=yes")
    spec = checked(
        shebang="#!/bin/bash -l",
        job_extra_directives=[f"--chdir {tmp_path}", "-o '$(a b)-%4j-%x-%%.out'", "--err=%N.err"],
        job_script_prologue=["echo $FROM_PROFILE", "echo oh >&2"],
        local_directory="${NOWHERE:-/fast}/dask",
    )
    variables = {"HOME": tmp_path, "SLURM_JOB_ID": "12", "SLURMD_NODENAME": "n1"}
    log = subprocess.run(["bash", "-c", f"{spec.prologue}\necho {spec.scratch}"], env=variables, capture_output=True)
    assert (tmp_path / "$(a b)-0012-dask-worker-%.out").read_text() == "yes\n/fast/dask\n"
    assert (tmp_path / "n1.err").read_text().endswith("oh\n")
    assert sorted(log.stdout.split()) == [b"/fast/dask", b"oh", b"yes"]


def test_a_runner_needs_srun_and_enough_tasks(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(RuntimeError, match="srun -n"):
        ibstack.SLURMRunner()
    for name, value in {"JOB_ID": "7", "PROCID": "0", "NTASKS": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(RuntimeError, match="at least 3 tasks"):
        ibstack.SLURMRunner()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("nanny", False),
        ("shebang", "#!/bin/zsh"),
        ("worker_command", "dask_cuda.cli"),
        ("python", "srun python"),
        ("job_name", "tides"),
        ("silence_logs", "debug"),
        ("security", False),
        ("shared_temp_directory", "/scratch"),
        ("job_script_epilogue", ["rm x"]),
    ],
)
def test_what_cannot_be_honoured_is_named(name, value):
    (warning,) = read(**SMALL, **{name: value}).warnings
    assert name in warning


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"cores": 2}, "cores=2, memory='24GB'"),
        (SMALL | {"wall_time": "1:00:00"}, "did you mean walltime"),
        (SMALL | {"renew": True}, "settings={'renew'"),
        (SMALL | {"partition": "short"}, "did you mean queue"),
        (SMALL | {"mem": "4GB"}, "did you mean memory"),
        (SMALL | {"colour": "red"}, "the arguments are: account"),
        (SMALL | {"worker_extra_args": ["--worker-port 50000"]}, "too few ports"),
        (SMALL | {"job_extra_directives": ["--comment='a"]}, "job_extra_directives"),
        (SMALL | {"scheduler_options": {"contact_address": "a b"}}, "contact_address"),
        (SMALL | {"job_cls": PBSJob, "config_name": "pbs"}, "job_cls"),
        (SMALL | {"config_name": "nowhere"}, "jobqueue.nowhere"),
        ({"cores": 2, "memory": "4MB"}, "for each of 2 processes"),
        ({"cores": 2, "memory": "4 gigs"}, "'4 gigs'"),
        (SMALL | {"walltime": "soon"}, "walltime"),
        (SMALL | {"scheduler_cls": dict}, "scheduler_cls"),
        ({"cores": 2, "memory": "plenty"}, "memory"),
    ],
)
def test_bad_arguments_are_value_errors(arguments, words):
    with pytest.raises(ValueError) as caught:
        read(**arguments)
    assert words in str(caught.value)


def test_a_misspelt_scheduler_option_is_recognised():
    (warning,) = read(**SMALL, scheduler_options={"dashboard_adress": ":8790"}).warnings
    assert "dashboard_adress: it may be a slip for dashboard_address" in warning


def test_a_misspelt_limit_of_adapt_is_an_error():
    with pytest.raises(InputError, match="did you mean maximum_jobs"):
        ibstack.SLURMCluster.adapt(None, maximum_job=2)


def test_usual_arguments_pass_with_no_warning():
    options = {"dashboard_address": ":9000", "idle_timeout": "10m", "interface": "eth0"}
    reading = read(
        **SMALL,
        death_timeout=120,
        shebang="#!/bin/bash",
        interface="ib0",
        security=True,
        scheduler_options=options,
        job_extra_directives=["-N 1", "--qos=long", "--exclusive"],
        job_script_prologue=["conda activate other"],
        worker_extra_args=["--resources GPU=1", "--no-dashboard"],
    )
    spec = layers.check(reading.settings, "test")
    assert reading.warnings == []
    assert (spec.dashboard, spec.dashboard_secret, spec.protocol, spec.python_env) == (":9000", True, "tls", None)
    assert (spec.interface, spec.slurm.qos) == ({"scheduler": "eth0", "workers": "ib0"}, "long")
    assert (spec.dask, spec.resources) == ({"distributed.scheduler.idle-timeout": "10m"}, {"GPU": 1})


def test_an_argument_beats_the_configuration_unless_it_is_none():
    section = {"cores": 4, "memory": "4GB", "queue": "long", "job-extra-directives": ["--hold"], "name": "mine"}
    with dask.config.set({"jobqueue.site": section}):
        reading = read(config_name="site", cores=2, queue=None, job_extra_directives=[])
    assert (reading.shape.cores, reading.shape.name, reading.settings["slurm.partition"]) == (2, "mine", "long")
    assert reading.settings["slurm.options"] == ["--cpus-per-task=2", "--mem=4G"]


def test_workers_get_the_callers_folders_and_configuration_but_not_its_secrets(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:/nowhere")
    monkeypatch.syspath_prepend(tmp_path)
    changes = {"array.chunk-size": "1MiB", "coiled.token": "hush", "distributed.comm.tls.ca-file": "/other"}
    with dask.config.set(changes):
        spec = layers.check(callers_settings(), "test")
    assert (spec.env, str(tmp_path) in spec.bind) == ({"PYTHONPATH": str(tmp_path)}, True)
    assert {key: spec.dask[key] for key in changes if key in spec.dask} == {"array.chunk-size": "1MiB"}


def test_with_an_image_that_is_not_built_the_error_gives_the_command(node):
    node.replay_slurm()
    node.program("apptainer", "echo apptainer version 1.4.0")
    with pytest.raises(InputError, match="`ibstack build"):
        ibstack.SLURMCluster(**SMALL, settings={"image": "default", "python_env": ""})


def test_a_job_may_ask_for_all_of_a_nodes_memory(node):
    node.replay_slurm(partitions="PartitionName=p Default=YES", nodes="p|36|102400|4|(null)|(null)")
    settings = read(cores=36, memory="100GiB").settings
    node.write("ibstack.yaml", json.dumps(layers.nested(settings)).encode())
    assert "--mem=100G" in node.json("submit", "--dry-run")["jobs"][1]["argv"]


def test_the_host_side_imports_no_dask_until_asked():
    code = "import ibstack, sys; ibstack.Cluster; assert not {'dask', 'distributed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY, check=True)
    subprocess.run([TOOLS / "host/bin/python", "-c", "from ibstack import *"], cwd=REPOSITORY, check=True)
