"""The episodes of several sources, in turn."""

from collections.abc import Sequence

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.sources.backing import Backing, executors_of, in_turn
from pipeline.store.format.fields import Field
from pipeline.store.read.request import Reading, Request


class Concatenation(Backing):
    def __init__(self, parts: Sequence[Backing]) -> None:
        # A dataset without episodes may never have learnt its fields.
        first = next((part for part in parts if len(part)), parts[0])
        for part in filter(len, parts):
            _check_agreement(first, part)
        self._parts = [part for part in parts if len(part)] or [first]
        self._firsts = np.cumsum([0, *map(len, self._parts)])
        self.path, self.fields = " + ".join(part.path for part in parts), first.fields
        self.executor = executors_of(parts)
        self.attributes = {
            name: value
            for name, value in first.attributes.items()
            if all(name in part.attributes and part.attributes[name] == value for part in self._parts)
        }

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def lengths(self) -> Array:
        return np.concatenate([part.lengths for part in self._parts])

    @property
    def ids(self) -> Array:
        return np.concatenate([part.ids for part in self._parts])

    @property
    def fps(self) -> Array:
        return np.concatenate([part.fps for part in self._parts])

    @property
    def earlier_sizes(self) -> list[int]:
        firsts = self._firsts[:-1].tolist()
        return [
            first + size for first, part in zip(firsts, self._parts, strict=True) for size in (0, *part.earlier_sizes)
        ]

    def plan(self, request: Request) -> Reading:
        owners = self._firsts.searchsorted(request.episodes, side="right") - 1
        readings = []
        for number in sorted(set(owners.tolist()) - {-1}):  # each part fills its own rows, and leaves the others alone
            own = np.where(owners == number, request.episodes - self._firsts[number], -1)
            readings.append(self._parts[number].plan(request.renumbered(own)))
        return in_turn(readings)

    def scales(self, field: str) -> bool:
        return all(part.scales(field) for part in self._parts)

    def close(self) -> None:
        for part in self._parts:
            part.close()


def _check_agreement(first: Backing, other: Backing) -> None:
    for name in {**first.fields, **other.fields}:
        ours, theirs = _kind(first.fields.get(name)), _kind(other.fields.get(name))
        if ours != theirs:
            raise UsageError(
                f"{name!r} is {ours} in {first.path}, but {theirs} in {other.path}. concat needs the same fields; a "
                "Mixture takes sources that differ."
            )


def _kind(field: Field | None) -> str:
    return f"{field.type_name} per {'step' if field.per_step else 'episode'}" if field else "missing"
