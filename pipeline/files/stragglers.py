"""Sends a read again when it takes far longer than others of its size, and takes the first answer.

A batch waits for its slowest read, and object stores answer about one in a hundred very late.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_FACTOR = 2.5  # of the usual time
_CHECK_EVERY, SOONEST = 0.02, 0.1
_MOST_SENT = 3
_SHARE, _MOST_SAVED = 0.03, 16  # of all reads, so that a store that is slow for all gets little extra load


class _Race(Generic[T]):
    def __init__(self, send: Callable[[], Awaitable[T]], size: int) -> None:
        self._send, self.began, self.order = send, time.monotonic(), (size >> 18).bit_length()
        self.outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.count, self.sent_at = 0, self.began
        self._sent: list[asyncio.Future[T]] = []

    def send(self) -> None:
        self.count, self.sent_at = self.count + 1, time.monotonic()
        self._sent.append(asyncio.ensure_future(self._send()))
        self._sent[-1].add_done_callback(self._settle)

    def _settle(self, sent: asyncio.Future[T]) -> None:
        if sent.cancelled():
            self.outcome.cancel()
        elif (error := sent.exception()) and not self.outcome.done():
            self.outcome.set_exception(error)
        elif not self.outcome.done():
            self.outcome.set_result(sent.result())

    def end(self) -> None:
        while self._sent:
            self._sent.pop().cancel()


class Stragglers(Generic[T]):
    """Watches the reads of one client. For use on the loop."""

    def __init__(self) -> None:
        self._usual: dict[int, float] = {}  # seconds, by order of size
        self._allowance = 0.0
        self._watched: dict[_Race[T], None] = {}  # oldest first
        self._timer: asyncio.TimerHandle | None = None

    async def race(self, send: Callable[[], Awaitable[T]], size: int) -> T:
        race = _Race(send, size)
        race.send()
        self._watched[race] = None
        self._allowance = min(self._allowance + _SHARE, _MOST_SAVED)
        self._keep_watching()
        try:
            result = await race.outcome
        finally:
            self._watched.pop(race, None)
            race.end()
        taken = time.monotonic() - race.began
        usual = self._usual.get(race.order, taken)
        self._usual[race.order] = usual + (min(taken, 2 * usual) - usual) / 16
        return result

    def _keep_watching(self) -> None:
        if self._watched and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_EVERY, self._check)

    def _check(self) -> None:
        self._timer, now = None, time.monotonic()
        for race in self._watched:
            limit = max(SOONEST, _FACTOR * self._usual.get(race.order, math.inf))
            if now - race.sent_at > limit and race.count < _MOST_SENT and self._allowance >= 1:
                self._allowance -= 1
                race.send()
        self._keep_watching()
