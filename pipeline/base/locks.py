"""A lock for objects that get pickled, or inherited by a forked child."""

import os
import threading
import weakref
from typing import Any


class PortableLock:
    """Use it as `with lock.held:`. That is the interpreter's own lock, which Ctrl-C cannot leave half taken."""

    def __init__(self) -> None:
        self.held = threading.RLock()
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return PortableLock, ()


def _renew_all() -> None:
    for lock in _all:  # the threads that held them are gone
        lock.held = threading.RLock()


_all: weakref.WeakSet[PortableLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_all)
