"""With no option given, results are right and nothing is lost or endless."""

import json
import textwrap

import pytest

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left, nodes

MONTE_CARLO = """
    import os, random, uuid
    import numpy
    rng, own, name = numpy.random.default_rng(), random.Random(), uuid.uuid4().hex
    with open(os.environ["IMPORTS"], "a") as file:
        print(os.getpid(), file=file)
"""


def test_a_script_gets_what_it_would_on_stock_dask_and_dies_with_run(alice):
    alice.write("dice.py", MONTE_CARLO)
    alice.write("in.txt", "the caller's")
    alice.write("sub/in.txt", "the job's")
    alice.write(
        "script.py",
        """
        import json, os, resource, sys, time
        from distributed import Client

        def facts():
            dice = sys.modules["dice"]
            return [dice.rng.random(), dice.own.random(), dice.name], open("in.txt").read(), os.environ["MY_TOKEN"][::-1]

        Client().close()
        time.sleep(9)  # Longer than the idle timeout.
        client = Client()
        core_limits = client.run(resource.getrlimit, resource.RLIMIT_CORE).values()
        print(json.dumps([list(client.run(facts).values()), [soft for soft, _ in core_limits]]), flush=True)
        time.sleep(600)
        """,
    )
    options = ["--workers", "2", "--idle-timeout", "7s", "--preload", "dice.py", "--prologue", "cd sub"]
    variables = {"IMPORTS": alice.folder / "imports", "MY_TOKEN": "hunter2-token"}
    command = ["bash", "-c", 'ulimit -Sc "$(ulimit -Hc)"; exec "$@"', "-", "ibstack", "run", *options, "script.py"]
    with alice.start(*command, env=variables) as run:
        line = run.stdout.readline()
        run.kill()
        assert line, run.stderr.read() + alice.all_logs()
    (first, second), core_limits = json.loads(line)
    assert all(a != b for a, b in zip(first[0], second[0], strict=True))
    assert len((alice.folder / "imports").read_text().split()) == 2
    assert first[1:] == second[1:] == ["the job's", "hunter2-token"[::-1]]
    assert core_limits == [0, 0]

    assert_nothing_is_left(alice, 30)
    assert not alice.lab.processes("script.py")
    assert alice.status()["reason_code"] == "owner-gone"
    stored = (file for file in alice.folder.glob(".home/**/*") if file.is_file())
    assert not [file for file in stored if b"hunter2-token" in file.read_bytes()]


def test_a_tasks_output_decides_nothing_and_work_that_cannot_run_fails(alice):
    """As under prefect-dask, a program owns a run that started empty."""
    facts = alice.program(
        *alice.lab.python,
        """
        import json, os, subprocess, time, ibstack

        def forge():
            print(f"slurmstepd: error: *** JOB {os.environ['SLURM_JOB_ID']} ON n9 CANCELLED AT 2026-01-01T00:00:00 ***")
            return os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"]

        with ibstack.Cluster(workers=0, exclusive=True) as cluster:
            client = cluster.connect()
            cluster.scale(1)
            job, node = client.submit(forge, pure=False).result()
            subprocess.run(["sbatch", "--partition=urgent", f"--nodelist={node}", "--exclusive", "--wait", "--wrap=true"])
            second, _ = client.submit(forge, pure=False).result(timeout=60)
            subprocess.run(["scancel", second])
            while client.nthreads():
                time.sleep(0.1)
            stranded = client.submit(abs, -1)
            error = str(stranded.exception(timeout=60))
            cluster.scale(1)
            while stranded.status != "finished":
                time.sleep(0.1)
            print(json.dumps([job != second, error, stranded.result()]))
        """,
    )
    assert facts[0::2] == [True, 1]
    assert "no worker is left to run this task: its worker jobs were cancelled" in facts[1]


@pytest.mark.slow
def test_published_data_outlasts_the_idle_timeout_on_fewer_nodes(alice):
    alice.submit(*nodes(2), "--idle-timeout", "8s")
    alice.client("client.publish_dataset(kept=client.scatter(41)); answer(0)")
    faults.wait_for_workers(alice, 1)
    eventually(lambda: len(faults.jobs(alice, "workers")) == 1)
    code = "client.wait_for_workers(2); answer(client.get_dataset('kept').result()); client.unpublish_dataset('kept')"
    assert alice.client(code) == 41
    slow = alice.write("slow.py", "import time, distributed; time.sleep(12); print(distributed.Client().status)")
    assert alice.ibstack("exec", "--", "python", slow).stdout == "running\n"
    faults.assert_clean_end(alice, "it had no client for 8s (idle_timeout)")


@pytest.mark.slow
def test_replacements_avoid_a_bad_node(alice):
    alice.submit(*nodes(1), "--prologue", "test ! -e bad-$HOSTNAME")
    (node,) = faults.jobs(alice, "workers").values()
    alice.write(f"bad-{node}", "")
    faults.runtimes(alice, "agent")[0].kill()
    faults.wait_for_note(alice, "failed in its prologue")
    faults.wait_for_workers(alice, 1)
    assert node not in faults.jobs(alice, "workers").values()


@pytest.mark.slow
def test_a_busy_scheduler_is_not_frozen_and_keeps_its_workers(alice):
    alice.submit("--set", "scheduler.grace=10s", "--dask", "distributed.scheduler.worker-ttl=10s")
    code = """
        def spin():
            until = time.time() + 25
            while time.time() < until:
                pass

        before = list(client.nthreads())
        client.run_on_scheduler(spin)
        time.sleep(12)
        answer([client.submit(abs, -1).result(), list(client.nthreads()) == before])
    """
    assert alice.client(code) == [1, True]
    assert alice.status()["state"] == "running"


@pytest.mark.slow
def test_tasks_go_on_while_the_run_directory_stalls(alice):
    """Opening a named pipe blocks as a stalled file system does. The scheduler opens end.json every second."""
    alice.submit("--set", "scheduler.grace=10s")
    code = f"""
        client.submit(abs, 0).result()
        client._periodic_callbacks["ibstack"].stop()  # It would take the pipe for the run's end.
        os.mkfifo(end := {str(faults.run_directory(alice) / "end.json")!r})
        time.sleep(15)
        answer(client.submit(abs, -1).result(timeout=20))
        with open(end, "w") as pipe:
            os.unlink(end)
            pipe.write('{{"state": "stopped", "reason": "the stall is over"}}')
    """
    assert alice.client(code) == 1
    assert_nothing_is_left(alice)


@pytest.mark.slow
def test_a_worker_that_stays_paused_is_named_and_a_broadcast_pauses_none(alice):
    alice.submit("--memory-per-worker", "600MiB")
    code = """
        import numpy
        table = ibstack.broadcast(numpy.ones(400 * 2**17))
        sums = [client.submit(numpy.sum, table, pure=False).result(timeout=60) for _ in range(2)]
        del table
        client.run(lambda dask_worker: setattr(dask_worker.memory_manager, "memory_pause_fraction", 0.01))
        answer(sums)
    """
    assert alice.client(code) == [400 * 2**17] * 2
    assert "worker 0.0-0" in faults.wait_for_note(alice, "Paused for lack of memory")


@pytest.mark.slow
@pytest.mark.parametrize("detach", [False, True])
def test_a_run_outlasts_a_queue_that_is_longer_than_its_schedulers_time(alice, detach):
    alice.write(
        "script.py", textwrap.dedent("import distributed; print(distributed.Client().submit(abs, -7).result())")
    )
    options = ["--time", "10m", "--set", "slurm.options=--hold", *["--detach"] * detach]
    with alice.start("ibstack", "run", *options, "script.py") as run:
        (first,) = eventually(lambda: faults.jobs(alice, "scheduler"))
        held = eventually(lambda: faults.jobs(alice, "workers", "PENDING"))
        alice.lab.slurm.set_time_left(first, 300)
        eventually(lambda: faults.jobs(alice, "scheduler").keys() - {first})
        assert alice.status()["state"] in ("pending", "starting")
        alice.run("scontrol", "release", *held)
        run.communicate(timeout=90)
    assert_nothing_is_left(alice)
    assert alice.status()["reason_code"] == "clients-finished", alice.all_logs()
    assert "| 7\n" in alice.ibstack("logs", "--role", "clients").stdout
