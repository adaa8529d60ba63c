"""Clusters that a Python program owns. tests/cluster has the usual program of dask-jobqueue."""

import os
import signal
import sys

import pytest

from tests.lab.cluster import eventually

PRELUDE = """
        import json, os, subprocess, sys, time, warnings
        from distributed import Client
        from ibstack import SLURMCluster

        def queue(columns):
            return subprocess.check_output(["squeue", "-h", "-r", "--me", "-o", columns], text=True).splitlines()

        def until(probe):
            deadline = time.time() + 90
            while not probe():
                assert time.time() < deadline
                time.sleep(0.2)
"""


@pytest.mark.slow
def test_the_run_ends_when_its_owner_is_killed(alice, lab):
    code = """
        cluster = SLURMCluster(cores=128, processes=1, memory="1GB", scheduler_options={"dashboard_address": None})
        cluster.scale(jobs=6)
        cluster.wait_for_workers(1)
        if os.fork():
            print(os.getpid(), flush=True)
        time.sleep(600)
    """
    owner = alice.start(sys.executable, alice.write("owner.py", PRELUDE + code))
    pid = owner.stdout.readline().strip()
    assert "PENDING" in lab.jobs("%T"), owner.stderr.read()
    alice.run("kill", "-9", pid)
    lab.wait_until_empty(90)
    assert alice.status()["reason_code"] == "owner-gone"
    os.killpg(owner.pid, signal.SIGKILL)  # its child
    eventually(lambda: not lab.processes(str(alice.folder / ".home")))


def test_ibstacks_own_cluster_serves_a_client_and_adapts(alice, lab):
    code = """
        import ibstack
        cluster = ibstack.Cluster(workers=0, workers_per_node=2, dashboard="127.0.0.1:0", dashboard_secret=True)
        client = Client(cluster)
        facts = [cluster.status().expected_workers]
        cluster.adapt(0, 2)
        facts += [client.submit(abs, -4).result(120), client.dashboard_link == cluster.dashboard_link]
        with Client(cluster.scheduler_address) as second:
            facts += [second.submit(abs, -6).result(), "<table" in client._repr_html_()]
        client.shutdown()
        print(json.dumps([*facts, cluster.status().state, cluster.close(), queue("%j")]))
    """
    assert alice.program(sys.executable, PRELUDE + code) == [0, 4, True, 6, True, "stopped", None, []]
