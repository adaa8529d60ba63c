"""Causes faults in the lab or on loopback, and looks for what a run has left behind. The tests and the soak share it."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.lab.cluster import eventually


def nodes(count, workers_each=1):
    """Options for that many worker jobs, each on a node of its own."""
    return "--workers", str(count * workers_each), "--workers-per-node", str(workers_each), "--exclusive"


def run_directory(session):
    (path,) = session.folder.glob(".home/runs/[!.]*")
    return path


def read_state(session):
    """Without an ibstack command, which would tidy up what the run itself should."""
    with suppress(FileNotFoundError):
        return json.loads((run_directory(session) / "state.json").read_text())
    return {}


def wait_for_workers(session, count, seconds=90):
    """Returns the scheduler's state once it has, and means to have, that many."""

    def settled():
        state = read_state(session)
        return state.get("workers") == state.get("expected") == count and state

    return eventually(settled, seconds)


def wait_for_note(session, text, seconds=90):
    return eventually(lambda: [note for note in read_state(session).get("notes", ()) if text in note], seconds)[0]


def jobs(session, role, state="RUNNING"):
    """The nodes of a role's jobs, by job id."""
    rows = (row.split("|") for row in session.lab.jobs("%i|%j|%T|%N"))
    return {job: node for job, name, now, node in rows if f".{role}." in name and now == state}


def runtimes(session, role):
    """The schedulers or agents, without what they have forked."""
    own = session.lab.processes(f"{session.folder}/.scratch/")
    found = [process for process in session.lab.processes(f" ibstack.runtime.{role} ") if process in own]
    pids = {process.pid for process in found}
    return [process for process in found if process.ppid() not in pids]


def workers(session):
    return [w for agent in runtimes(session, "agent") for server in agent.children() for w in server.children()]


def job_script(process):
    """In a job of several nodes, srun starts it by its own name."""
    return [up for up in process.parents() if re.search(r"slurm_script|\.sbatch .* on-node", " ".join(up.cmdline()))][
        -1
    ]


def signal_job(process, number):
    """Every process of the job that this one belongs to."""
    script = job_script(process)
    for member in [script, *script.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)


def interrupt(process):
    """Ctrl-C, for all that a session's command has in its process group but nsenter, which would not wait."""
    first = psutil.Process(process.pid)
    for member in [first, *first.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getpgid(member.pid) == process.pid and member.name() != "nsenter":
                member.send_signal(signal.SIGINT)


def occupy(session, count, *options):
    """Takes whole nodes with a job that is not ibstack's, and returns its id."""
    words = ["sbatch", "--parsable", f"--nodes={count}", "--exclusive", "--time=30", "--output=/dev/null", *options]
    job = session.run(*words, "--job-name=other", "--wrap=sleep 1800").stdout.strip()
    eventually(lambda: f"{job} RUNNING" in session.lab.jobs("%i %T"))
    return job


def preempt(session, node):
    words = ["sbatch", "--partition=urgent", f"--nodelist={node}", "--exclusive", "--time=1", "--output=/dev/null"]
    job = session.run(*words, "--parsable", "--job-name=other", "--wrap=true").stdout.strip()
    eventually(lambda: job not in session.lab.jobs("%i"))


@contextmanager
def node_down(lab, node):
    scripts = lab.processes(f"/spool/{node}/")
    lab.root.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    try:
        yield
        psutil.wait_procs(scripts, 10)  # Slurm kills outright what is still tidying up when the node returns.
    finally:
        lab.root.run("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
        ask = ["sinfo", "--noheader", f"--nodes={node}", "--format=%t"]
        eventually(lambda: {"idle", "mix", "alloc"}.intersection(lab.root.run(*ask).stdout.split()))


@contextmanager
def unplugged(lab, node):
    """Its ib0 drops everything. Slurm, on eth0, still reaches it."""
    lab.root.run("ip", "link", "set", f"ib0-{node}", "nomaster")
    try:
        yield
    finally:
        lab.root.run("ip", "link", "set", f"ib0-{node}", "master", "ib0")


@contextmanager
def controller_down(lab):
    def controllers():
        return [process for process in lab.processes("slurmctld") if process.name() == "slurmctld"]

    lab.root.run("scontrol", "shutdown", "slurmctld")
    eventually(lambda: not controllers())
    try:
        yield
    finally:
        lab.root.run("slurmctld")
        eventually(lambda: lab.root.run("sinfo", check=False).returncode == 0)


@contextmanager
def partition(lab, name, *settings):
    lab.root.run("scontrol", "create", f"PartitionName={name}", "Nodes=ALL", "MaxTime=120", *settings)
    try:
        yield
    finally:
        lab.clear()
        lab.root.run("scontrol", "delete", f"PartitionName={name}")


@contextmanager
def configured(lab, *lines):
    """With these lines added to slurm.conf."""

    def load(text):
        file.write_text(text)
        lab.root.run("scontrol", "reconfigure")
        eventually(lambda: lab.root.run("sinfo", "-h", "-t", "idle", check=False).stdout)

    file = lab.folder / "slurm.conf"
    before = file.read_text()
    load(before + "".join(f"{line}\n" for line in lines))
    try:
        yield
    finally:
        lab.clear()
        load(before)


@contextmanager
def limited(lab, kind, name, **limits):
    """Sets limits of a QOS or a user."""

    def change(values):
        lab.root.run("sacctmgr", "-i", "modify", kind, *name.split(), "set", *(f"{k}={v}" for k, v in values.items()))

    change(limits)
    try:
        yield
    finally:
        lab.clear()
        change({key: re.sub(r"[\d:]+[GM]?", "-1", str(value)) for key, value in limits.items()})


@contextmanager
def small_disk():
    """Only a lab that starts after this sees it."""
    folder = Path(tempfile.mkdtemp(prefix="ibstack-disk-", dir="/var/tmp"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m,mode=1777", "small", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def disk_full(folder):
    """Yields a function that takes whatever has become free since."""

    def fill():
        with suppress(OSError), open(folder / "filler", "ab", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass

    fill()
    try:
        yield fill
    finally:
        (folder / "filler").unlink()


def _run_before(session, program, command):
    """Puts a wrapper of the program on the session's PATH."""
    real = shutil.which(program, path=session.lab.variables["PATH"])
    folder = session.write(f"bin/{program}", f'#!/bin/bash\n{command}\nexec {real} "$@"\n', 0o755).parent
    session.variables["PATH"] = f"{folder}:{session.lab.variables['PATH']}"


def recorder(session, program):
    """Notes each call of a program. Returns a reader of their times, hosts and arguments."""
    calls = session.write(f"{program}.calls", "", 0o666)
    _run_before(session, program, f'echo "$(date +%s.%N) $HOSTNAME $*" >>{calls}')
    return lambda: [line.split(" ", 2) for line in calls.read_text().splitlines()]


@contextmanager
def gate(session, program):
    """Yields a path. While that file exists, calls of the program wait."""
    closed = session.folder / f"{program}.closed"
    _run_before(session, program, f"while [ -e {closed} ]; do sleep 0.1; done")
    try:
        yield closed
    finally:
        closed.unlink(missing_ok=True)


def leftovers(session):
    """Jobs of any run in the lab, and this session's processes and scratch folders."""
    found = [f"job {row}" for row in session.lab.jobs() if not row.startswith("other ")]
    for process in session.lab.processes(str(session.folder)):
        with suppress(psutil.NoSuchProcess):
            found.append(f"process {' '.join(process.cmdline())}")
    return found + [f"scratch {path}" for path in session.folder.glob(".scratch/*")]


def assert_nothing_is_left(session, seconds=60):
    """Without any ibstack command."""
    with suppress(AssertionError):
        eventually(lambda: not leftovers(session), seconds)
    assert not leftovers(session), f"{leftovers(session)}{session.all_logs()}"


def assert_clean_end(session, reason):
    assert_nothing_is_left(session)
    status = session.status()
    assert (status["state"], status["reason"]) == ("stopped", reason)
    logs = session.ibstack("logs").stdout
    assert not [sign for sign in ("Bus error", "SIGBUS", "signal 7", "Traceback") if sign in logs], logs


class Computation:
    """A client whose tasks cannot all end before finish(), so that a fault is sure to hit it midway."""

    def __init__(self, session, tasks=24, **options):
        self.session, self.expected = session, sum(i * i + i for i in range(tasks))
        self.gate = session.folder / "gate"
        self.gate.unlink(missing_ok=True)
        code = f"""
            from distributed import wait

            def gated(square, i):
                while not os.path.exists({str(self.gate)!r}):
                    time.sleep(0.05)
                return square + i

            squares = client.map(lambda i: i * i, range({tasks}))
            wait(squares)
            total = client.submit(sum, client.map(gated, squares, range({tasks})))
            while not any(client.call_stack().values()):
                time.sleep(0.05)
            answer("started")
            answer(total.result())
        """
        self.process = session.start(*session.client_words(code), **options)
        assert self.process.stdout.readline() == '"started"\n', self.process.communicate()[1] + session.all_logs()

    def finish(self, seconds=120):
        """Its result, or None if it ended with an error."""
        self.gate.touch()
        try:
            output, self.errors = self.process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise AssertionError(f"the client hung: {self.process.communicate()}{self.session.all_logs()}") from None
        return json.loads(output) if output else None

    def assert_right(self):
        assert self.finish() == self.expected, self.errors + self.session.all_logs()
