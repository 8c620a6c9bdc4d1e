"""Shares the process's idle connections among the clients that are in use. For use on the loop.

A native client takes its limit on idle connections when it is built, and closes them only when it is dropped. So all
are built anew whenever the share changes. It is a power of two, to make that rare.
"""

import asyncio
import collections
import os
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pipeline.files import background

T = TypeVar("T")

MOST_IDLE, MOST_POOLS = 1024, 128
_UNUSED_FOR = 30.0  # seconds; stores close idle connections sooner


class ConnectionPool(Generic[T]):
    """A client that is built on demand, by `make(the idle connections that it may keep)`."""

    def __init__(self, make: Callable[[int], T]) -> None:
        self._make = make

    def get(self) -> T:
        pools = _by_process[os.getpid()]
        pools.note_use(self)
        if self not in pools.clients:
            pools.clients[self] = self._make(pools.share)
        client: T = pools.clients[self]
        return client

    def close(self) -> None:
        """Requests in flight go on, and `get` builds it again."""
        _by_process[os.getpid()].close(self)


class _Pools:
    def __init__(self) -> None:
        self.clients: dict[ConnectionPool[Any], Any] = {}
        self.share = 0
        self._used_at: dict[ConnectionPool[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def note_use(self, pool: ConnectionPool[Any]) -> None:
        self._used_at[pool] = time.monotonic()
        if len(self._used_at) > MOST_POOLS:
            self.close(min(self._used_at, key=self._used_at.__getitem__))
        even = background.descriptor_share(MOST_IDLE) // len(self._used_at)
        share = min(1 << even.bit_length() >> 1, background.MOST_REQUESTS)
        if share != self.share:
            self.share = share
            self.clients.clear()
        self._timer = self._timer or asyncio.get_running_loop().call_later(_UNUSED_FOR, self._close_unused)

    def close(self, pool: ConnectionPool[Any]) -> None:
        self._used_at.pop(pool, None)
        self.clients.pop(pool, None)

    def _close_unused(self) -> None:
        for pool, used_at in list(self._used_at.items()):
            if time.monotonic() - used_at >= _UNUSED_FOR:
                self.close(pool)
        self._timer = asyncio.get_running_loop().call_later(_UNUSED_FOR, self._close_unused) if self._used_at else None


# A child keeps its parent's clients, since dropping one needs threads that the child lacks.
_by_process: dict[int, _Pools] = collections.defaultdict(_Pools)
