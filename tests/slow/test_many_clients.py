"""Clients come and go, far more of them than the scheduler may open files."""

import pytest

from tests.lab import accounts
from tests.lab.cluster import running_cluster

pytestmark = pytest.mark.heavy
VISITS = """
    import psutil
    from distributed import Client
    for _ in range(3000):
        Client(client.scheduler.address, security=client.security, set_as_default=False).close()
    answer([client.submit(abs, -1).result(), client.run_on_scheduler(lambda: psutil.Process().num_fds()) < 200])
"""


@pytest.mark.parametrize("protocol", ["tls-ucx", "tls", "tcp", "ucx"])
def test_the_scheduler_outlives_3000_clients_with_1024_files(image, protocol):
    accounts.require("slurmctld")
    with running_cluster(image) as lab:
        alice = lab.session()
        alice.submit("--protocol", protocol, "--prologue", "ulimit -n 1024")
        assert alice.client(VISITS, timeout=800) == [1, True]
