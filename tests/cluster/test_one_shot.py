"""`ibstack run --detach` on a closed network. tests/loopback has the rest of `ibstack run`."""

from contextlib import contextmanager

import pytest

from tests.lab.cluster import eventually

pytestmark = pytest.mark.slow


@contextmanager
def compute_network_closed(lab):
    """To the lab's login node. Slurm's own traffic is on eth0."""
    lab.root.run("ip", "route", "add", "prohibit", "198.19.0.0/25")
    try:
        yield
    finally:
        lab.root.run("ip", "route", "del", "prohibit", "198.19.0.0/25")


def test_detached_clients_work_where_the_login_node_cannot_reach_the_scheduler(alice, lab):
    alice.write(
        "part.py",
        """
        import os, sys, time
        from distributed import Client
        index, count = os.environ["IBSTACK_CLIENT_INDEX"], os.environ["IBSTACK_CLIENT_COUNT"]
        print("client", index, "of", count, Client().submit(str.upper, sys.argv[1]).result())
        while not os.path.exists("finish"):
            time.sleep(0.2)
        """,
    )
    with compute_network_closed(lab):
        alice.ibstack("run", "--detach", "--clients", "2", "--workers", "2", "part.py", "a b")
        eventually(lambda: alice.status()["clients"] == 2, 120)
        refused = alice.ibstack("exec", "true", check=False)
        assert (refused.returncode, "ibstack run --detach" in refused.stderr) == (1, True)
        alice.write("finish", "")
        lab.wait_until_empty(90)
    logs = alice.ibstack("logs", "--role", "clients").stdout
    assert "client 0 of 2 A B" in logs
    assert "client 1 of 2 A B" in logs
    assert (alice.status()["state"], alice.status()["reason"]) == ("stopped", "its 2 clients finished")
