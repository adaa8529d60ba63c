"""Nanny plugins and settings, in an image that pip cannot write to. tests/loopback has the rest of the nanny's work."""

import zipfile

import pytest

from tests.lab.faults import assert_nothing_is_left, nodes

pytestmark = pytest.mark.slow

NANNY_PRELOAD = """
    def dask_setup(nanny): nanny.env["FROM_PRELOAD"] = "yes"
    def dask_teardown(nanny): open(f"nanny-gone-{nanny.name}", "w").close()
"""


def write_wheel(path):
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("novelty.py", "")
        wheel.writestr("novelty-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: novelty\nVersion: 1\n")
        wheel.writestr("novelty-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("novelty-1.dist-info/RECORD", "")


def test_plugins_and_nanny_settings_reach_workers_before_their_imports_and_later_nodes_too(alice):
    write_wheel(alice.folder / "novelty-1-py3-none-any.whl")
    alice.write("for_nanny.py", NANNY_PRELOAD)
    alice.write(
        "ibstack.yaml",
        """
        dask:
          logging: {distributed.worker: debug}
          distributed.worker.profile.enabled: true
          distributed.nanny:
            environ: {PLAIN: a}
            pre-spawn-environ: {OMP_NUM_THREADS: 3, MKL_NUM_THREADS: null}
            preload: [for_nanny.py]
        """,
    )
    alice.submit(*nodes(1, 2))
    facts, samples = alice.client("""
        from distributed import Environ, PipInstall
        client.register_plugin(PipInstall(["novelty"], ["--no-index", "--find-links=."], restart_workers=True))
        client.register_plugin(Environ({"PYTHONHASHSEED": 0}))
        ibstack.Cluster.attach().scale(3)
        client.wait_for_workers(3)
        def facts():
            import novelty
            names = ("PLAIN", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "FROM_PRELOAD")
            return [*map(os.getenv, names), sys.flags.hash_randomization, novelty.__file__.startswith(os.environ["TMPDIR"])]
        client.gather(client.map(time.sleep, [1, 1.1]))
        answer([list(client.run(facts).values()), client.profile()["count"]])
    """)
    assert facts == [["a", "3", None, "yes", 0, True]] * 3
    assert samples > 0
    assert "distributed.worker - DEBUG - Heartbeat" in alice.ibstack("logs", "--role", "workers").stdout
    alice.ibstack("stop")
    assert_nothing_is_left(alice)
    assert len(list(alice.folder.glob("nanny-gone-*"))) == 2
