"""A sweep's batches on a fake clock. Each input is the number of seconds that it takes."""

import heapq
import itertools
import pickle
from collections import deque

import pytest

from benchmarks.sweep import SLEEPS, durations
from ibstack.runtime.sweep import driver
from ibstack.runtime.sweep.batch import Outcome
from ibstack.runtime.sweep.dispatch import Finished, Overran

THREADS, SECONDS, LATENCY = 32, 150, 0.01


class SimulatedDask:
    """As Dask does, it gives each thread up to two tasks, and keeps the others in a queue."""

    sweep, threads = "sweep", THREADS

    def __init__(self):
        self.now, self.batches = 0, 0
        self._queue, self._held = deque(), [deque() for _ in range(THREADS)]
        self._agenda, self._order, self._arrived = [], itertools.count(), []

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, arguments))

    def next_number(self):
        self.batches += 1
        return self.batches, ""

    def submit(self, requests, *, is_urgent):
        add = self._queue.extendleft if is_urgent else self._queue.extend
        if requests:
            self._after(LATENCY, lambda: (add(request.order for request in requests), self._hand_out()))

    def _hand_out(self):
        while self._queue and len(held := min(self._held, key=len)) < 2:
            held.append(self._queue.popleft())
            if len(held) == 1:
                self._run(held)

    def _run(self, held):
        order, inputs = held[0], pickle.loads(held[0].inputs)
        ends = list(itertools.accumulate(inputs))
        begun = min(sum(end < order.seconds for end in ends) + 1, len(inputs))
        if begun < len(inputs):
            self._after(order.seconds + LATENCY, self._arrived.append, Overran(order.number, begun))
        outcome = Outcome("done", pickle.dumps(inputs[:begun]), pickle.dumps([]), ends[begun - 1])
        self._after(outcome.seconds + LATENCY, self._arrived.append, Finished(order.number, outcome, has_begun=True))
        self._after(outcome.seconds, self._finish, held)

    def _finish(self, held):
        held.popleft()
        if held:
            self._run(held)
        self._hand_out()

    def events(self, *, wait):
        while wait and not self._arrived:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
        while self._arrived:
            yield self._arrived.pop(0)

    def close(self):
        pass


@pytest.mark.parametrize("shape", SLEEPS)
def test_uneven_inputs_keep_the_threads_busy_with_few_batches(monkeypatch, shape):
    dask, times = SimulatedDask(), durations(shape, THREADS * SECONDS)
    monkeypatch.setattr(driver, "Dispatcher", lambda *_: dask)
    assert driver._Sweep(abs, times, None, None).run() == times
    assert dask.now < 1.15 * sum(times) / THREADS
    assert dask.batches < 4000
