"""The two promises: what each release offered is still there, and what it stored still opens."""

import json
import shutil
import time
from dataclasses import asdict

import pytest

import ibstack
from ibstack.core.run.directory import RunDirectory
from tests.pure.login_node import LoginNode
from tests.release.checkout import RELEASES
from tests.release.record import RECORDED, USER_FOLDER
from tests.release.surface import fields, lost, surface

RUNS = ("pending", "running", "stopped", "failed")


ANNOUNCED = (
    "/dashboard was",
    "/dashboard/default was",
    "/dashboard_secret",
    "/manifest/setting_keys is gone",
    "/ibstack run/arguments/0/required was True",
)
"""Changes that CHANGELOG.md explains."""


def unannounced(released, current):
    return [loss for loss in lost(released, current) if not any(change in loss for change in ANNOUNCED)]


@pytest.fixture(params=RELEASES)
def release(request):
    return RECORDED / request.param


@pytest.fixture
def recorded(release):
    return lambda name: json.loads((release / name).read_text())


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


@pytest.fixture
def released_run(node, release, recorded, monkeypatch):
    """Puts a recorded run in place, at the moment of its scheduler's last report."""

    def place(name):
        path = shutil.copytree(release / "runs" / name, node.folder / "home/.ibstack/runs" / name)
        for folder in ("exits", "logs", "nodes", "requests"):  # git keeps no empty folder
            (path / folder).mkdir(exist_ok=True)
        record = recorded(f"runs/{name}/run.json")
        now = recorded("runs/running/state.json")["time"] if name == "running" else record["created"] + 1
        monkeypatch.setattr(time, "time", lambda: now)
        state = "PENDING|2:00:00|N/A||{}|JobHeldUser" if name == "pending" else "RUNNING|1:00:00|N/A|n1|{}|None"
        node.replay_slurm(queue="1|N/A|" + state.format(f"{name}.scheduler.{record['token']}"))
        return path

    return place


def test_no_verb_flag_setting_name_or_exit_status_has_gone(recorded):
    assert unannounced(recorded("surface.json"), surface()) == []


def test_a_loss_is_noticed(recorded):
    current = surface()
    del current["verbs"]["ibstack submit"]["flags"]["--wait"]
    current["settings"]["time"]["default"] = 60
    del current["python"]["Cluster"]["wait"]["timeout"]
    assert len(unannounced(recorded("surface.json"), current)) == 3


def test_exit_statuses_and_members_of_errors(node, released_run):
    released_run("failed")
    assert [node.ibstack(*words).status for words in (["status"], ["scale", "2"], ["scale", "x"], ["x"])] == [
        0,
        1,
        2,
        2,
    ]
    with pytest.raises(ibstack.IbstackError) as caught:
        ibstack.Cluster.attach("failed").wait()
    assert "cannot preload absent" in caught.value.message
    assert caught.value.hint and caught.value.log.exists() and caught.value.excerpt


@pytest.mark.parametrize("name", ["init.yaml", "converted.yaml"])
def test_settings_files_read_as_they_did(node, release, recorded, name):
    current = node.settings((release / "settings" / name).read_bytes(), "--image", "default", "--scratch", "/tmp")
    assert unannounced(recorded("answers.json")[name], current) == []


def test_a_store_opens_whole(node, release, recorded):
    store = shutil.copytree(release / "store", node.folder / "store", symlinks=True)
    (released,), (current,) = recorded("answers.json")["store"], node.json("images", "list", "--store", store)
    assert unannounced(fields(released), fields(current)) == []
    lasting = {key: released[key] for key in ("names", "sha256", "size", "signed", "manifest", "problem")}
    assert unannounced(lasting, current) == []
    assert "is intact" in node.ibstack("images", "verify", "dask:paper", "--store", store).out


@pytest.mark.parametrize("name", RUNS)
def test_a_run_directory_opens_whole(node, released_run, recorded, name):
    path = released_run(name)
    released, current = recorded("answers.json")[name], node.json("status", name)
    assert released.pop("directory") == f"{USER_FOLDER}/.home/runs/{name}"
    assert current["time_left"] == pytest.approx(released.pop("time_left"), abs=15)
    assert lost(released, current) == []
    assert lost(released, asdict(ibstack.Cluster.attach(name).status())) == []
    record = json.loads(json.dumps(asdict(RunDirectory(path).record)).replace('"from_"', '"from"'))
    assert lost(recorded(f"runs/{name}/run.json"), record) == []
    logged = [line for log in (path / "logs").iterdir() for line in log.read_text().splitlines()]
    assert sorted(line.partition("| ")[2] for line in node.ibstack("logs", name).out.splitlines()) == sorted(logged)


def test_a_released_runs_dashboard_is_found_and_an_ended_run_is_pruned(node, released_run, recorded):
    released_run("running")
    released, current = recorded("answers.json")["dashboard"], node.json("dashboard")
    assert lost(fields(released), fields(current)) == []
    assert (current["host"], current["port"]) == (released["host"], released["port"])
    released_run("stopped")
    assert node.json("status", "--prune", "0") == {"removed": ["stopped"]}


@pytest.mark.parametrize("command", ["doctor", "submit --dry-run"])
def test_json_fields_are_kept(node, recorded, command):
    current = json.loads(node.ibstack(*command.split(), "--json").out)
    assert lost(recorded("fields.json")[command], fields(current)) == []


@pytest.mark.parametrize("release", [RECORDED / "57a1cb2"])
def test_a_history_and_a_site_bundle_open_whole(node, release, released_run, recorded):
    answers = recorded("answers.json")
    released_run("stopped")
    assert lost(answers["report"], node.json("report", "stopped")) == []
    plan = node.json("submit", "--dry-run", "--site", release / "bundle.json", "--workers", "300")
    totals = ("workers", "nodes", "core_seconds")
    assert [plan[name] for name in totals] == [answers["bundle"][name] for name in totals]


def test_a_stored_runs_settings_give_a_dashboard_with_a_secret(node, released_run):
    released_run("stopped")
    assert node.json("config", "--like", "stopped", "--image", "default")["dashboard_secret"] is True
