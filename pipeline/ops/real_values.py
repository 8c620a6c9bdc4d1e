"""Takes one key of a batch apart into its values, and says which of them are padding."""

from typing import NamedTuple

import numpy as np

from pipeline.base.dtypes import is_float
from pipeline.base.errors import UsageError, unknown
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.padding import real_dimensions
from pipeline.ops.spec import VALID, dimensions_of, mask_of
from pipeline.ops.stand_ins import stand_in_of
from pipeline.ops.user.origins import leaves


class Values(NamedTuple):
    """`values` is (rows, steps, ...), with one step if the key has no time axis, and any channels last.

    Where the size varies, it holds an array for each step. `real` is (rows, steps). `dimensions` is (rows, last axis),
    if some of a vector's dimensions are padding.
    """

    values: Array
    real: Array
    dimensions: Array | None


def values_of(batch: Batch, name: str) -> Values:
    value = _numbers(batch, name)
    _check_marks(batch, name, value)
    if _has_time_axis(batch, name, value):
        real = _real_steps(batch, name, value)
    else:
        mask = _mask(batch, name)
        real = mask[:, None] if mask is not None and mask.shape == value.shape[:1] else np.ones((len(value), 1), bool)
        value = value[:, None]
    if (absent := batch.spec.of(name).absent) and batch.mask_key(name) is None:
        real = real & ~batch.by_row(absent)[:, None]
    if VALID in batch:
        real = real & batch[VALID][:, None]
    dimensions = real_dimensions(batch, name) if name in batch else None
    if dimensions is not None and dimensions.shape[1:] != value.shape[2:][-1:]:
        raise UsageError(f"A transform has changed the size of {name!r}. Have it change {dimensions_of(name)!r} too.")
    return Values(np.moveaxis(value, -3, -1) if batch.spec.of(name).channels_first else value, real, dimensions)


def _check_marks(batch: Batch, name: str, value: Array) -> None:
    lost = [key for key in batch.spec.of(name).lost_marks if key not in batch]
    if any(key.startswith(mask_of("")) for key in lost) and mask_of(name) not in batch:
        raise UsageError(
            f"The transform that makes {name!r} drops a padded key of as many steps, so there is no telling which are "
            f"real. Have it return {mask_of(name)!r} too: a bool for each step, or a single one."
        )
    if lost and dimensions_of(name) not in batch and value.ndim > 1 and value.size:
        ends_in_zeros = ~value[..., -1].reshape(len(value), -1).any(axis=1) & batch.get(VALID, True)
        if ends_in_zeros.any():
            raise UsageError(
                f"{name!r} is made after a PadVector, and there is no telling whether its zeros are padding. Put the "
                f"PadVector last, or have the transform return {dimensions_of(name)!r} too."
            )


def _numbers(batch: Batch, name: str) -> Array:
    """Nested keys go by their paths, as in "observation/state"."""
    found = dict(leaves(batch))
    if name not in found:
        advice = batch.spec.advice_for(name)
        raise UsageError(advice) if advice else unknown("key of the loader's batches", name, found)
    if (stand_in := stand_in_of(batch, name)) is not None:
        stand_in.refuse()
    value = np.asarray(found[name])
    dtype = np.asarray(value.flat[0]).dtype if value.dtype == object and value.size else value.dtype
    if dtype.kind not in "biu" and not is_float(dtype):
        raise UsageError(f"Statistics need real numbers of one shape, but {name!r} holds {value.dtype}.")
    return value.swapaxes(0, 1) if batch.spec.of(name).time_major else value


def _mask(batch: Batch, name: str) -> Array | None:
    key = batch.mask_key(name)
    return None if key is None else batch.rows_first(key)


def _has_time_axis(batch: Batch, name: str, value: Array) -> bool:
    """A user's transform does not say so of a key that it makes. Then its mask tells, or else its shape."""
    if (declared := batch.spec.of(name).per_step) is not None:
        return declared
    mask = _mask(batch, name)
    if mask is not None and mask.shape == value.shape[: mask.ndim]:
        return mask.ndim > 1
    if value.ndim != 2:
        return value.ndim > 2
    shapes = [batch.rows_first(key).shape for key in batch if batch.spec.of(key).per_step]
    is_steps = any(value.shape[1:] == shape[1:2] for shape in shapes)
    is_vector = any(value.shape[1:] == shape[2:3] for shape in shapes)
    if is_steps and is_vector:
        raise UsageError(
            f"There is no telling whether the {value.shape[1]} values of {name!r} are steps or dimensions. Have the "
            f"transform that makes it return {mask_of(name)!r} too: a bool for each step, or a single one."
        )
    return is_steps


def _real_steps(batch: Batch, name: str, value: Array) -> Array:
    mask = _mask(batch, name)
    if mask is not None and mask.shape == value.shape[:2]:
        return mask.astype(bool, copy=False)
    if mask is None and batch.spec.of(name).per_step:
        return np.ones(value.shape[:2], bool)
    return _borrowed_mask(batch, name, value.shape[:2])


def _borrowed_mask(batch: Batch, name: str, shape: tuple[int, ...]) -> Array:
    """For a key that a user's transform has made without a mask: the one that all keys with as many steps have."""
    masks, everywhere = [], np.ones(shape, bool)
    for key in batch:
        if key != name and batch.spec.of(key).per_step and (not key.startswith("_") or key.startswith("_mask")):
            mask = batch.rows_first(key) if key.startswith("_") else _mask(batch, key)
            masks.append(np.ones(batch.rows_first(key).shape[:2], bool) if mask is None else mask)
    valid = batch.get(VALID, slice(None))
    alike = [mask for mask in masks if mask.shape == shape]
    if alike and all(np.array_equal(mask[valid], alike[0][valid]) for mask in alike):
        return alike[0]
    if all(mask[valid].all() for mask in masks):
        return everywhere
    raise UsageError(
        f"The batch has padding, and there is no telling which steps of {name!r} are real. Have the transform that "
        f"makes it return {mask_of(name)!r} too."
    )
