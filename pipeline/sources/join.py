"""The episodes of one source, with the fields of another too."""

import numpy as np

from pipeline.base.errors import UsageError, some
from pipeline.base.types import Array
from pipeline.sources.backing import Backing, executors_of, in_turn
from pipeline.sources.selection import Selection
from pipeline.store.read.request import Reading, Request


class Join(Backing):
    def __init__(self, left: Backing, right: Backing) -> None:
        self._left, self._right = left, Selection(right, matches(left, right))
        if any(field.per_step for field in right.fields.values()):
            _check_lengths(left, self._right)
        self.path, self.executor = f"{left.path} joined with {right.path}", executors_of([left, right])
        self.fields, self.attributes = {**left.fields, **right.fields}, {**left.attributes, **right.attributes}

    def __len__(self) -> int:
        return len(self._left)

    @property
    def lengths(self) -> Array:
        return self._left.lengths

    @property
    def ids(self) -> Array:
        return self._left.ids

    @property
    def fps(self) -> Array:
        own = self._left.fps
        return np.where(np.isnan(own) & (self._right.lengths == self.lengths), self._right.fps, own)

    @property
    def earlier_sizes(self) -> list[int]:
        return self._left.earlier_sizes

    def _side(self, field: str) -> Backing:
        return self._right if field in self._right.fields else self._left

    def plan(self, request: Request) -> Reading:
        readings = []
        for side in (self._left, self._right):
            if steps := {name: wanted for name, wanted in request.steps.items() if self._side(name) is side}:
                readings.append(side.plan(request._replace(steps=steps)))
        return in_turn(readings)

    def scales(self, field: str) -> bool:
        return self._side(field).scales(field)

    def has_record_per_step(self, field: str) -> bool:
        return self._side(field).has_record_per_step(field)

    def close(self) -> None:
        self._left.close()
        self._right.close()


def matches(left: Backing, right: Backing) -> Array:
    """The number in `right` of each episode of `left`."""
    wanted, order = left.ids, right.ids.argsort(kind="stable")
    known = right.ids[order]
    first, stop = known.searchsorted(wanted, side="left"), known.searchsorted(wanted, side="right")
    if (missing := first == stop).any():
        raise UsageError(
            f"{right.path} lacks the id of {_listed(wanted, missing)} of {left.path}. Write it with the same ids, as "
            "converting a dataset does, or join only what it has: source.select(np.isin(source.ids, other.ids))."
        )
    if (repeated := stop - first > 1).any():
        raise UsageError(
            f"{right.path} repeats the id of {_listed(wanted, repeated)} of {left.path}, so there is no telling which "
            "is meant. Keep one of each: other.select(np.unique(other.ids, return_index=True)[1])."
        )
    return np.asarray(order[first])


def _check_lengths(left: Backing, right: Backing) -> None:
    if (unequal := left.lengths != right.lengths).any():
        episode = unequal.argmax()
        raise UsageError(
            f"{_listed(left.ids, unequal)} of {left.path} has another length in {right.path}: episode {episode} has "
            f"{left.lengths[episode]:,} steps here and {right.lengths[episode]:,} there. Joined fields need a value "
            "for every step; pad the shorter ones when you write them."
        )


def _listed(ids: Array, chosen: Array) -> str:
    episodes = chosen.nonzero()[0]
    more = f" and {len(episodes) - 3:,} more" if len(episodes) > 3 else ""
    return some(f"episode {episode} (id {ids[episode]})" for episode in episodes[:3]) + more
