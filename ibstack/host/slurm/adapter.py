"""The adapter that calls Slurm from the login node."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence

from ibstack.core.backends.backend import Backend
from ibstack.core.backends.queue import Queue
from ibstack.core.errors import IbstackError, InputError, SlurmDown
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.slurm.commands import (
    QueueRow,
    is_outage,
    job_name_in,
    new_job_id,
    parse_job_id,
    parse_queue,
    slurm_command,
    user_name,
    was_turned_away,
)
from ibstack.core.variables import Owner, without
from ibstack.host import relay
from ibstack.host.shell import safe_from_scripts

_TIMEOUT = 120
_ATTEMPTS_WHEN_TURNED_AWAY = 6
_cluster_names: dict[tuple[str, ...], str] = {}


class UnknownCluster(InputError):
    pass


class Slurm:
    def __init__(self, settings: SlurmSettings):
        self.settings = settings.addressed()
        self._submitted: list[str] = []

    @property
    def is_installed(self) -> bool:
        return relay.is_available() or shutil.which(self.settings.submit_command[0]) is not None

    def require(self) -> None:
        if not self.is_installed:
            raise _missing(self.settings.submit_command[0])

    def call(self, command: Sequence[str], *, attempts: int = 1, timeout: float = _TIMEOUT) -> str:
        return self.run(command, attempts=attempts, timeout=timeout).stdout

    def run(
        self, command: Sequence[str], *, attempts: int = 1, timeout: float = _TIMEOUT
    ) -> subprocess.CompletedProcess[str]:
        program = next(
            (word for word in command if re.fullmatch(r"(.*/)?s(batch|queue|cancel|control|info|acctmgr)", word)),
            command[0],
        )
        # A kernel can write to the runs' folders, whose records name commands.
        if (limits := relay.confinement()) and not relay.is_slurm_command(command, limits):
            raise IbstackError(f"a kernel under `contain` may not run {program} on the host.", "use a terminal.")
        said = ""
        for attempt in range(max(attempts, _ATTEMPTS_WHEN_TURNED_AWAY)):
            if attempt >= attempts and not was_turned_away(said):
                break
            time.sleep(attempt)
            try:
                # A session of its own: Ctrl-C must not cut off an sbatch whose job would then be unknown.
                answer = subprocess.run(
                    relay.on_host(command),
                    env=_variables(),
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
                said = "it timed out"
                continue
            if answer.returncode == 0:
                return answer
            said = " ".join((answer.stderr or answer.stdout).replace(f"{program}: error: ", "").split())
            if "No cluster '" in said:
                raise UnknownCluster(
                    f"there is no cluster {self.settings.cluster}.", "`sacctmgr show clusters` lists them."
                )
            if not is_outage(said):
                raise IbstackError(f"{program} failed: {said}")
        raise SlurmDown(f"Slurm does not answer {program}: {said}", "try again when `sinfo` works.")

    def jobs(self, backend: Backend, job_names: Sequence[str]) -> list[QueueRow]:
        return parse_queue(self.call(backend.list_command(job_names)))

    def submit(self, command: Sequence[str]) -> str:
        """Not tried again after a time-out: the first job may well be queued."""
        output = self.call(command)
        job_id = parse_job_id(output)
        if not job_id:
            name = job_name_in(command)
            job_id = new_job_id(self.jobs(Queue(self.settings, user_name()), [name]), name, self._submitted)
        if not job_id:
            raise IbstackError(f"sbatch printed no job id: {output.strip()!r}.", "check slurm.submit_command.")
        self._submitted.append(job_id)
        return job_id

    def cluster_name(self) -> str:
        """Empty if the site does not say."""
        control = self.settings.control_command
        if control not in _cluster_names:
            config = self.call(slurm_command(control, ["show", "config"]))
            _cluster_names[control] = "".join(re.findall(r"(?m)^ClusterName *= *(\S+)", config)[:1])
        return _cluster_names[control]


def _variables() -> dict[str, str]:
    """A job inherits these."""
    variables = safe_from_scripts(without(os.environ, Owner.RUN, Owner.SLURM))
    if relay.is_available():  # The host's end drops it again.
        variables[relay.RELAY_VARIABLE] = os.environ[relay.RELAY_VARIABLE]
    return variables


def _missing(program: str) -> InputError:
    return InputError(
        f"{program} is not on your PATH.",
        "run this on a login node of a Slurm cluster, outside any container or in the ibstack kernel; `--dry-run` needs no Slurm.",
    )
