"""The soak's faults. Each drives one run in the lab, and says what its client and its status must show."""

import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.lab import faults
from tests.lab.accounts import BOB
from tests.lab.cluster import Session, eventually


class WrongResult(Exception):
    """A client got a wrong answer, or none where the run should have survived."""


@dataclass
class Trial:
    session: Session
    dice: random.Random
    disk: Path

    def options(self, *more: str) -> list[str]:
        shape = faults.nodes(2, self.dice.randint(1, 3))
        width = self.dice.choice(["1", "1", "2"])
        protocol = self.dice.choice(["tls-ucx", "tls-ucx", "tls", "tcp"])
        return [*shape, "--nodes-per-job", width, "--protocol", protocol, *more]

    def start(self, *more: str) -> faults.Computation:
        self.session.submit(*self.options(*more))
        computation = faults.Computation(self.session, self.dice.randint(10, 200))
        time.sleep(self.dice.uniform(0, 2))
        return computation

    def worker_node(self) -> str:
        return str(self.dice.choice(sorted(node["host"] for node in faults.read_state(self.session)["nodes"])))

    def answers(self, expected: object, code: str) -> None:
        if (result := self.session.client(code, timeout=300)) != expected:
            raise WrongResult(f"{result} in place of {expected}")

    def survives(self, computation: faults.Computation) -> None:
        if (result := computation.finish()) != computation.expected:
            raise WrongResult(f"{result} in place of {computation.expected}: {computation.errors[-500:]}")
        self.session.ibstack("stop")
        self.ends("stopped")

    def ends(self, state: str | None, computation: faults.Computation | None = None) -> None:
        """The run must give its jobs back before any ibstack command could do so for it."""
        faults.assert_nothing_is_left(self.session, 90)
        if computation and (result := computation.finish()) not in (None, computation.expected):
            raise WrongResult(f"{result} in place of {computation.expected}")
        runs = self.session.status("--all")
        assert [run["state"] for run in runs if run["reason"]] == [state] * bool(state), runs


FAULTS: dict[str, Callable[[Trial], None]] = {}


def fault(cause: Callable[[Trial], None]) -> Callable[[Trial], None]:
    FAULTS[cause.__name__.replace("_", " ")] = cause
    return cause


@fault
def scheduler_killed(trial: Trial) -> None:
    computation = trial.start()
    (scheduler,) = faults.runtimes(trial.session, "scheduler")
    trial.dice.choice([scheduler, faults.job_script(scheduler)]).kill()
    trial.ends("failed", computation)


@fault
def scheduler_frozen(trial: Trial) -> None:
    computation = trial.start("--set", "scheduler.grace=15s")
    faults.runtimes(trial.session, "scheduler")[0].send_signal(signal.SIGSTOP)
    trial.ends("failed", computation)


@fault
def scheduler_cancelled_while_pending(trial: Trial) -> None:
    trial.session.ibstack("submit", *trial.options("--set", "scheduler.options=--hold"))
    trial.session.run("scancel", *faults.jobs(trial.session, "scheduler", "PENDING"))
    trial.ends("failed")


@fault
def crash_at_start(trial: Trial) -> None:
    mistake = trial.dice.choice(["interface: {workers: ib7}", "prologue: ls /absent", "preload: [absent]"])
    trial.session.write("ibstack.yaml", mistake)
    result = trial.session.ibstack("submit", "--wait", *trial.options(), check=False)
    assert result.returncode == 1, result.stderr
    trial.ends("failed")


@fault
def sbatch_fails_halfway(trial: Trial) -> None:
    result = trial.session.ibstack("submit", *trial.options("--set", "slurm.options=--licenses=absent"), check=False)
    assert "nothing was left queued" in result.stderr, result.stderr
    trial.ends(None)


@fault
def stop_while_starting(trial: Trial) -> None:
    trial.session.ibstack("submit", *trial.options())
    time.sleep(trial.dice.uniform(0, 4))
    trial.session.ibstack("stop")
    trial.ends("stopped")


@fault
def logout_while_pending(trial: Trial) -> None:
    other = faults.occupy(trial.session, 4)
    with trial.session.start("ibstack", "submit", "--wait", *trial.options()) as waiting:
        waiting.stdout.readline()
        os.killpg(waiting.pid, signal.SIGHUP)
    trial.session.run("scancel", other)
    trial.survives(faults.Computation(trial.session))


@fault
def worker_killed(trial: Trial) -> None:
    computation = trial.start()
    trial.dice.choice(faults.workers(trial.session)).kill()
    trial.survives(computation)


@fault
def agent_killed(trial: Trial) -> None:
    computation = trial.start()
    trial.dice.choice(faults.runtimes(trial.session, "agent")).kill()
    faults.wait_for_note(trial.session, "replacing it")
    trial.survives(computation)


@fault
def node_lost(trial: Trial) -> None:
    computation = trial.start()
    with faults.node_down(trial.session.lab, trial.worker_node()):
        faults.wait_for_note(trial.session, "replacing it")
    trial.survives(computation)


@fault
def node_preempted(trial: Trial) -> None:
    computation = trial.start()
    faults.preempt(trial.session, trial.worker_node())
    faults.wait_for_note(trial.session, "replacing it")
    trial.survives(computation)


@fault
def time_limit_with_renew(trial: Trial) -> None:
    computation = trial.start("--time", "1m", "--renew")
    first = faults.jobs(trial.session, "workers").keys()
    eventually(lambda: not first & faults.jobs(trial.session, "workers").keys(), 120)
    trial.survives(computation)


@fault
def scaled_while_busy(trial: Trial) -> None:
    computation = trial.start()
    three_nodes = faults.read_state(trial.session)["workers"] * 3 // 2
    for _ in range(3):
        trial.session.ibstack("scale", trial.dice.randint(1, three_nodes))
        time.sleep(trial.dice.uniform(0, 3))
    trial.survives(computation)


@fault
def plain_scancel(trial: Trial) -> None:
    computation = trial.start()
    trial.session.run("scancel", *faults.jobs(trial.session, trial.dice.choice(["scheduler", "workers"])))
    trial.ends("stopped", computation)


@fault
def client_shutdown(trial: Trial) -> None:
    computation = trial.start()
    trial.session.client("client.shutdown(); answer(0)")
    trial.ends("stopped", computation)


@fault
def client_killed(trial: Trial) -> None:
    computation = trial.start("--idle-timeout", "30s")
    os.killpg(computation.process.pid, signal.SIGKILL)
    computation.gate.touch()
    trial.ends("stopped", computation)


@fault
def controller_down(trial: Trial) -> None:
    computation = trial.start()
    with faults.controller_down(trial.session.lab):
        trial.dice.choice(faults.runtimes(trial.session, "agent")).kill()
        time.sleep(trial.dice.uniform(3, 15))
    trial.survives(computation)


@fault
def disk_full(trial: Trial) -> None:
    computation = trial.start("--set", f"runs_dir={trial.disk}/{trial.session.folder.name}")
    with faults.disk_full(trial.disk):
        trial.dice.choice(faults.workers(trial.session)).kill()
        trial.survives(computation)


@fault
def file_emptied(trial: Trial) -> None:
    computation = trial.start()
    name = trial.dice.choice(["state.json", "jobs.json", "scheduler.json"])
    (faults.run_directory(trial.session) / name).write_text("")
    assert trial.session.status()["state"] in ("starting", "running")
    trial.survives(computation)


@fault
def neighbour_on_the_node(trial: Trial) -> None:
    together = ["--set", "scheduler.options=-wn1", "--set", "scheduler.port=8786"]
    neighbour = trial.session.lab.session(BOB)
    neighbour.submit(*together, "--set", "slurm.options=-wn1")
    computation = trial.start(*together)
    neighbour.ibstack("stop")
    trial.survives(computation)


@fault
def node_frozen(trial: Trial) -> None:
    computation = trial.start()
    faults.signal_job(trial.dice.choice(faults.runtimes(trial.session, "agent")), signal.SIGSTOP)
    faults.wait_for_note(trial.session, "replacing it", 120)
    trial.survives(computation)


@fault
def restart_after_an_edit(trial: Trial) -> None:
    trial.session.write("helper.py", "VERSION = 1", 0o666)
    trial.session.submit(*trial.options("--preload", "helper.py"))
    trial.session.write("helper.py", "VERSION = 22")
    trial.answers(
        [22], "client.restart(); answer(list(set(client.run(lambda: sys.modules['helper'].VERSION).values())))"
    )
    trial.survives(faults.Computation(trial.session))


@fault
def workers_restarted_while_busy(trial: Trial) -> None:
    computation = trial.start()
    trial.answers(["OK"], "answer(list(client.restart_workers(list(client.nthreads())[:1]).values()))")
    trial.survives(computation)


@fault
def task_holds_the_gil(trial: Trial) -> None:
    limits = ["--dask", "distributed.scheduler.worker-ttl=10s", "--dask", "distributed.scheduler.allowed-failures=1"]
    trial.session.submit(*trial.options(*limits))
    code = "import ctypes; answer(type(client.submit(lambda: ctypes.PyDLL(None).sleep(600)).exception()).__name__)"
    trial.answers("KilledWorker", code)
    trial.survives(faults.Computation(trial.session))


@fault
def task_too_long(trial: Trial) -> None:
    trial.session.submit(*trial.options("--time", "1m", "--renew"))
    trial.answers(True, "answer('does not fit a worker job' in str(client.submit(time.sleep, 600).exception()))")
    trial.survives(faults.Computation(trial.session))


@fault
def death_in_a_broadcast(trial: Trial) -> None:
    trial.session.submit(*trial.options())
    code = """
        import zlib
        data = os.urandom(2**24)
        holder, *others = client.nthreads()
        client.run(lambda dask_worker: dask_worker.handlers.update(gather=lambda who_has: os._exit(9)), workers=others)
        future = client.scatter(data, workers=[holder])
        client.replicate(future)
        ibstack.Cluster.attach().scale(1)
        while len(client.nthreads()) > 1:
            time.sleep(0.2)
        answer(client.submit(zlib.crc32, future).result() == zlib.crc32(data))
    """
    trial.answers(True, code)
    trial.survives(faults.Computation(trial.session))


@fault
def tasks_leave_children(trial: Trial) -> None:
    trial.session.submit(*trial.options())
    code = """
        import subprocess
        statuses = client.run(subprocess.call, ["setsid", "--fork", "tail", "-F", os.getcwd() + "/x"])
        answer(not any(statuses.values()))
    """
    trial.answers(True, code)
    computation = faults.Computation(trial.session)
    trial.dice.choice(faults.workers(trial.session)).kill()
    trial.survives(computation)


@fault
def script_crashes(trial: Trial) -> None:
    script = trial.session.write("crash.py", "import distributed; distributed.Client().submit(divmod, 1, 0).result()")
    assert trial.session.ibstack("run", *trial.options(), script, check=False).returncode == 1
    trial.ends("failed")
    assert "ZeroDivisionError" in trial.session.ibstack("logs", "--role", "clients").stdout


@fault
def stop_during_a_slow_sbatch(trial: Trial) -> None:
    slow = trial.session.write("slow", '#!/bin/bash\ntouch began; sleep 5; exec sbatch "$@"', 0o755)
    with trial.session.start("ibstack", "submit", *trial.options("--set", f"slurm.submit_command={slow}")) as submit:
        eventually((trial.session.folder / "began").exists)
        time.sleep(trial.dice.uniform(0, 5))
        trial.session.ibstack("stop")
        assert "you stopped it" in submit.communicate(timeout=60)[1]
    trial.ends("stopped")
