"""How a role is started: its runtime, its container's command line, its variables and its Dask configuration."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

import ibstack
from ibstack.core.run.files import NO_RUN
from ibstack.core.settings.sections import BuildSettings
from ibstack.core.settings.spec import Spec
from ibstack.core.variables import Owner, matching, without
from ibstack.host import runtime_archive
from ibstack.host.container.roles import printable_command, role_command, role_variables
from ibstack.host.images import recipe
from ibstack.host.runs.run_record import new_record, temporary_run_directory
from tests.lab.accounts import REPOSITORY
from tests.pure.login_node import LoginNode


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    node = LoginNode(tmp_path, monkeypatch, capsys)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
    node.program("apptainer", "echo apptainer version 1.4.5")
    return node


def container_words(spec, **facts):
    with temporary_run_directory(replace(new_record(spec, "run"), **facts)) as run:
        return printable_command(run, "exec", "", "true")


def mounted(words):
    return [word.split('"')[1].removeprefix("source=") for word in words if word.startswith("type=bind")]


def test_links_bring_their_folders_but_hide_neither_the_image_nor_an_explicit_bind(node, monkeypatch):
    work = node.write("work/in/x", "").parent.parent
    near = {"a": node.write("far a/x", "").parent, "in/b": node.write("b/x.nc", ""), "c": node.write("c/x", "").parent}
    for link, target in (near | {"d": "/usr/lib", "e": "/etc/hosts", "f": "/absent"}).items():
        (work / link).symlink_to(target)
    monkeypatch.chdir(work)
    words = container_words(Spec(bind=(f"{work}/in:{near['c']}", f"{work}/in:{work}")))
    own = [folder for folder in mounted(words) if folder.startswith((str(node.folder), "/usr", "/etc", "/absent"))]
    assert own == [f"{node.folder}/{name}" for name in ("b", "far a", "home")]
    assert [word for word in words if word.endswith(f":{work}")] == [f"{work}/in:{work}"]


@pytest.mark.parametrize(
    ("is_gpu_image", "devices", "has_driver"), [(True, "0", True), (True, "", False), (False, "0", True)]
)
def test_a_job_gets_the_driver_with_a_granted_gpu_in_any_image(node, monkeypatch, is_gpu_image, devices, has_driver):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    assert ("--nv" in container_words(Spec(), is_gpu_image=is_gpu_image)) == has_driver


def test_a_home_folder_that_the_shell_has_moved_is_mounted_unless_it_is_to_be_hidden(node):
    home = str(node.write("home/.config/dask/mine.yaml", "").parents[2])
    assert [home in mounted(container_words(Spec(contain=contain))) for contain in (False, True)] == [True, False]


@pytest.mark.parametrize("content", ["distributed:\n  worker: [oops\n", "only words"])
def test_a_damaged_dask_file_is_named_before_anything_is_queued(node, content):
    file = node.write("home/.config/dask/bad.yaml", content)
    assert f"Dask's configuration file {file}" in node.refusal("submit", "--dry-run")


def test_an_image_gets_the_shells_variables_but_for_the_hosts_software():
    kept = dict.fromkeys(
        ["USER", "SLURM_JOB_ID", "LDAP_USER", "CMIP_PATH", "HDF5_USE_FILE_LOCKING", "DASK_ARRAY__CHUNK_SIZE"], "x"
    )
    dropped = (
        "PATH LD_PRELOAD UCX_TLS PYTHONPATH LOADEDMODULES APPTAINER_BIND VIRTUAL_ENV DASK_SCHEDULER_ADDRESS LC_ALL"
    )
    shell = kept | dict.fromkeys(dropped.split(), "x") | {"CONDA_PREFIX": "/c", "PROJ_DATA": "/c/share/proj"}
    assert without(shell, Owner.RUN, Owner.NODE, Owner.HOST_SOFTWARE, Owner.LOCALE) == kept
    assert matching(shell, ["*PATH", "LD*", "LC_ALL"]).keys() == {"CMIP_PATH", "LDAP_USER", "LC_ALL"}


def test_slurm_gets_no_option_from_the_shell_but_keeps_its_configuration():
    shell = dict.fromkeys(
        ["SBATCH_ARRAY_INX", "SLURM_MEM_PER_CPU", "SQUEUE_PARTITION", "IBSTACK_RUN", "SLURM_CONF", "YEAR"], "x"
    )
    assert without(shell, Owner.RUN, Owner.SLURM).keys() == {"SLURM_CONF", "YEAR"}


def test_pass_env_refuses_a_value_and_the_hosts_software(node):
    assert "s3cret" not in node.refusal("config", "--pass-env", "KEY=s3cret")
    assert "would break the container" in node.refusal("config", "--pass-env", "LD_PRELOAD")


def test_a_variable_that_the_scripts_have_a_name_for_arrives_unchanged(node, monkeypatch):
    own = {"run": "7", "image": "a b.png", "binds": "$(false)", "TOKEN": "line\nbreak"}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    with temporary_run_directory(new_record(Spec(image="none"), "run")) as run:
        command = role_command(run, "exec", NO_RUN, "python", "-c", code)
        seen = json.loads(subprocess.check_output(command, env=role_variables()))
    assert {name: seen[name] for name in own} == own
    assert not any("line\nbreak" in word for word in command)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("contain: true", "only a container can hide folders"),
        ("trusted_keys: [site.pem]", "only signed images may run"),
        ("bind: ['/tmp:/data']", "the bind /tmp:/data needs a container"),
    ],
)
def test_no_image_is_refused_where_the_settings_count_on_one(node, settings, words):
    node.write("site.yaml", settings)
    assert words in node.refusal("submit", "--dry-run", "--image", "none")


def test_the_archive_imports_on_its_own_and_brings_the_protocol(tmp_path):
    (archive := tmp_path / "runtime.zip").write_bytes(runtime_archive.make_archive())
    code = """if True:
        import importlib.metadata, ibstack
        (protocol,) = importlib.metadata.distribution("ibstack").entry_points
        print(ibstack.__file__, importlib.metadata.version("ibstack"), protocol.name)"""
    output = subprocess.check_output(
        [sys.executable, "-S", "-P", "-c", code], env={"PYTHONPATH": str(archive)}, text=True
    )
    assert output.split() == [f"{archive}/ibstack/__init__.py", ibstack.__version__, "tls-ucx"]


def test_a_change_to_the_source_needs_no_new_image(tmp_path):
    staged = recipe.Recipe.stage(BuildSettings(), tmp_path)
    before = staged.base_hash()
    (tmp_path / "ibstack/runtime/launcher.py").write_text("")
    assert staged.base_hash() == before
    (tmp_path / "containers/steps/stub.py").write_text("")
    assert staged.base_hash() != before


@pytest.mark.parametrize(
    ("code", "variables", "expected"),
    [
        ("import ibstack; print(ibstack.connect())", {}, "live"),
        ("import ibstack; print(ibstack.connect('ended'))", {}, "ended"),
        ("from ibstack import connect; print(connect(run='ended'))", {}, "ended"),
        ("import ibstack; print(ibstack.NAME)", {"IBSTACK_RUN": "ended"}, "ended"),
        ("import ibstack.comm.backend; print(ibstack.NAME)", {}, "live"),
        ("from ibstack.comm import backend; from ibstack import NAME; print(NAME)", {}, "live"),
    ],
)
def test_an_images_stub_loads_the_runtime_of_the_run_that_is_meant(tmp_path, code, variables, expected):
    (tmp_path / "ibstack").mkdir()
    shutil.copy(REPOSITORY / "containers/steps/stub.py", tmp_path / "ibstack/__init__.py")
    for name in ("live", "ended"):
        (tmp_path / "runs" / name).mkdir(parents=True)
        with zipfile.ZipFile(tmp_path / "runs" / name / "runtime.zip", "w") as archive:
            archive.writestr("ibstack/__init__.py", f"NAME = {name!r}\ndef connect(run): return NAME")
            archive.writestr("ibstack/comm/__init__.py", "")
            archive.writestr("ibstack/comm/backend.py", "")
    (tmp_path / "runs/ended/end.json").touch()
    variables = variables | {"IBSTACK_HOME": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path, env=variables, text=True)
    assert output.strip() == expected
