"""What UCX keeps of a process's memory on a real verbs device, and who else may read it."""

import json
from pathlib import Path

import pytest

from tests.lab.guest import GUEST_MARKS

pytestmark = GUEST_MARKS
BARE_UCX = Path(__file__).with_name("bare_ucx.py").read_text()
YAMA = "/proc/sys/kernel/yama/ptrace_scope"
CASES = ("pinned", "pinned_with_cache", "pinned_by_a_failed_send", "mapped_for_reading", "before_and_after_scale")


@pytest.fixture(scope="module")
def seen(booted_guest):
    """By case, what the sender and the receiver saw."""
    booted_guest.as_root(f"echo 1 >{YAMA}")
    try:
        return json.loads(booted_guest.python("-c", BARE_UCX, *CASES, "readers").stdout)
    finally:
        booted_guest.as_root(f"echo 0 >{YAMA}")


def test_a_buffer_is_registered_only_while_it_travels(seen):
    assert seen["pinned"] == [[16, 0, 0], [0, 0, 0]]
    assert seen["pinned_by_a_failed_send"][0] == [16, True, 0]


def test_with_the_cache_on_freed_memory_is_let_go(seen):
    for _, once_moved, once_freed in seen["pinned_with_cache"]:
        assert once_moved >= 15 and once_freed <= 0


def test_a_file_that_is_mapped_for_reading_can_be_sent(seen):
    assert seen["mapped_for_reading"] == [["done", True]] * 2


def test_workers_from_before_and_after_scale_take_the_same_transport(seen):
    assert seen["before_and_after_scale"] == [["rc_verbs"]] * 2


def test_under_yama_a_worker_is_read_by_its_siblings_and_by_no_other_process_of_the_account(seen):
    assert seen["readers"] == [[True, False]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("case", ["unpaired_endpoints", "unpaired_endpoints_with_cache"])
def test_an_endpoint_that_the_peer_lacks_or_has_closed_crashes_neither_end(booted_guest, case):
    result = booted_guest.python("-c", BARE_UCX, case)
    assert json.loads(result.stdout) == {case: ["lived", "lived"]}, result.stderr
