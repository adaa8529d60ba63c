"""Port discovery and the UCX settings chosen. Rails, DC and port affinity need hardware to be seen at work."""

import json
import os
import resource
import subprocess
import sys
import tarfile

import pytest

from ibstack.core.errors import IbstackError
from ibstack.core.fabric import checks
from ibstack.core.fabric.node_report import examine
from ibstack.core.fabric.ports import best_ports, discover_ports
from ibstack.core.fabric.transfers import Lane
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.settings.sections import UcxSettings
from ibstack.core.settings.spec import Spec
from ibstack.runtime.diagnostics.transfers import End, Trips, judge
from tests.lab.accounts import REPOSITORY
from tests.pure.simulation import plan


def add_port(sysfs, device, *, layer="InfiniBand", state="4: ACTIVE", rate=200, cpus=""):
    files = {"ports/1/link_layer": layer, "ports/1/state": state, "ports/1/rate": f"{rate} Gb/sec (4X HDR)"}
    for name, text in (files | {"device/local_cpulist": cpus}).items():
        path = sysfs / "class/infiniband" / device / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")


@pytest.fixture
def two_sockets(tmp_path):
    add_port(tmp_path, "mlx5_0", layer="Ethernet", rate=400)
    add_port(tmp_path, "mlx5_10", cpus="64-127")
    add_port(tmp_path, "mlx5_2", cpus="0-31,32-63")
    add_port(tmp_path, "ibp0s12f4", cpus="0-63")
    add_port(tmp_path, "mlx5_3", rate=100)
    add_port(tmp_path, "mlx5_4", state="1: DOWN", rate=400)
    return tmp_path


def variables(sysfs, cpus=(), ucx=None, **settings):
    return UcxPolicy.resolve(Spec(ucx=UcxSettings(**(ucx or {})), **settings), discover_ports(sysfs)).variables(
        "ib0", cpus
    )


def test_the_fastest_active_infiniband_ports_become_rails(two_sockets):
    assert variables(two_sockets)["UCX_NET_DEVICES"] == "ibp0s12f4:1,mlx5_2:1,mlx5_10:1"


@pytest.mark.parametrize("protocol", ["tls-ucx", "ucx"])
def test_two_workers_differ_in_nothing_but_their_ports_whatever_the_size_that_each_joined_at(two_sockets, protocol):
    early = variables(two_sockets, {64}, workers=8, protocol=protocol)
    late = variables(two_sockets, {3}, workers=2000, workers_per_node=128, protocol=protocol)
    assert [name for name in early | late if early.get(name) != late.get(name)] == ["UCX_NET_DEVICES"]
    # In UCX, RC costs 1 ns a peer and DC 60 ns in all, and RC is ruled out beyond 256 peers.
    assert 60 < int(early["UCX_NUM_EPS"]) <= 256
    assert int(early["UCX_MAX_RNDV_RAILS"]) >= 2


@pytest.mark.parametrize(
    ("device", "workers", "status"), [("mlx5_0", 2560, "ok"), ("mlx4_0", 512, "ok"), ("mlx4_0", 513, "warning")]
)
def test_a_large_run_on_an_adapter_with_no_dc_gets_a_warning(tmp_path, device, workers, status):
    add_port(tmp_path, device)
    assert checks.queue_pairs(Spec(workers=workers, workers_per_node=128), discover_ports(tmp_path)).status == status


def test_what_the_site_says_of_its_fabric_is_kept_and_doctor_shows_it(two_sockets, monkeypatch):
    (two_sockets / "ucx.conf").write_text(
        "UCX_IB_SL = 1\nUCX_TLS=tcp\n#UCX_IB_HOP_LIMIT=3\nUCX_IB_GID_INDEX=3 ; RoCE v2\n"
        "[Other machines]\nCPU model=Grace\nUCX_IB_PATH_MTU=512\n[All]\nUCX_DC_MLX5_TRAFFIC_CLASS=106\n"
    )
    for name, value in {"HOME": two_sockets, "UCX_IB_SL": 5, "UCX_IB_PKEY": "0x8002", "UCX_RNDV_THRESH": 1}.items():
        monkeypatch.setenv(name, str(value))
    chosen = variables(two_sockets, ucx={"env": {"UCX_IB_PKEY": "0x8003"}})
    kept = {"UCX_DC_MLX5_TRAFFIC_CLASS": "106", "UCX_IB_GID_INDEX": "3", "UCX_IB_PKEY": "0x8003", "UCX_IB_SL": "5"}
    assert {name: chosen[name] for name in chosen if "_IB_" in name or "_DC_" in name} == kept
    assert (chosen["UCX_TLS"], "UCX_RNDV_THRESH" in chosen) == ("rc,dc,sm,self", False)
    shown = {check.name: check.detail for check in examine(Spec(), None, two_sockets).checks}
    assert shown["site's UCX settings"].endswith("UCX_IB_GID_INDEX=3 UCX_IB_PKEY=0x8002 UCX_IB_SL=5")


@pytest.mark.parametrize(("cpus", "ports"), [({3}, "ibp0s12f4:1,mlx5_2:1"), ({64, 65}, "mlx5_10:1")])
def test_a_worker_gets_the_ports_near_its_cores(two_sockets, cpus, ports):
    assert variables(two_sockets, cpus)["UCX_NET_DEVICES"] == ports


@pytest.mark.parametrize(
    ("settings", "transports", "devices"),
    [
        ({"ucx": {"devices": ("mlx5_0",)}}, "rc,dc,sm,self", "mlx5_0:1"),
        ({"ucx": {"devices": ("mlx5_3:1",), "shared_memory": False}}, "rc,dc,self", "mlx5_3:1"),
        ({"ucx": {"env": {"UCX_TLS": "dc", "UCX_NET_DEVICES": "mlx5_3:1"}}}, "dc", "mlx5_3:1"),
        ({"rdma": "off"}, "sm,self", None),
        ({"protocol": "ucx", "ucx": {"infiniband": False}}, "sm,tcp,self", "ib0"),
        ({"protocol": "ucx", "ucx": {"devices": ("mlx5_2",)}}, "rc,dc,sm,tcp,self", "mlx5_2:1,ib0"),
        (
            {"protocol": "ucx", "ucx": {"devices": ("mlx5_2",), "rdmacm": True, "tcp": False}},
            "rc,dc,sm,self",
            "mlx5_2:1",
        ),
        ({"protocol": "tls"}, None, None),
    ],
)
def test_settings_override_discovery(two_sockets, settings, transports, devices):
    chosen = variables(two_sockets, **settings)
    assert (chosen.get("UCX_TLS"), chosen.get("UCX_NET_DEVICES")) == (transports, devices)


@pytest.mark.parametrize(("file", "other"), [("sm_lid", "0x7"), ("gids/0", "fec0:0000:0000:0002:0000:0000:0000:0001")])
def test_ports_on_separate_fabrics_are_not_rails_of_one(tmp_path, file, other):
    for number in range(3):
        add_port(tmp_path, f"mlx5_{number}")
        folder = tmp_path / f"class/infiniband/mlx5_{number}/ports/1"
        (folder / "gids").mkdir()
        (folder / "gids/0").write_text(f"fe80:0000:0000:0000:0002:c903:0001:000{number}\n")
        (folder / "sm_lid").write_text("0x1\n")
    (tmp_path / "class/infiniband/mlx5_0/ports/1" / file).write_text(other)
    assert variables(tmp_path)["UCX_NET_DEVICES"] == "mlx5_1:1,mlx5_2:1"


@pytest.mark.parametrize(
    ("ucx", "memory", "words"),
    [
        ({}, 2 * 2**30, ""),
        ({}, 2**29, "may pin 87 MiB of each worker's 512 MiB"),
        ({"devices": ("a", "b", "c", "d")}, 2 * 2**30, "may pin 348 MiB"),
        ({"env": {"UCX_TLS": "rc,sm"}}, 2 * 2**30, "over 65,536 queue pairs"),
        ({"infiniband": False}, 2**29, ""),
    ],
)
def test_a_plan_that_would_fill_a_node_gets_a_warning(ucx, memory, words):
    spec = Spec(workers=2048, workers_per_node=128, memory_per_worker=memory, ucx=UcxSettings(**ucx))
    notes = plan(spec).notes
    assert [words in note for note in notes] == [True] * bool(words)


def test_soft_roce_gets_what_an_older_ucx_needs_to_connect(tmp_path):
    add_port(tmp_path, "rxe0", layer="Ethernet")
    assert variables(tmp_path)["UCX_UD_VERBS_ETH_DGID_CHECK"] == "n"


def test_a_named_port_that_is_down_is_an_error(two_sockets):
    with pytest.raises(IbstackError, match=r"(?s)none of the RDMA ports mlx5_4 is active.*mlx5_2:1 \(active\)"):
        variables(two_sockets, ucx={"devices": ("mlx5_4",)})


@pytest.mark.parametrize(("device", "kind"), [("hfi1_0", "Omni-Path"), ("i40iw0", "iWARP")])
def test_unsupported_fabrics_are_named(tmp_path, device, kind):
    add_port(tmp_path, device)
    assert kind in UcxPolicy.resolve(Spec(), discover_ports(tmp_path)).summary("ib0")
    with pytest.raises(IbstackError, match=f"RDMA is required, but {device}:1: {kind} is not supported"):
        variables(tmp_path, rdma="require")


@pytest.mark.parametrize(
    ("sample", "ports"),
    [
        ("gpud-h100", [f"mlx5_{number}:1" for number in (0, 1, 4, 5, 6, 7, 8, 9)]),
        ("node_exporter", ["mlx4_0:1", "mlx4_0:2"]),
        ("procfs", ["mlx4_0:1", "mlx4_0:2"]),
        ("soft-roce", ["rxe0:1"]),
    ],
)
def test_sysfs_of_real_machines(shared_data, tmp_path, sample, ports):
    with tarfile.open(shared_data / f"sysfs/{sample}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    best = best_ports(discover_ports(tmp_path / "sys"))
    assert [port.name for port in best] == ports
    assert all(port.packets() for port in best)


def test_doctor_prints_the_devices_even_when_a_check_fails(two_sockets):
    (two_sockets / "module/mlx5_core").mkdir(parents=True)
    (two_sockets / "module/mlx5_core/version").write_text("4.7-3.2.9\n")
    result = subprocess.run(
        [sys.executable, "-m", "ibstack", "doctor", "--json", "--sysfs", two_sockets],
        env={"HOME": str(two_sockets), "PYTHONPATH": str(REPOSITORY), "IBSTACK_SITE_CONFIG": os.devnull},
        capture_output=True,
        check=False,
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["rdma_devices"]) == (1, ["ibp0s12f4:1", "mlx5_2:1", "mlx5_10:1"])
    assert ["MOFED 4.7" in check["detail"] for check in report["checks"] if check["status"] == "failed"] == [True]


@pytest.mark.parametrize(("workers", "status"), [(32, "ok"), (2560, "warning")])
def test_the_default_map_count_is_a_warning_for_a_large_run(two_sockets, workers, status):
    (two_sockets / "max_map_count").write_text("65530\n")
    assert (
        checks.map_count(Spec(workers=workers), discover_ports(two_sockets), two_sockets / "max_map_count").status
        == status
    )


@pytest.mark.parametrize(("limit", "status"), [(2**16, "failed"), (2**29, "warning"), (resource.RLIM_INFINITY, "ok")])
def test_locked_memory(two_sockets, monkeypatch, limit, status):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (0, limit))  # a test cannot raise its hard limit
    monkeypatch.setattr(checks, "_may_lock_without_limit", lambda: False)
    assert checks.locked_memory(Spec(), discover_ports(two_sockets)).status == status
    assert checks.locked_memory(Spec(), []).status == "ok"


@pytest.mark.parametrize(
    ("target", "transports", "packets", "ok"),
    [
        ("n2", ["rc_mlx5"], 5000, True),
        ("n2", ["dc_mlx5"], None, True),
        ("n2", [], 5000, False),
        ("n2", ["tcp"], 5000, False),
        ("n2", ["rc_verbs", "tcp"], 12, False),
        ("n1", ["cma"], 0, True),
    ],
)
def test_verify_fails_when_rdma_was_expected_and_not_used(target, transports, packets, ok):
    ends = [End(host, ["mlx5_0:1"]) for host in ("n1", target)]
    found = Trips(True, [Lane(name, "") for name in transports], 1, packets)
    assert judge("worker to worker", *ends, 2**20, found).ok == ok
