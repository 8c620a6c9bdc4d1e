"""Keeps the rows that only fill up a finite loader's last batch away from users' transforms."""

from typing import Any

import numpy as np

from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.spec import MASK, KeySpec, zero_of


def with_filler(before: Batch, result: Batch, rows: Array) -> Batch:
    """Puts a result in these rows of a batch. The others are zeros, or in the loader's own keys what they were."""
    values = {}
    for name, value in result.items():
        own = before.get(name) if str(name).startswith("_") else None
        values[name] = _spread(value, rows, len(before.samples), result.spec.of(name), own)
    batch = before.with_values(values, result.spec)
    batch.purposes = result.purposes
    return batch


def _spread(value: Any, rows: Array, count: int, spec: KeySpec, own: Any) -> Any:
    if isinstance(value, dict):
        return {name: _spread(item, rows, count, KeySpec(), None) for name, item in value.items()}
    axis = int(spec.time_major)
    if getattr(value, "shape", ())[axis : axis + 1] != rows.shape:
        return value
    whole = np.empty((*value.shape[:axis], count, *value.shape[axis + 1 :]), value.dtype)
    is_kept = own is not None and (own.shape, own.dtype) == (whole.shape, whole.dtype)
    whole[...] = own if is_kept else zero_of(value.dtype, spec.blank)
    whole.swapaxes(0, axis)[rows] = value.swapaxes(0, axis)
    return whole


def clear_filler_steps(before: Batch, after: dict[str, Any]) -> None:
    """A stream ends inside a row, so a transform does meet those zeros. It must not leave a NaN there."""
    if before.runs is None or MASK not in before or before.spec.has_time_major or (real := before[MASK]).all():
        return
    for name, value in after.items():
        if isinstance(value, dict):
            clear_filler_steps(before, value)
        elif isinstance(value, np.ndarray) and value.shape[:2] == real.shape and value.dtype.kind in "fcV":
            is_kept = (np.isfinite(value).T | real.T.astype(bool)).T
            after[name] = value if is_kept.all() else np.where(is_kept, value, np.zeros((), value.dtype))
