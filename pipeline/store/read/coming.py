"""Reads that have been planned and can begin to fetch, long before a thread needs their bytes."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from pipeline.base.threads import Pool
from pipeline.store.read.fetching import HeadStart

_collected: contextvars.ContextVar[list["ComingRead"] | None] = contextvars.ContextVar("collected", default=None)


class ComingRead:
    """`guess` estimates the bytes that it will fetch."""

    __slots__ = ("_begin", "guess", "head_start")

    def __init__(self, begin: Callable[[Pool], HeadStart | None], guess: Callable[[], int]) -> None:
        self._begin, self.guess = begin, guess
        self.head_start: HeadStart | None = None

    def begin(self, helpers: Pool) -> None:
        """Does not wait for the bytes. `helpers` are threads for whatever would."""
        self.head_start = self._begin(helpers)

    def end(self) -> None:
        """Calls off what is still being fetched, and lets go of the bytes."""
        head_start, self.head_start = self.head_start, None
        if head_start:
            head_start.cancel()


@contextlib.contextmanager
def collecting() -> Iterator[list[ComingRead]]:
    """Gives the reads that this thread plans meanwhile, through whatever views and combinations of datasets."""
    reads: list[ComingRead] = []
    token = _collected.set(reads)
    try:
        yield reads
    finally:
        _collected.reset(token)


def announce(read: ComingRead) -> None:
    if (reads := _collected.get()) is not None:
        reads.append(read)
