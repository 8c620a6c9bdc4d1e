"""Prepares the reads of coming training steps, and has their bytes fetched before a thread needs them."""

import threading
from collections import deque
from typing import NamedTuple

from pipeline.base.cores import available_memory
from pipeline.base.threads import Pool
from pipeline.chain.source_reader import PreparedRead
from pipeline.chain.steps import Chain
from pipeline.ops.batch import Batch
from pipeline.store.read import coming
from pipeline.store.read.budget import Budget, Share
from pipeline.store.read.coming import ComingRead
from pipeline.store.read.fetching import Means

MOST_BYTES = 256 << 20  # fetched for the steps that no thread has begun; at most a sixteenth of the memory
_ROWS_AT_ONCE = 1024
_FIRST_ROWS, _MOST_ROWS = 256, 4096  # it starts small, for those who only want a batch or two
_HELPERS = 2
_STEPS_REMEMBERED = 64


class _Step(NamedTuple):
    prepared: PreparedRead
    reads: list[ComingRead]
    share: Share


class Lookahead:
    """Makes the batches from sample `first` on, each once, for threads that ask for them roughly in order.

    Reading a batch empties the CPU's caches, and Python then runs ten times slower, holding the GIL. So all that needs
    no data is done for many batches in a row.
    """

    def __init__(self, chain: Chain, first: int) -> None:
        self._chain, self._first, self._rows = chain, first, len(chain.shard.rows)
        self._count = chain.steps_from(first)
        self._steps: dict[int, _Step | Exception] = {}  # by number, from 0 at `first`
        self._prepared = self._begun = 0
        self._last_fetching = -_STEPS_REMEMBERED  # the last step that had something to fetch
        self._most_bytes = min(MOST_BYTES, available_memory() // 16)
        self._budget = Budget(self._most_bytes)
        self._sizes: deque[int] = deque(maxlen=_STEPS_REMEMBERED)
        self._guess: int | None = None
        self._turns, self._is_cancelled = threading.Lock(), False
        self.helpers = Pool(_HELPERS, "episodes-ahead")

    def batch(self, sample: int) -> Batch:
        number = (sample - self._first) // self._chain.batch_size
        # A thread whose own step has begun need not wait for another that is looking ahead.
        if self._turns.acquire(blocking=number >= self._begun):
            try:
                self._begin_up_to(number)
                # Steps that wait long only keep the garbage collector busy, if their bytes are in memory anyway.
                if self._begun - self._last_fetching < _STEPS_REMEMBERED:
                    self._begin_up_to(number + self._reach(number))
            finally:
                self._turns.release()
        try:
            batch = self._finish(sample, self._steps[number])
        finally:
            for read in self._reads(self._steps.pop(number)):
                read.end()
        self._sizes.append(batch.bytes_read)
        return batch

    def _finish(self, sample: int, step: _Step | Exception) -> Batch:
        if isinstance(step, Exception):
            raise step
        step.share.fall_due()
        return self._chain.finish(sample, step.prepared)

    def _reach(self, number: int) -> int:
        """How many steps to fetch beyond this one, going by the largest of late. The budget holds back larger ones."""
        if self._guess is None:
            self._guess = sum(read.guess() for read in self._reads(self._steps[number]))
        fitting = self._most_bytes // max(max(self._sizes.copy(), default=self._guess), 1)
        rows = min(_FIRST_ROWS + 3 * number * self._rows, _MOST_ROWS)
        return min(fitting, max(2, rows // self._rows))

    def _begin_up_to(self, last: int) -> None:
        while self._begun <= min(last, self._count - 1):
            if self._begun == self._prepared:
                self._prepare_more()
            if isinstance(step := self._steps[self._begun], _Step):
                self._begin(step)
            self._begun += 1

    def _begin(self, step: _Step) -> None:
        means = Means(self.helpers, step.share)
        for read in step.reads:
            if not self._is_cancelled:
                read.begin(means)
            if read.head_start:
                self._last_fetching = self._begun
            if self._is_cancelled:  # perhaps meanwhile
                read.cancel()

    def _prepare_more(self) -> None:
        for number in range(self._prepared, min(self._prepared + max(1, _ROWS_AT_ONCE // self._rows), self._count)):
            try:
                with coming.collecting() as reads:
                    prepared = self._chain.prepare(self._first + number * self._chain.batch_size)
                self._steps[number] = _Step(prepared, reads, Share(self._budget))
            except Exception as error:  # it is raised in its turn, after the batches before it
                self._steps[number] = error
            self._prepared += 1

    def cancel(self) -> None:
        """Calls off all fetching. Threads that are waiting for it get an error."""
        self._is_cancelled = True
        self.helpers.cancel()
        for step in self._steps.copy().values():
            for read in self._reads(step):
                read.cancel()

    @staticmethod
    def _reads(step: _Step | Exception) -> list[ComingRead]:
        return [] if isinstance(step, Exception) else step.reads
