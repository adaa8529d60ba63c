"""ibstack.sweep on a stock Dask cluster, whose scheduler and workers cannot import ibstack."""

import asyncio
import json
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import dask
import psutil
import pytest
from distributed import Client, KilledWorker, get_worker

from ibstack.core.errors import IbstackError, InputError
from ibstack.runtime.sweep.driver import sweep
from ibstack.runtime.sweep.errors import SweepError
from tests.lab.accounts import REPOSITORY
from tests.lab.cluster import eventually

CLUSTER = """
import sys, time
sys.modules["ibstack"] = None
import dask
from distributed import LocalCluster
dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
options = {"host": "127.0.0.1", "dashboard_address": None, "preload": ["import sys; sys.modules['ibstack'] = None"]}
with LocalCluster(n_workers=2, threads_per_worker=2, resources={"slot": 1}, **options) as cluster:
    print(cluster.scheduler_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], cwd=folder, **pipes) as process:
        address = process.stdout.readline().strip()
        try:
            with Client(address, set_as_default=False) as client:
                yield SimpleNamespace(client=client, address=address, folder=folder)
        finally:
            for member in psutil.Process(process.pid).children(recursive=True):
                member.kill()
            process.kill()


@pytest.fixture
def run(stock):
    return partial(sweep, client=stock.client)


class Calls:
    """Wraps a function so that it notes each input in a file."""

    def __init__(self, path):
        self.path = path

    def of(self, function):
        path = str(self.path)

        def noted(item):
            with open(path, "a") as file:
                file.write(f"{item}\n")
            return function(item)

        return noted

    def take(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.path.unlink(missing_ok=True)
        return sorted(lines)


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


def test_many_inputs_take_few_tasks_and_leave_nothing_on_the_scheduler(stock, run):
    def tasks_so_far(dask_scheduler):
        return dask_scheduler.n_tasks

    before = stock.client.run_on_scheduler(tasks_so_far)
    assert run(lambda n: n * n, range(200_000)) == [n * n for n in range(200_000)]
    assert stock.client.run_on_scheduler(tasks_so_far) - before < 1000
    assert run(abs, []) == run(abs, iter(())) == []
    eventually(lambda: not stock.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)), 10)


def test_a_generator_is_read_as_the_work_goes_on(run, calls, capsys):
    def inputs():
        for number in range(150):
            if number == 149:
                assert len(calls.path.read_text().split()) > 50
            yield number

    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
        assert run(calls.of(lambda n: bytes(2**21)), inputs()) == [bytes(2**21)] * 150


def test_slow_inputs_in_a_large_batch_are_spread_and_the_bar_says_how_long(run, calls, capsys):
    def work(number):
        if number >= 20_000:
            time.sleep(1)
        return get_worker().address, threading.get_ident()

    assert len(set(run(calls.of(work), range(20_016))[20_000:])) > 2
    assert calls.take() == sorted(map(str, range(20_016)))
    assert " of 20,016, " in (shown := capsys.readouterr().err)
    assert "s left\n" in shown


def test_inputs_that_raise_fail_alone_and_are_tried_again(run, calls, tmp_path):
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def work(item):
        match item:
            case 7:
                return 1 / 0
            case 500:
                sys.exit("no input")
            case 600:
                return threading.Lock()
            case 700:
                raise Odd(1, 2)
            case 800:
                raise StopIteration
        return -item

    inputs = [*range(1000), threading.Lock()]
    for _ in range(2):
        with pytest.raises(SweepError, match=r"6 of 1,001 inputs failed.\n  \| 7: ZeroDivisionError") as caught:
            run(calls.of(work), inputs, keep=tmp_path / "keep")
        tried = calls.take()
    failed, error = [7, 500, 600, 700, 800], caught.value
    assert tried == sorted(map(str, failed))
    assert error.results == [None if n in failed else -n for n in range(1000)] + [None]
    assert [item for item, _ in error.failures] == [*failed, inputs[-1]]
    kinds = [type(failure.exception) for failure in error.failures]
    assert kinds == [ZeroDivisionError, SystemExit, TypeError, RuntimeError, StopIteration, TypeError]
    assert ", in work\n" in str(error.__cause__.__cause__)
    assert pickle.loads(pickle.dumps(SweepError(error.failures[:1], [None]))).failures[0].input == 7


def test_an_input_that_kills_its_worker_fails_alone(stock, run, calls):
    def work(number):
        if number == 9000:
            os.kill(os.getpid(), 9)
        time.sleep(0.02 * (abs(number - 9000) < 30))
        return number

    with pytest.raises(SweepError, match=r"\| 9000: .*its worker died 4 times") as caught:
        run(calls.of(work), range(12_000))
    ((item, exception),) = caught.value.failures
    assert (item, isinstance(exception, KilledWorker), calls.take().count("9000")) == (9000, True, 4)
    assert caught.value.results == [None if n == 9000 else n for n in range(12_000)]
    stock.client.wait_for_workers(2)


def test_only_what_is_missing_or_damaged_is_computed(run, calls, tmp_path):
    work, keep = calls.of(str), tmp_path / "keep"
    run(work, range(0, 3000, 2), keep=keep)
    calls.take()
    assert run(work, reversed(range(3000)), keep=keep) == [str(n) for n in reversed(range(3000))]
    assert calls.take() == sorted(map(str, range(1, 3000, 2)))
    first, second = sorted(keep.glob("*.results"))
    assert (keep.stat().st_mode & 0o777, first.stat().st_mode & 0o777, len(os.listdir(keep))) == (0o700, 0o600, 3)

    first.write_bytes(first.read_bytes()[:-3])
    second.write_bytes(second.read_bytes().replace(b"\x041001", b"\x041002"))
    assert run(work, range(3000), keep=keep) == [str(n) for n in range(3000)]
    assert "1001" in (again := calls.take()) and len(again) < 3000
    run(work, range(3000), keep=keep)
    assert calls.take() == []


def test_repeats_of_an_input_keep_their_own_results_and_two_sweeps_may_share_a_folder(run, tmp_path):
    draw = partial(run, lambda _: os.urandom(8), [1] * 300, keep=tmp_path / "keep")
    with ThreadPoolExecutor() as pool:
        one, other = (future.result() for future in [pool.submit(draw), pool.submit(draw)])
    kept = draw()
    assert len(set(kept)) == 300
    assert all(value in pair for value, pair in zip(kept, zip(one, other, strict=True), strict=True))


def test_a_changed_file_is_read_again_and_a_written_one_is_not_a_change(run, calls, tmp_path):
    def copy(job):
        with open(job["from"]) as source, open(job["to"], "w") as target:
            return target.write(source.read())

    jobs = [{"from": tmp_path / f"{name}.in", "to": f"{tmp_path}/{name}.out"} for name in "abc"]
    for job in jobs:
        job["from"].write_text("x")
    again = partial(run, calls.of(copy), jobs, keep=tmp_path / "keep")
    assert (again(), len(calls.take()), again(), calls.take()) == ([1, 1, 1], 3, [1, 1, 1], [])
    jobs[1]["from"].write_text("longer")
    os.unlink(jobs[2]["to"])
    # The second overwrites a file, which could at first have been somebody else's doing.
    assert [(again(), len(calls.take())) for _ in range(3)] == [([1, 6, 1], 2), ([1, 6, 1], 1), ([1, 6, 1], 0)]


def test_a_file_that_changes_after_it_was_read_is_read_again(run, tmp_path):
    def read(path):
        text = path.read_text()
        if text == "old":
            path.write_text("newer")
        return text

    (file := tmp_path / "data.txt").write_text("old")
    assert [run(read, [file], keep=tmp_path / "keep") for _ in range(2)] == [["old"], ["newer"]]


def test_a_script_resumes_in_a_new_process_until_its_code_changes(stock):
    folder, script = stock.folder, """
        import dataclasses, enum, json, sys
        import distributed, ibstack.runtime.sweep.driver as ibstack, model

        class Kind(enum.Enum):
            LOW, HIGH = 1, 2

        @dataclasses.dataclass(frozen=True)
        class Case:
            kind: Kind
            tags: frozenset = frozenset({"a", "b", "c"})

        @dataclasses.dataclass
        class Fit:
            value: int

        def fit(case):
            open("calls", "a").write("x")
            return Fit(model.scale(case.kind.value) + OFFSET + ("d" in {"a", "b", "c"}))

        OFFSET = int(sys.argv[2])
        fits = ibstack.sweep(fit, map(Case, Kind), keep="kept", client=distributed.Client(sys.argv[1]))
        print(json.dumps([found.value for found in fits if type(found) is Fit]))
    """  # fmt: skip
    (folder / "model.py").write_text("def scale(x):\n    from constants import FACTOR\n    return FACTOR * x\n")

    def results(factor, offset, seed):
        (folder / "constants.py").write_text(f"FACTOR = {factor}\n")
        (folder / "script.py").write_text("\n" * seed + textwrap.dedent(script))
        (folder / "calls").write_text("")
        variables = os.environ | {"PYTHONPATH": str(REPOSITORY), "PYTHONHASHSEED": str(seed)}
        words = [sys.executable, "script.py", stock.address, str(offset)]
        return json.loads(subprocess.check_output(words, cwd=folder, env=variables)), (folder / "calls").read_text()

    assert results(10, 0, seed=1) == ([10, 20], "xx")
    assert results(10, 0, seed=2) == ([10, 20], "")
    assert results(20, 0, seed=2) == ([20, 40], "xx")  # though the workers have imported the old module
    assert results(20, 1, seed=2) == ([21, 41], "xx")


def test_a_function_may_be_large_hold_a_future_or_ask_for_resources(stock, run, tmp_path):
    table, offset = list(range(100_000)), stock.client.submit(abs, -5)
    assert run(partial(lambda n, add: table[n] + add, add=offset), range(99), keep=tmp_path) == list(range(5, 104))
    with dask.annotate(resources={"slot": 1}):
        assert run(lambda _: get_worker().state.available_resources["slot"], range(9)) == [0] * 9
    with pytest.raises(InputError, match="holds a Future"):
        run(abs, [offset])


def test_an_asynchronous_client_awaits_it(stock):
    async def main():
        async with Client(stock.address, asynchronous=True, set_as_default=False) as client:
            return await sweep(abs, range(-999, 0), client=client)

    assert asyncio.run(main()) == list(range(999, 0, -1))


def test_what_no_input_could_survive_ends_the_sweep_at_once(stock, run):
    with pytest.raises(IbstackError, match=r"a worker cannot load the function: .*(tests|ibstack)"):
        run(eventually, range(10**6))
    client = Client(stock.address, set_as_default=False)
    threading.Timer(0.3, client.close).start()
    with pytest.raises(IbstackError, match="the sweep cannot go on"):
        sweep(time.sleep, [0.1] * 1000, client=client)


@pytest.mark.parametrize("call", ["map", "subscribe_topic"])
def test_a_client_that_closes_in_the_middle_of_a_call(stock, call):
    client = Client(stock.address, set_as_default=False)
    stock_call = getattr(client, call)
    setattr(client, call, lambda *args, **options: client.close() or stock_call(*args, **options))
    with pytest.raises(IbstackError, match="the sweep cannot go on: its client is closed"):
        sweep(abs, [1], client=client)


def test_bad_input(run, tmp_path):
    lock = threading.Lock()
    for name, text in {"newer/sweep.json": '{"format": 2}', "project/notes.txt": "", "broken/sweep.json": "["}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    refusals = {
        "a function first": lambda: run([1], abs),
        "many inputs": lambda: run(abs, "*.nc"),
        "path of a folder": lambda: run(abs, [1], keep=True),
        "cannot be sent": lambda: run(lambda _: lock, [1]),
        "has format 2": lambda: run(abs, [1], keep=tmp_path / "newer"),
        "not a sweep's": lambda: run(abs, [1], keep=tmp_path / "project"),
        "is damaged": lambda: run(abs, [1], keep=tmp_path / "broken"),
        "not a folder": lambda: run(abs, [1], keep=tmp_path / "project/notes.txt"),
    }
    for words, call in refusals.items():
        with pytest.raises(InputError, match=words):
            call()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_nothing_of_another_accounts_is_unpickled(run, tmp_path):
    run(abs, [1], keep=tmp_path)
    for path in (*tmp_path.glob("*.results"), tmp_path):
        os.chown(path, 65534, -1)
        with pytest.raises(InputError, match=f"{path} belongs to"):
            run(abs, [1], keep=tmp_path)
