"""Retiring workers finish their work. tests/slow has the time limits themselves."""

import json

import pytest

from tests.lab import faults
from tests.lab.faults import nodes


@pytest.mark.slow
def test_a_retiring_worker_finishes_its_task_and_takes_no_other(alice):
    alice.submit(*nodes(2))
    starts, timeouts = alice.client("""
        import dask.config
        from distributed import get_worker
        def task(index):
            with open("starts", "a") as file:
                print(index, get_worker().name, file=file)
            while not os.path.exists("gate"):
                time.sleep(0.05)
            return index
        os.environ["PATH"] = "/nowhere"  # With no Slurm to ask, as in a container, nothing refuses 60 nodes.
        results, cluster = client.map(task, range(8)), ibstack.Cluster.attach()
        while not os.path.exists("starts") or len(open("starts").readlines()) < 2:
            time.sleep(0.05)
        cluster.scale(1)
        time.sleep(3)
        copied = client.scatter(b"x" * 10**6, broadcast=True)
        open("gate", "w").close()
        assert client.gather(results) == list(range(8)) and len(copied.result()) == 10**6
        cluster.scale(60)
        cluster.scale(1)
        timeout = lambda: dask.config.get("distributed.comm.timeouts.connect")
        answer([[line.split() for line in open("starts")], [client.run_on_scheduler(timeout), *set(client.run(timeout).values())]])
    """)
    assert sorted(int(index) for index, _ in starts) == list(range(8))
    assert len({name for _, name in starts[2:]}) == 1
    assert timeouts == ["31s", "31s"]
    config = json.loads((faults.run_directory(alice) / "dask.yaml").read_text())
    assert config["distributed"]["comm"]["timeouts"]["connect"] == "31s"
