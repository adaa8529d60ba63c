"""A pytest plugin that runs distributed's own shuffle tests on the node's shuffle. Its wheels do not have them.

Copy distributed/shuffle/tests from its repository to FOLDER, and from the root of ibstack's, in a network namespace:

    pytest -c /dev/null -p tests.comm.dasks_own_tests FOLDER/test_{shuffle,rechunk,merge,merge_column_and_index}.py
"""

import inspect
import itertools
import re
import sys
import tempfile
from pathlib import Path

import pytest
from distributed import Scheduler, Worker
from distributed.utils_test import *  # noqa: F403  Its fixtures.

from ibstack.runtime.dask_internals.shuffle_run import join_store
from ibstack.runtime.dask_internals.shuffle_scheduler import NodeShuffles
from ibstack.runtime.exchange.store import Store

# Tests that name these block, replace or inspect the very parts that the node's shuffle does without.
_REPLACED = re.compile(
    r"ShuffleRun\b(?!Manager)|RechunkRun|TestPool|ShardsBuffer|shuffle_receive|ShuffleReceive|[iI]nputs_?[dD]one"
)
_DIFFERENT = {
    "test_bad_disk": "it removes the worker's folder, in which no shard lies",
    "test_replace_stale_shuffle": "it waits for a message from each input, and small ones wait for the barrier",
    "test_flaky_connect_fails_without_retry": "the same error comes at the barrier",
}


def pytest_configure(config):
    sys.modules["distributed.shuffle.tests"] = package = type(sys)("distributed.shuffle.tests")
    package.__path__ = [str(Path(config.args[0]).parent)]


def pytest_collection_modifyitems(items):
    for item in items:
        if _REPLACED.search(inspect.getsource(item.function)):
            item.add_marker(pytest.mark.skip("it tests the inside of Dask's own run"))
        elif item.name in _DIFFERENT:
            item.add_marker(pytest.mark.skip(_DIFFERENT[item.name]))


@pytest.fixture(autouse=True)
def on_the_nodes_shuffle(monkeypatch):
    """Workers belong to two nodes in turn."""
    make_scheduler, make_worker, nodes = Scheduler.__init__, Worker.__init__, itertools.cycle("ab")

    def scheduler_with_shuffles(scheduler, *arguments, **options):
        make_scheduler(scheduler, *arguments, **options)
        if type(scheduler.extensions["shuffle"]) is NodeShuffles.__base__:
            NodeShuffles(scheduler)

    def worker_with_store(worker, *arguments, **options):
        make_worker(worker, *arguments, **options)
        (folder := Path(stores, node := next(nodes))).mkdir(exist_ok=True)
        join_store(worker, Store(node, folder))

    monkeypatch.setattr(Scheduler, "__init__", scheduler_with_shuffles)
    monkeypatch.setattr(Worker, "__init__", worker_with_store)
    with tempfile.TemporaryDirectory() as stores:
        yield
