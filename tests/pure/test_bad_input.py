"""Bad or huge input is cheap, and is answered with the right advice."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory, runs_index
from ibstack.core.settings.dask_keys import dotted
from ibstack.core.settings.sections import ClientSettings, SchedulerSettings
from ibstack.core.settings.spec import KEYS
from ibstack.host.container.mounts import parse_binds
from ibstack.host.runs import launch, logs
from tests.pure.login_node import LoginNode
from tests.pure.simulation import planned


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize("filler", ["x", "9", "x ", "-x,"])
@pytest.mark.parametrize("length", [6000, pytest.param(90_000, marks=pytest.mark.slow)])
def test_no_error_echoes_a_huge_value(node, filler, length):
    for line in [f"{key}: {filler * (length // len(filler))}" for key in KEYS] + [f"? {filler * (length // 3)}\n: 1"]:
        node.write("ibstack.yaml", line)
        result = node.ibstack("config", "--json")
        assert result.status in (0, 2) and len(result.err) < 1000, line[:40]


def test_a_long_text_that_is_aliased_many_times_is_refused(node):
    node.write("ibstack.yaml", f"prologue: [&a {'x' * 500_000}{', *a' * 15_000}]")
    assert "expands to over 1 MB of text" in node.refusal("config")


def test_aliases_count_towards_the_depth(node):
    node.write("ibstack.yaml", f"env: &a {'[' * 15}x{']' * 15}\ndask: {'[' * 15}*a{']' * 15}")
    assert "line 2: values are nested over 20 deep" in node.refusal("config")


def test_an_anchors_name_may_be_used_again(node):
    node.write("ibstack.yaml", "env: {A: &x one, B: *x, C: &x two, D: *x}")
    assert node.json("config")["env"] == {"A": "one", "B": "one", "C": "two", "D": "two"}


def test_a_jobqueue_list_in_braces_is_converted(node):
    node.write("jobqueue.yaml", "jobqueue:\n  slurm:\n    job-extra: {--qos=long, -C big}\n")
    assert node.ibstack("init", "--from-jobqueue", "jobqueue.yaml").status == 0
    slurm = node.json("config")["slurm"]
    assert (slurm["qos"], slurm["constraint"]) == ("long", "big")


@pytest.mark.parametrize(
    "written",
    [
        {"logging": {"distributed.worker": "debug"}},
        {"logging": {"distributed": {"worker": "debug"}}},
        {"logging.distributed.worker": "debug"},
    ],
)
def test_a_loggers_name_keeps_its_dots(written):
    assert dotted(written) == {"logging": {"distributed.worker": "debug"}}


def test_logging_as_a_dict_config_stays_whole_and_a_bad_level_is_refused(node):
    config = {"version": 1, "loggers": {"distributed.worker": {"level": "DEBUG"}}}
    assert dotted({"distributed": {"logging": config}}) == {"distributed.logging": config}
    assert "distributed has no logging level" in node.refusal("config", "--dask", "logging.distributed=loud")


def test_a_comma_parts_two_binds():
    assert [bind.source for bind in parse_binds(["/a,/b"], Path("/"))] == ["/a", "/b"]


@pytest.mark.parametrize(
    ("clients", "present", "absent"),
    [
        (ClientSettings(), {"--gres=gpu:1", "--cpus-per-task=2"}, set()),
        (
            ClientSettings(8, 2**30, "small", ()),
            {"--cpus-per-task=8", "--mem=1024M", "--partition=small"},
            {"--gres=gpu:1"},
        ),
    ],
)
def test_client_jobs_are_like_the_schedulers_unless_their_section_says_otherwise(clients, present, absent):
    settings = {"scheduler": SchedulerSettings(options=("--gres=gpu:1",)), "clients": clients}
    scheduler, _, client = planned(client_jobs=8, **settings).jobs
    assert present <= set(client.argv) and not absent & set(client.argv)
    assert {"--gres=gpu:1", "--cpus-per-task=2"} <= set(scheduler.argv)


def test_the_loser_of_a_race_for_a_name_is_told_to_choose_another(node, monkeypatch):
    submission = planned(runs_index() / "x")
    winner = launch._create_directory(submission)
    monkeypatch.setattr(os.path, "lexists", lambda _: False)  # as it was when the loser looked
    with pytest.raises(InputError, match="choose another --name"):
        launch._create_directory(submission)
    assert [path.name for path in runs_index().iterdir()] == ["x"] and winner.record.name == "x"


LINES = {
    "all is well": False,
    "2026 - distributed.shuffle._scheduler_plugin - WARNING - Shuffle 3f initialized by task ('a', 1)": False,
    "2026 - distributed.shuffle._scheduler_plugin - WARNING - Shuffle 3f restarted due to stimulus": True,
    "Traceback (most recent call last):": True,
    "KeyError: 1": True,
    "TERRORS and Hint: in the middle": False,
    "  an indented line": None,
}


@given(st.lists(st.sampled_from(list(LINES)), max_size=30), st.integers(100, 400), st.booleans())
def test_logs_read_the_same_in_blocks_of_any_size(tmp_path_factory, lines, block, errors):
    run = RunDirectory(tmp_path_factory.mktemp("run"))
    run.logs.mkdir()
    (run.logs / "a.log").write_text("\n".join(lines))
    expected, in_trouble = "", False
    for line in lines:
        in_trouble = in_trouble if LINES[line] is None else LINES[line]
        expected += f"a| {line}\n" if in_trouble or not errors else ""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_BLOCK_BYTES", block)
        assert "".join(logs.read_logs(run, logs.LogFilter(errors=errors), follow=False)) == expected


def test_a_line_longer_than_a_block_is_streamed_whole(tmp_path):
    run, line = RunDirectory(tmp_path), "Error: " + "x" * 3_000_000
    run.logs.mkdir()
    (run.logs / "a.log").write_text(f"{line}\nfine\n")
    pieces = list(logs.read_logs(run, logs.LogFilter(errors=True), follow=False))
    assert len(pieces) == 3 and "".join(pieces) == f"a| {line}\n"
