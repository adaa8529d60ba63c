"""What the login node, a client and the scheduler's calls make of faults, from files and made-up answers."""

import asyncio
import os
import socket
import time
from dataclasses import replace

import pytest

from ibstack.core.errors import IbstackError, SlurmDown
from ibstack.core.records import write_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Ending, RunState
from ibstack.core.run.waiting import wait_for_state
from ibstack.core.settings.sections import SchedulerSettings, SlurmSettings
from ibstack.core.slurm.commands import QueueRow, parse_queue
from ibstack.core.slurm.jobs import split
from ibstack.host.runs.dashboard import find_dashboard
from ibstack.host.runs.lifecycle import reconcile
from ibstack.host.runs.status import status_of
from ibstack.host.slurm.adapter import Slurm
from ibstack.runtime.client import joining
from ibstack.runtime.job_script import Answer
from ibstack.runtime.scheduler.slurm_calls import SlurmCalls
from tests.pure.simulation import planned


@pytest.fixture
def run(tmp_path):
    write_record(tmp_path / "run.json", planned(tmp_path).record)
    return RunDirectory(tmp_path)


def publish(run, age=0, **fields):
    state = RunState("tls://n1:1", ("127.0.0.1", 1), "n1", "TCP", None, 0, ready=True, time=time.time() - age)
    write_record(run.state_file, replace(state, **fields))


def test_scheduler_that_loses_its_node(run):
    publish(run)
    reconcile(
        run, [QueueRow("7", None, "NODE_FAIL", 0, "", "n1", run.record.job_name("scheduler"), "")], submitted=True
    )
    status = status_of(run, [])
    assert (status.state, status.reason_code) == ("failed", "scheduler-failed")
    assert status.reason == "the scheduler's job lost its node"


@pytest.mark.parametrize(("age", "state"), [(5, "running"), (400, "failed")])
def test_run_that_slurm_does_not_list_is_another_clusters_while_it_reports(run, age, state):
    publish(run, age)
    reconcile(run, [], submitted=True)
    assert status_of(run, []).state == state


def test_a_client_does_not_wait_for_a_frozen_scheduler(run):
    publish(run, age=400)
    with pytest.raises(IbstackError, match="has been silent for 6m"):
        wait_for_state(run, None, ready=True)


def test_login_node_that_cannot_reach_the_scheduler(run, monkeypatch):
    def closed_network(*_):
        raise PermissionError(13, "Permission denied")

    publish(run)
    monkeypatch.setattr(socket, "create_connection", closed_network)
    with pytest.raises(IbstackError, match="run the client as a job"):
        joining.prepare_network(run, run.state())
    assert status_of(run, []).state == "running"


@pytest.mark.parametrize(
    ("said", "kind", "hint"),
    [
        ("Access/permission denied", IbstackError, "set slurm.submit_command: ssh LOGIN sbatch"),
        ("Socket timed out on send/recv operation", SlurmDown, "try again when `sinfo` works"),
    ],
)
def test_a_refused_sbatch_withdraws_the_arrays_before_it(run, said, kind, hint):
    class Script:
        commands, answers = [], iter([Answer(0, "8\n", ""), Answer(1, "", said), Answer(0, "", "")])

        async def call(self, command):
            self.commands.append(command)
            return next(self.answers)

    group = replace(run.record.groups[0], workers_per_node=1, array_limit=1)
    with pytest.raises(IbstackError, match=said) as caught:
        asyncio.run(SlurmCalls(run, Script()).submit(group, split(group, 2, 1)))
    assert (type(caught.value), hint in caught.value.hint, Script.commands[-1]) == (kind, True, ["scancel", "8"])


def test_a_dependency_given_to_the_scheduler_holds_the_whole_run():
    scheduler, workers = planned(scheduler=SchedulerSettings(options=("--dependency=afterany:3",))).jobs
    assert "--dependency=afterany:3" in scheduler.argv
    assert [word for word in workers.argv if "dependency" in word] == ["--dependency=after:<scheduler>"]


def test_dashboard_on_every_address_or_off(run):
    publish(run, dashboard=("0.0.0.0", 4321))
    route = find_dashboard(run, 8787)
    assert (route.url, route.tunnel) == ("http://n1:4321/status", [])
    publish(run)
    with pytest.raises(IbstackError, match="has its dashboard off"):
        find_dashboard(run, 8787)


def test_one_empty_answer_from_squeue_does_not_fail_a_pending_run(run, monkeypatch):
    pending, start = QueueRow("7", None, "PENDING", 60, "", "", run.record.job_name("scheduler"), "None"), time.time()
    for seconds, rows in ((0, []), (20, [pending]), (40, []), (50, [])):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: start + seconds)
        reconcile(run, rows, submitted=True)
        assert not run.ending()
    monkeypatch.setattr(time, "time", lambda: start + 75)
    reconcile(run, [], submitted=True)
    assert "has left the queue" in run.ending().reason


@pytest.mark.parametrize("reason", ["JobLaunchFailure", "RaisedSignal:53(Real-time_signal_19)"])
def test_nodes_that_cannot_write_the_log_are_told_apart_from_a_prolog(run, reason):
    reconcile(
        run, [QueueRow("7", None, "FAILED", 0, "", "n1", run.record.job_name("scheduler"), reason)], submitted=True
    )
    assert ("Prolog" in run.ending().reason, "runs_dir" in run.ending().hint) == (False, True)


@pytest.mark.parametrize("others", ["", "7|N/A|RUNNING|1:00:00|N/A|n1|{name}|None\n"])
def test_a_revoked_copy_in_a_federation_is_not_the_jobs_end(run, others):
    rows = parse_queue(
        ("7|N/A|REVOKED|1:00:00|N/A||{name}|None\n" + others).format(name=run.record.job_name("scheduler"))
    )
    reconcile(run, rows, submitted=True)
    assert (len(rows), rows[0].state == "RUNNING", run.ending()) == (1, bool(others), None)


@pytest.mark.parametrize(
    "said", ["Slurm backup controller in standby mode", "Rate limit exceeded, please retry momentarily"]
)
def test_a_controller_that_turns_a_job_away_is_asked_again(tmp_path, said):
    script = f'if [ -e "$0" ]; then echo 42; else touch "$0"; echo "sbatch: error: {said}" >&2; exit 1; fi'
    assert Slurm(SlurmSettings()).submit(["/bin/sh", "-c", script, str(tmp_path / "asked")]) == "42"


def test_the_end_is_recorded_with_no_hard_links(run, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for reason in ("first", "second"):
        run.end(Ending("stopped", reason))
    assert run.ending().reason == "first"
