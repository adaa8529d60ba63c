"""What Dask expects of any comm back end, on each way that large frames can take."""

import asyncio
import gc
import logging
import random
import socket
import threading

import dask.config
import numpy as np
import pytest
from distributed import Security
from distributed.comm import CommClosedError, connect, get_address_host, get_local_address_for, listen, resolve_address
from distributed.comm.core import FatalCommClosedError
from distributed.core import Status
from distributed.protocol import Serialized, deserialize, dumps, to_serialize

from ibstack.comm.endpoints import Channel
from ibstack.comm.libucp import UcxError
from ibstack.comm.messages import frames_of
from ibstack.comm.ucx_worker import Transfer
from ibstack.comm.wire_format import DEFAULT_THRESHOLD
from tests.comm.peers import MIB, block, carrying, dial, echo, exchange, listener, pair, security


def test_addresses():
    assert get_address_host("tls-ucx://127.0.0.1:123") == "127.0.0.1"
    assert resolve_address("tls-ucx://localhost:123") == "tls-ucx://127.0.0.1:123"
    assert get_local_address_for("tls-ucx://127.0.0.1:80") == "tls-ucx://127.0.0.1"


async def test_the_two_ends_agree_on_their_addresses(way):
    async with pair() as (near, far):
        assert (near.local_address, near.peer_address) == (far.peer_address, far.local_address)
        assert near.peer_address.startswith("tls-ucx://127.0.0.1:")
        assert near.peer_address in repr(near)
        assert bool(near.extra_info.get("peercert")) == (way in ("network", "over TLS"))
        assert near.handshake_options["pickle-protocol"] == 5


@pytest.mark.parametrize("seed", range(4))
async def test_any_frames_arrive_whole_and_in_order_both_ways(way, seed):
    dice = random.Random(seed)
    edges = [
        0,
        1,
        2**14,
        2**15,
        2**15 + 1,
        2**16,
        2**16 + 1,
        DEFAULT_THRESHOLD - 1,
        DEFAULT_THRESHOLD,
        DEFAULT_THRESHOLD + 1,
    ]

    def frame():
        array = block(dice.choice([dice.choice(edges), int(2 ** dice.uniform(0, 21))]), dice.randrange(99))
        array.flags.writeable = dice.random() < 0.5
        return dice.choice([array, array, array[::2], array.tobytes()])

    async with pair() as ends:
        sent = {end: [[frame() for _ in range(dice.choice([0, 1, 1, 3, 30]))] for _ in range(12)] for end in ends}
        for end, messages in sent.items():
            for message in messages:
                await end.write(carrying(*message))  # with nobody reading yet

        async def receive(end, messages):
            for message in messages:
                assert [bytes(part) for part in await end.read()] == [bytes(part) for part in message]

        await asyncio.gather(*map(receive, ends, reversed(sent.values())))
        assert [end.route().medium for end in ends] == [way, way]
        assert bool(ends[0].route().lanes) == (way != "over TLS")


async def test_a_frame_over_two_gibibytes():
    array = np.zeros(2**31 + 4096, np.uint8)
    array[:: 2**20], array[-1] = 7, 9
    async with pair() as (near, far):
        await near.write(carrying(array))
        (back,) = await far.read()
    assert (back.size, int(back[:: 2**20].sum()), back[-1], np.count_nonzero(back)) == (array.size, 7 * 2049, 9, 2050)


async def test_arrays_are_writeable_and_do_not_hold_each_other(way):
    async with pair() as (near, far):
        await near.write(carrying(block(100), block(100), block(70 * MIB), block(MIB)))
        arrays = await far.read()

    def owner(array):
        while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
            array = base
        return memoryview(array)

    assert all(array.flags.writeable for array in arrays)
    small, large, middling = (owner(array).nbytes - array.nbytes for array in arrays[1:])
    assert small == 0 and large <= 2 * MIB and middling <= 4096  # what aligning takes


async def test_a_listener_that_does_not_deserialise_passes_frames_on(way):
    async with pair(deserialize=False) as (near, far):
        await near.write({"plain": b"x" * MIB, "data": to_serialize(block(MIB))})
        message = await far.read()
        assert isinstance(message["data"], Serialized)
        assert (deserialize(message["data"].header, message["data"].frames) == block(MIB)).all()
        await far.write(message)
        assert (await near.read())["plain"] == b"x" * MIB


async def test_compressed_frames(way):
    async with pair() as (near, far):
        near.handshake_options["compression"] = "zlib"
        data = block(80 * MIB) // 128 * (np.arange(80 * MIB, dtype=np.uint8) == 0)
        assert await near.write(carrying(data)) < data.nbytes / 10
        assert ((await far.read())[0] == data).all()


async def test_a_message_that_cannot_be_serialised_leaves_the_connection_usable():
    async with pair() as (near, far):
        with pytest.raises(TypeError):
            await near.write(to_serialize(threading.Lock()), on_error="raise")
        await near.write("next")
        assert await far.read() == "next"


async def test_what_was_written_before_a_close_arrives(way):
    async with pair() as (near, far):
        await near.write(carrying(block(8 * MIB)))
        await near.write("last")
        closing = near.close()
        assert near.closed()
        assert ((await far.read())[0] == block(8 * MIB)).all()
        await closing
        assert await far.read() == "last"
        with pytest.raises(CommClosedError):
            await far.read()


# In line it is Dask's own close, which waits for a reader.
@pytest.mark.parametrize("way", ["shared memory", "local socket", "network"], indirect=True)
async def test_both_ends_close_with_unread_messages(way):
    async with pair() as ends:
        for end in ends:
            await end.write(carrying(block(8 * MIB)))
        await asyncio.wait_for(asyncio.gather(*(end.close() for end in ends)), 20)
        assert all(end.closed() for end in ends)


@pytest.mark.parametrize("ending", ["close", "abort"])
async def test_a_closed_connection_refuses_at_both_ends(way, ending):
    async with pair() as (near, far):
        await near.write(carrying(block(MIB)))
        await far.read()
        waiting = [asyncio.ensure_future(end.read()) for end in (near, far)]
        await asyncio.sleep(0.01)
        for _ in range(2):
            await near.close() if ending == "close" else near.abort()
        for attempt in (*waiting, near.read(), near.write("x"), far.read(), far.write(carrying(block(MIB)))):
            with pytest.raises(CommClosedError):
                await attempt
        assert near.closed() and far.closed()


async def test_an_idle_connection_knows_that_its_peer_has_closed(way):
    """Dask's pool asks before it uses one again."""
    async with pair() as (near, far):
        await near.write(carrying(block(MIB)))
        await far.read()
        assert not far.closed()
        await near.close()
        await asyncio.sleep(0.2)
        assert far.closed()


async def test_a_forgotten_connection_is_closed(way):
    accepted = asyncio.Queue()
    async with listener(accepted.put) as server:
        near, far = await dial(server.contact_address), await accepted.get()
        await near.write(carrying(block(MIB)))
        await far.read()
        await near.write("enough")
        await far.read()
        await far.write("done")
        await near.read()
        del near
        gc.collect()
        with pytest.raises(CommClosedError):
            await asyncio.wait_for(far.read(), 10)


async def test_many_clients_at_once(way):
    async def talk(address, seed):
        comm = await dial(address)
        await comm.write(carrying(block(MIB, seed)))
        (back,) = await comm.read()
        await comm.close()
        return (back == block(MIB, seed)).all()

    async with listener(echo, deserialize=False) as server:
        assert all(await asyncio.gather(*(talk(server.contact_address, seed) for seed in range(40))))


async def test_a_port_with_no_listener_times_out():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="Timed out"):
            await dial(f"tls-ucx://127.0.0.1:{unused.getsockname()[1]}", timeout=0.3)


async def test_a_peer_without_the_certificate_never_reaches_the_handler(caplog):
    caplog.set_level(logging.CRITICAL)
    accepted = asyncio.Queue()
    trusting = Security.temporary().get_connection_args("client")
    trusting["ssl_context"].verify_mode = 0
    async with listener(accepted.put) as server:
        for arguments in (Security.temporary().get_connection_args("client"), trusting):
            with pytest.raises(OSError):
                await connect(server.contact_address, timeout=1, **arguments)
        with pytest.raises(TypeError, match="ssl_context"):
            await connect(server.contact_address)
    with pytest.raises(TypeError, match="ssl_context"):
        listen("tls-ucx://127.0.0.1", accepted.put)
    assert accepted.empty()


async def test_a_stock_tls_client_with_the_certificate_is_served():
    async with listener(echo, deserialize=False) as server:
        comm = await connect(
            server.contact_address.replace("tls-ucx", "tls"), **security().get_connection_args("client")
        )
        await comm.write(carrying(block(MIB)))
        assert ((await comm.read())[0] == block(MIB)).all()
        await comm.close()


async def test_where_rdma_is_required_a_large_frame_with_no_way_is_an_error(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "self")
    with dask.config.set({"ibstack.require-rdma": True, "ibstack.threshold": "4KiB"}):
        async with pair() as (near, far):
            await near.write("small")
            assert await far.read() == "small"
            with pytest.raises(FatalCommClosedError, match="RDMA is required"):
                await near.write(carrying(block(4096)))


async def test_a_ucx_that_cannot_start_is_reported_and_frames_go_in_line(monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "absent0")
    async with pair() as (near, far):
        await near.write(carrying(block(MIB)))
        assert ((await far.read())[0] == block(MIB)).all()
        assert near.route().medium == "over TLS"
    assert "Large frames go over TLS, because UCX could not start with tcp" in caplog.text


async def test_after_a_path_has_failed_the_next_connection_goes_in_line(network, monkeypatch, caplog):
    def time_out(channel, buffers):
        transfer = Transfer(asyncio.get_running_loop())
        transfer.settle(UcxError("Endpoint timeout"))
        return transfer

    async with listener(echo, deserialize=False) as server:
        comm = await dial(server.contact_address)
        await exchange(comm, block(MIB))
        monkeypatch.setattr(Channel, "send", time_out)  # No cable can be pulled here.
        with pytest.raises(CommClosedError):
            await exchange(comm, block(MIB))
        comm = await dial(server.contact_address)
        assert (await exchange(comm, block(MIB)) == block(MIB)).all()
        assert comm.route().medium == "over TLS"
        await comm.close()
    assert "go over TLS, because an earlier transfer with this peer failed: Endpoint timeout" in caplog.text


@pytest.mark.parametrize(
    "message",
    [{"op": "x", "key": ("a", 1), "type": b"\x80", "at": [0.5, None]}, [{1, 2}], Status.running],
)
async def test_a_message_makes_the_frames_that_dask_would(message):
    async with pair() as (near, _):
        frames, sizes = await frames_of(near, message, None, "raise")
    assert (frames, sizes) == (dumps(message), [len(frame) for frame in frames])
