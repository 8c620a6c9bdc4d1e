"""Runs a user's own subclass of `BatchTransform`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.spec import BatchSpec
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.origins import Origin, owner, passed_on, sliced_from
from pipeline.ops.user.reused_memory import memory_of, new_memory


class PerBatch(UserTransform):
    """A key that keeps its name is taken to keep its time axis."""

    needs_rows_first = False  # that is for the transform itself to say

    def _on_rows(self, before: Batch, rows: Array) -> Batch:
        """It gets as many rows as ever, with copies of a real one in place of the others."""
        taken = np.full(len(before.samples), rows[0])
        taken[rows] = rows
        return self._transformed(before.of_rows(taken)).of_rows(rows)

    def _transformed(self, before: Batch) -> Batch:
        with self._explaining_errors(before):
            result = self._values(before) if len(before.samples) else self.transform.map(before)
        after = before.with_values(result, before.spec)
        found = {name: _origin(name, value, before) for name, value in after.items()}
        if len(before.samples):
            found = {name: self._steadied(name, after[name], origin, before) for name, origin in found.items()}
        origins = {name: origin for name, origin in found.items() if origin}
        if isinstance(result, Batch):
            after.spec, after.purposes = result.spec, result.purposes
        after.spec = _completed_spec(before, after, origins)
        if len(before.samples):  # a trial on no rows shows too little to judge by
            self._settle(before, after, origins)
        return after

    def _values(self, batch: Batch) -> Any:
        """The result is always copied, since a batch that has been handed over must never change."""
        with self._guard.call(self.transform) as watched:
            result = self.transform.map(batch)
            watched += new_memory(result, memory_of(batch))
            copies = _copied(result, {id(memory()) for memory in watched})
            result = result.with_values(copies) if isinstance(result, Batch) else copies
        return result


def _completed_spec(before: Batch, after: Batch, origins: Mapping[str, Origin]) -> BatchSpec:
    """What the transform has not declared of a key is taken from the key's origin."""
    undeclared = [name for name in origins if after.spec.of(name) == before.spec.of(name)]
    spec = after.spec.plus({name: before.spec.of(origins[name].key) for name in undeclared}).only(after)
    reshaped = [name for name in after if name in before and _shape(after[name]) != _shape(before[name])]
    return spec.plus({name: spec.of(name).reshaped() for name in reshaped})


def _shape(value: Any) -> tuple[int, ...] | None:
    return getattr(value, "shape", None)


def _copied(values: Mapping[str, Any], owners: set[int]) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _copied(value, owners)
        return value.copy() if isinstance(value, np.ndarray) and id(owner(value)) in owners else value

    return {name: copied(value) for name, value in values.items()}


def _origin(name: str, value: Any, before: Batch) -> Origin | None:
    if origin := passed_on(name, value, before):
        return origin
    if not isinstance(value, np.ndarray) or value.ndim < 2 or not value.size or before.spec.has_time_major:
        return None
    alike = {
        key: whole[0]
        for key, whole in before.items()
        if isinstance(whole, np.ndarray)
        and (whole.shape[:1], whole.strides[:1]) == (value.shape[:1], value.strides[:1])
    }
    origin = sliced_from(value[0], alike, before.spec)
    if origin is None or origin.steps is None:
        return origin
    return Origin(origin.key, np.tile(origin.steps, (len(value), 1)))
