"""ibstack's TLS socket, against Python's own at the other end."""

import random
import socket
import ssl
from contextlib import contextmanager, suppress

import pytest
from distributed import Security

from ibstack.comm.tls_socket import TlsSocketMaker
from tests.comm.peers import MIB, security

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


@contextmanager
def connected(client_security=None, buffer_bytes=None):
    """Ours is the server."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        near, far = socket.create_connection(listening.getsockname()), listening.accept()[0]
    near.setblocking(False)
    if buffer_bytes:
        far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_bytes)
    asking = (client_security or security()).get_connection_args("client")["ssl_context"]
    asking.verify_mode = ssl.CERT_NONE  # So any refusal is the server's.
    maker = TlsSocketMaker.of(security().get_listen_args("worker")["ssl_context"])
    with (
        asking.wrap_socket(near, do_handshake_on_connect=False) as pythons,
        maker.wrap_socket(far, server_side=True, server_hostname=None) as ours,
    ):
        yield ours, pythons


def shake_hands(*ends):
    waiting = list(ends)
    while waiting:
        for end in waiting:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
                waiting.remove(end)


def when_ready(call):
    while True:
        with suppress(*WOULD_BLOCK):
            return call()


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_arrives_whole_through_full_buffers_and_reads_of_any_size(seed):
    dice = random.Random(seed)
    data, sizes = memoryview(dice.randbytes(6 * MIB)), (1, 100, 2**14, 2**14 + 1, 70_000, 3 * MIB)
    with connected(buffer_bytes=2**15 if seed % 2 else None) as ends:
        shake_hands(*ends)
        for sender, receiver in (ends, ends[::-1]):
            arrived, sent, filled, size = memoryview(bytearray(len(data))), 0, 0, dice.choice(sizes)
            while filled < len(data):
                with suppress(*WOULD_BLOCK):
                    while sent < len(data):
                        sent, size = sent + sender.send(data[sent : sent + size]), dice.choice(sizes)
                with suppress(*WOULD_BLOCK):
                    filled += receiver.recv_into(arrived[filled : filled + dice.choice(sizes)])
            assert arrived == data


def test_it_keeps_little_for_a_peer_that_does_not_read():
    with connected() as (ours, pythons):
        shake_hands(ours, pythons)
        data = bytes(8 * MIB)
        with suppress(BlockingIOError):
            while True:
                ours.send(data)
        assert 0 < len(ours._unsent) < MIB // 4


def test_the_end_of_the_stream_comes_after_its_data():
    with connected() as (ours, pythons):
        shake_hands(ours, pythons)
        pythons.send(b"last words")
        socket.socket.shutdown(pythons, socket.SHUT_WR)
        assert [when_ready(lambda: ours.recv_into(bytearray(4))) for _ in range(4)] == [4, 4, 2, 0]


def test_a_record_that_the_peer_did_not_encrypt_is_an_error():
    with connected() as (ours, pythons):
        shake_hands(ours, pythons)
        socket.socket.send(pythons, b"\x17\x03\x03\x00\x20" + bytes(32))
        with pytest.raises(ssl.SSLError, match=r"(?i)record.(mac|layer)"):
            when_ready(lambda: ours.recv_into(bytearray(32)))


def test_a_client_with_another_certificate_is_refused_and_told_why():
    with connected(Security.temporary()) as (ours, pythons):
        with pytest.raises(ssl.SSLError, match="CERTIFICATE_VERIFY_FAILED"):
            shake_hands(ours, pythons)
        with pytest.raises(ssl.SSLError, match="ALERT"):
            when_ready(lambda: pythons.recv(1))


def test_it_leaves_bbr_and_keeps_any_other_congestion_control():
    def algorithm(line):
        return line.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")

    with connected() as (ours, pythons):
        assert algorithm(ours) == (b"reno" if algorithm(pythons).startswith(b"bbr") else algorithm(pythons))
