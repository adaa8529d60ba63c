"""`run --retries`: whether an ended run is to be started again, and the next attempt, which takes over its name.

A detached run queues a small job that waits for its scheduler's, and then runs this module.
"""

import os
import re
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ibstack.core.backends.selection import backend_of
from ibstack.core.errors import IbstackError, InputError, SlurmDown
from ibstack.core.files import tail, write_text
from ibstack.core.libraries import own_module
from ibstack.core.records import read_record, write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import QueuedJobs
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm import jobs
from ibstack.core.submission import Submission
from ibstack.core.units import slurm_time
from ibstack.host.runs import lifecycle
from ibstack.host.runs.launch import launch
from ibstack.host.runs.like_run import check_image
from ibstack.host.runs.owner_watch import end_children
from ibstack.host.runs.scripts import Script, script_of

_JOB_SECONDS, _OUTAGE_SECONDS, _VERDICT_SECONDS = 1800, 1200, 120
_LINGERING_SECONDS = 30
_AFTER = "--dependency=afterany:"
_SCANCEL = re.compile(
    r"(?m)^[^\n*]*error: \*\*\* JOB \S+ ON \S+ CANCELLED AT \S+( DUE TO SIGNAL.*)? \*\*\*", re.IGNORECASE
)
Answer = TypeVar("Answer")


def check(spec: Spec, script: Script) -> None:
    if script.retries and script.detach and (spec.here or spec.scheduler.where == "here"):
        raise InputError(
            "--retries with --detach needs the scheduler in a job of its own, after which the next attempt is queued.",
            "leave out --detach, or leave out --here and scheduler.where.",
        )


def begin(run: RunDirectory, submission: Submission, script: Script) -> None:
    """For a run that has just been queued. If this fails, so does the run."""
    try:
        needs_job = script.detach and script.retry < script.retries
        script = replace(script, retry_job=_retry_job(run, submission) if needs_job else ())
        write_record(run.script_file, script)
        if needs_job and (queued := read_record(run.jobs_file, QueuedJobs)):
            _queue_after(run, script, queued.scheduler)
    except BaseException:
        lifecycle.stop(run, lifecycle.NOT_SUBMITTED)
        call_off(run)
        raise


def _retry_job(run: RunDirectory, submission: Submission) -> tuple[str, ...]:
    record, file = run.record, run.path / "slurm/retry.sh"
    # The run's folder is renamed when the next attempt takes its name, so the script ends with this one command.
    write_text(
        file,
        f"#!/bin/bash\nexec {shlex.join([*own_module('ibstack.host.runs.retries'), str(run.path), record.token])}\n",
    )
    limit = f"--time={slurm_time(min(_JOB_SECONDS, record.scheduler_time))}"
    own = [
        f"--job-name={record.job_name('retry')}",
        f"--chdir={run.path}",
        jobs.log_option(run.path, "retry.log"),
        *(limit if option.startswith("--time=") else option for option in submission.resources.scheduler_options),
        "--requeue",  # It runs where the scheduler may just have been pre-empted, and no other job would follow it.
        _AFTER,
    ]
    extra = [option for option in record.spec.scheduler.options if not option.startswith(("--dependency", "-d"))]
    return tuple(jobs.sbatch(record.spec.slurm, own, extra, [str(file)]))


def _queue_after(run: RunDirectory, script: Script, job_id: str) -> None:
    lifecycle.adapter_for(run).submit([word + job_id if word == _AFTER else word for word in script.retry_job])


def call_off(run: RunDirectory) -> None:
    """No attempt follows this run, though it may have ended already."""
    if not (script := script_of(run)) or script.retry >= script.retries:
        return
    with suppress(OSError):
        run.no_retry_file.touch()
    if script.detach:
        with suppress(IbstackError):  # Then the job starts, and finds that file.
            name = run.record.job_name("retry")
            lifecycle.adapter_for(run).call(backend_of(run.record, run.path, "scheduler").cancel_command(name))


def is_due(run: RunDirectory) -> bool:
    """Whether the run has ended in a way that another attempt is to follow."""
    script, ending = script_of(run), run.ending()
    if not script or script.retry >= script.retries or not ending or run.has(run.no_retry_file):
        return False
    if ending.reason_code == "time-limit":
        return not run.record.spec.here  # The allocation is over.
    if ending.reason_code != "scheduler-failed" or "was cancelled" in ending.reason:
        return False
    if "was killed or" in ending.reason or "without a word" in ending.reason:
        # Its script had no time to record why. Slurm's line in the log tells of `scancel --signal=KILL`.
        return bool(run.state()) and not _SCANCEL.search(tail(run.logs / "scheduler.log", 100))
    # One that could not start would fail in the same way again.
    return bool(run.state()) or "pre-empted" in ending.reason or "lost its node" in ending.reason


class ScriptWatch:
    """A script that has not noticed the end of its run must not hold up the next attempt for ever."""

    def __init__(self, run: RunDirectory):
        self._run, self._queue = run, lifecycle.QueueWatch(run)
        self._looked_at, self._due_since = time.monotonic(), 0.0

    def look(self) -> None:
        if (now := time.monotonic()) - self._looked_at < 2:
            return
        self._looked_at = now
        if not self._run.has_heartbeat():
            self._queue.latest()  # notices a scheduler that has died without a word
        if is_due(self._run):
            self._due_since = self._due_since or now
            if now - self._due_since > _LINGERING_SECONDS:
                end_children(self._run)


def await_verdict(run: RunDirectory) -> None:
    """After the script has failed: until the run has ended, or its scheduler shows that it is still alive."""

    def signs() -> list[bytes]:
        return [file.read_bytes() for file in (run.state_file, run.history_file) if run.has(file)]

    before, queue, deadline = signs(), lifecycle.QueueWatch(run), time.monotonic() + _VERDICT_SECONDS
    while not run.ending() and signs() == before and time.monotonic() < deadline:
        time.sleep(0.2)
        queue.latest()


def _despite_outages(call: Callable[[], Answer]) -> Answer:
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return call()
        except SlurmDown:
            if time.monotonic() > deadline:
                raise
            time.sleep(15)


def await_last_job(run: RunDirectory) -> None:
    start = time.monotonic()
    while not _despite_outages(lambda: lifecycle.is_over(run)):
        time.sleep(min(0.5 + (time.monotonic() - start) / 4, 30))


def next_attempt(run: RunDirectory, say: Callable[[str], None]) -> tuple[Submission, Script] | None:
    """Returns when none of the run's jobs is left. None if no attempt is to follow."""
    script, ending, record = script_of(run), run.ending(), run.record
    if not (script and ending and is_due(run)):
        return None
    script = replace(script, retry=script.retry + 1)
    say(f"Starting run {record.name} again, retry {script.retry} of {script.retries}: {ending.reason.rstrip('.')}.")
    await_last_job(run)
    if record.spec.has_image:
        check_image(run)
    if missing := [name for name in record.passed_names if name not in os.environ]:
        raise IbstackError(f"pass_env named {missing[0]}, which this job does not have.", "leave out --detach.")
    spec = replace(record.asked or record.spec, name=record.name, image=record.image)
    submission = _despite_outages(lambda: script.submission(spec))
    return (submission, script) if is_due(run) else None


def _follow(run: RunDirectory, token: str) -> None:
    if run.record.token != token:  # The user has given its name to another run.
        return
    os.chdir(run.record.workdir)
    rows = _despite_outages(lambda: lifecycle.poll(run))
    schedulers = [row.job_id for row in rows if row.name == run.record.job_name("scheduler") and not row.ended]
    if schedulers and not run.ending() and (script := script_of(run)):  # The first one has handed over to this.
        _queue_after(run, script, schedulers[-1])
        return
    await_last_job(run)
    if attempt := next_attempt(run, lambda text: print(text, flush=True)):
        begin(launch(attempt[0]), *attempt)


if __name__ == "__main__":
    try:
        _follow(RunDirectory(Path(sys.argv[1])), sys.argv[2])
    except IbstackError as error:
        sys.exit(f"Error: the run could not be started again: {error}")
