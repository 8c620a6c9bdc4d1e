"""Turns whatever users list as transforms into transforms of a batch."""

from collections.abc import Iterable, Sequence
from typing import Any

from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.per_batch import PerBatch
from pipeline.ops.user.per_sample import PerSample


def as_batch_transforms(transforms: Any) -> list[BatchTransform]:
    if transforms is None:
        return []
    listed = transforms if isinstance(transforms, Iterable) else [transforms]
    return [as_batch_transform(transform) for transform in listed]


def as_batch_transform(transform: Any) -> BatchTransform:
    if not isinstance(transform, BatchTransform):
        return PerSample(transform)
    is_built_in = type(transform).__module__.startswith("pipeline.ops.")
    return transform if is_built_in or isinstance(transform, PerSample) else PerBatch(transform)


def rows_to_try(transforms: Sequence[BatchTransform]) -> tuple[int, Sequence[BatchTransform]]:
    """Which transforms to try when a loader is built, and on how many rows.

    A transform of one sample is only called, on a real one, if a transform of the batch depends on its output.
    """
    tried = list(transforms)
    while tried and isinstance(tried[-1], PerSample):
        tried.pop()
    return int(any(isinstance(transform, PerSample) for transform in tried)), tried
