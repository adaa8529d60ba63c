"""Each way in which RDMA fails in silence or hangs gets its own error."""

import glob

import pytest

from tests.lab.guest import GUEST_MARKS

pytestmark = GUEST_MARKS
# What every agent, scheduler and client calls first. A whole run for each fault would take minutes here.
PREFLIGHT = """
from ibstack import IbstackError
from ibstack.core.settings.sections import UcxSettings
from ibstack.core.settings.spec import Spec
from ibstack.runtime.startup.preflight import preflight
from ibstack.runtime.startup.network import Network
try:
    preflight(Network.resolve(Spec(ucx=UcxSettings(env=%r)), "workers"))
except IbstackError as error:
    print(error)
"""
# Debian's, which came with QEMU, is older than the one that the image's UCX was built for.
OLDER_VERBS = next(iter(glob.glob("/usr/lib/*/libibverbs.so.1")), "libibverbs1 is not installed")
FAULTS = {
    "device hidden": (["--contain"], {}, "is hidden from the container", "add --bind /dev/infiniband"),
    "nodev bind": (["--bind", "/dev/infiniband"], {}, "is mounted nodev", "do not bind /dev/infiniband"),
    "no verbs module": (["--bind", "/mnt:/opt/ibstack/lib/ucx"], {}, "was built without verbs", "rebuild the image"),
    "mixed libraries": (["--bind", f"{OLDER_VERBS}:/opt/ibstack/lib/libibverbs.so.1"], {}, "IBVERBS_", "bind no verbs"),
    "no RDMA transport": ([], {"UCX_TLS": "dc"}, "offers no working RDMA transport", "remove UCX_TLS"),
}
COMMONEST = ("device hidden", "nodev bind")


@pytest.mark.parametrize(
    "fault", [pytest.param(fault, marks=[] if fault in COMMONEST else pytest.mark.slow) for fault in FAULTS]
)
def test_each_fault_has_its_cause_and_its_fix(booted_guest, fault):
    options, variables, cause, fix = FAULTS[fault]
    result = booted_guest.python("-c", PREFLIGHT % variables, options=options)
    error, _, hint = result.stdout.partition("Hint:")
    assert (cause in error, fix in hint) == (True, True), result.stdout + result.stderr


@pytest.mark.slow
def test_a_run_fails_when_a_worker_node_may_lock_too_little_memory(guest):
    on_workers = 'if [ -n "$SLURM_ARRAY_TASK_ID" ]; then ulimit -l 8192; fi'
    result = guest.run("ibstack", "submit", "--wait", "--dashboard", "off", "--prologue", on_workers, check=False)
    assert result.returncode == 1
    for words in ("worker job", "has RDMA (rxe0:1) but may lock only 8 MiB", "PropagateResourceLimitsExcept=MEMLOCK"):
        assert words in result.stderr


@pytest.mark.slow
def test_doctor_proves_a_transfer_on_a_compute_node(guest):
    report = guest.ibstack_json("doctor", "--job", "--contain")
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["host"][0], report["rdma_devices"]) == ("n", ["rxe0:1"])
    assert {check["status"] for check in checks.values()} == {"ok"}
    assert "rc_verbs/rxe0:1" in checks["UCX"]["detail"]
