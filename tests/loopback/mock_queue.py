"""The queue of the mock Slurm: it places jobs on pretended nodes, runs their scripts on this machine, and ends them.

This is a stand-in. It copies what the lab's real Slurm does, with no cgroups, and only as far as the tests need.
"""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

NODES = ["n1", "n2", "n3", "n4"]
CPUS, MEMORY_MIB, GPUS = 128, 256000, 4
MAX_SECONDS = 2 * 3600
# Half of Slurm's default. With less, a job's clean-up is cut short while other tests fill the cores.
KILL_WAIT = 15
# Slurm looks for jobs that are over their time limit only twice a minute.
OVERRUN_SECONDS = 15
# A job in the second pre-empts those of the first.
PARTITIONS = ["batch", "urgent"]
_CAUSES = {"PREEMPTED": " DUE TO PREEMPTION", "NODE_FAIL": " DUE TO NODE FAILURE", "TIMEOUT": " DUE TO TIME LIMIT"}


@dataclass
class Job:
    """A plain job, or one task of an array."""

    id: int
    array_id: int
    task: int | None
    name: str
    script: str
    arguments: list[str]
    variables: dict[str, str]
    folder: str
    log: Path
    partition: str
    node_count: int
    allowed_nodes: list[str]
    cpus: int
    memory_mib: int
    gpus: int
    seconds: int
    after: int | None
    after_end_of: int | None
    begin: float
    is_held: bool
    may_requeue: bool

    state: str = "PENDING"
    reason: str = "None"
    nodes: list[str] = field(default_factory=list)
    started: float = 0
    process: subprocess.Popen | None = None
    script_process: psutil.Process | None = None
    steps: list[psutil.Process] = field(default_factory=list)
    final_state: str = ""
    kill_at: float = 0

    @property
    def slurm_id(self):
        return str(self.id) if self.task is None else f"{self.array_id}_{self.task}"

    @property
    def has_nodes(self):
        return self.state in ("RUNNING", "COMPLETING")

    @property
    def has_ended(self):
        return self.state != "PENDING" and not self.has_nodes

    @property
    def seconds_used(self):
        return int(time.time() - self.started) if self.started else 0

    def node_variables(self, node):
        variables = {
            "HOSTNAME": node,
            "SLURMD_NODENAME": node,
            "SLURM_CLUSTER_NAME": "mock",
            "SLURM_JOB_ID": str(self.id),
            "SLURM_CPUS_ON_NODE": str(self.cpus),
            "SLURM_MEM_PER_NODE": str(self.memory_mib),
        }
        if self.task is not None:
            variables["SLURM_ARRAY_TASK_ID"] = str(self.task)
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(self.gpus)))
        return variables

    def start(self, nodes, spool):
        script = spool / nodes[0] / f"job{self.id}" / "slurm_script"
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(self.script)
        self.nodes, self.started = nodes, time.time()
        try:
            with self.log.open("a") as log:
                self.process = subprocess.Popen(
                    ["bash", script, *self.arguments],
                    cwd=self.folder,
                    env=self.variables | self.node_variables(nodes[0]),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError:
            self.state, self.reason = "FAILED", "JobLaunchFailure"
        else:
            self.state, self.reason = "RUNNING", "None"
            self.script_process = psutil.Process(self.process.pid)
            # At once, as slurmstepd does: to `kill -0`, a script that nobody has waited for is still there.
            threading.Thread(target=self.process.wait, daemon=True).start()

    def end(self, final_state):
        if self.state == "PENDING":
            self.state = final_state
        elif self.state == "RUNNING":
            self.state, self.final_state, self.kill_at = "COMPLETING", final_state, time.time() + KILL_WAIT
            when = time.strftime("%Y-%m-%dT%H:%M:%S") + _CAUSES.get(final_state, "")
            with suppress(OSError), self.log.open("a") as log:
                log.write(f"slurmstepd: error: *** JOB {self.id} ON {self.nodes[0]} CANCELLED AT {when} ***\n")
            signal_families(self._leaders(), signal.SIGCONT, signal.SIGTERM)

    def watch(self):
        if self.state == "RUNNING" and self.process.returncode is not None:
            # The steps of an allocation end with its script.
            self.state, self.kill_at = "COMPLETING", time.time() + KILL_WAIT
            self.final_state = "FAILED" if self.process.returncode else "COMPLETED"
            signal_families(self._leaders(), signal.SIGCONT, signal.SIGTERM)
        elif self.state == "RUNNING" and self.seconds_used >= self.seconds + OVERRUN_SECONDS:
            self.end("TIMEOUT")
        if self.state == "COMPLETING" and not self._leaders():
            is_requeued = self.may_requeue and self.final_state in ("PREEMPTED", "NODE_FAIL")
            self.state = "PENDING" if is_requeued else self.final_state
        elif self.state == "COMPLETING" and time.time() > self.kill_at:
            signal_families(self._leaders(), signal.SIGKILL)

    def _leaders(self):
        return [process for process in (self.script_process, *self.steps) if is_alive(process)]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def signal_families(leaders, *numbers):
    """Like Slurm without cgroups, this misses a process that has left its parent."""
    members = []
    for leader in leaders:
        with suppress(psutil.NoSuchProcess):
            members += [leader, *leader.children(recursive=True)]
    for number in numbers:
        for member in members:
            with suppress(ProcessLookupError):
                os.kill(member.pid, number)


class Queue:
    def __init__(self, spool):
        self.spool = spool
        self.jobs = []
        self.down_nodes = set()

    def find(self, job_id):
        """An array's id stands for all of its tasks."""
        return [job for job in self.jobs if str(job_id) in (job.slurm_id, str(job.id), str(job.array_id))]

    def on_node(self, node):
        return [job for job in self.jobs if job.has_nodes and node in job.nodes]

    def advance(self):
        for job in self.jobs:
            job.watch()
        pending = [job for job in self.jobs if job.state == "PENDING"]
        unavailable = set(self.down_nodes)
        for job in sorted(pending, key=lambda job: job.partition != "urgent"):
            job.reason = self._obstacle(job)
            if job.reason == "None":
                self._try_to_start(job, unavailable)

    def _obstacle(self, job):
        if job.is_held:
            return "JobHeldUser"
        # As in Slurm, `after` is also met by a job that was cancelled before it started.
        if job.after and any(earlier.state == "PENDING" for earlier in self.find(job.after)):
            return "Dependency"
        if job.after_end_of and not all(earlier.has_ended for earlier in self.find(job.after_end_of)):
            return "Dependency"
        if job.seconds > MAX_SECONDS:
            return "PartitionTimeLimit"
        if time.time() < job.begin:
            return "BeginTime"
        return "None"

    def _try_to_start(self, job, unavailable):
        """Adds the nodes that it is clearing to `unavailable`."""
        usable = [node for node in job.allowed_nodes if node not in unavailable]
        free = [node for node in usable if sum(other.cpus for other in self.on_node(node)) + job.cpus <= CPUS]
        if len(free) >= job.node_count:
            job.start(free[: job.node_count], self.spool)
            return
        job.reason = "Resources"
        if job.partition == "urgent":
            for node in usable[: job.node_count]:
                unavailable.add(node)
                for other in self.on_node(node):
                    other.end("PREEMPTED")
