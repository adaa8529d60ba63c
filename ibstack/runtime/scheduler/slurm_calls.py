"""Slurm as the scheduler reaches it: through its job script, and sparingly."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ibstack.core.backends.selection import backend_of, job_names_by_backend
from ibstack.core.run.directory import RunDirectory
from ibstack.core.slurm.commands import QueueRow, new_job_id, parse_job_id, parse_queue
from ibstack.core.slurm.jobs import Array, Group, array_request, avoiding
from ibstack.runtime.job_script import JobScript

_SLOWEST_POLL = 60


class SlurmCalls:
    def __init__(self, run: RunDirectory, script: JobScript):
        self._run, self._script = run, script
        self._workers = backend_of(run.record, run.path, "workers")
        self._refusal_hint = backend_of(run.record, run.path, "scheduler").refusal_hint
        self._known_ids: set[str] = set()
        self._pause = 2.0
        self._poll_at = time.monotonic() + self._pause

    def poll_soon(self) -> None:
        self._pause = 1
        self._poll_at = min(self._poll_at, time.monotonic() + 0.5)

    async def poll(self) -> list[QueueRow] | None:
        """All of the run's jobs, or None if no poll is due or Slurm does not answer."""
        if time.monotonic() < self._poll_at:
            return None
        rows = await self._queue()
        self._known_ids.update(row.job_id for row in rows or ())
        return rows

    async def _queue(self) -> list[QueueRow] | None:
        record, backends = self._run.record, job_names_by_backend(self._run.record, self._run.path)
        answers = [await self._script.call(backend.list_command(names)) for backend, names in backends.items()]
        self._pause = min(self._pause * 1.5, _SLOWEST_POLL)
        self._poll_at = time.monotonic() + self._pause
        rows = [row for answer in answers for row in parse_queue(answer.output)]
        # An answer without the scheduler's own job cannot be right, and would make every job look lost.
        is_whole = any(row.name == record.job_name("scheduler") for row in rows)
        return rows if is_whole and all(answer.status == 0 for answer in answers) else None

    async def submit(self, group: Group, arrays: Sequence[Array], bad_nodes: Sequence[str] = ()) -> list[Array]:
        """All of the arrays, or none."""
        name, queued = self._run.record.job_name("workers"), list[Array]()
        settings = avoiding(self._run.record.spec.for_group(group.name).slurm, bad_nodes)
        self.poll_soon()
        for array in arrays:
            request = array_request(settings, self._run.path, name, group, array)
            answer = await self._script.call(self._workers.start_command(request))
            job_id = None if answer.status else parse_job_id(answer.output)
            if not (job_id or answer.status):
                job_id = new_job_id(await self._queue() or (), name, self._known_ids)
            if not job_id:
                await self.cancel([array.job_id for array in queued])
                said = " ".join(answer.errors.split()) or "it gave no job id"
                raise self._workers.refusal(said, answer.status, self._refusal_hint)
            self._known_ids.add(job_id)
            queued.append(replace(array, job_id=job_id))
        return queued

    async def cancel(self, job_ids: Sequence[str]) -> None:
        if job_ids:
            await self._script.call(self._workers.cancel_ids_command(job_ids))
