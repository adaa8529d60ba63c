"""Ends runs from the login node, and sees that ended ones hold no jobs."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ibstack.core.backends.backend import Backend
from ibstack.core.backends.selection import backend_of, job_names_by_backend
from ibstack.core.errors import IbstackError, OtherCluster, SlurmDown
from ibstack.core.files import read_json, write_json
from ibstack.core.run.directory import RunDirectory, all_runs, find_run, runs_index
from ibstack.core.run.files import Ending, scheduler_failed
from ibstack.core.run.reasons import NEVER_BEGAN, NO_LOG, RUNS_DIR_HINT
from ibstack.core.slurm.commands import PERSISTENT_SECONDS, QueueRow, mark_persistent_reasons
from ibstack.host.slurm.adapter import Slurm

_GRACEFUL_SECONDS = 15
_SUBMITTING_SECONDS = 300
_SLOWEST_POLL = 30

NOT_SUBMITTED = Ending.because("not-submitted", "its submission did not complete")
_STOPPED = Ending.because("stop", "you stopped it")

Answer = list[QueueRow] | IbstackError


def adapter_for(run: RunDirectory) -> Slurm:
    return Slurm(run.record.spec.slurm)


def list_jobs(run: RunDirectory) -> list[QueueRow]:
    backends = job_names_by_backend(run.record, run.path)
    return [row for backend, names in backends.items() for row in adapter_for(run).jobs(backend, names)]


def is_on_other_cluster(run: RunDirectory) -> bool:
    """Whether its commands reach another cluster from here than from where it was submitted."""
    return bool(run.record.cluster) and adapter_for(run).cluster_name() not in ("", run.record.cluster)


def _other_cluster_error(run: RunDirectory) -> OtherCluster:
    return OtherCluster(
        f"run {run.name} is on cluster {run.record.cluster}, whose queue is not this one.",
        "use a login node of that cluster.",
    )


def poll(run: RunDirectory) -> list[QueueRow]:
    """The run's jobs, after which the run's files agree with Slurm."""
    if run.swept_file.exists():
        return []
    submitted = run.has(run.jobs_file)
    rows = list_jobs(run)
    reconcile(run, rows, submitted=submitted)
    return rows


def ask(run: RunDirectory) -> Answer:
    try:
        return poll(run)
    except IbstackError as error:
        return error


class QueueWatch:
    """For those who look at a run again and again: Slurm is asked less and less often."""

    def __init__(self, run: RunDirectory, first: Answer | None = None):
        self._run = run
        self._answer: Answer = [] if first is None else first
        self._start = time.monotonic()
        self._due = self._start + 1
        self._can_ask = adapter_for(run).is_installed  # not so in a container

    def latest(self) -> Answer:
        if self._can_ask and time.monotonic() >= self._due:
            self._answer = ask(self._run)
            now = time.monotonic()
            self._due = now + min(1 + (now - self._start) / 3, _SLOWEST_POLL)
        return self._answer


def reconcile(run: RunDirectory, rows: Sequence[QueueRow], *, submitted: bool) -> None:
    """`submitted` is whether submit had finished before Slurm was asked."""
    record = run.record
    if not rows and is_on_other_cluster(run):
        raise _other_cluster_error(run)
    abandoned = not submitted and time.time() - record.created > _SUBMITTING_SECONDS
    scheduler = scheduler_row(run, rows)
    live = [row for row in rows if not row.ended]
    if not run.ending():
        if scheduler and scheduler.ended:
            run.end(_scheduler_ending(run, scheduler))
        elif not scheduler and run.has_heartbeat():
            return  # It is on another cluster, though its record names none.
        elif abandoned and not run.jobs_file.exists() and not run.state_file.exists():
            run.end(NOT_SUBMITTED)
        elif not scheduler and (submitted or abandoned):
            if run.is_stale(run.state()) or _has_stayed_absent(run):
                run.end(scheduler_failed("the scheduler's job has left the queue without a word"))
        # Once the scheduler is up, it judges the worker jobs itself.
        elif (stuck := _hopeless(run, live)) and not run.state():
            reason = f"job {stuck.job_id} can never start: {stuck.why()}"
            run.end(Ending.because("cannot-start", reason, "change the request, and submit again."))
    if ending := run.ending():
        run.forget_variables()
    if ending and not live and (submitted or abandoned):
        with suppress(OSError):
            run.swept_file.touch()
    elif ending or (scheduler and scheduler.ended):
        # A scheduler that is still there ends the run in good order, given a moment.
        recent = ending and time.time() - ending.time < _GRACEFUL_SECONDS
        in_hand = recent and scheduler and scheduler.state == "RUNNING"
        if not in_hand and any(row.is_active for row in live):
            cancel_all(run)


def scheduler_row(run: RunDirectory, rows: Sequence[QueueRow]) -> QueueRow | None:
    """The latest: a scheduler whose workers are long in the queue hands over to a new job."""
    own = (row for row in rows if row.name == run.record.job_name("scheduler"))
    return max(own, key=lambda row: (not row.ended, int(row.job_id)), default=None)


def _scheduler_ending(run: RunDirectory, row: QueueRow) -> Ending:
    if run.has(run.logs / "scheduler.log"):
        return scheduler_failed(f"the scheduler's job {row.ending()}")
    if row.could_not_open_log:
        return Ending.because("scheduler-failed", f"the scheduler's job {NO_LOG}", RUNS_DIR_HINT)
    if row.may_have_failed_its_prolog:
        hint = f"if `sinfo -R` shows no drained node, {RUNS_DIR_HINT}"
        return Ending.because("scheduler-failed", f"the scheduler's job on {row.nodes} {NEVER_BEGAN}", hint)
    return scheduler_failed(f"the scheduler's job {row.ending()}{'' if row.nodes else ' before it started'}")


def _has_stayed_absent(run: RunDirectory) -> bool:
    """A controller that is restarting can answer with no jobs, and no error."""
    since = read_json(run.stuck_file).get("absent")
    if not since:
        with suppress(OSError):
            write_json(run.stuck_file, {"absent": time.time()})
    return time.time() - float(since or "inf") >= PERSISTENT_SECONDS


def _hopeless(run: RunDirectory, rows: Sequence[QueueRow]) -> QueueRow | None:
    """Each command has one look at the queue, so what was seen before is kept in a file."""
    before = read_json(run.stuck_file)
    rows = mark_persistent_reasons(
        rows, since := dict(before), time.time(), has_alternatives=run.record.spec.names_several_partitions
    )
    if since != before:
        with suppress(OSError):
            write_json(run.stuck_file, since)
    return next((row for row in rows if row.hopeless), None)


def cancel_all(run: RunDirectory) -> None:
    # Workers first: cancelling a pending scheduler would release them.
    for role in ("workers", "clients", "scheduler"):
        command = backend_of(run.record, run.path, role).cancel_command(run.record.job_name(role))
        adapter_for(run).call(command, attempts=3)


def cancel_leftover_jobs() -> dict[Path, Answer]:
    """Cancel what failed runs have left in the queue. One call to squeue serves all that share their commands."""
    runs, answers = _unswept_runs(), dict[Path, Answer]()
    submitted = {run.path: run.jobs_file.exists() for run in runs}
    # Back ends are alike if they would give the same command for the same names.
    askers: dict[tuple[str, ...], list[tuple[RunDirectory, Backend, list[str]]]] = {}
    for run in runs:
        for backend, names in job_names_by_backend(run.record, run.path).items():
            askers.setdefault(tuple(backend.list_command([])), []).append((run, backend, names))
    rows: list[QueueRow] = []
    for alike in askers.values():
        first_run, backend, _ = alike[0]
        try:
            rows += adapter_for(first_run).jobs(backend, [name for _, _, names in alike for name in names])
        except IbstackError as error:
            answers |= {run.path: error for run, _, _ in alike}
    for run in (run for run in runs if run.path not in answers):
        answers[run.path] = own = [row for row in rows if row.name in run.record.job_names]
        try:
            reconcile(run, own, submitted=submitted[run.path])
        except IbstackError as error:
            answers[run.path] = error
    return answers


def _unswept_runs() -> list[RunDirectory]:
    """But for those whose record cannot be read."""
    runs = []
    for run in all_runs():
        with suppress(IbstackError):
            if not run.swept_file.exists() and run.record:
                runs.append(run)
    return runs


def is_over(run: RunDirectory) -> bool:
    try:
        poll(run)
    except OtherCluster:
        return False
    return run.swept_file.exists()


def stop(run: RunDirectory, why: Ending = _STOPPED) -> None:
    """Returns when Slurm has let go of the run's jobs, or is about to."""
    if run.swept_file.exists():
        return
    is_foreign = False
    with suppress(IbstackError):  # With no Slurm to ask, the user's word counts.
        is_foreign = adapter_for(run).is_installed and is_on_other_cluster(run)
    if is_foreign:
        raise _other_cluster_error(run)
    # The scheduler watches for this file, and closes its workers. From a container, that is all that can be done.
    run.end(why)
    told = run.end_file.exists()
    try:
        adapter = adapter_for(run)
    except IbstackError:
        if told and run.state():
            return
        raise IbstackError(
            f"{run.record_file} is missing or damaged, so the run's jobs cannot be found.",
            "look for them with `squeue --me`, cancel them, and remove the folder.",
        ) from None
    try:
        if adapter.is_installed or not told:
            _wait_for_jobs_to_end(run, graceful=told and run.scheduler_file.exists())
    except SlurmDown as error:
        if told:
            error.hint = f"run {run.name} has been told to end. When `sinfo` works, `ibstack stop` checks that it has."
        raise


def _wait_for_jobs_to_end(run: RunDirectory, *, graceful: bool) -> None:
    record, start, cancelled = run.record, time.monotonic(), False
    while True:
        waited = time.monotonic() - start
        if not cancelled and (not graceful or waited > _GRACEFUL_SECONDS):
            cancel_all(run)
            cancelled = True
        time.sleep(min(0.3 + waited / 4, 3))
        rows = list_jobs(run)
        if all(row.ended for row in rows):
            reconcile(run, rows, submitted=run.jobs_file.exists())
            return
        if cancelled and waited > 3 * _GRACEFUL_SECONDS:
            if left := [row.slurm_id for row in rows if row.is_active]:
                raise IbstackError(
                    f"jobs of run {run.name} are still queued after scancel: {' '.join(left[:10])}.",
                    "check slurm.cancel_command, and cancel them by hand.",
                )
            return
        graceful &= any(row.name == record.job_name("scheduler") and row.state == "RUNNING" for row in rows)


def remove(run: RunDirectory) -> None:
    link = runs_index() / run.name
    if link.is_symlink():
        link.unlink()
    # Renamed first: a job that is still ending could write to it, and leave half a run.
    doomed = run.path.with_name(f".{run.name}.{os.urandom(4).hex()}.removed")
    try:
        run.path.rename(doomed)
    except OSError:
        doomed = run.path
    shutil.rmtree(doomed, ignore_errors=True)


def prune(older_than: float) -> list[str]:
    """Remove runs that ended that many seconds ago, and hold no job."""
    cancel_leftover_jobs()
    old = [run for run in all_runs() if run.swept_file.exists() and run.end_file.exists()]
    old = [run for run in old if not older_than or time.time() - run.end_file.stat().st_mtime >= older_than]
    for run in old:
        remove(run)
    return [run.name for run in old]


def select_run(name: str | None) -> RunDirectory:
    """As find_run, once runs that died unnoticed no longer count as live."""
    return find_run(name, but=_of_other_clusters(cancel_leftover_jobs()))


def _of_other_clusters(answers: dict[Path, Answer]) -> list[Path]:
    return [path for path, answer in answers.items() if isinstance(answer, OtherCluster)]


def select_and_ask(name: str | None) -> tuple[RunDirectory, Answer]:
    answers = cancel_leftover_jobs()
    run = find_run(name, but=_of_other_clusters(answers))
    return run, answers[run.path] if run.path in answers else ask(run)
