"""The node's shuffle in a real run, whose workers are killed in its midst."""

WORK = """
    import dask.array as da, numpy, pathlib, signal
    whole = numpy.arange(8 * 8 * 2**14).reshape(8, -1)

    def die_once(block, mark, where, block_id=None):
        if block_id == where and not os.path.exists(mark):
            pathlib.Path(mark).touch()
            time.sleep(0.5)  # until the other tasks have written or read their shards
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    def survives(name, before, after):
        mark = os.path.abspath(name)
        rows = da.from_array(whole, (1, -1)).map_blocks(die_once, mark, before, meta=whole[:0])
        columns = rows.rechunk((8, 2**14), method="p2p", block_size_limit=1)
        result = columns.map_blocks(die_once, mark, after, meta=whole[:0]).compute()
        return bool(numpy.array_equal(result, whole)) and os.path.exists(mark)

    def leftovers(dask_worker):
        store = dask_worker.ibstack_store
        return list(store.folder.glob("*/*")) + [file.folder for file in store.files if file.size]

    facts = [survives("before", (7, 0), None), survives("after", None, (0, 3))]
    deadline = time.time() + 20
    while any(client.run(leftovers).values()) and time.time() < deadline:
        time.sleep(0.2)
    started = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.shuffles_started)
    answer([*facts, any(client.run(leftovers).values()), list(started), started["node"] > 2])
"""


def test_a_kill_before_or_after_the_barrier_leaves_a_right_result_and_no_file(alice):
    assert alice.submit("--workers=4", "--workers-per-node=2", "--exclusive")["shuffle"] == "node"
    assert "\nShuffle    ibstack's\n" in alice.ibstack("status").stdout
    assert alice.client(WORK) == [True, True, False, ["node"], True]
