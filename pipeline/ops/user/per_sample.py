"""Runs a user's transform, which sees one sample, over a batch."""

from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from pipeline.base import buffers
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.nesting import nest
from pipeline.ops.spec import BatchSpec, KeySpec, dimensions_of, mask_of
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.origins import Origin, passed_on, sliced_from
from pipeline.ops.user.reused_memory import memory_of, new_memory


class PerSample(UserTransform):
    """Makes a transform of a batch from one of a single sample. A `Loader` does this for you.

        batches = batches.map(pipeline.PerSample(lambda sample: {**sample, "reward": sample["reward"] / 10}))

    Args:
        transform: A function, a `grain.transforms.Map`, or a `RandomMap`, whose generator is seeded per sample.
    """

    def __init__(self, transform: Any) -> None:
        known = isinstance(transform, grain.transforms.Map | grain.transforms.RandomMap)
        if isinstance(transform, type) or not (known or callable(transform)):
            raise UsageError(
                f"{transform!r} is no transform. Pass an instance of a built-in transform, of grain.transforms.Map or "
                "of RandomMap, or a function. To filter episodes, use source.select."
            )
        if transform is nest:  # masks are looked up by their flat keys
            raise UsageError("nest takes finished batches. Use loader.map(pipeline.nest), or call it on each batch.")
        super().__init__(transform)

    def _on_rows(self, before: Batch, rows: Array) -> Batch:
        return self._transformed(before.of_rows(rows))

    def _values(self, batch: Batch) -> Mapping[str, Any]:
        return {name: column.finish(batch) for name, column in self._run(batch).items()}

    def _transformed(self, before: Batch) -> Batch:
        after = before.with_values(before)
        columns = self._run(after)
        values = {name: column.finish(before) for name, column in columns.items()}
        found = {
            name: self._steadied(name, values[name], column.origin(before), before) for name, column in columns.items()
        }
        origins = {name: origin for name, origin in found.items() if origin}
        _keep_loaders_keys(before, values, origins)
        _carry_dimension_marks(before, values, origins)
        after.clear()
        after.update(values)
        declared = {name: _spec(before, name, value, origins.get(name)) for name, value in values.items()}
        after.spec = before.spec._replace(declared=declared)
        self._settle(before, after, origins)
        return after

    def _run(self, batch: Batch) -> "dict[str, _Column]":
        rows, is_random = len(batch.samples), isinstance(self.transform, grain.transforms.RandomMap)
        seeds = batch.random_keys("RandomMap").tolist() if is_random else [None] * rows
        results = _Column(self.transform, "the sample", rows, batch.spec)
        given = memory_of(batch)
        with self._explaining_errors(batch) as call:
            for row, seed in enumerate(seeds):
                sample, call.row = _row(batch, row), row
                with self._guard.call(self.transform) as watched:
                    result = self._call(dict(sample), seed)
                    results.add_items(row, result, sample)
                    watched += new_memory(result, given)
                    del result
        return results.items or {}

    def _call(self, sample: dict[str, Any], seed: int | None) -> Mapping[str, Any]:
        if seed is not None:
            result = self.transform.random_map(sample, np.random.default_rng(seed))
        elif isinstance(self.transform, grain.transforms.Map):
            result = self.transform.map(sample)
        else:
            result = self.transform(sample)
        if not isinstance(result, Mapping):
            raise UsageError(f"{self.transform!r} must return a dict for every sample.")
        return result


class _Column:
    """One key's results, row by row. Each is copied as it comes, since the next call may reuse its memory."""

    def __init__(self, transform: Any, name: str, rows: int, spec: BatchSpec) -> None:
        self._transform, self._name, self._rows, self._spec = transform, name, rows, spec
        self.items: dict[str, _Column] | None = None  # if the results are dicts
        self._stack: Array | None = None
        self._origins: list[Origin | None] = []
        self._passed: dict[int, Any] = {}  # inputs need no copy, and may stay ragged

    def add(self, row: int, value: Any, sample: Mapping[str, Any]) -> None:
        origin = passed_on(self._name, value, sample)
        if isinstance(value, Mapping) or self.items is not None:
            self.add_items(row, value, sample)
        elif origin:
            self._passed[row] = value
        else:
            origin = sliced_from(value, sample, self._spec)
            self._copy(row, value)
        self._origins.append(origin)

    def add_items(self, row: int, value: Any, sample: Mapping[str, Any]) -> None:
        if not row:
            self.items = {name: _Column(self._transform, name, self._rows, self._spec) for name in value}
        if self.items is None or not isinstance(value, Mapping) or value.keys() != self.items.keys():
            raise UsageError(f"{self._transform!r} must give {self._name} the same keys every time.")
        for name, column in self.items.items():
            column.add(row, value[name], sample)

    def _copy(self, row: int, value: Any) -> None:
        array = np.asarray(value)
        array = np.array(value, object) if array.dtype.kind in "US" else array
        if self._stack is None:
            self._stack = buffers.empty((self._rows, *array.shape), array.dtype)
        if (array.dtype, array.shape) != (self._stack.dtype, self._stack.shape[1:]):
            raise UsageError(
                f"After {self._transform!r}, {self._name!r} differs between samples: {array.dtype}{list(array.shape)} "
                f"and {self._stack.dtype}{list(self._stack.shape[1:])}. Give it one shape and dtype, or leave it out."
            )
        self._stack[row, ...] = array

    def origin(self, before: Batch) -> Origin | None:
        """The one key that the rows are known to come from. A computed row among them is taken to keep its steps."""
        keys = {origin.key for origin in self._origins if origin}
        if len(keys) != 1:
            return None
        key, taken = keys.pop(), [origin and origin.steps for origin in self._origins]
        if self._stack is None:
            return Origin(key)
        shape = np.shape(before[key])[:2] if self._spec.of(key).per_step else None
        if shape != self._stack.shape[:2]:
            return None if any(steps is None for steps in taken) else Origin(key, np.array(taken))
        if all(steps is None for steps in taken):
            return Origin(key)
        return Origin(key, np.array([np.arange(self._stack.shape[1]) if steps is None else steps for steps in taken]))

    def finish(self, before: Batch) -> Any:
        if self.items is not None:
            return {name: column.finish(before) for name, column in self.items.items()}
        if self._stack is None and (origin := self.origin(before)):
            return before[origin.key]
        for row, value in self._passed.items():
            self._copy(row, value)
        return self._stack


def _keep_loaders_keys(before: Batch, values: dict[str, Any], origins: dict[str, Origin]) -> None:
    """They say which rows and steps are real, so they outlive a transform that forgets them."""
    gone = {of(name) for name in before if name not in values for of in (mask_of, dimensions_of)}
    for name in before:
        if str(name).startswith("_") and name not in values and name not in gone:
            values[name], origins[name] = before[name], Origin(name)


def _carry_dimension_marks(before: Batch, values: dict[str, Any], origins: dict[str, Origin]) -> None:
    """A padded vector keeps them under a new name."""
    for name, origin in list(origins.items()):
        marks, earlier = dimensions_of(name), dimensions_of(origin.key)
        if marks not in values and earlier in before and before[earlier].shape[-1:] == np.shape(values[name])[-1:]:
            values[marks], origins[marks] = before[earlier], Origin(earlier)


def _spec(before: Batch, name: str, value: Any, origin: Origin | None) -> KeySpec:
    spec, parent = _inherited(before, name, value, origin), origin.key if origin else name
    keeps_shape = parent in before and np.shape(value)[1:] == np.shape(before[parent])[1:]
    return spec if keeps_shape else spec.reshaped()


def _inherited(before: Batch, name: str, value: Any, origin: Origin | None) -> KeySpec:
    if origin:
        return before.spec.of(origin.key)
    # Only with its rank and any time axis unchanged is a computed value known to keep its meaning.
    old = before.spec.of(name)
    compared = 2 if old.per_step else 1
    keeps_axes = name in before and _axes(value)[:compared] == _axes(before[name])[:compared]
    return old._replace(blank=None) if keeps_axes else KeySpec(padded=old.padded, absent=old.absent, kind=old.kind)


def _axes(value: Any) -> tuple[int, ...]:
    return np.ndim(value), *np.shape(value)[1:2]


def _row(values: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {key: _row(value, row) if isinstance(value, Mapping) else value[row] for key, value in values.items()}
