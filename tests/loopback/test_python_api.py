"""ibstack.Cluster on the login node."""

import sys

from tests.lab.accounts import TOOLS


def test_a_cluster_from_submitting_to_the_end_of_its_block(alice, lab):
    alice.write("ibstack.yaml", f"python_env: {sys.prefix}")
    facts = alice.program(
        TOOLS / "host/bin/python",  # It has no Dask.
        """
        import json, ibstack
        facts = {}
        try:
            with ibstack.Cluster(name="api", workers=2, workers_per_node=2, slurm={"partition": "batch"}) as cluster:
                facts["ready"] = cluster.wait(timeout="2m").workers
                with ibstack.Cluster.attach("api") as attached:
                    attached.scale(3)
                facts["grown"] = cluster.wait(timeout=120).workers
                facts["shown"] = [repr(cluster), "<td>3 of 3</td>" in cluster._repr_html_()]
                try:
                    cluster.connect()
                except ibstack.IbstackError as error:
                    facts["no dask"] = str(error)
                raise ZeroDivisionError
        except ZeroDivisionError:
            facts["after"] = cluster.status().state
        print(json.dumps(facts))
        """,
    )
    assert "dask is not installed" in facts.pop("no dask")
    shown = ["<ibstack.Cluster api: running, 3 of 3 workers>", True]
    assert facts == {"ready": 2, "grown": 3, "shown": shown, "after": "stopped"}
    assert lab.jobs() == []


def test_a_command_with_no_run_calls_slurm_through_the_relay(alice, lab):
    """A kernel does the same, since its image has no Slurm."""
    code = """
        import os, ibstack
        os.environ["PATH"] = "/nowhere"
        held = ibstack.Cluster(scheduler={"options": ["--hold"]})
        print(held.status().reason)
        held.stop()
    """
    result = alice.ibstack("exec", "--no-run", "--", "python", alice.write("held.py", code))
    assert "you have put it on hold" in result.stdout
    assert lab.jobs() == []
