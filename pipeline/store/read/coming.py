"""Reads that have been planned and can begin to fetch, long before a thread needs their bytes."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from pipeline.store.read.fetching import HeadStart, Means

_collected: contextvars.ContextVar[list["ComingRead"] | None] = contextvars.ContextVar("collected", default=None)


class ComingRead:
    """`guess` estimates the bytes that it will fetch."""

    __slots__ = ("_begin", "guess", "head_start")

    def __init__(self, begin: Callable[[Means], HeadStart | None], guess: Callable[[], int]) -> None:
        self._begin, self.guess = begin, guess
        self.head_start: HeadStart | None = None

    def begin(self, means: Means) -> None:
        """Does not wait for the bytes."""
        self.head_start = self._begin(means)

    def end(self) -> None:
        """Calls off what is still being fetched, and lets go of the bytes."""
        self._replace(None)

    def cancel(self) -> None:
        """As `end`, and a thread that is about to read gets an error, rather than fetch for itself."""
        self._replace(_CalledOff())

    def _replace(self, successor: HeadStart | None) -> None:
        head_start, self.head_start = self.head_start, successor
        if head_start:
            head_start.cancel()


class _CalledOff:
    def wait(self) -> None:
        raise InterruptedError("The read was called off.")

    def cancel(self) -> None:
        """There is nothing left to call off."""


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
