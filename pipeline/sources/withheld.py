"""A source some of whose fields are never read."""

from collections.abc import Collection

import numpy as np

from pipeline.base.types import Array
from pipeline.sources.backing import Backing
from pipeline.store.format.fields import Field
from pipeline.store.read.request import Reading, Request


class Withheld(Backing):
    """The named fields keep their names, and with them their offsets and masks, but their values have no size."""

    def __init__(self, parent: Backing, names: Collection[str]) -> None:
        self._parent, self._names = parent, names
        hollow = {name: Field(np.uint8, (0,), parent.fields[name].per_step) for name in names}
        self.path, self.fields, self.attributes = parent.path, {**parent.fields, **hollow}, parent.attributes
        self.executor = parent.executor

    def __len__(self) -> int:
        return len(self._parent)

    @property
    def lengths(self) -> Array:
        return self._parent.lengths

    @property
    def ids(self) -> Array:
        return self._parent.ids

    @property
    def fps(self) -> Array:
        return self._parent.fps

    @property
    def earlier_sizes(self) -> list[int]:
        return self._parent.earlier_sizes

    def plan(self, request: Request) -> Reading:
        steps = {name: wanted for name, wanted in request.steps.items() if name not in self._names}
        return self._parent.plan(request._replace(steps=steps))

    def scales(self, field: str) -> bool:
        return field not in self._names and self._parent.scales(field)

    def has_record_per_step(self, field: str) -> bool:
        return field not in self._names and self._parent.has_record_per_step(field)

    def close(self) -> None:
        self._parent.close()
