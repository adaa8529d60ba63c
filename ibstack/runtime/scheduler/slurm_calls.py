"""Slurm as the scheduler reaches it: through its job script, and sparingly."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.core.slurm import jobs
from ibstack.core.slurm.commands import QueueRow, is_outage, parse_job_id, parse_queue, queue_arguments, slurm_command
from ibstack.runtime.job_script import JobScript

_SLOWEST_POLL = 60
# The exit status of timeout(1).
_TIMED_OUT = 124


class SlurmCalls:
    def __init__(self, run: RunDirectory, shell: JobScript):
        self._run, self._shell = run, shell
        self._settings = run.record.spec.slurm
        self._next_number = 0
        self._pause = 2.0
        self._poll_at = time.monotonic() + self._pause
        self.is_down = False

    def know(self, arrays: Iterable[jobs.Array]) -> None:
        self._next_number = max([self._next_number, *(array.number + 1 for array in arrays)])

    def hurry(self) -> None:
        self._pause = 1
        self._poll_at = min(self._poll_at, time.monotonic() + 0.5)

    async def poll(self) -> list[QueueRow] | None:
        """All of the run's jobs in one call, or None if no poll is due or Slurm does not answer."""
        if time.monotonic() < self._poll_at:
            return None
        record = self._run.record
        query = queue_arguments(record.user, record.job_names)
        answer = await self._shell.call(slurm_command(self._settings.queue_command, query))
        self._pause = min(self._pause * 1.5, _SLOWEST_POLL)
        self._poll_at = time.monotonic() + self._pause
        rows = parse_queue(answer.output)
        # An answer without the scheduler's own job cannot be right, and would make every job look lost.
        return rows if answer.status == 0 and any(row.name == record.job_name("scheduler") for row in rows) else None

    async def submit(self, group_name: str, workers: int) -> list[jobs.Array]:
        """All of the arrays, or none."""
        record = self._run.record
        group = record.group(group_name)
        planned = jobs.split(group, workers, self._next_number)
        self.know(planned)
        queued: list[jobs.Array] = []
        self.hurry()
        for array in planned:
            command = jobs.array_command(self._settings, self._run.path, record.job_name("workers"), group, array)
            answer = await self._shell.call(command)
            job_id = parse_job_id(answer.output) if answer.status == 0 else None
            self.is_down = answer.status == _TIMED_OUT or is_outage(answer.errors)
            if not job_id:
                await self.cancel([array.job_id for array in queued])
                complaint = " ".join(answer.errors.replace("sbatch: error: ", "").split()) or "it gave no job id"
                raise IbstackError(
                    f"sbatch failed on the scheduler's node: {complaint}",
                    "try again when `sinfo` works."
                    if self.is_down
                    else "if your site forbids submitting from compute nodes, set slurm.submit_command: ssh LOGIN sbatch.",
                )
            queued.append(replace(array, job_id=job_id))
        return queued

    async def cancel(self, job_ids: Sequence[str]) -> None:
        if job_ids:
            await self._shell.call(slurm_command(self._settings.cancel_command, job_ids))
