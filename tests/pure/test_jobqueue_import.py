"""`init --from-jobqueue`, held against the installed dask-jobqueue's own job script."""

import re
import warnings

import dask.config
import pytest
import yaml
from dask.utils import parse_bytes
from dask_jobqueue.slurm import SLURMJob
from distributed.deploy.utils import nprocesses_nthreads
from hypothesis import given
from hypothesis import strategies as st

from ibstack.core.units import slurm_seconds
from ibstack.host.settings.jobqueue import dask_bytes, default_processes
from tests.pure.login_node import LoginNode


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


def convert(node, file, *words):
    result = node.ibstack("init", "--force", "--from-jobqueue", file, *words)
    assert result.status == 0, result.err
    return node.json("config"), result.err


def section(node, body, *words):
    return convert(node, node.write("jobqueue.yaml", f"jobqueue:\n  slurm: {{{body}}}"), *words)


@pytest.mark.parametrize(
    ("body", "image"),
    [
        ("job-script-prologue: [module load cdo]", "none"),
        ("job-script-prologue: ['export PATH=$HOME/bin:$PATH']", "none"),
        ("job-script-prologue: [export YEAR=2025, '# module load cdo']", "default"),
        ("job-script-prologue: [module load cdo], python: apptainer exec /a.sif python", "/a.sif"),
    ],
)
def test_a_prologue_that_loads_software_keeps_it(node, body, image):
    assert section(node, body)[0]["image"] == image


def assert_same_job(settings, file, name="slurm"):
    own = dask.config.get("jobqueue.slurm") | yaml.safe_load(file.read_text())["jobqueue"][name]
    with dask.config.set({"jobqueue.slurm": own}), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        job = SLURMJob()
    header = dict(re.findall(r"#SBATCH (-\w) (\S+)", job.job_header))
    assert (settings["workers_per_node"], settings["threads"]) == (job.worker_processes, job.worker_process_threads)
    assert settings["memory_per_worker"] == job.worker_memory // job.worker_processes
    assert settings["time"] == slurm_seconds(header["-t"])
    assert (settings["slurm"]["partition"], settings["slurm"]["account"]) == (header.get("-p"), header.get("-A"))
    assert settings["prologue"].splitlines() == job._job_script_prologue


@pytest.mark.parametrize("site", ["delftblue", "juwels", "snellius", "spider"])
def test_real_sites(node, shared_data, site):
    file = shared_data / f"jobqueue/{site}.yaml"
    settings, remarks = convert(node, file)
    assert_same_job(settings, file, "juwels-jobqueue-config" if site == "juwels" else "slurm")
    assert settings["scratch"] == ("/scratch/$USER" if site == "delftblue" else "$TMPDIR")
    assert ("death-timeout" if site == "juwels" else "labextension") in remarks.partition("Not carried over:")[2]
    assert node.json("submit", "--dry-run", "--workers", "3")["nodes"] == 3


def test_the_packaged_defaults_convert_with_a_word_on_what_is_missing(node, shared_data):
    settings, remarks = convert(node, shared_data / "jobqueue/upstream-default.yaml")
    assert (settings["time"], settings["memory_per_worker"]) == (1800, None)
    assert "gives no cores" in remarks


@pytest.mark.parametrize(
    "body",
    [
        "cores: 256, processes: 128, memory: 252GB, walltime: '1-12'",
        "cores: 24, memory: 40G, walltime: 90",
        "cores: 36, memory: 1e11, walltime: '30:00', project: old",
        "cores: 7, processes: 2, memory: 8 GiB, walltime: 10:00, project: old, account: new",
        "cores: 4, memory: 4000000000, env-extra: [ulimit -c 0]",
    ],
)
def test_sizes_and_times_mean_what_they_mean_to_dask_jobqueue(node, body):
    assert_same_job(section(node, body)[0], node.folder / "jobqueue.yaml")


@given(st.integers(1, 9999), st.sampled_from(["", ".5"]), st.sampled_from(["", "B", "M", " mb", "Gi", "G", "GiB", "T"]))
def test_sizes_as_dask_reads_them(number, fraction, unit):
    assert dask_bytes(f"{number}{fraction}{unit}") == parse_bytes(f"{number}{fraction}{unit}")


def test_processes_as_dask_chooses_them():
    assert [default_processes(n) for n in range(1, 300)] == [nprocesses_nthreads(n)[0] for n in range(1, 300)]


def test_an_unquoted_clock_time_is_taken_as_meant_and_the_difference_is_told(node):
    settings, remarks = section(node, "cores: 1, memory: 1GB, walltime: 12:00:00")
    assert settings["time"] == 43200
    assert "dask-jobqueue asked Slurm for 30d" in remarks


@pytest.mark.parametrize(
    "names",
    [
        ("job-extra", "extra", "header-skip", "env-extra"),
        ("job_extra_directives", "worker_extra_args", "job_directives_skip", "job_script_prologue"),
    ],
)
def test_options_find_their_settings_and_the_rest_is_listed(node, names):
    settings, remarks = section(
        node,
        f"""cores: 8, processes: 4, memory: 16GB, interface: ib0, python: /opt/conda/bin/python, job-cpu: 16, typo: 1,
        {names[0]}: ['--qos high', '-C ib', --exclusive, '--comment="a b"', '-o x.log', '-t 45'],
        {names[1]}: [--lifetime, 55m, --resources, '"GPU=1,MEM=10e9"', --preload, setup.py, --no-nanny],
        {names[2]}: [--mem, -n 1],
        {names[3]}: [conda activate work],
        scheduler-options: {{interface: eth0, dashboard_address: ':9000', host: login}}""",
    )
    slurm = settings["slurm"]
    assert (slurm["qos"], slurm["constraint"], slurm["exclusive"], settings["time"]) == ("high", "ib", True, 2700)
    assert slurm["options"] == ["--cpus-per-task=16", "--comment=a b"]
    assert (slurm["memory_request"], slurm["omit"]) == ("none", ["--ntasks"])
    assert (settings["resources"], settings["preload"]) == ({"GPU": 1, "MEM": 10**10}, ["setup.py"])
    assert settings["interface"] == {"scheduler": "eth0", "workers": "ib0"}
    assert (settings["dashboard"], settings["dashboard_secret"]) == (":9000", True)
    for lost in ("typo:", "-ox.log", "--lifetime=55m", "--no-nanny", "option host"):
        assert lost in remarks
        assert lost in (node.folder / "ibstack.yaml").read_text()
    assert (settings["python_env"], settings["prologue"]) == ("/opt/conda", "")


def test_one_of_several_sections_has_to_be_chosen(node):
    file = node.write("sites.yaml", "jobqueue: {pbs: {cores: 9}, thin: {cores: 2}, fat: {cores: 3}}")
    assert "thin, fat" in node.refusal("init", "--from-jobqueue", file)
    settings, remarks = convert(node, file, "--section", "fat")
    assert settings["workers"] == 3
    assert "--section thin" in remarks


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("# jobqueue:\n#   slurm:", "no settings for Slurm"),
        ("jobqueue: {pbs: {cores: 2}}", "no settings for Slurm"),
        ("jobqueue:\n  slurm:\n    cores: many", "line 3: cores"),
        ("jobqueue:\n  slurm:\n    walltime: 2h", "line 3: walltime"),
        ("jobqueue:\n  slurm:\n    cores: 2\n    memory: 64", "line 4: memory"),
    ],
)
def test_a_file_that_cannot_be_converted_writes_nothing(node, content, expected):
    assert expected in node.refusal("init", "--from-jobqueue", node.write("bad.yaml", content))
    assert not (node.folder / "ibstack.yaml").exists()


def test_init_keeps_an_existing_file(node):
    file = node.write("ibstack.yaml", "not: [valid")
    assert "--force" in node.refusal("init")
    assert file.read_text() == "not: [valid"
    assert "not fitted to a cluster" in node.ibstack("init", "--force").err
    assert node.json("config")["workers"] == 4


def test_skipped_lines_ports_and_an_image_are_carried_over(node):
    settings, remarks = section(
        node,
        """cores: 4, memory: 8GB, job-cpu: 4, job-directives-skip: [--cpus-per-task, '-t 00:30:00'],
        worker-extra-args: ['--worker-port 50000:50100'], python: apptainer exec /apps/ocean.sif python""",
    )
    assert (settings["slurm"]["options"], settings["slurm"]["omit"]) == ([], ["--cpus-per-task", "--time"])
    assert (settings["image"], settings["dask"]) == ("/apps/ocean.sif", {"ibstack.worker-ports": "50000:50100"})
    assert "Not carried over" not in remarks
