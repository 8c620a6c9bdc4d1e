"""Some of the episodes of others, in any order."""

import numpy as np

from pipeline.base.types import Array
from pipeline.sources.backing import Backing
from pipeline.store.read.request import Reading, Request
from pipeline.store.read.store import Store


class Selection(Backing):
    def __init__(self, parent: Backing, chosen: Array) -> None:
        if isinstance(parent, Selection):
            chosen, parent = parent._chosen[chosen], parent._parent
        self._parent: Backing = parent
        self._chosen: Array = np.append(chosen, -1)  # so that the episode -1 of a row to leave alone stays -1
        self.path, self.fields, self.attributes = parent.path, parent.fields, parent.attributes
        self.executor = parent.executor

    def __len__(self) -> int:
        return len(self._chosen) - 1

    @property
    def lengths(self) -> Array:
        return np.asarray(self._parent.lengths[self._chosen[:-1]])

    @property
    def ids(self) -> Array:
        return np.asarray(self._parent.ids[self._chosen[:-1]])

    @property
    def fps(self) -> Array:
        return np.asarray(self._parent.fps[self._chosen[:-1]])

    @property
    def earlier_sizes(self) -> list[int]:
        return [int((self._chosen[:-1] < size).sum()) for size in self._parent.earlier_sizes]

    def in_store(self) -> tuple[Store, Array] | None:
        found = self._parent.in_store()
        return found and (found[0], found[1][self._chosen[:-1]])

    def plan(self, request: Request) -> Reading:
        return self._parent.plan(request.renumbered(self._chosen[request.episodes]))

    def scales(self, field: str) -> bool:
        return self._parent.scales(field)

    def has_record_per_step(self, field: str) -> bool:
        return self._parent.has_record_per_step(field)

    def close(self) -> None:
        self._parent.close()
