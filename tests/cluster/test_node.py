"""What the forked workers of a node share, touch and report."""

import os

import pytest


def test_a_forked_worker_touches_no_shared_file_and_reports_its_figures(alice):
    alice.write(
        "watch.py",
        """
        import os, sys
        agent, touched, setups = os.getpid(), [], []

        def note(event, arguments):
            if event in ("open", "os.listdir", "os.scandir", "os.mkdir", "import") and os.getpid() != agent:
                touched.append(str(arguments[0]))

        def dask_setup(worker):
            setups.append(worker.name)

        sys.addaudithook(note)
        """,
    )
    alice.submit("--workers", "3", "--preload", "watch.py", "--preload", "tomllib")
    workers, figures = alice.client("""
        def task(_):
            import numpy, pandas, dask.array, dask.dataframe, tomllib

        def facts():
            watch, local = sys.modules["watch"], ("/dev", "/proc", "/sys", os.environ["TMPDIR"])
            return [[p for p in watch.touched if not p.startswith(local)], len(watch.setups), watch.agent]

        client.gather([client.submit(task, address, workers=[address]) for address in client.nthreads()])
        figures = lambda: [w["metrics"] for w in client.scheduler_info()["workers"].values()]
        time.sleep(4)
        before = figures()
        time.sleep(4)
        answer([list(client.run(facts).values()), [a["time"] > b["time"] and a["memory"] > 0 for a, b in zip(figures(), before)]])
    """)
    assert workers == [[[], 1, workers[0][2]]] * 3
    assert figures == [True] * 3


def test_workers_are_pinned_to_the_cores_of_the_jobs_mask(alice):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("this needs two cores")
    # The lab's Slurm does not bind jobs, so the prologue does what task/affinity would.
    alice.submit("--workers", "2", "--prologue", f"taskset -pc {cores[0]},{cores[1]} $$")
    masks = alice.client("answer(sorted(map(list, client.run(os.sched_getaffinity, 0).values())))")
    assert masks == [[core] for core in cores]
