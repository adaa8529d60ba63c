"""What a GPU node works out from sysfs and its driver's version. The trees are made up, after an eight-GPU server."""

import pytest

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ports import discover_ports
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.settings.sections import UcxSettings
from ibstack.core.settings.spec import Spec
from ibstack.runtime.diagnostics.gpu_checks import gpudirect
from ibstack.runtime.gpu.devices import Driver, Gpu, check_driver
from ibstack.runtime.gpu.placement import place_gpu_workers

EVERY_CORE = range(128)
# Switch: its socket's cores, and its cards. Each has two GPUs.
SWITCHES = {
    "pci0000:00/0000:00:01.1": ("0-63", ["mlx5_2", "mlx5_3"]),
    "pci0000:00/0000:00:03.1": ("0-63", ["mlx5_0"]),
    "pci0000:80/0000:80:01.1": ("64-127", ["mlx5_10"]),
    "pci0000:c0/0000:c0:01.1": ("64-127", []),
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture
def placements(tmp_path):
    gpus = []
    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    for switch, (cores, cards) in SWITCHES.items():
        for _ in range(2):
            gpus.append(Gpu(str(len(gpus)), "A100", "", f"0000:{len(gpus) + 16:02x}:00.0"))
            write(tmp_path / "devices" / switch / gpus[-1].bus / "local_cpulist", cores)
            (tmp_path / "bus/pci/devices" / gpus[-1].bus).symlink_to(tmp_path / "devices" / switch / gpus[-1].bus)
        for card in cards:
            place, port = tmp_path / "devices" / switch / f"0000:{card}:00.0", tmp_path / "class/infiniband" / card
            write(place / "local_cpulist", cores)
            write(place / f"net/ib{card[5:]}/dev_port", 0)
            write(port / "ports/1/state", "4: ACTIVE")
            write(port / "ports/1/link_layer", "InfiniBand")
            (port / "device").symlink_to(place)

    def assign(chosen=range(8), allowed=EVERY_CORE, **ucx):
        policy = UcxPolicy.resolve(
            Spec(gpus_per_node=8, protocol="ucx", ucx=UcxSettings(**ucx)), discover_ports(tmp_path)
        )
        return place_gpu_workers([gpus[index] for index in chosen], policy, "ib0", allowed, 2, tmp_path)

    return assign


def devices(placements):
    return [placement.variables["UCX_NET_DEVICES"].removesuffix(",ib0") for placement in placements]


def test_each_gpu_gets_the_port_on_its_switch_else_on_its_socket(placements):
    assert devices(placements()) == ["mlx5_2:1", "mlx5_3:1", "mlx5_0:1", "mlx5_0:1", *["mlx5_10:1"] * 4]
    assert {placement.variables["UCX_TLS"] for placement in placements()} == {"rc,dc,sm,tcp,self,cuda"}
    assert [min(placement.cpus) for placement in placements()] == [0] * 4 + [64] * 4


def test_the_choice_is_among_the_ports_that_the_user_named(placements):
    assert devices(placements([0, 7], devices=("mlx5_0", "mlx5_3"))) == ["mlx5_3:1", "mlx5_0:1"]


def test_rdmacm_keeps_the_port_that_has_the_address(placements):
    assert devices(placements([2, 7], rdmacm=True, infiniband=True)) == ["mlx5_0:1", "mlx5_10:1,mlx5_0:1"]


@pytest.mark.parametrize(
    ("chosen", "allowed", "expected", "explained"),
    [
        ([5], {66, 67}, [{66, 67}], False),
        ([5], {2, 3}, [{2, 3}], True),
        ([0, 5], {2, 3, 66, 67}, [{2, 3}, {66, 67}], False),
        ([0, 1], {2, 66, 67, 68}, [{2, 66, 67, 68}] * 2, True),
    ],
)
def test_on_a_shared_node_workers_keep_to_slurms_cores(placements, chosen, allowed, expected, explained):
    found = placements(chosen, allowed)
    assert [placement.cpus for placement in found] == expected
    assert any("enforce-binding" in placement.note for placement in found) == explained


def test_a_driver_serves_its_own_major_version_and_older_ones():
    check_driver(Driver("525.60", (12, 0)), 12)
    check_driver(Driver("580.65", (13, 0)), 12)
    with pytest.raises(IbstackError, match=r"(?s)CUDA 13, which is too new for driver 570.*--cuda 12"):
        check_driver(Driver("570.86", (12, 8)), 13)
    with pytest.raises(IbstackError, match="driver 525 or later"):
        check_driver(Driver("470.57", (11, 4)), 12)


@pytest.mark.parametrize(
    ("file", "text", "kernel", "status"),
    [
        ("module/nvidia_peermem/version", "550", "4.18.0-553.el8", "ok"),
        ("driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64", "5.14.0-427.el9", "ok"),
        ("driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64", "5.4.0-100", "warning"),
        ("driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module", "6.8.0", "warning"),
    ],
)
def test_gpudirect_needs_peer_memory_or_dmabuf(tmp_path, file, text, kernel, status):
    write(tmp_path / file, text)
    assert gpudirect(has_rdma=True, kernel=kernel, sysfs=tmp_path, proc=tmp_path).status == status
