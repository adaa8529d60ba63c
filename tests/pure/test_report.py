"""Reports from run directories, the history's bounds, and --like."""

import json
import shutil
from dataclasses import replace

import pytest

from ibstack import __version__
from ibstack.core.records import encode, write_record
from ibstack.core.run.history import Death, History, Sample, SlowNode, TaskKind
from ibstack.core.units import GIB
from ibstack.host.images.integrity import stamp_of
from ibstack.host.report.advice import advise
from ibstack.runtime.scheduler.core_hours import CoreHours, HeldResources
from ibstack.runtime.scheduler.task_times import TaskTimes
from tests.lab.accounts import REPOSITORY
from tests.pure.login_node import LoginNode
from tests.pure.simulation import planned


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize("name", ["pending", "running", "stopped", "failed"])
def test_a_run_of_the_release_gives_what_it_has(node, name):
    shutil.copytree(
        REPOSITORY / "tests/release/recorded/b9b57df/runs" / name, node.folder / "home/.ibstack/runs" / name
    )
    found = node.json("report", "--html", "page.html")
    assert (found["state"], len(found["jobs"]), found["advice"]) == (name, 2, [])
    assert found["core_seconds_held"] is found["deaths"] is found["bytes_moved"] is None
    assert (found["working_seconds"] is None) == (name in ("pending", "failed"))
    assert "not recorded" in node.ibstack("report").out


def test_the_longest_history_is_far_under_20_mb():
    death = Death(1.8e9, "node-12345", "x" * 600, "y" * 200, "12345.12345-127", call="c" * 200, pool="p" * 32)
    history = History(
        jobs=["123456789"] * 20_000,
        deaths=[death] * 500,
        task_kinds=[TaskKind("z" * 100, 10**9, 1e9)] * 10,
        samples=[list(Sample(1.8e9 + 0.1, 2000, 2**45, 1e9 + 0.01, 2**55, 2**55, 2**55, 2**45, 0.123))] * 1000,
    )
    assert len(json.dumps(encode(history))) < 2**20


def test_a_job_counts_from_its_start_to_its_end():
    history, holdings = History(), CoreHours()
    holdings.update(history, {"a": HeldResources(8, 1)}, 10)
    holdings.update(history, {"a": HeldResources(5, 4, 2), "b": HeldResources(10, 1)}, 20)
    holdings.update(history, {"b": HeldResources(10, 1)}, 25)
    holdings.update(history, {"b": HeldResources(10, 1)}, 110)
    assert (history.core_seconds_held, history.gpu_seconds_held, history.cores_held) == (4 * 20 + 100, 2 * 20, 1)


def test_a_node_is_slow_only_against_the_same_kinds_of_task():
    times = TaskTimes()
    for _ in range(20):
        for kind, host, seconds in [("read", "a", 1), ("read", "b", 1.1), ("fit", "c", 30), ("read", "c", 1)]:
            times.add(kind, host, seconds)
    assert times.summary() == ([TaskKind("fit", 20, 600), TaskKind("read", 60, 62)], None)
    for _ in range(20):
        times.add("read", "d", 3)
    assert times.summary()[1] == SlowNode("d", 3, 20)


def test_a_scheduler_near_its_memory_and_heartbeats_alone():
    history = History(
        peak_scheduler_memory=4 * GIB, scheduler_memory=4 * GIB, thread_seconds=1e7, busy_thread_seconds=1e7
    )
    history.bytes_moved["tcp"] = 5 * GIB
    (advice,) = advise(planned().record, history, None, 86400)
    assert (advice.setting, "scheduler.memory=8GiB" in advice.text) == ("scheduler.memory", True)


def test_the_batches_of_one_sweep_input_are_one_suspect():
    calls = ["sweep batch fit(inputs 0 to 63)", *["sweep input fit(600)"] * 3]
    deaths = [Death(1, "n1", "", f"task-{n}", is_of_memory=True, call=call) for n, call in enumerate(calls)]
    (advice,) = advise(planned().record, History(deaths=deaths), None, 10)
    assert "a worker, in sweep input fit(600). How" in advice.text and "chunks" not in advice.text


@pytest.fixture
def earlier(node):
    image = node.write("old.sif", "image")
    record = planned(name="first", workers=1, gpus_per_node=2, protocol="tls-ucx", bind=("/data",), time=600).record
    (folder := node.folder / "home/.ibstack/runs/first").mkdir(parents=True)

    def write(**settings):
        changed = replace(
            record, image=str(image), image_stamp=stamp_of(image), asked=replace(record.asked, **settings)
        )
        write_record(folder / "run.json", replace(changed, versions={"ibstack": __version__}))

    write()
    return write


def test_like_takes_the_place_of_the_files_and_flags_still_win(node, earlier):
    node.write("site.yaml", "threads: 3\ntrusted_keys: [site.pem]")
    node.write("home/.config/ibstack/config.yaml", "partition: mine")
    found = node.settings("workers: 9", "--like=first", "--time=2h", "--bind=/more")
    wanted = {"name": None, "workers": 1, "threads": 1, "protocol": "tls-ucx", "time": 7200, "bind": ["/data", "/more"]}
    assert found.items() >= (wanted | {"trusted_keys": ["site.pem"], "image": str(node.folder / "old.sif")}).items()
    assert found["slurm"]["partition"] is None


def test_like_keeps_to_the_sites_rules_and_the_very_image(node, earlier):
    node.write("site.yaml", "require_authentication: true")
    earlier(protocol="ucx")
    assert "protocol (run first) and require_authentication" in node.refusal("config", "--like=first")
    earlier()
    node.write("old.sif", "another image")
    assert "has changed" in node.refusal("config", "--like=first")
    assert node.json("config", "--like=first", "--image=new")["image"] == "new"
    assert "no run frist" in node.refusal("config", "--like=frist")
