"""The decisions behind a run's supervision that need no Slurm."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import AdaptRequest, Ending
from ibstack.core.slurm.commands import parse_queue
from ibstack.core.slurm.jobs import Group
from ibstack.runtime.agent.scratch import scratch_warning
from ibstack.runtime.scheduler.adapt import AdaptPolicy

FOUR_A_NODE = Group("cpu", 0, 4, 1, 2**30, 1, 1000, ())


@given(st.lists(st.integers(0, 40), min_size=1, max_size=120))
def test_adapt_keeps_its_range_and_gives_up_no_node_that_was_wanted_lately(demands):
    adapter, size = AdaptPolicy(FOUR_A_NODE, AdaptRequest(4, 24, 10)), 4
    for second, demand in enumerate(demands):
        target = adapter.target(demand, size, second)
        assert target in range(4, 25, 4)
        if target < size:
            assert target >= max(demands[max(second - 10, 0) : second + 1])
        elif target > size:
            assert min(demands[second - 1 : second + 1]) > size
        size = target


def test_adapt_follows_a_lasting_change_and_ignores_a_spike():
    adapter, sizes = AdaptPolicy(FOUR_A_NODE, AdaptRequest(0, 24, 3)), [0]
    for second, demand in enumerate([0, 99, 0, 5, 5, 0, 0, 0, 0]):
        sizes.append(adapter.target(demand, sizes[-1], second))
    assert sizes[1:] == [0, 0, 0, 0, 8, 8, 8, 8, 0]


@pytest.mark.parametrize(
    ("reason", "hopeless", "words"),
    [
        ("Resources", False, "the nodes are busy"),
        ("ReqNodeNotAvail, UnavailableNodes:n[1-2]", False, "down or reserved"),
        ("QOSMaxCpuPerUserLimit", False, "a limit of its QOS"),
        ("QOSMaxWallDurationPerJobLimit", True, "a limit of its QOS"),
        ("AssocMaxCpuPerJobLimit", True, "a limit of its account"),
        ("DependencyNeverSatisfied", True, "can no longer meet"),
        ("ReasonOfANewerSlurm", False, "ReasonOfANewerSlurm"),
    ],
)
def test_pending_reasons(reason, hopeless, words):
    (row,) = parse_queue(f"a site's banner\n7|3|PENDING|1:00:00|N/A||a.workers.1|{reason}\n")
    assert (row.slurm_id, row.looks_hopeless) == ("7_3", hopeless)
    assert words in row.why()


@pytest.mark.parametrize(("text", "seconds"), [("INVALID", 0), ("UNLIMITED", None), ("1-00:00:01", 86401)])
def test_time_left(text, seconds):
    assert parse_queue(f"7|N/A|RUNNING|{text}|N/A|n1|a.scheduler.1|None")[0].time_left == seconds


@pytest.mark.parametrize("text", ["", "{", "[]", "3", '"state"', '{"state": "stopped"}'])
def test_damaged_end_file_still_ends_the_run(tmp_path, text):
    run = RunDirectory(tmp_path)
    assert run.ending() is None
    run.end_file.write_text(text)
    assert run.end(Ending.because("stop", "you stopped it")).reason == "its end.json is damaged"


@pytest.mark.parametrize(
    ("folder", "words"), [("/lustre/x", "network file system (lustre)"), ("/dev/shm/x", "in memory"), ("/lustre2", "")]
)
def test_scratch_warnings(tmp_path, folder, words):
    mounts = tmp_path / "mounts"
    mounts.write_text("/dev/sda / ext4 rw 0 0\nmds:/fs /lustre lustre rw 0 0\nshm /dev/shm tmpfs rw 0 0\n")
    assert [words in warning for warning in scratch_warning(Path(folder), mounts)] == [True] * bool(words)
