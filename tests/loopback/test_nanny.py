"""All that users do to Dask's nanny works on the agent that has replaced it."""

from contextlib import suppress

import psutil
import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left, nodes

HELPER = """
    import os
    def version(): return {}
    def dask_teardown(worker): open(f"torn-down-{{os.getpid()}}", "w").close()
"""


def workers_by_fork_server(session):
    parents = {}
    for process in session.lab.processes("ibstack.runtime.agent"):
        with suppress(psutil.NoSuchProcess):
            parents[process.pid] = process.ppid()

    def children(parent):
        return [pid for pid in parents if parents[pid] == parent]

    agents = faults.runtimes(session, "agent")
    return sorted([len(children(server)) for server in children(agent.pid)] for agent in agents)


@pytest.mark.slow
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
    # The process that tried the broken file takes a moment to end.
    eventually(lambda: workers_by_fork_server(alice) == [[2], [2]])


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


@pytest.mark.slow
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


def test_restart_and_nanny_plugins_work_without_nannies(alice):
    alice.write("uploaded/shipped.py", "VALUE = 7")
    alice.submit("--workers", "2")
    assert alice.client("""
        from distributed import Environ, UploadDirectory
        before = set(client.run(os.getpid).values())
        client.restart()
        after = set(client.run(os.getpid).values())
        client.register_plugin(UploadDirectory("uploaded", update_path=True, restart_workers=True))
        client.register_plugin(Environ({"SHIPPED": "yes"}))
        time.sleep(1)
        client.wait_for_workers(2)
        seen = client.run(lambda: [__import__("shipped").VALUE, os.environ["SHIPPED"]])
        answer([len(after), len(before & after), *seen.values()])
    """) == [2, 0, [7, "yes"], [7, "yes"]]
