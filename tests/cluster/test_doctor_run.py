"""`ibstack doctor --run` on real Slurm and in a real image. Unless a ready image is named, it runs from the installed wheel."""

import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.lab.cluster import eventually

STEPS = ["start", "shuffle", "Dask's own shuffle", "transfer", "kill", "scale", "stop"]
RDMA = ["RDMA ports", "RDMA, client to worker", "RDMA, client to scheduler", "RDMA, worker to worker"]


def listening_ports(pid):
    """psutil would look in this process's network namespace, and not in the node's."""
    folder = Path(f"/proc/{pid}")
    own = {os.path.realpath(link).rpartition("/")[2] for link in (folder / "fd").iterdir()}
    rows = [line.split() for table in ("tcp", "tcp6") for line in (folder / "net" / table).read_text().splitlines()]
    return sum(row[3] == "0A" and f"socket:[{row[9]}]" in own for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "baseline"), [((), "tls"), (("--baseline", "tcp"), "tcp")])
def test_the_lab_passes_with_rdma_skipped_and_the_bundle_has_the_ratios(alice, lab, options, baseline):
    words = ("doctor", "--run", "--workers-per-node", "2", "--json", "--bundle", "site.json", *options)
    result = alice.ibstack(*words, timeout=500)
    print(result.stderr, result.stdout)
    assert result.stderr.startswith("This takes 2 nodes for about five minutes")
    report, bundle = json.loads(result.stdout), json.loads((alice.folder / "site.json").read_text())
    checks = {check["name"]: check for check in report["checks"]}
    statuses = {name: check["status"] for name, check in checks.items()}
    assert statuses == dict.fromkeys(STEPS, "ok") | dict.fromkeys(RDMA, "skipped")
    assert "there is no RDMA device" in checks["RDMA ports"]["detail"]
    assert len(set(re.findall(r"\bn\d+", checks["start"]["detail"]))) == 2
    assert ("anyone who can reach those nodes" in result.stderr) == (baseline == "tcp")
    assert report["baseline"] == baseline and set(report["ratios"]) == {"shuffle", "dask_shuffle", "transfer"}
    assert bundle["ratios"] == report["ratios"] and checks["shuffle"] in bundle["checks"]
    assert not lab.jobs()
    alice.ibstack("submit", "--dry-run", "--site", "site.json")


@pytest.mark.slow
def test_stock_dask_listens_only_on_tls_and_ctrl_c_ends_it_with_the_run(alice, lab):
    def listeners():
        """For each of stock Dask's processes that listens, on how many ports."""
        counts = [listening_ports(process.pid) for process in lab.processes("stock_dask")]
        return [count for count in counts if count]

    with alice.start("ibstack", "doctor", "--run", "--workers-per-node", "1") as doctor:
        assert any("Checking: shuffle" in line for line in doctor.stderr)
        eventually(lambda: len(listeners()) == 3)
        assert listeners() == [1, 1, 1]
        assert all('"protocol": "tls"' in process.cmdline()[-1] for process in lab.processes("stock_dask"))
        family = [login := psutil.Process(doctor.pid), *login.children()]
        (command,) = [
            process for process in family if "python" in process.cmdline()[0] and "doctor" in process.cmdline()
        ]
        os.kill(command.pid, signal.SIGINT)
        assert doctor.wait(60) == 130
    lab.wait_until_empty()
    eventually(lambda: not lab.processes("diagnostics"))


@pytest.mark.slow
def test_the_sites_fabric_settings_reach_a_contained_job_from_shell_file_and_prologue(alice):
    folder = alice.write("site/ucx.conf", "UCX_IB_GID_INDEX=3\nUCX_TLS=tcp\n").parent
    words = ("doctor", "--job", "--contain", "--json", "--prologue", "export UCX_IB_PKEY=0x8002")
    report = json.loads(alice.ibstack(*words, env={"UCX_IB_SL": "5", "UCX_CONFIG_DIR": folder}).stdout)
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert details["site's UCX settings"] == "UCX_IB_GID_INDEX=3 UCX_IB_PKEY=0x8002 UCX_IB_SL=5"
