"""Keeps threads from overwriting each other's results where a transform returns memory that it uses again."""

import contextlib
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.locks import PortableLock
from pipeline.base.types import Array
from pipeline.ops.user.origins import is_array, leaves, owner

Watched = list["weakref.ref[Array]"]


class OverlapError(UsageError):
    """The batch must be made again. From now on, the calls take turns."""


class ReuseGuard:
    """Calls run side by side until one is seen to keep memory that it has returned, such as a scratch array."""

    def __init__(self) -> None:
        self._keeps_memory: bool | None = None  # None until the first call
        self._lock = PortableLock()
        self._side_by_side: dict[object, int] = {}  # the process of each such call, since a fork inherits this

    @contextlib.contextmanager
    def call(self, transform: object) -> Iterator[Watched]:
        """Around a call, the copying of its result, and dropping that. The list takes the result's `new_memory`."""
        watched: Watched = []
        with self._lock.held if self._keeps_memory is None else contextlib.nullcontext():
            if self._keeps_memory is None:  # the first call is alone, and mostly shows it
                yield watched
                self._keeps_memory = _is_alive(watched)
                return
        token = object()
        try:
            self._side_by_side[token] = os.getpid()
            if not self._keeps_memory:
                yield watched
                if _is_alive(watched):
                    self._keeps_memory = True
                    raise OverlapError(f"{transform!r} returns memory that it uses again. Return a copy.")
                return
        finally:
            self._side_by_side.pop(token, None)
        with self._lock.held:
            while os.getpid() in self._side_by_side.copy().values():
                time.sleep(0.001)
            yield watched


def memory_of(values: Mapping[str, Any]) -> set[int]:
    return {id(owner(value)) for _, value in leaves(values) if isinstance(value, np.ndarray)}


def new_memory(result: Mapping[str, Any], given: set[int]) -> Watched:
    """The memory that a result brings, beyond `memory_of` the inputs. What outlives the result is the transform's."""
    owners = [owner(value) for _, value in leaves(result) if is_array(value)]
    return [weakref.ref(array) for array in owners if id(array) not in given and array.flags.writeable]


def _is_alive(watched: Watched) -> bool:
    return any(memory() is not None for memory in watched)
