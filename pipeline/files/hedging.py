"""Sends a read again when it takes far longer than others of its size, and takes the first answer.

A batch waits for its slowest read, and object stores answer about one in a hundred very late.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

SOONEST = 0.1
_FACTOR = 2.5  # of the usual time
_CHECK_EVERY = 0.02
_MOST_SENT = 3
_SHARE, _MOST_SAVED = 0.03, 32  # of all reads, so that a store that is slow for all gets little extra load


class _Race(asyncio.Future[Any]):
    """Ends as the first of its requests does."""

    __slots__ = ("_send", "began", "order", "sent", "sent_at")

    def __init__(self, send: Callable[[], Awaitable[Any]], size: int) -> None:
        super().__init__()
        self._send, self.began, self.order = send, time.monotonic(), (size >> 18).bit_length()
        self.sent: list[asyncio.Future[Any]] = []

    def send(self) -> None:
        self.sent_at = time.monotonic()
        self.sent.append(asyncio.ensure_future(self._send()))
        self.sent[-1].add_done_callback(self._settle)

    def _settle(self, request: asyncio.Future[Any]) -> None:
        if request.cancelled():
            self.cancel()
        elif (error := request.exception()) and not self.done():
            self.set_exception(error)
        elif not self.done():
            self.set_result(request.result())


class Hedger:
    """Watches the reads of one client. For use on the loop."""

    def __init__(self) -> None:
        self._usual: dict[int, float] = {}  # seconds, by order of size
        self._allowance = 0.0
        self._watched: dict[_Race, None] = {}  # oldest first
        self._timer: asyncio.TimerHandle | None = None

    def race(self, send: Callable[[], Awaitable[Any]], size: int) -> asyncio.Future[Any]:
        race = _Race(send, size)
        race.send()
        race.add_done_callback(self._end)
        self._watched[race] = None
        self._allowance = min(self._allowance + _SHARE, _MOST_SAVED)
        self._keep_watching()
        return race

    def _end(self, race: _Race) -> None:
        del self._watched[race]
        while race.sent:
            race.sent.pop().cancel()
        if not race.cancelled() and not race.exception():
            taken = time.monotonic() - race.began
            usual = self._usual.get(race.order, taken)
            self._usual[race.order] = usual + (min(taken, 2 * usual) - usual) / 16

    def _keep_watching(self) -> None:
        if self._watched and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_EVERY, self._check)

    def _check(self) -> None:
        self._timer, now = None, time.monotonic()
        for race in self._watched:
            if self._allowance < 1 or now - race.began < SOONEST:
                break
            limit = max(SOONEST, _FACTOR * self._usual.get(race.order, math.inf))
            if now - race.sent_at > limit and len(race.sent) < _MOST_SENT and not race.done():
                self._allowance -= 1
                race.send()
        self._keep_watching()
