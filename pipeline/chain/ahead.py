"""Prepares the reads of several training steps at a time."""

import threading

from pipeline.chain.source_reader import PreparedRead
from pipeline.chain.steps import Chain
from pipeline.ops.batch import Batch

_ROWS_AT_ONCE = 2048


class Lookahead:
    """Makes the batches from sample `first` on, each once, for threads that ask for them roughly in order.

    Reading a batch empties the CPU's caches, and Python then runs ten times slower, holding the GIL. So all that needs
    no data is done for many batches in a row.
    """

    def __init__(self, chain: Chain, first: int) -> None:
        self._chain, self._next = chain, first
        self._at_once = max(1, _ROWS_AT_ONCE // len(chain.shard.rows))
        self._prepared: dict[int, PreparedRead] = {}
        self._turns = threading.Lock()

    def batch(self, sample: int) -> Batch:
        while (prepared := self._prepared.pop(sample, None)) is None:
            with self._turns:
                if sample >= self._next:
                    self._prepare_more()
        return self._chain.finish(sample, prepared)

    def _prepare_more(self) -> None:
        for _ in range(min(self._at_once, self._chain.steps_from(self._next))):
            self._prepared[self._next] = self._chain.prepare(self._next)
            self._next += self._chain.batch_size
