"""A scheduler and its workers in this process, on loopback, with a store for each pretended node."""

from contextlib import contextmanager

from distributed import Client, Security, SpecCluster, Worker

from ibstack.runtime.dask_internals.shuffle_run import join_store
from ibstack.runtime.exchange.store import Store
from ibstack.runtime.scheduler.server import RunScheduler


class StoreWorker(Worker):
    def __init__(self, *arguments, store=None, **options):
        super().__init__(*arguments, **options)
        if store:
            store.folder.mkdir(exist_ok=True)
            join_store(self, store)


@contextmanager
def running_nodes(folder, nodes="aabbc", protocol="tls-ucx", **store_options):
    """`nodes` has a letter for each worker."""
    security = Security.temporary() if protocol.startswith("tls") else None
    place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": protocol, "security": security}
    workers = {
        f"{node}-{index}": {
            "cls": StoreWorker,
            "options": place | {"nthreads": 2, "store": Store(node, folder / node, **store_options)},
        }
        for index, node in enumerate(nodes)
    }
    scheduler = {"cls": RunScheduler, "options": place}
    with SpecCluster(workers, scheduler, security=security) as cluster, Client(cluster) as client:
        yield client


def with_shuffle(client, shuffle, compute):
    """The result of `compute`, which must have started that kind of shuffle and no other."""
    scheduler = client.cluster.scheduler
    scheduler.use_shuffle(shuffle)
    before = scheduler.shuffles_started.copy()
    try:
        result = compute()
    finally:
        scheduler.use_shuffle("node")
    assert set(scheduler.shuffles_started - before) == {shuffle}
    return result
