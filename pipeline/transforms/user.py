"""Runs a user's transform, which sees one sample, over a batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grain
import numpy as np

from pipeline.errors import UsageError
from pipeline.transforms.batch import BatchTransform, mask_of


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

    def apply(self, batch: dict[str, Any]) -> None:
        batch = self.planned(batch)
        samples = [_row(batch, row) for row in range(len(batch.samples))]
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
        values = self._stack("the sample", results)
        # The loader's own keys say which rows and steps are real, so they outlive a transform that forgets them.
        gone = {mask_of(name) for name in batch if name not in values}
        values |= {k: v for k, v in batch.items() if k.startswith("_") and k not in values and k not in gone}
        batch.per_step = {k: v for k, v in batch.per_step.items() if k in values and np.ndim(values[k]) > v}
        batch.clear()
        batch.update(values)

    def _stack(self, name: str, values: Sequence[Any]) -> Any:
        first = values[0]
        if isinstance(first, Mapping):
            if any(not isinstance(value, Mapping) or value.keys() != first.keys() for value in values):
                raise UsageError(f"{self.transform!r} must give {name} the same keys every time.")
            return {key: self._stack(key, [value[key] for value in values]) for key in first}
        arrays = [np.asarray(value) for value in values]
        arrays = [np.array(v, object) if a.dtype.kind in "US" else a for a, v in zip(arrays, values, strict=True)]
        if len(kinds := {f"{array.dtype}{list(array.shape)}" for array in arrays}) > 1:
            raise UsageError(
                f"After {self.transform!r}, {name!r} differs between samples: {', '.join(sorted(kinds)[:3])}. Give it "
                "one shape and dtype, or leave it out."
            )
        return np.stack(arrays)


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
