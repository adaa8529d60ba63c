"""`ibstack doctor --run`: a short run on two nodes, put through what a real one meets."""

import json
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.fabric.checks import FAILED, OK, SKIPPED, WARNING, Check
from ibstack.core.fabric.site_report import CLIENT_STEPS, PORTS, SCALE, START, STEPS, Finding, SiteReport
from ibstack.core.fabric.ucx_policy import NO_DEVICE, wants_rdma
from ibstack.core.records import decode
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.spec import UNAUTHENTICATED, Spec
from ibstack.core.units import format_duration, plural
from ibstack.host.container.roles import role_command, role_variables
from ibstack.host.interrupts import signals_as_interrupts
from ibstack.host.runs import lifecycle
from ibstack.host.runs.launch import launch
from ibstack.host.runs.owner_watch import end_with_owner, watch_owner
from ibstack.host.runs.preparation import prepare
from ibstack.host.runs.readiness import startup_times, wait_until_ready
from ibstack.host.runs.scaling import request_size
from ibstack.host.runs.status import NodeStatus, Status

_NODES = 2
_WORKERS_A_NODE = 4
_TIME_LIMIT = 1800
# Two nodes stand idle while one more job waits.
_QUEUE_SECONDS = 120


def small_run(spec: Spec) -> Spec:
    """Keeps all that describes the site and the software, and nothing of the size of the user's own runs."""
    each = spec.gpus_per_node or spec.workers_per_node or _WORKERS_A_NODE
    return replace(
        spec,
        workers=_NODES * each,
        workers_per_node=spec.workers_per_node if spec.gpus_per_node else each,
        nodes_per_job=None if spec.here else _NODES,  # As two jobs they could share a node, or start hours apart.
        min_workers=None,
        cpu_workers=0,
        pools={},
        adapt=None,
        renew=False,
        time=min(spec.time, _TIME_LIMIT),
        min_time=None,
        retire_before=None,
        dashboard="off",
        scheduler=replace(spec.scheduler, time=None),
    )


def prove_site(spec: Spec, baseline: str, say: Callable[[str], None]) -> SiteReport:
    if baseline not in ("tls", "tcp"):
        raise InputError(f"--baseline cannot be {baseline!r}.", "give tls or tcp.")
    if baseline in UNAUTHENTICATED and spec.require_authentication:
        raise InputError("tcp has no authentication, and require_authentication is set.", "leave out --baseline.")
    spec = small_run(spec)
    say(
        f"This takes {_NODES} nodes for about five minutes, and at most {format_duration(spec.time)}. "
        "The scheduler and one more worker each have a small job. Ctrl-C ends them all."
    )
    if baseline in UNAUTHENTICATED:
        say("While stock Dask runs on tcp, anyone who can reach those nodes can run code as you.")
    trial = _Trial(SiteReport(socket.gethostname(), baseline=baseline), say)
    trial.carry_out(spec)
    return trial.report


def ports_check(spec: Spec, nodes: Sequence[NodeStatus]) -> Check:
    """A run would go on over TCP without its port, which is what a site most needs to hear."""
    lacking = [node for node in nodes if not node.rdma_devices]
    if not lacking:
        return Check(PORTS, OK, "; ".join(f"{node.host}: {', '.join(node.rdma_devices)}" for node in nodes))
    detail = "; ".join(f"{node.host}: {node.transport}" for node in lacking)
    if not wants_rdma(spec) or all(NO_DEVICE in node.transport for node in lacking):
        return Check(PORTS, SKIPPED, detail)
    hint = "show this to your administrator, or choose other nodes. With --rdma off, this checks the rest."
    return Check(PORTS, FAILED, detail, hint)


@dataclass
class _Trial:
    report: SiteReport
    say: Callable[[str], None]
    steps_left: list[str] = field(default_factory=lambda: list(STEPS))
    _reason_shown: str = ""

    @property
    def _has_failed(self) -> bool:
        return any(check.status == FAILED for check in self.report.checks)

    def carry_out(self, spec: Spec) -> None:
        """Ends at the first failure, since later steps would only hold the nodes."""
        run = None
        try:
            submission = prepare(spec)
            for note in submission.notes:
                self.say(f"Note: {note}")
            run = launch(submission)
            with signals_as_interrupts():
                watch_owner(run, os.getpid())
                self.report.run = run.name
                self.say(f"Submitted run {run.name}.")
                for step in (self._start, self._run_client, self._scale):
                    if not self._has_failed:
                        step(run)
        except IbstackError as error:
            detail = " ".join([error.message, *error.excerpt.splitlines()[-3:]])
            self._note(Finding(self.steps_left[0], [Check(self.steps_left[0], FAILED, detail, error.hint)]))
        finally:
            self.report.checks += [Check(step, SKIPPED, "an earlier step has failed") for step in self.steps_left]
            if run:
                self.report.checks.append(_stop(run))

    def _note(self, finding: Finding) -> None:
        self.steps_left.remove(finding.step)
        self.report.checks += finding.checks
        self.report.ratios |= finding.ratios
        if self.steps_left and not self._has_failed:
            self.say(f"Checking: {self.steps_left[0]}")

    def _show_wait(self, status: Status) -> None:
        if status.reason and status.reason_code != self._reason_shown:
            self._reason_shown = status.reason_code
            self.say(f"Waiting: {status.reason}")

    def _start(self, run: RunDirectory) -> None:
        status = wait_until_ready(run, None, None, self._show_wait)
        times = ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in startup_times(run).items())
        hosts = " and ".join(node.host for node in status.nodes)
        checks = [Check(START, OK, f"{plural(status.workers, 'worker')} on {hosts}: {times}")]
        self._note(Finding(START, checks + [Check("note", WARNING, note) for note in status.notes]))
        self.report.rdma_devices = sorted({name for node in status.nodes for name in node.rdma_devices})
        self._note(Finding(PORTS, [ports_check(run.record.spec, status.nodes)]))

    def _run_client(self, run: RunDirectory) -> None:
        """A broken fabric can hang a transfer, so each step has a deadline."""
        command, patience = (
            role_command(run, "diagnostics.site_checks", self.report.baseline),
            run.record.spec.startup_timeout,
        )
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=role_variables(), **streams) as client:  # type: ignore[call-overload]
            end_with_owner(run, client.pid)
            try:
                while self.steps_left[0] in CLIENT_STEPS and not self._has_failed:
                    (deadline := threading.Timer(patience, client.terminate)).start()
                    try:
                        line, is_late = client.stdout.readline(), deadline.finished.is_set()
                    finally:
                        deadline.cancel()
                    if not line:
                        run.raise_if_ended()
                        problem = f"took over {format_duration(patience)}" if is_late else "ended its client"
                        raise IbstackError(f"this step {problem}.", f"see `ibstack logs --errors {run.name}`.")
                    with suppress(ValueError):  # An activation script may print too.
                        self._note(decode(Finding, json.loads(line)))
                with suppress(subprocess.TimeoutExpired):
                    client.wait(30)
            finally:
                client.terminate()

    def _scale(self, run: RunDirectory) -> None:
        spec = run.record.spec
        if spec.here:
            self._note(Finding(SCALE, [Check(SCALE, SKIPPED, "an allocation cannot grow")]))
            return
        wanted, start = spec.workers + 1, time.monotonic()

        try:
            request_size(run, wanted)
        except InputError as refusal:
            check = Check(SCALE, WARNING, f"the site's limits leave no room for another job: {refusal.message}")
        else:
            if reason := _wait_for_growth(run, wanted):
                check = Check(SCALE, WARNING, f"Slurm took the new job, and has not started it: {reason}")
            else:
                check = Check(SCALE, OK, f"from {spec.workers} to {wanted} workers in {time.monotonic() - start:.1f} s")
        self._note(Finding(SCALE, [check]))


def _wait_for_growth(run: RunDirectory, workers: int) -> str:
    """Slurm's reason, if the new job stays in the queue."""
    try:
        wait_until_ready(run, workers, _QUEUE_SECONDS)
    except IbstackError:
        if pending := [row for row in lifecycle.list_jobs(run) if row.pending]:
            return pending[0].why()
        wait_until_ready(run, workers, run.record.spec.startup_timeout)
    return ""


def _stop(run: RunDirectory) -> Check:
    try:
        lifecycle.stop(run)
    except IbstackError as error:
        return Check("stop", FAILED, error.message, error.hint)
    return Check("stop", OK, f"no job is left. `ibstack logs {run.name}` has the logs")
