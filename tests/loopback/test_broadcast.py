"""ibstack.broadcast: one copy a node, through restarts, growth and the loss of every node that had it."""

FACTS = """
    import numpy, pandas, pyarrow, subprocess
    from distributed import wait
    def until(probe):
        deadline = time.time() + 90
        while not probe():
            assert time.time() < deadline
            time.sleep(0.2)

    def copies():
        return sorted({line.split()[4] for line in open("/proc/self/maps") if "ibstack-broadcast" in line})

    def look(table, address):
        assert not table["array"].flags.writeable
        return int(table["array"].sum()), int(table["frame"]["day"].dt.day.sum()), table["arrow"].num_rows

    def on_each_worker(future):
        return set(client.gather([client.submit(look, future, w, workers=[w], pure=False) for w in client.nthreads()]))

    def node():
        return os.environ["IBSTACK_HOST"]

    def copies_by_node():
        found, nodes = {}, client.run(node)
        for address, own in client.run(copies).items():
            found.setdefault(nodes[address], set()).update(own)
        return [len(inodes) for inodes in found.values()]
"""


def test_each_node_holds_one_copy_that_outlives_its_workers(alice):
    alice.submit("--workers=6", "--workers-per-node=3", "--memory-per-worker=400MiB", "--exclusive")
    code = """
    import signal
    days = pandas.date_range("2026-01-01", periods=10)
    table = {"array": numpy.ones(2**26, "i8")[::2], "frame": pandas.DataFrame({"day": days}), "arrow": pyarrow.table({"n": [1]})}
    future, right = ibstack.broadcast(table), {(2**25, 55, 1)}
    pids = client.run(os.getpid)
    assert on_each_worker(future) == right
    time.sleep(3)  # Dask drops the replicas that no task waits for, and would pause a worker that counted it all.
    before = client.run(copies)
    assert {worker["status"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()} == {"running"}
    assert on_each_worker(future) == right and client.run(os.getpid) == pids
    facts = [copies_by_node()]

    nodes = client.run(node)
    for victims in ([0], [1, 2]):  # in the end, all that first had it on one node
        doomed = [sorted(pids, key=nodes.get)[index] for index in victims]
        for address in doomed:
            os.kill(pids[address], signal.SIGKILL)
        until(lambda: not set(doomed) & set(now := client.nthreads()) and len(now) == 6)
        assert on_each_worker(future) == right
    facts.append(sorted(client.run(copies).values()) == sorted(before.values()))

    client.restart_workers(list(client.nthreads()))
    assert on_each_worker(future) == right
    facts += [copies_by_node(), int(future.result()["array"].sum())]
    del future
    until(lambda: copies_by_node() == [0, 0])
    facts.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.plugins["ibstack-broadcast"]._broadcasts)))
    answer(facts)
    """
    assert alice.client(FACTS + code, timeout=300) == [[1, 1], True, [1, 1], 2**25, 0]


def test_dropping_it_early_is_no_error_and_waiting_leaves_out_the_workers_that_it_held_back(alice):
    alice.submit("--workers=4", "--workers-per-node=2", "--exclusive")
    code = """
    for step in range(6):
        model = ibstack.broadcast(numpy.full(10**7, step))
        assert client.submit(numpy.max, model).result() == step
    cluster, first = ibstack.Cluster.attach(), set(client.nthreads())
    cluster.scale(0)
    until(lambda: len(client.nthreads()) == 2)
    cluster.scale(2)
    cluster.wait(2)
    answer([len(set(client.nthreads()) - first), int(client.submit(numpy.min, model).result())])
    """
    assert alice.client(FACTS + code) == [2, 5]
    logs = "".join(log.read_text() for log in alice.folder.glob(".home/runs/*/logs/*"))
    assert "Retiring worker job" in logs
    assert "while handling op ibstack_broadcast" not in logs
    assert "a copy of its own" not in logs
