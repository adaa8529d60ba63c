"""The node's shuffle when something is lost, full, foreign or doubled. tests/loopback kills real processes."""

import errno
import os
import time
from contextlib import closing

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Worker, wait
from distributed.shuffle._exceptions import P2POutOfDiskError

from ibstack.runtime.dask_internals import shuffle_fit, shuffle_run
from ibstack.runtime.exchange import store
from ibstack.runtime.exchange.batches import batches_of, pack
from ibstack.runtime.exchange.store import OutputReader, ShardsLost, ShuffleFiles, Store
from tests.comm.shuffle_cluster import running_nodes, with_shuffle
from tests.lab.cluster import eventually


def transposing(rows=4, width=2**16):
    whole = np.random.default_rng(0).random((rows, rows * width))
    return whole, da.from_array(whole, (1, -1)).rechunk((rows, width), method="p2p", block_size_limit=1)


def add(files, number, shards, slots=range(2)):
    for batch in batches_of(number, b"prelude", slots, [(slot, memoryview(data)) for slot, data in shards.items()]):
        files.append([batch.entry], pack(batch.pieces, memoryview(bytearray(batch.size))))


def read_slot(files, slot, inputs):
    with closing(OutputReader(files, slot, inputs)) as reader:
        shards = [reader.find(number) for number in reader.inputs()]
        targets = [bytearray(shard.size) for shard in shards]
        for shard, target in zip(shards, targets, strict=True):
            reader.read(shard, memoryview(target))
    return targets


def test_an_input_that_ran_twice_counts_once_and_no_file_with_a_name_holds_a_shard(tmp_path):
    first, second = (ShuffleFiles(Store("a", tmp_path), "1") for _ in range(2))
    add(first, 0, {0: b"secret", 1: b"b"})
    add(second, 0, {0: b"secret", 1: b"b"})
    add(second, 1, {1: b"cd"})
    assert (read_slot(first, 0, 2), read_slot(second, 1, 2)) == ([b"secret", b""], [b"b", b"cd"])
    indexes = list(tmp_path.glob("*/*"))
    assert [(b"secret" in index.read_bytes(), index.stat().st_mode & 0o777) for index in indexes] == [
        (False, 0o600)
    ] * 2


def test_a_reader_takes_neither_a_part_of_the_inputs_nor_another_file_for_the_whole(tmp_path):
    files, other = (ShuffleFiles(Store("a", tmp_path), name) for name in "12")
    add(files, 0, {0: b"ours"})
    with pytest.raises(ShardsLost, match="1 of 2 inputs"):
        read_slot(files, 0, 2)
    add(other, 0, {0: b"else"})
    os.dup2(other.reserve(0)[0].descriptor, files.reserve(0)[0].descriptor)  # as when a pid is used again
    with pytest.raises(ShardsLost, match="no longer holds"):
        read_slot(files, 0, 1)


@pytest.mark.parametrize("protocol", ["tcp", "tls-ucx"])
def test_a_store_in_memory_overflows_and_ends_with_the_shuffle(tmp_path, protocol, network, monkeypatch):
    """Over UCX, parcels land in the files that are in memory."""
    whole, rechunked = transposing()
    landed, sizes, close = [], [], ShuffleFiles.close
    monkeypatch.setattr(shuffle_run, "map_range", lambda *place: landed.append(place) or store.map_range(*place))

    def note_sizes(files):
        sizes.extend((file.is_in_memory, file.size) for file in files._files.values())
        close(files)

    monkeypatch.setattr(ShuffleFiles, "close", note_sizes)
    with running_nodes(tmp_path, "ab", protocol, overflow=tmp_path, memory_limit=10 * 2**20) as client:
        assert np.array_equal(with_shuffle(client, "node", rechunked.compute), whole)
        eventually(lambda: len(sizes) == 4 and not list(tmp_path.glob("*/*")), 10)
    assert [0 < size <= 3.5 * 2**20 for is_in_memory, size in sizes if is_in_memory] == [True, True]
    assert bool(landed) == (protocol == "tls-ucx")


@pytest.mark.parametrize("width", [8, 2**17], ids=["at the barrier", "in a transfer"])
def test_a_full_disk_on_another_node_is_dasks_error_with_the_folder(tmp_path, monkeypatch, width):
    write_all = store.write_all

    def write_unless_on_b(descriptor, views, position):
        if position and os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{tmp_path}/b/"):
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        write_all(descriptor, views, position)

    monkeypatch.setattr(store, "write_all", write_unless_on_b)
    with running_nodes(tmp_path, "ab") as client:
        rows = client.persist(da.ones((2, 2 * width), chunks=(1, -1)), workers="a-0")
        with pytest.raises(P2POutOfDiskError) as raised:
            rows.rechunk((2, width), method="p2p", block_size_limit=1).compute()
    assert raised.value.__notes__[0] == f"{tmp_path}/b on node b: Disk quota exceeded."


def test_a_stock_worker_that_joins_turns_a_shuffle_into_dasks_until_it_leaves(tmp_path):
    whole, _ = transposing(width=4)
    gate = tmp_path / "gate"

    def wait_in_the_last_row(row, block_id=None):
        while block_id[0] == 3 and not gate.exists():
            time.sleep(0.01)
        return row

    with running_nodes(tmp_path, "ab", "tcp") as client:
        scheduler = client.cluster.scheduler
        rows = da.from_array(whole, (1, -1)).map_blocks(wait_in_the_last_row, meta=whole[:0])
        result = client.compute(rows.rechunk((4, 4), method="p2p", block_size_limit=1))
        eventually(lambda: scheduler.shuffles_started, 10)

        async def join():
            return await Worker(scheduler.address, name="stock", host="127.0.0.1", dashboard_address="127.0.0.1:0")

        worker = client.sync(join)
        gate.touch()
        assert np.array_equal(result.result(), whole)
        assert (scheduler.shuffles_started, scheduler.shuffle_in_force()) == ({"node": 1, "dask": 1}, "dask")
        assert "worker stock cannot share" in scheduler.notes()[0]
        client.sync(worker.close)
        eventually(lambda: scheduler.shuffle_in_force() == "node", 10)


class Table(pd.DataFrame):
    @property
    def _constructor(self):
        return Table


def test_an_unknown_type_gets_dasks_own_and_outputs_are_placed_at_the_barrier(tmp_path):
    numbers = {"key": np.arange(40) % 7}
    with running_nodes(tmp_path, "aab") as client:
        scheduler, turned_away = client.cluster.scheduler, []
        restrict = scheduler.handlers["shuffle_restrict_task"]
        scheduler.handlers["shuffle_restrict_task"] = lambda **task: turned_away.append(task) or restrict(**task)
        plain = dd.from_pandas(pd.DataFrame(numbers), 4)
        merged = plain.merge(plain, on="key", shuffle_method="p2p", broadcast=False)
        with_shuffle(client, "node", lambda: wait([merged.persist(), (transposing(width=4)[1] + 1).persist()]))
        assert (turned_away, scheduler.notes()) == ([], [])

        table = dd.from_map(Table, [numbers] * 3, meta=Table(numbers)[:0]).shuffle(
            "key", shuffle_method="p2p", force=True
        )
        assert table.map_partitions(np.size).compute().sum() == 120
        assert (scheduler.shuffles_started["dask"], "Table" in scheduler.notes()[0]) == (1, True)


def test_a_worker_connects_to_one_peer_on_each_other_node(tmp_path):
    whole, rechunked = transposing(rows=6, width=4)
    with running_nodes(tmp_path, "aaabbb") as client:
        rows = client.scatter([whole[[row]] for row in range(6)], direct=True)
        rows = da.concatenate([da.from_delayed(row, (1, 24), "f8") for row in rows])
        wait(rechunked := rows.rechunk(rechunked.chunks, method="p2p", block_size_limit=1).persist())
        workers = client.cluster.workers.values()
        peers = [set(worker.rpc.available) - {client.scheduler.address} for worker in workers]
        assert sorted(map(len, peers))[:-1] == [1] * 5  # The barrier's worker hears from all.
        assert np.array_equal(rechunked.compute(), whole)


def test_a_dask_that_does_not_fit_keeps_its_own_shuffle(tmp_path, monkeypatch):
    assert shuffle_fit.shuffle_misfit() == ""
    monkeypatch.setitem(shuffle_fit._PARAMETERS, "_core:ShuffleRun.barrier", "run_ids more")
    monkeypatch.setattr("ibstack.runtime.scheduler.server.shuffle_misfit", shuffle_fit.shuffle_misfit.__wrapped__)
    whole, rechunked = transposing(width=4)
    with running_nodes(tmp_path, "a") as client:
        assert np.array_equal(rechunked.compute(), whole)
        assert client.cluster.scheduler.shuffle_in_force() == "dask"
        assert "ShuffleRun.barrier takes other arguments" in client.cluster.scheduler.notes()[0]
