"""Within a node: who gets through a listener's Unix socket, and what a connection costs."""

import asyncio
import os
import pwd
import subprocess
from pathlib import Path

import psutil
import pytest
from distributed.comm import connect

from ibstack.comm import unix_sockets
from tests.comm.peers import MIB, block, carrying, dial, echo, echo_process, exchange, listener, pair, security
from tests.lab import accounts

KNOCK = """
line = socket.socket(socket.AF_UNIX)
line.connect(name)
print(len(line.recv(100)))
"""
SQUAT = """
door = socket.create_server(name, family=socket.AF_UNIX)
print(flush=True)
print(len(door.accept()[0].recv(100)))
"""


def stranger(code, name):
    accounts.require()
    program = f"import socket\nname = {name!r}\n{code}"
    nobody = pwd.getpwnam("daemon")
    return subprocess.Popen(["/usr/bin/python3", "-c", program], user=nobody.pw_uid, cwd="/", stdout=subprocess.PIPE)


async def test_another_account_is_turned_away_before_a_byte_is_sent():
    accepted = asyncio.Queue()
    async with listener(accepted.put) as server:
        with stranger(KNOCK, server._unix_listener.socket.getsockname()) as visitor:
            assert await asyncio.to_thread(visitor.stdout.read) == b"0\n"
    assert accepted.empty()


async def test_a_door_that_another_account_has_taken_is_not_used():
    async with listener(echo, deserialize=False) as server:
        name = server._unix_listener.socket.getsockname()
        server._unix_listener.close()
        server._unix_listener = None
        with stranger(SQUAT, name) as squatter:
            squatter.stdout.readline()
            comm = await dial(server.contact_address)
            assert (await exchange(comm, block(MIB)) == block(MIB)).all()
            assert (comm.route().medium, squatter.stdout.read()) == ("over TLS", b"0\n")
            await comm.close()


def test_an_account_that_a_user_namespace_cannot_name_is_never_taken_for_ones_own(monkeypatch):
    with unix_sockets.claim(name := unix_sockets.socket_name("test", os.getpid())):
        unix_sockets.connect_as_same_user(name).close()
        monkeypatch.setattr(unix_sockets, "_unknown_uid", os.geteuid)
        assert unix_sockets.connect_as_same_user(name) is None


async def test_after_one_handshake_a_connection_is_one_descriptor_and_no_tcp():
    keys = security().get_connection_args("client")
    async with echo_process() as (process, address):
        await (await connect(address, **keys)).close()
        await asyncio.sleep(0.2)
        peer, opened = psutil.Process(process.pid), tcp_connections_opened()
        before = peer.num_fds()
        comms = [await connect(address, **keys) for _ in range(200)]
        await asyncio.gather(*(exchange(comm, block(MIB)) for comm in comms))
        assert peer.num_fds() - before == 200
        assert tcp_connections_opened() - opened < 150  # Other tests count too.
        await asyncio.gather(*(comm.close() for comm in comms))


def tcp_connections_opened():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line[:4] == "Tcp:")
    return int(values[names.index("ActiveOpens")])


@pytest.mark.parametrize("way", ["shared memory", "local socket"], indirect=True)
async def test_a_message_of_thousands_of_shards(way):
    shards = [block(2**14 + number, number) for number in range(2500)]
    async with pair() as (near, far):
        await near.write(carrying(*shards))
        assert all((back == shard).all() for back, shard in zip(await far.read(), shards, strict=True))


async def test_a_peer_whose_messages_nobody_reads_is_held_back():
    async with pair() as (near, far):
        for seed in range(20):
            await near.write(carrying(block(MIB, seed)))
            await asyncio.sleep(0.005)
        assert len(far._wire.inbox) == 1
        for seed in range(20):
            assert ((await far.read())[0] == block(MIB, seed)).all()
