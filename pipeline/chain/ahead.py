"""Prepares the reads of coming training steps, and has their bytes fetched before a thread needs them."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pipeline.base.cores import available_memory
from pipeline.base.threads import Pool
from pipeline.chain.bundles import Bundle
from pipeline.chain.source_reader import PreparedRead
from pipeline.chain.steps import Chain
from pipeline.ops.batch import Batch
from pipeline.store.read import coming
from pipeline.store.read.budget import Budget, Share
from pipeline.store.read.coming import ComingRead
from pipeline.store.read.fetching import Means

MOST_BYTES = 256 << 20  # fetched for the steps that no thread has begun; at most a sixteenth of the memory
_ROWS_AT_ONCE = 2048
_FIRST_ROWS, _MOST_ROWS = 256, 4096  # it starts small, for those who only want a batch or two
_MOST_STEPS = 1 << 19  # caps both numbers of rows, since a plan takes up to 50 bytes for each step of each field
_HELPERS = 2
_READS_REMEMBERED = 16


class _Read(NamedTuple):
    """Of one bundle."""

    prepared: PreparedRead
    coming: list[ComingRead]
    share: Share


class Lookahead:
    """Makes the batches from sample `first` on, in bundles of so many `steps`, for threads that take them in order.

    Reading a batch empties the CPU's caches, and Python then runs ten times slower, holding the GIL. So all that needs
    no data is done for many bundles in a row.
    """

    def __init__(self, chain: Chain, first: int, steps: int) -> None:
        self._chain, self._first, self.steps, self._rows = chain, first, steps, steps * len(chain.shard.rows)
        affordable = _MOST_STEPS // max(reader.steps_read for reader in chain.read.readers)
        self._rows_at_once, self._most_rows = min(_ROWS_AT_ONCE, affordable), min(_MOST_ROWS, affordable)
        self._all_steps = chain.steps_from(first)
        self._count = -(-self._all_steps // steps)
        self._reads: dict[int, _Read | Exception] = {}  # by the bundle's number, from 0 at `first`
        self._prepared = self._begun = 0
        self._most_bytes = min(MOST_BYTES, available_memory() // 16)
        self._budget = Budget(self._most_bytes)
        self._sizes: deque[int] = deque(maxlen=_READS_REMEMBERED)
        self._guess: int | None = None
        self._turns, self._is_cancelled = threading.Lock(), False
        self.helpers = Pool(_HELPERS, "episodes-ahead")

    def work(self) -> Iterator[list[Callable[[], Batch]]]:
        """For each bundle, the calls that make its batches."""
        for number in range(self._count):
            samples = self._samples(number)
            bundle = Bundle(self._chain, samples, functools.partial(self._read, number))
            yield [functools.partial(bundle.batch, sample) for sample in samples]

    def _samples(self, number: int) -> range:
        """Those at which a bundle's batches start."""
        size, step = self._chain.batch_size, number * self.steps
        return range(self._first + step * size, self._first + min(step + self.steps, self._all_steps) * size, size)

    def _read(self, number: int) -> Batch:
        self._look_beyond(number)
        try:
            if isinstance(read := self._reads[number], Exception):
                raise read
            read.share.fall_due()
            batch = read.prepared()
        finally:
            for each in _coming(self._reads.pop(number)):
                each.end()
        self._sizes.append(batch.bytes_read)
        return batch

    def _look_beyond(self, number: int) -> None:
        # A thread whose own read has begun need not wait for another that is looking ahead.
        if self._turns.acquire(blocking=number >= self._begun):
            try:
                self._begin_up_to(number)
                self._begin_up_to(number + self._reach(number))
            finally:
                self._turns.release()

    def _reach(self, number: int) -> int:
        """How many reads to fetch beyond this one, going by the largest of late. The budget holds back larger ones."""
        if self._guess is None:
            self._guess = sum(each.guess() for each in _coming(self._reads[number]))
        fitting = self._most_bytes // max(max(self._sizes.copy(), default=self._guess), 1)
        rows = min(_FIRST_ROWS + 3 * number * self._rows, self._most_rows)
        return min(fitting, max(2, rows // self._rows))

    def _begin_up_to(self, last: int) -> None:
        while self._begun <= min(last, self._count - 1):
            if self._begun == self._prepared:
                self._prepare_more()
            if isinstance(read := self._reads[self._begun], _Read):
                self._begin(read)
            self._begun += 1

    def _begin(self, read: _Read) -> None:
        means = Means(self.helpers, read.share)
        for each in read.coming:
            if not self._is_cancelled:
                each.begin(means)
            if self._is_cancelled:  # perhaps meanwhile
                each.cancel()

    def _prepare_more(self) -> None:
        more = max(1, min(self._prepared, self._rows_at_once // self._rows))  # few at first, for a quick start
        for number in range(self._prepared, min(self._prepared + more, self._count)):
            samples = self._samples(number)
            try:
                with coming.collecting() as announced:
                    prepared = self._chain.prepare(samples[0], len(samples))
                self._reads[number] = _Read(prepared, announced, Share(self._budget))
            except Exception as error:  # it is raised in its turn, after the batches before it
                self._reads[number] = error
            self._prepared += 1

    def cancel(self) -> None:
        """Calls off all fetching. Threads that are waiting for it get an error."""
        self._is_cancelled = True
        self.helpers.cancel()
        for read in self._reads.copy().values():
            for each in _coming(read):
                each.cancel()


def _coming(read: _Read | Exception) -> list[ComingRead]:
    return [] if isinstance(read, Exception) else read.coming
