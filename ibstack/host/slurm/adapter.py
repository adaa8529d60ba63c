"""The adapter that calls Slurm from the login node."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.slurm.commands import QueueRow, is_outage, parse_job_id, parse_queue, queue_arguments, slurm_command

_TIMEOUT = 120
# These would add options and filters in silence, or carry an enclosing job's shape into the new one.
_LEAKS = re.compile(r"(SBATCH|SQUEUE|SCANCEL|SINFO|SCONTROL|SRUN|SLURM)\w+|(APPTAINER|SINGULARITY)ENV_\w+")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_WCKEY")


class SlurmDown(IbstackError):
    """slurmctld did not answer."""


def clean_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name in _KEPT or not _LEAKS.fullmatch(name)}
    if "SLURM_JOB_ID" in os.environ:  # Slurm sets it for jobs that have GPUs, and leaves it alone in others.
        kept.pop("CUDA_VISIBLE_DEVICES", None)
    return kept


class Slurm:
    def __init__(self, settings: SlurmSettings):
        self.settings = settings

    @property
    def is_installed(self) -> bool:
        return shutil.which(self.settings.submit_command[0]) is not None

    def require(self) -> None:
        if not self.is_installed:
            raise _missing(self.settings.submit_command[0])

    def call(self, command: Sequence[str], *, attempts: int = 1, timeout: float = _TIMEOUT) -> str:
        program = next(
            (word for word in command if re.fullmatch(r"(.*/)?s(batch|queue|cancel|control|info|acctmgr)", word)),
            command[0],
        )
        for attempt in range(attempts):
            time.sleep(attempt)
            try:
                # A session of its own: Ctrl-C must not cut off an sbatch whose job would then be unknown.
                answer = subprocess.run(
                    command,
                    env=clean_environment(),
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=timeout,
                    start_new_session=command[0] == program,
                    check=False,
                )
            except FileNotFoundError as error:
                raise _missing(command[0]) from error
            except subprocess.TimeoutExpired:
                complaint = "it timed out"
                continue
            if answer.returncode == 0:
                return answer.stdout
            complaint = " ".join((answer.stderr or answer.stdout).replace(f"{program}: error: ", "").split())
            if not is_outage(complaint):
                raise IbstackError(f"{program} failed: {complaint}")
        raise SlurmDown(f"Slurm does not answer {program}: {complaint}", "try again when `sinfo` works.")

    def queue(self, user: str, job_names: Sequence[str]) -> list[QueueRow]:
        query = queue_arguments(user, job_names)
        return parse_queue(self.call(slurm_command(self.settings.queue_command, query)))

    def submit(self, command: Sequence[str]) -> str:
        """Never tried twice: after a time-out the first job may well be queued."""
        output = self.call(command)
        job_id = parse_job_id(output)
        if not job_id:
            raise IbstackError(f"sbatch printed no job id: {output.strip()!r}.", "check slurm.submit_command.")
        return job_id

    def cancel(self, user: str, job_name: str, *options: str) -> None:
        arguments = [f"--user={user}", f"--name={job_name}", *options]
        self.call(slurm_command(self.settings.cancel_command, arguments), attempts=3)


def _missing(program: str) -> InputError:
    return InputError(
        f"{program} is not on your PATH.",
        "run this on a login node of a Slurm cluster, outside any container; `--dry-run` needs no Slurm.",
    )
