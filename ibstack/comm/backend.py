"""Registers tls-ucx:// with Dask. A listener has a TLS port, as on tls://, and a Unix socket for its own account and node.

That socket is named for the listener's certificate. A client tries it only once a TLS listener with that certificate has let
it in, so a process with another key stays out, though it is of the same account.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import CommClosedError
from distributed.comm.tcp import BaseTCPBackend, TLSConnector, TLSListener

from ibstack.comm import gpu_memory, transports, unix_sockets
from ibstack.comm.connection import TlsUcx
from ibstack.comm.fork_safe_sockets import hang_up
from ibstack.comm.local import LocalComm
from ibstack.comm.messages import POLICY_OPTION
from ibstack.comm.tls_socket import TlsSocketMaker
from ibstack.comm.tls_streams import clear_errors_on_close

PREFIX = "tls-ucx://"
_LOCAL_FORMAT = 1
clear_errors_on_close()

_shown_by: WeakKeyDictionary[ssl.SSLContext, bytes | None] = WeakKeyDictionary()
_admitted_by: WeakKeyDictionary[ssl.SSLContext, bytes] = WeakKeyDictionary()
_handlers: set[asyncio.Task[None]] = set()


def _uses_unix_sockets() -> bool:
    return bool(transports.shared_memory_transports(transports.wanted()))


def _socket_name(certificate: bytes, host: str, port: int) -> str:
    return unix_sockets.socket_name(_LOCAL_FORMAT, certificate, host, port)


def _certificate_of(context: ssl.SSLContext) -> bytes | None:
    """A context tells it only in a handshake, so this has half of one in memory."""
    if context not in _shown_by:
        asking = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        asking.check_hostname, asking.verify_mode = False, ssl.CERT_NONE
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client, server = asking.wrap_bio(back, there), context.wrap_bio(there, back, server_side=True)
        _shown_by[context] = None
        with suppress(ssl.SSLError, ValueError):  # Before TLS 1.3 it fails, and there is no Unix socket.
            for end in (client, server, client):
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
            _shown_by[context] = client.getpeercert(binary_form=True)
    return _shown_by[context]


def _with_tls_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {"ssl_options": TlsSocketMaker.of(arguments["ssl_options"])}


class TlsUcxConnector(TLSConnector):
    prefix = PREFIX
    comm_class = TlsUcx

    def _get_connect_args(self, **options: Any) -> dict[str, Any]:
        return _with_tls_sockets(super()._get_connect_args(**options))

    async def connect(self, address: str, deserialize: bool = True, **options: Any) -> Any:
        context, (host, port) = options.get("ssl_context"), parse_host_port(address)
        if context is None:
            raise TypeError(
                f"{PREFIX}{address} lets in only those that have its run's certificate, and there is no ssl_context. "
                "Use ibstack.connect() in place of Client(address), or ibstack.connect(RUN) if you have several runs."
            )
        # GPU memory needs UCX, within a node too.
        if not (_uses_unix_sockets() and isinstance(context, ssl.SSLContext)) or (
            gpu_memory.is_enabled and deserialize
        ):
            return await self._connect_by_tls(address, deserialize, options)
        known = _admitted_by.get(context)
        if not (line := known and unix_sockets.connect_as_same_user(_socket_name(known, host, port))):
            comm = await self._connect_by_tls(address, deserialize, options)
            if not (line := await self._change_to_unix_socket(comm, context, port)):
                return comm
        return LocalComm(line, PREFIX + unparse_host_port(host, 0), PREFIX + address, deserialize)

    async def _connect_by_tls(self, address: str, deserialize: bool, options: dict[str, Any]) -> TlsUcx:
        comm: TlsUcx = await super().connect(address, deserialize, **options)
        comm.policy = options.get(POLICY_OPTION)
        return comm

    @staticmethod
    async def _change_to_unix_socket(comm: TlsUcx, context: ssl.SSLContext, port: int) -> socket.socket | None:
        try:
            certificate, host = comm.stream.socket.getpeercert(binary_form=True), comm.stream.socket.getpeername()[0]
        except (OSError, AttributeError):  # It has closed already, which Dask's handshake will find.
            return None
        if not (line := unix_sockets.connect_as_same_user(_socket_name(certificate, host, port))):
            return None
        try:
            await comm.read()  # Only its first message shows that the listener has taken this end's certificate.
        except BaseException:
            line.close()
            raise
        finally:
            comm.abort()
        _admitted_by[context] = certificate
        return line


class TlsUcxListener(TLSListener):
    prefix = PREFIX
    comm_class = TlsUcx
    _unix_listener: unix_sockets.SameUserListener | None = None

    def _get_server_args(self, **options: Any) -> dict[str, Any]:
        return _with_tls_sockets(super()._get_server_args(**options))

    async def start(self) -> None:
        await super().start()
        if not (_uses_unix_sockets() and (certificate := _certificate_of(self.server_args["ssl_options"].context))):
            return
        self._address = self.contact_address
        host, port = parse_host_port(self._address.removeprefix(PREFIX))
        self._peers_address = PREFIX + unparse_host_port(host, 0)
        if listening := unix_sockets.claim(_socket_name(certificate, host, port)):
            self._unix_listener = unix_sockets.SameUserListener(listening, self._admit)

    def _admit(self, line: socket.socket) -> None:
        comm = LocalComm(line, self._address, self._peers_address, self.deserialize)
        comm.allow_offload = self.allow_offload
        _handlers.add(task := asyncio.create_task(self._serve(comm)))
        task.add_done_callback(_handlers.discard)

    async def _serve(self, comm: LocalComm) -> None:
        if not self._unix_listener:  # stopped since
            comm.abort()
            return
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return
        await self.comm_handler(comm)

    def stop(self) -> None:
        listener, self._unix_listener = self._unix_listener, None
        if listener:
            hang_up(listener.socket)
            listener.close()
        super().stop()


class TlsUcxBackend(BaseTCPBackend):
    _connector_class = TlsUcxConnector
    _listener_class = TlsUcxListener
