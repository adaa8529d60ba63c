"""`ibstack doctor --run` over a real verbs device. Its ratios mean nothing under emulation."""

import json

import pytest

from tests.lab.guest import GUEST_MARKS

pytestmark = [*GUEST_MARKS, pytest.mark.slow]
PATIENCE = ("--dask", "distributed.comm.timeouts.connect=300s", "--dask", "distributed.comm.timeouts.tcp=300s")
DOCTOR = ("ibstack", "doctor", "--run", "--workers-per-node", "1", "--json", *PATIENCE)
# Slurm needs ib0, so the device moves to an interface that is down.
PORT_DOWN = "rdma link delete rxe0; ip link add spare type dummy; rdma link add rxe0 type rxe netdev spare"


def checks_of(result):
    print(result.stderr, result.stdout)
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def test_each_path_goes_over_rdma(two_cpu_guest):
    checks = checks_of(two_cpu_guest.run(*DOCTOR))
    assert {check["status"] for check in checks.values()} <= {"ok", "skipped"}
    assert {checks[name]["status"] for name in ("RDMA ports", "transfer", "kill", "scale", "stop")} == {"ok"}
    for path in ("client to worker", "client to scheduler", "worker to worker"):
        assert (checks[f"RDMA, {path}"]["status"], "rc_verbs/rxe0:1" in checks[f"RDMA, {path}"]["detail"]) == (
            "ok",
            True,
        )


def test_a_port_that_is_down_is_named(two_cpu_guest):
    result = two_cpu_guest.run(*DOCTOR, before=PORT_DOWN, check=False)
    checks = checks_of(result)
    assert (result.returncode, checks["RDMA ports"]["status"], checks["stop"]["status"]) == (1, "failed", "ok")
    assert "rxe0:1: the port is down" in checks["RDMA ports"]["detail"]
