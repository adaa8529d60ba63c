import asyncio
import inspect
import os

import pytest

from ibstack.comm import endpoints

# UCX's TCP transport, on loopback, stands for RDMA here. tests/verbs has the real thing.
_TRANSPORTS = {"shared memory": "sm", "local socket": "sysv", "network": "tcp", "over TLS": "self"}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a coroutine test in a loop of its own, and sees that it leaves no link open."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}

    async def run():
        await asyncio.wait_for(pyfuncitem.obj(**arguments), 120)
        await asyncio.sleep(0.05)
        assert endpoints.current_ucx().links == {}

    asyncio.run(run())
    return True


@pytest.fixture(autouse=True)
def clean_ucx_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("UCX_")]:
        monkeypatch.delenv(name)


@pytest.fixture(params=_TRANSPORTS)
def way(request, monkeypatch):
    """The way that large frames take in this test, chosen as a user would."""
    monkeypatch.setenv("UCX_TLS", _TRANSPORTS[request.param])
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    return request.param


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
