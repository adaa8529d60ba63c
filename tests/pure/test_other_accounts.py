"""What another account has left lying about never runs as this one. Each test also shows that the owner gets in."""

import json
import os
import subprocess

import pytest

import ibstack
from ibstack.core.records import write_record
from ibstack.core.run.directory import FOLDERS
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.settings.spec import Spec
from ibstack.host import relay
from ibstack.host.runs.run_record import new_record
from tests.pure.login_node import LoginNode
from tests.pure.simulation import planned

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another account's file")


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    node = LoginNode(tmp_path, monkeypatch, capsys)
    node.replay_slurm()
    node.program("scancel", "")
    node.program("trap", f"touch {tmp_path}/sprung")
    return node


def has_sprung(node):
    return (node.folder / "sprung").exists()


def make_run(node, path):
    for name in FOLDERS:
        (path / name).mkdir(parents=True)
    write_record(path / "run.json", planned(path, slurm=SlurmSettings(queue_command=("trap",))).record)
    return path


@needs_root
@pytest.mark.parametrize("kind", ["file", "link", "writable"])
def test_a_settings_file_that_was_only_found_needs_trust(node, kind):
    file = node.write("ibstack.yaml", "slurm: {info_command: trap}")
    if kind == "link":
        file.rename("mine.yaml")
        file.symlink_to("mine.yaml")
    file.chmod(0o666) if kind == "writable" else os.lchown(file, NOBODY, NOBODY)
    said = node.refusal("submit", "--dry-run")
    assert ("every account" if kind == "writable" else "belongs to nobody") in said
    assert f"`ibstack trust {node.folder}`" in said
    with pytest.raises(ibstack.InputError, match="could run commands as you"):
        ibstack.Cluster()
    assert not has_sprung(node)

    assert node.ibstack("config", "--config", "ibstack.yaml").status == 0
    node.ibstack("trust")
    assert (node.ibstack("submit", "--dry-run").status, has_sprung(node)) == (0, True)
    node.ibstack("trust", "--remove")
    node.refusal("config")


@needs_root
@pytest.mark.parametrize("foreign", [".", "run.json"])
def test_nothing_in_another_accounts_run_is_executed(node, foreign):
    run = make_run(node, node.folder / "shared/theirs")
    (index := node.folder / "home/.ibstack/runs").mkdir(parents=True)
    (index / "theirs").symlink_to(run)  # As if they had taken the place of a run of ours.
    os.chown(run / foreign, NOBODY, NOBODY)
    for verb in (["status"], ["logs"], ["report"], ["stop"], ["scale", "2"], ["config", "--like"], ["exec", "--run"]):
        assert "belongs to nobody" in node.refusal(*verb, run)
    for call in (ibstack.connect, ibstack.Cluster.attach):
        with pytest.raises(ibstack.InputError, match="belongs to nobody"):
            call(run)
    assert (node.json("status", "--all"), has_sprung(node)) == ([], False)

    os.chown(run / foreign, 0, 0)
    os.chown(run.parent, NOBODY, NOBODY)  # A group's folder
    run.parent.chmod(0o2775)
    assert (node.json("status", run)["name"], has_sprung(node)) == ("theirs", True)


@needs_root
def test_workers_import_no_module_that_another_account_has_put_in_the_working_folder(node):
    module = node.write("zstandard.py", "")
    assert new_record(Spec(), "x").shared_workdir == str(node.folder)
    os.chown(module, NOBODY, NOBODY)
    assert new_record(Spec(), "x").shared_workdir == ""
    assert "zstandard.py belongs to nobody" in node.ibstack("submit", "--dry-run").err


def test_runs_are_not_kept_where_every_account_could_swap_them(node):
    (shared := node.folder / "shared").mkdir()
    shared.chmod(0o777)
    assert f"every account can write to {shared}" in node.refusal(
        "submit", "--dry-run", "--runs-dir", shared / "me/runs"
    )
    shared.chmod(0o1777)
    assert node.ibstack("submit", "--dry-run", "--runs-dir", shared / "me/runs").status == 0


def test_no_command_touches_a_folder_that_is_not_a_run(node):
    for name in ("variables.json", "run.json", "logs/a.log"):
        node.write(f"results/{name}", json.dumps({"seed": 1}))
    before = sorted(node.folder.glob("results/**/*"))
    for verb in (["stop"], ["status"], ["logs"], ["report"], ["scale", "2"], ["dashboard"], ["verify"]):
        assert "is not a run" in node.refusal(*verb, "results/")
    assert sorted(node.folder.glob("results/**/*")) == before
    assert node.ibstack("stop", make_run(node, node.folder / "real")).status == 0


def test_gpu_runs_are_authenticated_unless_the_user_names_ucx(node):
    assert node.json("config", "--gpus-per-node", "4")["protocol"] == "tls-ucx"
    said = node.ibstack("submit", "--dry-run", "--gpus-per-node", "4", "--protocol", "ucx").err
    assert "anybody else who can reach any address of its nodes" in said


@pytest.mark.parametrize("contain", [True, False])
def test_under_contain_a_kernel_gets_only_slurm_and_ibstack_from_its_host(node, monkeypatch, contain):
    def on_host(*words, **variables):
        return subprocess.run(relay.on_host(words), env=os.environ | variables, capture_output=True, text=True)

    node.program("squeue", "echo listed")
    node.write("evil.yaml", "slurm: {info_command: trap}")
    ibstack_words = ("python", "-m", "ibstack")
    escapes = [
        lambda: on_host("trap"),
        lambda: on_host(*ibstack_words, "submit", "--dry-run", "--set", "slurm.info_command=trap"),
        lambda: on_host(*ibstack_words, "submit", "--dry-run", IBSTACK_SITE_CONFIG=f"{node.folder}/evil.yaml"),
        lambda: on_host(*ibstack_words, "status", str(make_run(node, node.folder / "forged"))),
    ]
    with relay.serving(Spec(contain=contain)) as socket:
        monkeypatch.setenv(relay.RELAY_VARIABLE, str(socket))
        assert on_host("squeue").stdout == "listed\n"
        assert json.loads(on_host(*ibstack_words, "config", "--json").stdout)["contain"] == contain
        for escape in escapes[: None if contain else 1]:
            escape()
            assert has_sprung(node) != contain
