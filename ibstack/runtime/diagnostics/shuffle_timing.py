"""Times a rechunk in which every input has a shard for every output, at a size that suits the machine."""

import itertools
import time
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
from distributed import Client, wait

from ibstack.core.errors import IbstackError

_LEAST_SHARD = 2**14
# A shuffle grows until it takes this long, and is repeated only for this long.
_ENOUGH_SECONDS, _REPEAT_SECONDS = 1, 10
_MOST_REPEATS = 3
_serial_numbers = itertools.count()


def _computed(client: Client, array: Any) -> Any:
    array = client.persist(array)
    with client.as_current():
        futures = wait(array).done
    for future in futures:
        if future.status != "finished":
            future.result()
    return array


@dataclass(frozen=True)
class Shuffle:
    chunks: int
    shard_bytes: int = _LEAST_SHARD

    @property
    def nbytes(self) -> int:
        return self.chunks**2 * self.shard_bytes

    def _numbered(self, first: int, *, by_rows: bool) -> Any:
        """Each element has a number of its own, so that a shard in the wrong place shows."""
        count, width = self.chunks, self.shard_bytes // 8
        rows = da.arange(first, first + count, chunks=1 if by_rows else count)
        columns = da.arange(count * width, chunks=-1 if by_rows else width)
        return rows[:, None] + count * columns[None, :]

    def seconds(self, client: Client, *, check: bool = False) -> float:
        first = next(_serial_numbers)  # With equal keys, Dask could hand back the last result.
        rows = _computed(client, self._numbered(first, by_rows=True))
        expected = self._numbered(first, by_rows=False)
        # With no limit Dask would first join the inputs into a few.
        columns = rows.rechunk(expected.chunks, method="p2p", block_size_limit=self.nbytes // self.chunks)
        start = time.perf_counter()
        columns = _computed(client, columns)
        seconds = time.perf_counter() - start
        if check and not client.compute((columns == expected).all()).result():
            raise IbstackError("a shuffle gave a wrong result.", "report this, with the file from --bundle.")
        return seconds

    def best_seconds(self, client: Client) -> float:
        """After one that is not timed, which opens the connections and has its result checked."""
        self.seconds(client, check=True)
        times = [self.seconds(client)]
        while len(times) < _MOST_REPEATS and sum(times) < _REPEAT_SECONDS:
            times.append(self.seconds(client))
        return min(times)


def sized_for(client: Client, chunks: int, most_bytes: int) -> Shuffle:
    shuffle = Shuffle(chunks)
    shuffle.seconds(client)  # The first has imports to do.
    while 4 * shuffle.nbytes <= most_bytes and shuffle.seconds(client) < _ENOUGH_SECONDS:
        shuffle = replace(shuffle, shard_bytes=4 * shuffle.shard_bytes)
    return shuffle
