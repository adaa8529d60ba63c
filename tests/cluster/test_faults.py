"""Faults whose signs come from Slurm itself. They run in both tiers, which shows that the mock gives the same signs."""

import pytest

from tests.loopback import test_scheduler_faults as scheduler_faults
from tests.loopback import test_worker_faults as worker_faults


@pytest.mark.slow
def test_lost_nodes_are_replaced_until_too_many_fail_in_a_row(alice, lab):
    worker_faults.test_lost_nodes_are_replaced_until_too_many_fail_in_a_row(alice, lab)


def test_preempted_scheduler_is_a_failure(alice):
    scheduler_faults.test_preempted_scheduler_is_a_failure(alice)


@pytest.mark.slow
def test_first_task_cancels_all_when_the_scheduler_is_cancelled_while_pending(alice):
    scheduler_faults.test_first_task_cancels_all_when_the_scheduler_is_cancelled_while_pending(alice)
