"""Makes the next few batches in threads, and says how many threads and batches suit this machine."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.base import buffers, threads
from pipeline.base.cores import available_cores
from pipeline.base.threads import Pool, Setting, Task
from pipeline.chain.ahead import Lookahead

_MOST_THREADS = 16
_TINY_ROW, _TINY_BATCH, _TINY_ROW_THREADS = 16 << 10, 256 << 10, 4
_PREFETCH_BYTES = 1 << 30
_TRANSFERS_AHEAD = 2  # device memory is scarcer than the host's


def defaults(count: int | None, depth: int | None, rows: int, row_bytes: int, steps: int) -> tuple[int, int]:
    """Fills in the number of threads and of batches made ahead, in bundles of `steps`. Either at 0 means none."""
    fitting = max(2, _PREFETCH_BYTES // max(rows * row_bytes, 1))
    if count is None:
        count = min(_useful_threads(rows, row_bytes), _MOST_THREADS, depth or fitting)
    if depth is None:
        depth = max(count, min(2 * count * steps, fitting))
    return (min(count, depth), depth) if count and depth else (0, 0)


def steps_per_read(useful: int, count: int, depth: int) -> int:
    """No more than leave each thread a bundle in hand and one to come."""
    return max(1, min(useful, depth // (2 * count)))


def _useful_threads(rows: int, row_bytes: int) -> int:
    cores = available_cores()
    if row_bytes >= _TINY_ROW:
        return cores
    # The smaller the rows, the more of their time is Python, for which threads only compete.
    return 1 if rows * row_bytes < _TINY_BATCH else min(cores, _TINY_ROW_THREADS)


class Prefetcher:
    """Gives `finish` of each of the maker's batches, in order. `finish` runs only a little ahead, in one thread.

    Grain's prefetching would drop an element that fails, and leave the state behind.
    """

    def __init__(
        self,
        maker: Lookahead,
        finish: Callable[[Any], Any] | None,
        count: int,
        depth: int,
        setting: Setting,
    ) -> None:
        recycler = buffers.Recycler(count)

        @contextlib.contextmanager
        def recycling() -> Iterator[None]:
            recycler.serve_this_thread()
            with setting():
                yield

        self._maker, self._finish, self._work, self._depth = maker, finish, maker.work(), depth
        self.pid = os.getpid()
        self._readers, self._finisher = Pool(count, "episodes-read", recycling), Pool(1, "episodes-transfer", setting)
        self._ahead: deque[Task] = deque()
        self._finishing = 0

    def fill(self) -> None:
        while len(self._ahead) + self._maker.steps <= self._depth and (calls := next(self._work, None)):
            self._ahead += self._readers.submit_together(calls)
        while self._finish and self._finishing < min(_TRANSFERS_AHEAD, len(self._ahead)):
            self._ahead[self._finishing] = self._finisher.submit(_then, self._ahead[self._finishing], self._finish)
            self._finishing += 1

    def take(self) -> Any:
        result = self._ahead.popleft().result()
        self._finishing = max(0, self._finishing - 1)
        self.fill()
        return result

    def stop(self, patience: float | None) -> None:
        """Cancels what has not started, and waits up to `patience` seconds for what has."""
        if self.pid != os.getpid():  # after a fork the threads are gone
            return
        self._readers.cancel()
        self._finisher.cancel()
        self._maker.cancel()
        self._ahead.clear()
        own = self._readers.threads + self._finisher.threads + self._maker.helpers.threads
        if threading.current_thread() not in own:  # the garbage collector can run in any thread
            threads.join(own, patience)


def _then(made: Task, finish: Callable[[Any], Any]) -> Any:
    return finish(made.result())
