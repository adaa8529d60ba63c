"""Jobs that go through Slurm's queue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ibstack.core.backends.backend import Backend, Grant
from ibstack.core.errors import IbstackError, SlurmDown
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.slurm.commands import is_outage, queue_arguments, slurm_command
from ibstack.core.slurm.jobs import SCHEDULER_ID, JobRequest
from ibstack.core.units import MIB

# The exit status of timeout(1).
_TIMED_OUT = 124


@dataclass(frozen=True)
class Queue(Backend):
    settings: SlurmSettings
    user: str

    dependency = SCHEDULER_ID

    def start_command(self, job: JobRequest) -> list[str]:
        return list(job.sbatch)

    def list_command(self, job_names: Sequence[str]) -> list[str]:
        return slurm_command(self.settings.queue_command, queue_arguments(self.user, job_names))

    def list_waiting_command(self, job_names: Sequence[str]) -> list[str]:
        options = ["--noheader", "--all", "--states=PENDING", "--format=%F,%E"]
        return slurm_command(self.settings.queue_command, [*self._only(job_names), *options])

    def cancel_command(self, job_name: str) -> list[str]:
        return slurm_command(self.settings.cancel_command, self._only([job_name]))

    def cancel_waiting_command(self, job_name: str) -> list[str]:
        return slurm_command(self.settings.cancel_command, [*self._only([job_name]), "--state=PENDING"])

    def cancel_ids_command(self, job_ids: Sequence[str]) -> list[str]:
        return slurm_command(self.settings.cancel_command, job_ids)

    def _only(self, job_names: Sequence[str]) -> list[str]:
        return [f"--user={self.user}", f"--name={','.join(job_names)}"]

    def refusal(self, said: str, status: int, hint: str) -> IbstackError:
        message = f"sbatch failed on the scheduler's node: {said.replace('sbatch: error: ', '')}"
        if status == _TIMED_OUT or is_outage(said):
            return SlurmDown(message, "try again when `sinfo` works.")
        return IbstackError(message, hint)

    def granted(self, variables: Mapping[str, str], asked_cpus: int) -> Grant:
        cpus = int(variables.get("SLURM_CPUS_ON_NODE", 0))
        memory = int(variables.get("SLURM_MEM_PER_NODE", 0)) or int(variables.get("SLURM_MEM_PER_CPU", 0)) * cpus
        return Grant(cpus or asked_cpus, memory * MIB or None)
