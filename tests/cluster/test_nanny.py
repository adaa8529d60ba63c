"""All that users do to Dask's nanny works on the agent that has replaced it."""

import zipfile

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left, nodes

HELPER = """
    import os
    def version(): return {}
    def dask_teardown(worker): open(f"torn-down-{{os.getpid()}}", "w").close()
"""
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


def test_restarts_bring_new_code_and_run_teardowns(alice):
    alice.write("helper.py", HELPER.format(1)).chmod(0o666)
    alice.submit(*nodes(2, 2), "--preload", "helper.py")
    seen = alice.client("""
        import helper, importlib, pathlib
        def edit(text): pathlib.Path("helper.py").write_text(text)
        def versions(): return sorted(client.run(lambda: sys.modules["helper"].version()).values())
        seen, source = [client.submit(helper.version).result()], pathlib.Path("helper.py").read_text()
        edit(source.replace("return 1", "return 22") + "def added(): return 'new'")
        client.restart()
        importlib.reload(helper)
        seen += [versions(), client.submit(helper.added).result(), len(list(pathlib.Path().glob("torn-down-*")))]
        edit(source.replace("return 1", "return 333"))
        first = next(iter(client.nthreads()))
        seen += [list(client.restart_workers([first]).values()), versions()]
        edit("def broken(")
        try:
            client.restart()
        except RuntimeError as error:
            seen += ["cannot preload helper.py: SyntaxError" in str(error), versions()]
        answer(seen)
    """)
    assert seen == [1, [22] * 4, "new", 4, ["OK"], [22, 22, 22, 333], True, [22, 22, 22, 333]]
    assert faults.wait_for_workers(alice, 4)["notes"] == []
    servers = [[len(server.children()) for server in agent.children()] for agent in faults.runtimes(alice, "agent")]
    assert sorted(servers) == [[1, 1], [2]], [p.cmdline() for p in alice.lab.processes("agent")]


@pytest.mark.slow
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


@pytest.mark.slow
def test_lifetimes_count_as_nothing(alice):
    lifetime = [
        "--dask",
        "distributed.worker.lifetime.duration=1s",
        "--dask",
        "distributed.worker.lifetime.restart=true",
    ]
    alice.submit("--workers", "2", *lifetime)
    code = """
        seen = set()
        while len(seen) < 16:
            seen |= client.nthreads().keys()
            time.sleep(0.1)
        answer(ibstack.Cluster.attach().status().expected_workers)
    """
    assert alice.client(code) == 2
    status = alice.status()
    assert (status["state"], status["nodes"][0]["restarts"], status["notes"]) == ("running", 0, [])
    assert "restarting it" not in alice.ibstack("logs").stdout


def test_a_task_that_holds_the_gil_ends_in_an_error_and_nothing_that_a_task_starts_outlives_the_run(alice):
    limits = ["--dask", "distributed.scheduler.worker-ttl=5s", "--dask", "distributed.scheduler.allowed-failures=1"]
    alice.submit(*limits)
    error, warned = alice.client("""
        import ctypes, subprocess, traceback, warnings
        from distributed import KilledWorker
        try:
            client.submit(lambda: ctypes.PyDLL(None).sleep(600), key="hog").result()
        except KilledWorker as caught:
            error = "".join(traceback.format_exception_only(caught))
        client.submit(subprocess.call, ["setsid", "--fork", "tail", "-F", os.getcwd() + "/x"]).result()
        with warnings.catch_warnings(record=True) as warned:
            client.profile()
        answer([error, [str(warning.message) for warning in warned]])
    """)
    assert "'hog'" in error and "holds the GIL" in error
    assert "distributed.worker.profile.enabled=true" in warned[0]
    eventually(lambda: alice.lab.processes(f"tail -F {alice.folder}/x"))
    alice.ibstack("stop")
    assert_nothing_is_left(alice, 20)
