"""A detached run that starts again, with Slurm's own dependencies and time limit."""

import pytest

from tests.loopback.test_retries import outlast_faults


@pytest.mark.slow
def test_a_sweep_outlasts_two_killed_schedulers_and_the_workers_time_limit(alice):
    outlast_faults(alice, lambda: None, "--detach", "--time=1m", "--set=scheduler.time=10m")
