"""Each way in which RDMA fails in silence or hangs gets its own error."""

import glob

import pytest

from tests.lab.accounts import checkout_variables

BINDS = ",".join(filter(None, [checkout_variables().get("APPTAINER_BIND"), "/dev/infiniband"]))
# Debian's, which came with QEMU, is older than the one that the image's UCX was built for.
OLDER_VERBS = next(iter(glob.glob("/usr/lib/*/libibverbs.so.1")), "libibverbs1 is not installed")
FAULTS = {
    "device hidden": (["APPTAINER_CONTAIN=1"], [], "is hidden from the container", "add --bind /dev/infiniband"),
    "nodev bind": ([f"APPTAINER_BIND={BINDS}"], [], "is mounted nodev", "do not bind /dev/infiniband"),
    "low locked memory": (
        [],
        ["--prologue", "ulimit -l 8192"],
        "may lock only 8 MiB",
        "PropagateResourceLimitsExcept=MEMLOCK",
    ),
    "no verbs module": ([], ["--bind", "/mnt:/opt/ibstack/lib/ucx"], "was built without verbs", "rebuild the image"),
    "mixed libraries": ([], ["--bind", f"{OLDER_VERBS}:/opt/ibstack/lib/libibverbs.so.1"], "IBVERBS_", "bind no verbs"),
    "no RDMA transport": ([], ["--set", "ucx.env=UCX_TLS=dc"], "offers no working RDMA transport", "remove UCX_TLS"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_fails_with_the_cause_and_the_fix(guest, fault):
    variables, options, cause, fix = FAULTS[fault]
    result = guest.run("env", *variables, "ibstack", "submit", "--wait", *options, check=False)
    error, _, hint = result.stderr.partition("Error:")[2].partition("Hint:")
    assert (result.returncode, cause in error, fix in hint) == (1, True, True), result.stderr


def test_doctor_proves_a_transfer_on_a_compute_node(guest):
    report = guest.ibstack_json("doctor", "--job", "--contain")
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["host"], report["rdma_devices"]) == ("n1", ["rxe0:1"])
    assert {check["status"] for check in checks.values()} == {"ok"}
    assert "rc_verbs/rxe0:1" in checks["UCX"]["detail"]
