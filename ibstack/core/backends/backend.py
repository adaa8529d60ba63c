"""What every back end offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ibstack.core.errors import IbstackError
from ibstack.core.run.files import Ending
from ibstack.core.slurm.jobs import Array, Group, JobRequest, split


class Grant(NamedTuple):
    cpus: int
    memory: int | None = None


class Backend(ABC):
    """The login node, the scheduler and the job scripts all run its commands."""

    dependency = ""
    """What a run's other jobs wait for, if the scheduler's job is of this back end."""
    is_on_a_node = True
    """Only there does a job run the prologue, and have a node's scratch folder."""
    cancel_reason = ""
    """Why its jobs are cancelled, if that can only happen to all of them at once."""
    detach_note = ""
    """For a user who leaves while the run goes on."""
    out_of_time = Ending.because(
        "time-limit", "the scheduler's job reached its time limit", "set scheduler.time for a longer run."
    )
    refusal_hint = "if your site forbids submitting from compute nodes, set slurm.submit_command: ssh LOGIN sbatch."
    """For a scheduler of this back end that cannot start a job."""
    unreachable_hint = "set `interface` to a network that all nodes share."
    """For a node that cannot reach a scheduler of this back end. HOST stands for the scheduler's."""

    @abstractmethod
    def start_command(self, job: JobRequest) -> list[str]:
        """It prints the job's id."""

    @abstractmethod
    def list_command(self, job_names: Sequence[str]) -> list[str]:
        """It prints the lines that parse_queue reads."""

    @abstractmethod
    def cancel_command(self, job_name: str) -> list[str]: ...

    @abstractmethod
    def cancel_ids_command(self, job_ids: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def refusal(self, said: str, status: int, hint: str) -> IbstackError:
        """For the scheduler, when the start command has failed. SlurmDown means that it is worth trying again."""

    @abstractmethod
    def granted(self, variables: Mapping[str, str], asked_cpus: int) -> Grant:
        """What a job with these variables holds on its node."""

    def cancel_waiting_command(self, job_name: str) -> list[str]:
        """For the jobs that have not started. Outside the queue, none has to wait."""
        return ["true"]

    def list_waiting_command(self, job_names: Sequence[str]) -> list[str]:
        """It prints ID,DEPENDENCY for each job that has not started."""
        return ["true"]

    def arrays_for(self, group: Group, workers: int, first: int, placed: Iterable[tuple[str, int]]) -> Sequence[Array]:
        """New jobs for so many workers, numbered from `first`. `placed` are the hosts and workers of those that run."""
        return split(group, workers, first)
