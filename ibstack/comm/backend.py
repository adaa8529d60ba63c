"""Registers tls-ucx:// with Dask. Connecting and listening are exactly those of tls://."""

from __future__ import annotations

from distributed.comm.tcp import TLS, BaseTCPBackend, TLSConnector, TLSListener

PREFIX = "tls-ucx://"


class TlsUcxConnector(TLSConnector):
    prefix = PREFIX
    comm_class = TLS


class TlsUcxListener(TLSListener):
    prefix = PREFIX
    comm_class = TLS


class TlsUcxBackend(BaseTCPBackend):
    _connector_class = TlsUcxConnector
    _listener_class = TlsUcxListener
