"""Finds the zeros that stand for no data: padded steps and dimensions, absent fields and filler rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch, spec_of
from pipeline.ops.spec import MASK, VALID, dimensions_of, mask_of


class Blanks(NamedTuple):
    """`where` is (rows,) or (rows, steps). Unless it `is_certain`, only the steps that hold nothing but zeros count."""

    where: Any
    is_certain: bool


def blank_steps(batch: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Blanks | None:
    """Of a key of this shape, with its rows first. Steps that repeat an episode's edge are not blank."""
    if not isinstance(batch, Batch) or not batch.spec.pads_with_zeros:
        masks = (_array(batch[key]) for key in (mask_of(name), MASK, VALID) if key in batch)
        mask = next((mask for mask in masks if mask.ndim and mask.shape == shape[: mask.ndim]), None)
        return None if mask is None else Blanks(mask == 0, False)
    spec, key, where = batch.spec.of(name), batch.mask_key(name), None
    # A user's transform may have left it unknown whether the second axis is time.
    is_certain = spec.per_step is not None and not spec.is_reshaped
    pads_with_zeros = spec.pads_with_zeros or batch.spec.pads_with_zeros
    if spec.has_added_steps and key and not all(pads_with_zeros):  # the mask also marks repeats of real steps
        pads_with_zeros, is_certain = (True,), False
    if spec.absent or any(pads_with_zeros):
        key = key or (MASK if spec.per_step is None and MASK in batch else None)
        where = absent = batch.by_row(spec.absent or [False])
        if key and (mask := batch.rows_first(key)).shape == shape[: mask.ndim]:
            where = ((mask == 0).T & (absent | batch.by_row(pads_with_zeros))).T
    if VALID in batch and np.shape(batch[VALID]) == shape[:1]:
        where = batch[VALID] == 0 if where is None else (where.T | (batch[VALID] == 0)).T
    return Blanks(where, is_certain) if where is not None and where.any() else None


def real_dimensions(batch: Mapping[str, Any], name: str) -> Any:
    """(rows, last axis), or None if the key is no padded vector."""
    if dimensions_of(name) in batch or not isinstance(batch, Batch) or not batch.spec.of(name).real_size:
        return batch.get(dimensions_of(name))
    values = batch.rows_first(name)
    real = np.arange(values.shape[-1]) < batch.by_row(batch.spec.of(name).real_size)[:, None]
    # A user's transform, which saw no mask, may have put values there.
    is_filled = ((values != 0).any(axis=tuple(range(1, values.ndim - 1))) & ~real).any(axis=1)
    return real | is_filled[:, None]


def with_padding_kept(batch: Mapping[str, Any], name: str, result: Any) -> Any:
    """Puts 0 into a new `result`, which was computed from a key, wherever that key is blank."""
    given, swaps = _array(batch[name]), spec_of(batch, name).time_major
    if swaps:
        given, result = given.swapaxes(0, 1), result.swapaxes(0, 1)
    if (blanks := blank_steps(batch, name, result.shape)) is not None:
        where, inner = blanks.where, tuple(range(np.ndim(blanks.where), result.ndim))
        result = _zeroed(result, where if blanks.is_certain else where & (given == 0).all(axis=inner))
    return result.swapaxes(0, 1) if swaps else result


def with_dimensions_kept(batch: Mapping[str, Any], name: str, result: Any) -> Any:
    """Likewise for the dimensions that pad a vector. Their marks have only the key's rows and its last axis."""
    if (real := real_dimensions(batch, name)) is None:
        return result
    rows = (1, *real.shape[:-1]) if spec_of(batch, name).time_major else real.shape[:-1]
    spread = real.reshape(*rows, *[1] * (result.ndim - len(rows) - 1), real.shape[-1])
    if spread.ndim != result.ndim or any(a not in (1, b) for a, b in zip(spread.shape, result.shape, strict=True)):
        raise UsageError(
            f"{dimensions_of(name)!r} has the shape {real.shape}, which does not fit the {result.shape} of {name!r}. "
            "Normalize before TimeMajor, and before anything else that changes the field's shape."
        )
    return (jax.numpy if isinstance(result, jax.Array) else np).where(spread, result, np.zeros((), result.dtype))


def _array(values: Any) -> Any:
    return values if isinstance(values, jax.Array) else np.asarray(values)


def _zeroed(values: Any, where: Array) -> Any:
    if isinstance(values, np.ndarray) and isinstance(where, np.ndarray):
        values[where] = 0
        return values
    spread = where.reshape(*where.shape, *[1] * (values.ndim - where.ndim))
    return jax.numpy.where(spread, np.zeros((), values.dtype), values)
