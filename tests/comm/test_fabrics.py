"""Two ends that each have a network for UCX, and cannot reach each other on it.

No second fabric is here. Each end is given the address of a UCX worker that never answers.
"""

import asyncio

import dask.config
import pytest
from distributed.comm import CommClosedError

from ibstack.comm import endpoints, transports
from ibstack.comm.messages import HANDSHAKE_KEY
from ibstack.comm.ucx_worker import UcxWorker, open_worker
from tests.comm.peers import MIB, block, carrying, pair

ELSEWHERE = "InfiniBand fe80:0000:0000:0000 0x7"


def misdirect(monkeypatch, *, gives_up):
    loop = asyncio.new_event_loop()  # It never runs.
    absent, connect = UcxWorker(open_worker(transports.context()), loop), UcxWorker.connect

    def connect_to_the_absent(worker, _, on_failure):
        if gives_up:  # UCX's TCP then reports what verbs would after their last retry.
            asyncio.get_running_loop().call_later(0.2, absent.close)
        return connect(worker, absent.address, on_failure)

    monkeypatch.setattr(UcxWorker, "connect", connect_to_the_absent)
    monkeypatch.setattr(endpoints, "_TRIAL_SECONDS", 0.3)
    return absent


def name_fabric(ends, fabric):
    for end in ends:
        end.remote_info[HANDSHAKE_KEY]["FABRIC"] = fabric


async def route_of_a_frame(near, far):
    await near.write(carrying(block(MIB)))
    assert ((await far.read())[0] == block(MIB)).all()
    return near.route()


@pytest.mark.parametrize(("fabric", "cause"), [(ELSEWHERE, "on separate fabrics"), ("", "does not answer over RDMA")])
async def test_frames_go_in_line_and_no_connection_is_lost(network, monkeypatch, fabric, cause):
    absent = misdirect(monkeypatch, gives_up=not fabric)
    for _ in range(2):
        async with pair() as ends:
            name_fabric(ends, fabric)
            route = await route_of_a_frame(*ends)
            assert (route.medium, cause in route.obstacle) == ("over TLS", True)
        monkeypatch.setattr(UcxWorker, "send", None)  # The next connection knows without a trial.
    absent.close()


async def test_a_fabric_that_only_has_a_new_subnet_manager_is_used(network):
    async with pair() as ends:
        name_fabric(ends, ELSEWHERE)
        assert (await route_of_a_frame(*ends)).medium == "network"


async def test_where_rdma_is_required_the_connection_fails_and_says_why(network, monkeypatch, caplog):
    absent = misdirect(monkeypatch, gives_up=False)
    with dask.config.set({"ibstack.require-rdma": True}):
        async with pair() as ends:
            name_fabric(ends, ELSEWHERE)
            with pytest.raises(CommClosedError):
                await route_of_a_frame(*ends)
    assert "RDMA is required" in caplog.text and "separate fabrics" in caplog.text
    absent.close()


@pytest.mark.parametrize(("has_dc", "medium"), [(True, "over TLS"), (False, "network")])
async def test_a_client_of_an_earlier_release_goes_in_line_where_it_would_choose_otherwise(
    network, monkeypatch, has_dc, medium
):
    monkeypatch.setattr(transports, "may_take_dc", lambda: has_dc)
    async with pair() as (near, far):
        name_fabric([far], None)
        assert (await route_of_a_frame(near, far)).medium == medium
