"""A process may be a client of several runs, and each of its connections follows its own run."""

import pytest
from distributed.comm import connect
from distributed.comm.core import FatalCommClosedError

from ibstack.comm.messages import POLICY_OPTION, BulkPolicy
from tests.comm.peers import block, carrying, echo, exchange, listener, security


async def test_each_connection_has_its_runs_policy(network):
    async def dial(**policy):
        options = security().get_connection_args("client") | {POLICY_OPTION: BulkPolicy(threshold=None, **policy)}
        return await connect(server.contact_address, **options)

    async with listener(echo) as server:
        outside = await dial(may_use_ucx=False, needs_rdma=False)
        inside = await dial(may_use_ucx=True, needs_rdma=True)
        barred = await dial(may_use_ucx=False, needs_rdma=True)
        for comm in (outside, inside):
            assert (await exchange(comm, block(2**20)) == block(2**20)).all()
        assert (outside.route().medium, inside.route().medium) == ("over TLS", "network")
        with pytest.raises(FatalCommClosedError, match="RDMA is required"):
            await barred.write(carrying(block(2**20)))
        for comm in (outside, inside):
            await comm.close()
