"""Makes the next few batches in threads, and says how many threads and batches suit this machine."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pipeline.base import buffers
from pipeline.base.cores import available_cores

_MOST_THREADS = 16
_REMOTE_THREADS = 8
_TINY_ROW = 16 << 10
_PREFETCH_BYTES = 1 << 30
_TRANSFERS_AHEAD = 2  # device memory is scarcer than the host's


def defaults(threads: int | None, depth: int | None, rows: int, row_bytes: int, remote: bool) -> tuple[int, int]:
    """Fills in the number of threads and of batches made ahead. Either at 0 means no threads."""
    fitting = max(2, _PREFETCH_BYTES // max(rows * row_bytes, 1))
    if threads is None:
        # Waiting on an object store takes no core. Reading tiny rows is all Python, which threads only slow down.
        cores = available_cores()
        wanted = max(cores, _REMOTE_THREADS) if remote else 1 if row_bytes < _TINY_ROW else cores
        threads = min(wanted, _MOST_THREADS, depth or fitting)
    if depth is None:
        depth = max(threads, min(2 * threads, fitting))
    return (min(threads, depth), depth) if threads and depth else (0, 0)


class Prefetcher:
    """Gives `finish(make(sample))` for each sample, in order. `finish` runs only a little ahead, in one thread.

    Grain's prefetching would drop an element that fails, and leave the state behind.
    """

    def __init__(
        self,
        make: Callable[[int], Any],
        finish: Callable[[Any], Any] | None,
        samples: Iterator[int],
        threads: int,
        depth: int,
    ) -> None:
        self._make, self._finish, self._samples, self._depth = make, finish, samples, depth
        self.pid = os.getpid()
        self._threads: list[threading.Thread] = []
        self._readers = ThreadPoolExecutor(threads, "episodes-read", _enrol, (self._threads,))
        self._finisher = ThreadPoolExecutor(1, "episodes-transfer", _enrol, (self._threads,))
        self._ahead: deque[Future[Any]] = deque()
        self._finishing = 0
        self._fill()

    def _fill(self) -> None:
        for sample in itertools.islice(self._samples, self._depth - len(self._ahead)):
            self._ahead.append(self._readers.submit(self._make, sample))
        while self._finish and self._finishing < min(_TRANSFERS_AHEAD, len(self._ahead)):
            self._ahead[self._finishing] = self._finisher.submit(_then, self._ahead[self._finishing], self._finish)
            self._finishing += 1

    def take(self) -> Any:
        result = self._ahead.popleft().result()
        self._finishing = max(0, self._finishing - 1)
        self._fill()
        return result

    def stop(self, patience: float | None) -> None:
        """Cancels what has not started, and waits up to `patience` seconds per thread for what has."""
        if self.pid != os.getpid():  # after a fork the threads are gone, and their locks may be held
            return
        for pool in (self._readers, self._finisher):
            pool.shutdown(wait=False, cancel_futures=True)
        self._ahead.clear()
        if threading.current_thread() not in self._threads:  # the garbage collector can run in any thread
            for pool in (self._readers, self._finisher) if patience is None else ():
                pool.shutdown()
            for thread in self._threads:
                thread.join(patience)


def _enrol(threads: list[threading.Thread]) -> None:
    threads.append(threading.current_thread())
    buffers.recycle_in_this_thread()


def _then(made: Future[Any], finish: Callable[[Any], Any]) -> Any:
    return finish(made.result())
