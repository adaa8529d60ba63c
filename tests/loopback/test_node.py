"""What the forked workers of a node share, touch and report. These tests only read, so they share one run."""

import os

import pytest

from tests.loopback.machine import running_machine

pytestmark = pytest.mark.xdist_group("one node")
CORES = sorted(os.sched_getaffinity(0))[:2]
WATCH = """
    import os, sys
    touched, setups = [], []

    def note(event, arguments):
        if event in ("open", "os.listdir", "os.scandir", "os.mkdir", "import"):
            touched.append(str(arguments[0]))

    def dask_setup(worker):
        setups.append(worker.name)

    sys.addaudithook(note)
"""


@pytest.fixture(scope="module")
def alice():
    with running_machine() as machine:
        alice = machine.session()
        alice.write("watch.py", WATCH)
        # The mock does not bind jobs, so the prologue does what task/affinity would.
        prologue = f"ulimit -Sl 64; taskset -pc {','.join(map(str, CORES))} $$"
        options = ["--workers", "2", "--preload", "watch.py", "--prologue", prologue]
        alice.run("bash", "-c", 'ulimit -Sl 64; exec "$@"', "-", "ibstack", "submit", "--wait", *options)
        yield alice


def test_a_forked_worker_touches_no_shared_file_and_reports_its_figures(alice):
    workers, figures = alice.client("""
        def task(_):
            import numpy, pandas, dask.array, dask.dataframe

        def facts():
            watch, local = sys.modules["watch"], ("/dev", "/proc", "/sys", os.environ["TMPDIR"])
            return [[p for p in watch.touched if not p.startswith(local)], len(watch.setups), os.getppid()]

        client.gather([client.submit(task, address, workers=[address]) for address in client.nthreads()])
        figures = lambda: [w["metrics"] for w in client.scheduler_info()["workers"].values()]
        time.sleep(4)
        before = figures()
        time.sleep(4)
        answer([list(client.run(facts).values()), [a["time"] > b["time"] and a["memory"] > 0 for a, b in zip(figures(), before)]])
    """)
    assert workers == [[[], 1, workers[0][2]]] * 2
    assert figures == [True] * 2


def test_workers_are_pinned_to_the_cores_of_the_jobs_mask(alice):
    if len(CORES) < 2:
        pytest.skip("this needs two cores")
    masks = alice.client("answer(sorted(map(list, client.run(os.sched_getaffinity, 0).values())))")
    assert masks == [[core] for core in CORES]


def test_a_low_limit_on_locked_memory_in_the_shell_is_raised_in_the_jobs(alice):
    limits = alice.client("""
        import resource
        limit = lambda: resource.getrlimit(resource.RLIMIT_MEMLOCK)
        answer([client.run_on_scheduler(limit), client.submit(limit).result()])
    """)
    assert [soft == hard != 2**16 for soft, hard in limits] == [True, True]


def test_a_run_on_lo_listens_nowhere_else(alice):
    sockets = [found for process in alice.lab.processes() for found in process.net_connections()]
    assert {found.laddr.ip for found in sockets if found.status == "LISTEN"} == {"127.0.0.1"}


def test_the_scheduler_keeps_no_argument_of_a_forgotten_task(alice):
    kept = alice.client("""
        import gc
        from fractions import Fraction

        def count():
            gc.collect()
            return sum(isinstance(part, Fraction) and part.denominator == 7919 for part in gc.get_objects())

        futures = client.map(float, [Fraction(n, 7919) for n in range(1, 21)])
        client.gather(futures)
        before = client.run_on_scheduler(count)
        client.cancel(futures)
        client.gather(client.map(abs, range(20)))
        answer([before, client.run_on_scheduler(count)])
    """)
    assert kept == [20, 0]
