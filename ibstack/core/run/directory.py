"""The run directory: the only channel between login node, jobs and clients.

Each file has one writer and is written by rename, but for end.json, where the first writer wins.
"""

import errno
import json
import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError, suggest
from ibstack.core.files import (
    ibstack_home,
    read_json,
    refresh_listing,
    tail,
    temporary_sibling,
    write_json_once,
    write_text,
)
from ibstack.core.ownership import account_name, require_own, why_untrusted
from ibstack.core.records import decode, encode, read_record
from ibstack.core.run.files import RUN_FORMAT, Ending, RunRecord, RunState
from ibstack.core.run.reasons import SCHEDULER_LOST_HINT
from ibstack.core.settings.spec import Spec

FOLDERS = ("exits", "logs", "nodes", "requests", "slurm")
# The scheduler rewrites its state at least this often.
STATE_INTERVAL = 10


class RunDirectory:
    def __init__(self, path: Path):
        refresh_listing(path.parent)  # The name may have been another run's.
        self.path = path
        self.record_file = path / "run.json"
        self.runtime_file = path / "runtime.zip"
        self.site_file = path / "site.json"
        self.variables_file = path / "variables.json"
        self.jobs_file = path / "jobs.json"
        self.scheduler_file = path / "scheduler.json"
        self.state_file = path / "state.json"
        self.end_file = path / "end.json"
        self.swept_file = path / "swept"
        self.history_file = path / "history.json"
        self.stuck_file = path / "stuck.json"
        self.reserve_file = path / "reserve"
        self.awaited_file = path / "awaited"
        self.owned_file = path / "owned"
        self.busy_file = path / "busy"
        self.script_file = path / "script.json"
        self.no_retry_file = path / "no-retry"
        self.handover_file = path / "handover"
        self.key_file = path / "tls.pem"
        self.dask_config_file = path / "dask.yaml"
        self.exits = path / "exits"
        self.logs = path / "logs"
        self.nodes = path / "nodes"
        self.requests = path / "requests"
        self._marked_at = 0.0

    @property
    def name(self) -> str:
        return self.path.name

    def is_run(self) -> bool:
        """A damaged run is one too, so that it can be stopped. A folder that merely has a run.json is not."""
        refresh_listing(self.path)
        has_folders = all(os.path.isdir(self.path / name) for name in FOLDERS)
        return has_folders or {"token", "groups", "scheduler_time"} <= read_json(self.record_file).keys()

    def require_own(self) -> None:
        """A run names commands and holds code, which every look at it would execute."""
        require_own(self.path)
        with suppress(FileNotFoundError):
            require_own(self.record_file)

    @cached_property
    def record(self) -> RunRecord:
        values = read_json(self.record_file)
        if values.get("format", RUN_FORMAT) != RUN_FORMAT:
            raise IbstackError(
                f"run {self.name} has format {values['format']}, and this ibstack reads format {RUN_FORMAT}.",
                "upgrade ibstack.",
            )
        try:
            return decode(RunRecord, values)
        except TypeError as error:
            raise IbstackError(
                f"{self.record_file} is missing or damaged.",
                f"end it with `ibstack stop {self.name}`, and remove the folder.",
            ) from error

    def state(self) -> RunState | None:
        """None until the scheduler is up."""
        return read_record(self.state_file, RunState)

    def current_spec(self) -> Spec:
        return self.record.spec.grown_to(state.grown_to if (state := self.state()) else 0)

    def is_busy(self, within: float = 3 * STATE_INTERVAL) -> bool:
        """Whether, in the last so many seconds, the scheduler has computed without a pause in which to report."""
        return self.has(self.busy_file) and time.time() - self.busy_file.stat().st_mtime < within

    def is_stale(self, state: RunState | None) -> bool:
        patience = self.record.spec.scheduler.grace + 2 * STATE_INTERVAL
        return state is not None and time.time() - state.time > patience and not self.is_busy(patience)

    def has_heartbeat(self, within: float = 3 * STATE_INTERVAL) -> bool:
        """Whether the scheduler has reported or computed in the last so many seconds."""
        return (state := self.state()) is not None and (time.time() - state.time < within or self.is_busy(within))

    def keep_from_idling(self) -> None:
        """Somebody who waits for the workers keeps the run from being idle."""
        if time.monotonic() - self._marked_at >= 1:
            self._marked_at = time.monotonic()
            with suppress(OSError):
                self.awaited_file.touch()

    def has(self, file: Path) -> bool:
        refresh_listing(file.parent)
        return file.exists()

    def full_disk_or_quota(self) -> str:
        """Its disk, its quota or nothing. Only a write shows a quota."""
        try:
            with temporary_sibling(self.state_file) as probe:
                write_text(probe, " " * 4096)
        except OSError as error:
            return {errno.ENOSPC: "disk", errno.EDQUOT: "quota"}.get(error.errno or 0, "")
        return ""

    def ending(self) -> Ending | None:
        refresh_listing(self.path)
        try:
            ending = decode(Ending, json.loads(self.end_file.read_bytes()))
        except OSError:  # absent, or out of reach for a moment
            return None
        except (ValueError, TypeError):
            return Ending("failed", "its end.json is damaged")
        was_lost = "was pre-empted" in ending.reason or "lost its node" in ending.reason
        if ending.reason_code == "scheduler-failed" and was_lost and not ending.hint:  # Job scripts write no hints.
            return replace(ending, hint=SCHEDULER_LOST_HINT)
        return ending

    def end(self, ending: Ending) -> Ending:
        """Record how the run ended, unless that is known already. A full disk must not stop the clean-up."""
        ending = replace(ending, time=time.time())
        with suppress(OSError):
            try:
                write_json_once(self.end_file, encode(ending))
            except OSError:
                self.reserve_file.unlink(missing_ok=True)
                write_json_once(self.end_file, encode(ending))
        self.forget_variables()
        return self.ending() or ending

    def forget_variables(self) -> None:
        with suppress(OSError):
            self.variables_file.unlink()

    def raise_if_ended(self) -> None:
        if ending := self.ending():
            raise self.error_for(ending)

    def error_for(self, ending: Ending) -> IbstackError:
        log = self.logs / ending.log if ending.log else None
        if log and not tail(log):
            log = None
        verb = "failed" if ending.state == "failed" else "has stopped"
        return IbstackError(
            f"run {self.name} {verb}: {ending.reason.rstrip('.')}.",
            ending.hint or ("" if log else "start another with `ibstack submit` or `ibstack run`."),
            log,
            tail(log) if log else "",
        )


def runs_index() -> Path:
    """Holds every run, or a link to it where runs_dir is set."""
    return ibstack_home() / "runs"


def all_runs() -> list[RunDirectory]:
    """Oldest first. In a shared runs_dir, another account may have taken the place of a run that was removed."""
    dated = []
    for path in runs_index().glob("[!.]*"):
        with suppress(OSError):
            run = RunDirectory(path.resolve())
            if run.is_run() and not (why_untrusted(run.path) or why_untrusted(run.record_file)):
                dated.append((run.record_file.stat().st_mtime, run.path))
    return [RunDirectory(path) for _, path in sorted(dated)]


def open_run(path: Path) -> RunDirectory:
    """Raises unless the folder is a run, and this account's."""
    run = RunDirectory(path.resolve())
    if not os.access(path, os.X_OK):
        raise InputError(
            f"only {account_name(path.stat().st_uid)} can open {path}.", "each account looks after its own runs."
        )
    if not run.is_run():
        raise InputError(f"{path} is not a run.", "`ibstack status --all` lists your runs.")
    run.require_own()
    return run


def _may_be_live(run: RunDirectory) -> bool:
    try:
        return not run.is_stale(run.state())
    except IbstackError:
        return run.has_heartbeat()


def find_run(name: str | os.PathLike[str] | None = None, *, but: Collection[Path] = ()) -> RunDirectory:
    """The run of this name or path; else IBSTACK_RUN's; else the only live one; else the latest.

    Those in `but` count only if there is no other.
    """
    wanted = os.fspath(name or os.environ.get("IBSTACK_RUN", ""))
    if wanted:
        path = Path(wanted) if "/" in wanted else runs_index() / wanted
        refresh_listing(path.parent)
        if path.is_dir():
            return open_run(path)
        if path.is_symlink():
            raise InputError(
                f"run {wanted} is kept in {path.readlink()}, which cannot be seen from here.",
                "in a container, add that folder with --bind, or use `ibstack exec`.",
            )
        raise InputError(f"there is no run {wanted}.", suggest(wanted, [r.name for r in all_runs()[-20:]], "runs"))
    runs = all_runs()
    runs = [run for run in runs if run.path not in but] or runs
    if not runs:
        raise InputError(
            f"there is no run in {runs_index()}.",
            "start one with `ibstack submit`. In a container, that folder and runs_dir must be bound.",
        )
    live = [run for run in runs if not run.has(run.end_file)]
    if len(live) > 1:
        live = [run for run in live if _may_be_live(run)] or live[-1:]
    if len(live) > 1:
        raise InputError(
            f"{len(live)} runs are live: {', '.join(run.name for run in live)}.", "name one, or set IBSTACK_RUN."
        )
    return (live or runs)[-1]
