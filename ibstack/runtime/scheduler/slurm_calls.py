"""Slurm as the scheduler reaches it: through its job script, and sparingly."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ibstack.core.errors import IbstackError, SlurmDown
from ibstack.core.run.directory import RunDirectory
from ibstack.core.slurm.commands import (
    QueueRow,
    is_outage,
    new_job_id,
    parse_job_id,
    parse_queue,
    queue_arguments,
    slurm_command,
)
from ibstack.core.slurm.jobs import Array, Group, array_command
from ibstack.runtime.job_script import JobScript

_SLOWEST_POLL = 60
# The exit status of timeout(1).
_TIMED_OUT = 124


class SlurmCalls:
    def __init__(self, run: RunDirectory, script: JobScript):
        self._run, self._script = run, script
        self._settings = run.record.spec.slurm
        self._known_ids: set[str] = set()
        self._pause = 2.0
        self._poll_at = time.monotonic() + self._pause

    def poll_soon(self) -> None:
        self._pause = 1
        self._poll_at = min(self._poll_at, time.monotonic() + 0.5)

    async def poll(self) -> list[QueueRow] | None:
        """All of the run's jobs in one call, or None if no poll is due or Slurm does not answer."""
        if time.monotonic() < self._poll_at:
            return None
        rows = await self._queue()
        self._known_ids.update(row.job_id for row in rows or ())
        return rows

    async def _queue(self) -> list[QueueRow] | None:
        record = self._run.record
        query = queue_arguments(record.user, record.job_names)
        answer = await self._script.call(slurm_command(self._settings.queue_command, query))
        self._pause = min(self._pause * 1.5, _SLOWEST_POLL)
        self._poll_at = time.monotonic() + self._pause
        rows = parse_queue(answer.output)
        # An answer without the scheduler's own job cannot be right, and would make every job look lost.
        return rows if answer.status == 0 and any(row.name == record.job_name("scheduler") for row in rows) else None

    async def submit(self, group: Group, arrays: Sequence[Array]) -> list[Array]:
        """All of the arrays, or none."""
        name, queued = self._run.record.job_name("workers"), list[Array]()
        settings = self._run.record.spec.for_group(group.name).slurm
        self.poll_soon()
        for array in arrays:
            answer = await self._script.call(array_command(settings, self._run.path, name, group, array))
            job_id = None if answer.status else parse_job_id(answer.output)
            if not (job_id or answer.status):
                job_id = new_job_id(await self._queue() or (), name, self._known_ids)
            if not job_id:
                await self.cancel([array.job_id for array in queued])
                said = " ".join(answer.errors.replace("sbatch: error: ", "").split()) or "it gave no job id"
                message = f"sbatch failed on the scheduler's node: {said}"
                if self._run.record.spec.here:  # A job that is being replaced may not have left yet.
                    raise SlurmDown(f"{said}.", "ask for fewer workers.")
                if answer.status == _TIMED_OUT or is_outage(answer.errors):
                    raise SlurmDown(message, "try again when `sinfo` works.")
                hint = "if your site forbids submitting from compute nodes, set slurm.submit_command: ssh LOGIN sbatch."
                if self._run.record.spec.scheduler.where == "here":
                    hint = "check slurm.options, and what else the message names."
                raise IbstackError(message, hint)
            self._known_ids.add(job_id)
            queued.append(replace(array, job_id=job_id))
        return queued

    async def cancel(self, job_ids: Sequence[str]) -> None:
        if job_ids:
            await self._script.call(slurm_command(self._settings.cancel_command, job_ids))
