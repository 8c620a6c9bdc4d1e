"""An iterator's threads, and all that they do ahead of it: planning, fetching, reading and moving to devices."""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.base import buffers, threads
from pipeline.base.cores import available_cores
from pipeline.base.threads import Pool, Setting, Task
from pipeline.chain.batch_reader import BatchJob
from pipeline.chain.bundles import Bundle
from pipeline.chain.steps import Chain
from pipeline.files import background
from pipeline.loading.sequence import BatchSequence
from pipeline.ops.batch import Batch
from pipeline.store.read.fetcher import Fetcher

_MOST_THREADS = 16
_TINY_ROW, _TINY_BATCH, _TINY_ROW_THREADS = 16 << 10, 256 << 10, 4
_PREFETCH_BYTES = 1 << 30
_TRANSFERS_AHEAD = 2  # device memory is scarcer than the host's
_HELPERS = 2

_ROWS_AT_ONCE = 2048
_FIRST_ROWS, _MOST_ROWS = 256, 4096  # it starts small, for those who only want a batch or two
_MOST_STEPS = 1 << 19  # caps both numbers of rows, since a plan takes up to 50 bytes for each step of each field
_READS_REMEMBERED = 16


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


class Scheduler:
    """Gives a sequence's batches from the number `first` on, in order, while threads make the next ones.

    They go to their devices only a little ahead, in one thread. Grain's prefetching would drop an element that fails,
    and leave the state behind.
    """

    def __init__(self, batches: BatchSequence, first: int, setting: Setting) -> None:
        count, depth, useful_steps, spare_bytes = batches.prefetching
        steps = steps_per_read(useful_steps, count, min(depth, batches.count - first))
        recycler = buffers.Recycler(count, spare_bytes)

        @contextlib.contextmanager
        def recycling() -> Iterator[None]:
            recycler.serve_this_thread()
            with setting():
                yield

        self.pid, self._batches, self._next, self._steps, self._depth = os.getpid(), batches, first, steps, depth
        self._has_devices = any(loader.transfer for loader in batches.loaders)
        self._readers, self._helpers = Pool(count, "episodes-read", recycling), Pool(_HELPERS, "episodes-ahead")
        self._transfers = Pool(1, "episodes-transfer", setting)
        self._fetcher = Fetcher(count, self._helpers)
        self._jobs = _Jobs(batches, first, steps, self._fetcher)
        self._ahead: deque[Task] = deque()
        self._bundles = self._transferring = 0

    def fill(self) -> None:
        while len(self._ahead) + self._steps <= self._depth and self._bundles < self._jobs.count:
            chain, samples = self._jobs.samples(self._bundles)
            bundle = Bundle(chain, samples, functools.partial(self._jobs.read, self._bundles))
            self._ahead += self._readers.submit_together([functools.partial(bundle.batch, first) for first in samples])
            self._bundles += 1
        while self._has_devices and self._transferring < min(_TRANSFERS_AHEAD, len(self._ahead)):
            if transfer := self._batches.at(self._next + self._transferring)[0].transfer:
                made = self._ahead[self._transferring]
                self._ahead[self._transferring] = self._transfers.submit(_then, made, transfer)
            self._transferring += 1

    def take(self) -> Any:
        result = self._ahead.popleft().result()
        self._next, self._transferring = self._next + 1, max(0, self._transferring - 1)
        self.fill()
        return result

    def call_off_requests(self) -> None:
        """From any thread. A batch that is waiting for one fails."""
        if self.pid == os.getpid():
            background.interrupt([*self._readers.threads, *self._helpers.threads])

    def stop(self, patience: float | None) -> None:
        """Calls off all requests and what has not started, and waits up to `patience` seconds for the rest."""
        if self.pid != os.getpid():  # after a fork the threads are gone
            return
        pools = (self._readers, self._transfers, self._helpers)
        for pool in pools:
            pool.cancel()
        self._fetcher.cancel()
        self._ahead.clear()
        own = [thread for pool in pools for thread in pool.threads]
        self.call_off_requests()
        if threading.current_thread() not in own:  # the garbage collector can run in any thread
            threads.join(own, patience)


def _then(made: Task, transfer: Callable[[Any], Any]) -> Any:
    return transfer(made.result())


class _Jobs:
    """The bundles' jobs, by number from 0, for threads that take them in order. Taking one begins later ones.

    Reading a batch empties the CPU's caches, and Python then runs ten times slower, holding the GIL. So jobs are
    prepared many in a row.
    """

    def __init__(self, batches: BatchSequence, first: int, steps: int, fetcher: Fetcher) -> None:
        self._batches, self._first, self._steps, self._fetcher = batches, first, steps, fetcher
        chains = [loader.chain for loader in batches.loaders]
        self._rows = steps * max(len(chain.shard.rows) for chain in chains)
        self.count = -((first - batches.count) // steps)
        affordable = _MOST_STEPS // max(source.steps_read for chain in chains for source in chain.read.sources)
        self._rows_at_once, self._most_rows = min(_ROWS_AT_ONCE, affordable), min(_MOST_ROWS, affordable)
        self._jobs: dict[int, BatchJob | Exception] = {}
        self._prepared = self._begun = 0
        self._sizes: deque[int] = deque(maxlen=_READS_REMEMBERED)
        self._estimate: int | None = None
        self._lock = threading.Lock()

    def samples(self, number: int) -> tuple[Chain, range]:
        """A bundle's chain, and the samples at which its batches start."""
        batch = self._first + number * self._steps
        loader, first = self._batches.at(batch)
        size, steps = loader.chain.batch_size, min(self._steps, self._batches.count - batch)
        return loader.chain, range(first, first + steps * size, size)

    def read(self, number: int) -> Batch:
        # A thread whose own job has begun need not wait for another that is looking ahead.
        if self._lock.acquire(blocking=number >= self._begun):
            try:
                self._begin_up_to(number)
                self._begin_up_to(number + self._reach(number))
            finally:
                self._lock.release()
        if isinstance(job := self._jobs.pop(number), Exception):
            raise job
        try:
            batch = self.samples(number)[0].reader.finish(job, self._fetcher)
        finally:
            self._fetcher.drop(job.reads)
        self._sizes.append(batch.cost.bytes_read + batch.cost.bytes_cached)
        return batch

    def _reach(self, number: int) -> int:
        """How many jobs to begin beyond this one, going by the largest of late. The budget holds back larger ones."""
        if self._estimate is None and isinstance(job := self._jobs[number], BatchJob):
            self._estimate = int(sum(read.row_bytes().sum() for read in job.reads))
        fitting = self._fetcher.most_bytes // (max(self._sizes.copy(), default=self._estimate) or 1)
        rows = min(_FIRST_ROWS + 3 * number * self._rows, self._most_rows)
        return min(fitting, max(2, rows // self._rows))

    def _begin_up_to(self, last: int) -> None:
        while self._begun <= min(last, self.count - 1):
            if self._begun == self._prepared:
                self._prepare_more()
            if isinstance(job := self._jobs[self._begun], BatchJob):
                self._fetcher.begin(job.reads)
            self._begun += 1

    def _prepare_more(self) -> None:
        more = max(1, min(self._prepared, self._rows_at_once // self._rows))  # few at first, for a quick start
        for number in range(self._prepared, min(self._prepared + more, self.count)):
            chain, samples = self.samples(number)
            try:
                self._jobs[number] = chain.prepare(samples[0], len(samples))
            except Exception as error:  # it is raised in its turn, after the batches before it
                self._jobs[number] = error
            self._prepared += 1
