"""The real job scripts in bash, with stand-ins for Slurm's commands and for the runtime."""

import json
import subprocess

import pytest

from ibstack.core.run.directory import FOLDERS, RunDirectory
from ibstack.core.settings.sections import SchedulerSettings, SlurmSettings
from ibstack.host.runs.run_files import run_files
from tests.pure.login_node import LoginNode
from tests.pure.simulation import planned


class Node(LoginNode):
    def job(self, script, *arguments, runtime="exit 0", waiting="", **settings):
        """`runtime` is shell in the runtime's place, with its scratch folder in $scratch."""
        run = RunDirectory(self.folder / "run")
        for name in ("scancel", "scontrol"):
            self.program(name, f'echo {name} "$@" >>{self.folder}/calls')
        self.program("squeue", f'case "$*" in *%E) printf "{waiting}" ;; esac')
        self.program("python", f"for scratch in {self.folder}/scratch/*; do {runtime}; done")
        place = {"workdir": str(self.folder), "python": str(self.folder / "bin/python")}
        submission = planned(run.path, **place | {"scratch": str(self.folder / "scratch")} | settings)
        for name, text in run_files(submission).items():
            self.write(f"run/{name}", text.encode())
        for name in FOLDERS:
            (run.path / name).mkdir(exist_ok=True)
        variables = {"PATH": f"{self.folder}/bin:/usr/bin:/bin", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1"}
        with (run.logs / "scheduler.log").open("a") as log:
            words = ["/bin/bash", run.path / "slurm" / script, run.path, *arguments]
            subprocess.run(words, env=variables, stdout=log, stderr=log, timeout=60, check=False)
        return run

    def calls(self):
        return (self.folder / "calls").read_text()


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return Node(tmp_path, monkeypatch, capsys)


def signalled(cause):
    line = f"*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 {cause} ***"
    return f"echo '{line}' >>run/logs/scheduler.log; kill $(ps -o ppid= -p $PPID); cat"


@pytest.mark.parametrize(
    ("runtime", "state", "code", "reason"),
    [
        (signalled("DUE TO NODE FAILURE"), "failed", "scheduler-failed", "the scheduler's job lost its node, n1"),
        (signalled("DUE TO TIME LIMIT"), "stopped", "time-limit", "the scheduler's job reached its time limit"),
        (signalled(""), "stopped", "cancelled", "the scheduler's job was cancelled"),
        ("exit 134", "failed", "scheduler-failed", "the scheduler on n1 died of signal 6 (Aborted)"),
        ("exit 3", "failed", "scheduler-failed", "the scheduler on n1 exited with status 3"),
    ],
    ids=["node", "time", "scancel", "signal", "status"],
)
def test_the_schedulers_script_says_why_it_ends_and_cancels_the_rest(node, runtime, state, code, reason):
    ending = node.job("scheduler.sbatch", runtime=runtime).ending()
    assert (ending.state, ending.reason_code, ending.reason) == (state, code, reason)
    assert "--name=run.workers.token\n" in node.calls()
    assert not list(node.folder.glob("scratch/*"))


def test_a_frozen_scheduler_ends_the_run(node):
    run = node.job(
        "scheduler.sbatch", runtime="echo alive >$scratch/to-shell; cat", scheduler=SchedulerSettings(grace=1)
    )
    assert "froze: it gave no sign for 1 s (scheduler.grace)" in run.ending().reason
    assert "--name=run.scheduler.token" in node.calls()


def test_waiting_jobs_are_released_at_once_but_a_users_dependency_stays(node):
    node.job(
        "scheduler.sbatch", runtime="sleep 1; exit 1", waiting="8,after:7(unfulfilled)\\n9,afterany:3(unfulfilled)\\n"
    )
    assert [line for line in node.calls().splitlines() if "update" in line] == ["scontrol update JobId=8 Dependency="]


def test_a_job_that_is_cancelled_as_its_scratch_folder_appears_removes_it(node):
    cancel = f'for made in {node.folder}/scratch/*/; do if [ -d "$made" ]; then kill "$JOB" $$; fi; done'
    for name in ("mkdir", "mktemp"):
        node.program(name, f'said=$(PATH=/usr/bin:/bin {name} "$@"); {cancel}; echo "$said"')
    run = node.job("workers.sbatch", "0", "cpu", "1", "1", "1", prologue="export JOB=$$")
    assert json.loads((run.exits / "0.0.json").read_text())["cancelled"]
    assert not list(node.folder.glob("scratch/*"))


def test_a_worker_job_records_that_its_scratch_folder_could_not_be_made(node):
    run = node.job("workers.sbatch", "0", "cpu", "1", "1", "1", scratch="/proc/nowhere")
    exit = json.loads((run.exits / "0.0.json").read_text())
    assert exit == {"status": 1, "stage": "scratch", "cancelled": False, "host": "n1"}


@pytest.mark.parametrize(
    ("prologue", "stage"),
    [
        ("source ./rc", "container"),
        (". ./rc\n[ -e /absent ] && echo never", "container"),
        ("source ./rc; false", "prologue"),
        ("source ./absent", "prologue"),
        ("module() { false; return 1; }; module load x", "prologue"),
    ],
)
def test_a_prologue_may_source_what_a_plain_job_may(node, prologue, stage):
    node.write(
        "rc",
        "false\nset -Cf -- x\nrun=/x node=9 host=x IFS=:\nrm() { :; }\ntrap : EXIT\nexport SEEN=1\n[ -t 0 ] && echo",
    )
    runtime = f"cat /dev/fd/${{IBSTACK_VARIABLES%:*}} >{node.folder}/environment; exit 0"
    run = node.job("workers.sbatch", "0", "cpu", "1", "1", "1", runtime=runtime, prologue=prologue)
    assert json.loads((run.exits / "0.0.json").read_text()).items() >= {"stage": stage, "host": "n1"}.items()
    assert not list(node.folder.glob("scratch/*"))
    assert stage == "prologue" or "SEEN=1" in (node.folder / "environment").read_text().split("\0")


def test_the_end_is_recorded_with_no_hard_links(node):
    node.program("ln", "exit 1")
    assert "exited with status 3" in node.job("scheduler.sbatch", runtime="exit 3").ending().reason


def test_what_a_role_prints_is_never_taken_for_slurms_word(node):
    run = node.job("scheduler.sbatch", runtime=signalled("DUE TO PREEMPTION").replace(">>run/logs/scheduler.log", ""))
    assert run.ending().reason_code == "cancelled"


def test_a_role_goes_on_printing_to_a_full_disk(node):
    (node.folder / "run/logs").mkdir(parents=True)
    (node.folder / "run/logs/scheduler.log").symlink_to("/dev/full")
    run = node.job("workers.sbatch", "0", "cpu", "1", "1", "1", runtime="seq 30000 && touch printed")
    assert (json.loads((run.exits / "0.0.json").read_text())["status"], (node.folder / "printed").exists()) == (0, True)


def test_workers_start_in_the_folder_that_their_chdir_option_names(node):
    (node.folder / "sub").mkdir()
    slurm = SlurmSettings(options=("--chdir=sub",))
    node.job("workers.sbatch", "0", "cpu", "1", "1", "1", runtime="touch here", slurm=slurm)
    assert (node.folder / "sub/here").exists()


@pytest.mark.parametrize(("mode", "stage"), [(0o777, "scratch"), (0o1777, "container")])
def test_scratch_is_refused_where_every_account_could_swap_it(node, mode, stage):
    (node.folder / "scratch").mkdir()
    (node.folder / "scratch").chmod(mode)
    run = node.job("workers.sbatch", "0", "cpu", "1", "1", "1")
    assert json.loads((run.exits / "0.0.json").read_text())["stage"] == stage
