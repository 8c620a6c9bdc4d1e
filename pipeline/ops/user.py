"""Runs a user's transform, which sees one sample, over a batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grain
import numpy as np

from pipeline.base.errors import UsageError
from pipeline.ops.batch import BatchTransform, mask_of


class PerSample(BatchTransform):
    """Wraps a `grain.transforms.Map`, a `RandomMap` or a function. A RandomMap's generator is seeded per sample."""

    def __init__(self, transform: Any) -> None:
        known = isinstance(transform, grain.transforms.Map | grain.transforms.RandomMap)
        if isinstance(transform, type) or not (known or callable(transform)):
            raise UsageError(
                f"{transform!r} is no transform. Pass an instance of a built-in transform, of grain.transforms.Map or "
                "of RandomMap, or a function. To filter episodes, use source.select."
            )
        self.fields, self.transform = (), transform
        self._seen: dict[str, str] = {}

    def apply(self, batch: dict[str, Any]) -> None:
        batch = self.planned(batch)
        given = [_row(batch, row) for row in range(len(batch.samples))]
        samples = [dict(sample) for sample in given]
        try:
            if isinstance(self.transform, grain.transforms.RandomMap):
                generators = map(np.random.default_rng, batch.random_keys("RandomMap").tolist())
                results = [self.transform.random_map(*pair) for pair in zip(samples, generators, strict=True)]
            else:
                function = self.transform.map if isinstance(self.transform, grain.transforms.Map) else self.transform
                results = [function(sample) for sample in samples]
        except StopIteration as error:  # it would end the training loop without a word
            raise RuntimeError(f"{self.transform!r} raised StopIteration.") from error
        if not all(isinstance(result, Mapping) for result in results):
            raise UsageError(f"{self.transform!r} must return a dict for every sample.")
        self._check_keys("the sample", results)
        values, per_step, blanks = {}, {}, {}
        for name, first in results[0].items():
            outputs = [result[name] for result in results]
            origin = next((key for key in (name, *batch) if key in batch and given[0][key] is first), name)
            if origin in batch and all(sample[origin] is output for sample, output in zip(given, outputs, strict=True)):
                values[name] = batch[origin]  # passed on as it was, so it may stay ragged and needs no copy
                if origin in batch.blanks:
                    blanks[name] = batch.blanks[origin]
            else:
                values[name], origin = self._stack(name, outputs), name
            # Only with its rank and any time axis unchanged is a value known to keep its meaning.
            compared = 1 + batch.per_step.get(origin, False)
            if origin in batch.per_step and _axes(values[name])[:compared] == _axes(batch[origin])[:compared]:
                per_step[name] = batch.per_step[origin]
        types = _types(values)
        if (earlier := self._seen.setdefault(_types(batch), types)) != types:
            raise UsageError(
                f"{self.transform!r} gave {types}, but {earlier} in another batch. It must "
                "give every sample the same keys, shapes and dtypes."
            )
        # The loader's own keys say which rows and steps are real, so they outlive a transform that forgets them.
        gone = {mask_of(name) for name in batch if name not in values}
        for name in batch:
            if name.startswith("_") and name not in values and name not in gone:
                values[name], per_step[name] = batch[name], batch.per_step.get(name, False)
        batch.per_step, batch.blanks = per_step, blanks
        batch.clear()
        batch.update(values)

    def _check_keys(self, name: str, values: Sequence[Any]) -> None:
        if any(not isinstance(value, Mapping) or value.keys() != values[0].keys() for value in values):
            raise UsageError(f"{self.transform!r} must give {name} the same keys every time.")

    def _stack(self, name: str, values: Sequence[Any]) -> Any:
        first = values[0]
        if isinstance(first, Mapping):
            self._check_keys(name, values)
            return {key: self._stack(key, [value[key] for value in values]) for key in first}
        arrays = [np.asarray(value) for value in values]
        arrays = [np.array(v, object) if a.dtype.kind in "US" else a for a, v in zip(arrays, values, strict=True)]
        if len(kinds := {f"{array.dtype}{list(array.shape)}" for array in arrays}) > 1:
            raise UsageError(
                f"After {self.transform!r}, {name!r} differs between samples: {', '.join(sorted(kinds)[:3])}. Give it "
                "one shape and dtype, or leave it out."
            )
        return np.stack(arrays)


def _axes(value: Any) -> tuple[int, ...]:
    return np.ndim(value), *np.shape(value)[1:2]


def _types(values: Mapping[str, Any]) -> str:
    kinds = {
        name: _types(v) if isinstance(v, Mapping) else f"{v.dtype}{list(v.shape[1:])}" for name, v in values.items()
    }
    return "{" + ", ".join(f"{name}: {kind}" for name, kind in sorted(kinds.items())) + "}"


def _row(values: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {key: _row(value, row) if isinstance(value, Mapping) else value[row] for key, value in values.items()}


def as_batch_transforms(transforms: Any) -> list[Any]:
    listed = list(transforms) if isinstance(transforms, Iterable) else [] if transforms is None else [transforms]
    return [item if isinstance(item, BatchTransform) else PerSample(item) for item in listed]


def rows_to_try(transforms: Sequence[BatchTransform]) -> tuple[int, Sequence[BatchTransform]]:
    """Which transforms to try when a loader is built, and on how many rows.

    A user's transform is only called, on one real sample, if a built-in one depends on its output.
    """
    tried = list(transforms)
    while tried and isinstance(tried[-1], PerSample):
        tried.pop()
    return int(any(isinstance(transform, PerSample) for transform in tried)), tried
