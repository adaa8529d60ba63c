"""Registers tls-ucx:// with Dask. Connecting and listening are exactly those of tls://."""

from distributed.comm.tcp import BaseTCPBackend, TLSConnector, TLSListener

from ibstack.comm.connection import TlsUcx
from ibstack.comm.tls_streams import clear_errors_on_close

PREFIX = "tls-ucx://"
clear_errors_on_close()


class TlsUcxConnector(TLSConnector):
    prefix = PREFIX
    comm_class = TlsUcx


class TlsUcxListener(TLSListener):
    prefix = PREFIX
    comm_class = TlsUcx


class TlsUcxBackend(BaseTCPBackend):
    _connector_class = TlsUcxConnector
    _listener_class = TlsUcxListener
