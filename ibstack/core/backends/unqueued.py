"""Jobs that start at once. slurm/unqueued.sh starts them, and keeps their state in the run directory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.backends.backend import Backend, Grant
from ibstack.core.errors import IbstackError, SlurmDown
from ibstack.core.planning.allocation import grow_in_allocation
from ibstack.core.run.files import Ending
from ibstack.core.slurm.jobs import Array, Group, JobRequest, split


@dataclass(frozen=True)
class _Unqueued(Backend):
    run_path: Path

    def _script(self, *words: str) -> list[str]:
        return ["bash", str(self.run_path / "slurm/unqueued.sh"), str(self.run_path), *words]

    def _start(self, kind: str, job: JobRequest) -> list[str]:
        return self._script("start", kind, job.name, job.log, str(job.tasks), str(job.worker_cpus), *job.script)

    def list_command(self, job_names: Sequence[str]) -> list[str]:
        return self._script("list", *job_names)

    def cancel_command(self, job_name: str) -> list[str]:
        return self._script("cancel", job_name)

    def cancel_ids_command(self, job_ids: Sequence[str]) -> list[str]:
        return self._script("cancel", *job_ids)

    def refusal(self, said: str, status: int, hint: str) -> IbstackError:
        return SlurmDown(f"{said}.", "ask for fewer workers.")  # A job that is being replaced may not have left yet.


@dataclass(frozen=True)
class AllocationSteps(_Unqueued):
    """Steps of the allocation from which the run was submitted."""

    room: tuple[tuple[str, int], ...]
    """The CPUs that each host has for workers."""

    cancel_reason = "its allocation ended or was cancelled"
    detach_note = "The run ends with this allocation. In a batch script, wait with that command, or drop --detach."
    out_of_time = Ending.because("time-limit", "its allocation reached its time limit")

    def start_command(self, job: JobRequest) -> list[str]:
        return self._start("step", job)

    def granted(self, variables: Mapping[str, str], asked_cpus: int) -> Grant:
        return Grant(asked_cpus)  # Slurm's variables describe the whole node, which the steps share.

    def arrays_for(self, group: Group, workers: int, first: int, placed: Iterable[tuple[str, int]]) -> Sequence[Array]:
        return grow_in_allocation(dict(self.room), placed, group, workers, first) or split(group, workers, first)


@dataclass(frozen=True)
class CallingHost(_Unqueued):
    """A process on the host from which the run was submitted."""

    is_on_a_node = False
    refusal_hint = "check slurm.options, and what else the message names."
    unreachable_hint = (
        "the nodes must reach HOST. Set scheduler.where to job, or `interface` to a network that they share."
    )

    def start_command(self, job: JobRequest) -> list[str]:
        return self._start("process", job)

    def granted(self, variables: Mapping[str, str], asked_cpus: int) -> Grant:
        return Grant(0)
