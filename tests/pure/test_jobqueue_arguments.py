"""SLURMCluster's arguments, held against what the real dask-jobqueue makes of them."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import dask.config
import pytest
from dask_jobqueue.core import Job, JobQueueCluster
from dask_jobqueue.slurm import SLURMJob

import ibstack
from ibstack.core.errors import InputError
from ibstack.core.slurm import jobs
from ibstack.core.units import slurm_bytes, slurm_seconds
from ibstack.deploy.caller import callers_settings
from ibstack.deploy.jobqueue_arguments import read_arguments
from ibstack.host.settings import layers
from tests.lab.accounts import REPOSITORY, TOOLS
from tests.pure.login_node import LoginNode
from tests.pure.simulation import plan

SMALL = {"cores": 2, "memory": "2GB"}


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


def read(**arguments):
    return read_arguments(arguments, dask.config.get("jobqueue.slurm"), "slurm")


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


def test_every_argument_of_dask_jobqueue_is_known():
    names = {name for cls in (JobQueueCluster, Job, SLURMJob) for name in inspect.signature(cls.__init__).parameters}
    names -= {
        "self",
        "scheduler",
        "job_kwargs",
        "base_class_kwargs",
        *inspect.signature(ibstack.SLURMCluster).parameters,
    }
    assert len(names) > 25
    assert read(**dict.fromkeys(names) | SMALL).warnings == []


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
        ("job_script_prologue", ["module load gdal"]),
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
        ({"cores": 2, "memory": "4MB"}, "memory: for each of 2 processes: 2MB"),
        ({"cores": 2, "memory": "4 gigs"}, "'4gigs'"),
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
    reading = read_arguments({"cores": 2, "queue": None, "job_extra_directives": []}, section, "site")
    assert (reading.job.cores, reading.job.name, reading.settings["slurm.partition"]) == (2, "mine", "long")
    assert reading.settings["slurm.options"] == ["--mem=4G"]


def test_workers_get_the_callers_folders_and_configuration_but_not_its_secrets(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:/nowhere")
    monkeypatch.syspath_prepend(tmp_path)
    changes = {"array.chunk-size": "1MiB", "coiled.token": "hush", "distributed.comm.tls.ca-file": "/other"}
    with dask.config.set(changes):
        spec = layers.check(callers_settings(), "test")
    assert (spec.env, str(tmp_path) in spec.bind) == ({"PYTHONPATH": str(tmp_path)}, True)
    assert {key: spec.dask[key] for key in changes if key in spec.dask} == {"array.chunk-size": "1MiB"}


def test_with_no_image_the_error_gives_the_command(node):
    node.replay_slurm()
    node.program("apptainer", "echo apptainer version 1.4.0")
    with pytest.raises(InputError, match="`ibstack build"):
        ibstack.SLURMCluster(**SMALL, settings={"python_env": ""})


def test_a_job_may_ask_for_all_of_a_nodes_memory(node):
    node.replay_slurm(partitions="PartitionName=p Default=YES", nodes="p|36|102400|4|(null)|(null)")
    settings = read(cores=36, memory="100GiB").settings
    node.write("ibstack.yaml", json.dumps(layers.nested(settings)).encode())
    assert "--mem=100G" in node.json("submit", "--dry-run")["jobs"][1]["argv"]


def test_the_host_side_imports_no_dask_until_asked():
    code = "import ibstack, sys; ibstack.Cluster; assert not {'dask', 'distributed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY, check=True)
    subprocess.run([TOOLS / "host/bin/python", "-c", "from ibstack import *"], cwd=REPOSITORY, check=True)
