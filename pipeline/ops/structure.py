"""Transforms of a batch's keys, axes and dtypes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base import arguments, hashing
from pipeline.base.dtypes import as_dtype, exact_cast, is_float
from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import MASK, Batch, BatchTransform, leading_axes, mask_of


class Cast(BatchTransform):
    """Changes the dtype. Floats may round; any other change of value is an error."""

    needs_rows_first = False

    def __init__(self, fields: str | Iterable[str], dtype: DTypeLike) -> None:
        super().__init__(fields)
        self.dtype = as_dtype(dtype)

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self.fields:
            value = np.asarray(batch[name])
            if value.dtype == object or self.dtype.kind in "US":
                raise UsageError(f"Cast takes numbers of one shape, and cannot turn {name!r} into {self.dtype}.")
            batch[name] = exact_cast(value, self.dtype, rounds=is_float(self.dtype))
            if batch[name] is None:
                raise DataError(f"{name!r} has {value.dtype} values that {self.dtype} cannot hold. Use a wider dtype.")


class Rename(BatchTransform):
    """Renames fields, with their masks."""

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__(arguments.mapping("Rename's argument", names))
        self.names = {**names, **{mask_of(old): mask_of(new) for old, new in names.items()}}

    def apply(self, batch: dict[str, Any]) -> None:
        if len({self.names.get(name, name) for name in batch}) < len(batch):
            raise UsageError(f"{self!r} would give two fields one name. The batch has {list(batch)}.")
        for keyed in (batch, batch.per_step, batch.blanks) if isinstance(batch, Batch) else (batch,):
            renamed = {self.names.get(name, name): value for name, value in keyed.items()}
            keyed.clear()
            keyed.update(renamed)


class PadVector(BatchTransform):
    """Lengthens the last axis to `size` with zeros, as for the actions of robots with fewer joints."""

    def __init__(self, fields: str | Iterable[str], size: int) -> None:
        super().__init__(fields)
        self.size = arguments.integer("size", size, 1)

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self.fields:
            value = np.asarray(batch[name])
            leading = leading_axes(batch, name)
            if value.dtype == object or value.ndim <= leading or value.shape[-1] > self.size:
                found = f"{value.dtype} of shape {value.shape[leading:]}"
                raise UsageError(f"PadVector needs vectors of at most {self.size} numbers, but {name!r} holds {found}.")
            batch[name] = np.zeros((*value.shape[:-1], self.size), value.dtype)
            batch[name][..., : value.shape[-1]] = value


class TimeMajor(BatchTransform):
    """Puts time before rows, (steps, rows, ...), in the named fields; by default in all per-step fields and masks."""

    def __init__(self, fields: str | Iterable[str] = ()) -> None:
        self.fields = arguments.names(fields)

    def apply(self, batch: dict[str, Any]) -> None:
        batch = self.planned(batch)
        unclear = [name for name, value in batch.items() if name not in batch.per_step and np.ndim(value) != 1]
        if unclear and not self.fields:
            raise UsageError(f"TimeMajor cannot tell whether {unclear[0]!r} has a time axis. Name the fields that do.")
        names = self.fields or [name for name in batch if batch.per_step.get(name)]
        for name in names:
            if not batch.per_step.get(name, np.ndim(batch[name]) > 1):
                raise UsageError(f"{name!r} has no time axis, so TimeMajor cannot move it.")
            batch[name] = np.ascontiguousarray(batch[name].swapaxes(0, 1))
        batch.time_major = frozenset(names)


class PickOne(BatchTransform):
    """Keeps one of several alternatives: a random one, or the first if `first` (for evaluation).

    The alternatives lie along the first axis of one field, or are several fields, whose first name the result takes.
    Empty strings and absent fields are passed over.
    """

    def __init__(self, fields: str | Iterable[str], *, first: bool = False) -> None:
        super().__init__(fields)
        self.first = first

    def apply(self, batch: dict[str, Any]) -> None:
        batch, name = self.planned(batch), self.fields[0]
        draws = hashing.uniform(self.keys(batch), 0) * (not self.first)
        axis, value = leading_axes(batch, name), batch[name]
        if len(self.fields) > 1:
            if len({(batch[other].shape, batch[other].dtype) for other in self.fields}) > 1:
                raise UsageError(f"The alternatives of {self!r} must agree in shape and dtype.")
            value = np.stack([batch[other] for other in self.fields], axis)
        if value.ndim > axis and value.shape[axis]:
            options = np.moveaxis(value, axis, 1)
            masks = self._masks(batch, options.shape[: axis + 1])
            rows, real = np.arange(len(options)), np.asarray(masks.any(axis=2) if axis == 2 else masks)
            picks = np.array([_pick(*row) for row in zip(options, draws, real, strict=True)], np.int64)
            batch[name] = options[rows, picks]
            if any(mask_of(other) in batch for other in self.fields):
                batch[mask_of(name)], batch.per_step[mask_of(name)] = masks[rows, picks], axis == 2
        elif isinstance(like := batch.blanks.get(name), np.ndarray) and 0 not in like.shape[1:]:
            batch[name] = out = np.zeros((*value.shape, *like.shape[1:]), like.dtype)
            if like.dtype == object:
                out[...] = batch.blanks[name] = ""
            for place in np.ndindex(value.shape):
                if len(value[place]):
                    out[place] = value[place][_pick(value[place], draws[place[0]])]
        else:
            raise UsageError(f"{name!r} holds one value, so there is nothing for PickOne to choose from.")
        for other in self.fields[1:]:
            del batch[other]
            batch.pop(mask_of(other), None)

    def _masks(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        """Where each alternative has real data: (rows, alternatives), then steps if it has them."""
        default = batch[MASK] if MASK in batch and len(shape) == 3 else np.ones(shape[:1] + shape[2:], bool)
        return np.broadcast_to(np.stack([batch.get(mask_of(name), default) for name in self.fields], 1), shape)


def _pick(options: Array, draw: float, present: Array | bool = True) -> int:
    present = np.broadcast_to(present, len(options))
    if options.dtype == object:
        present = present & np.vectorize(len, otypes=[bool])(options).reshape(len(options), -1).any(axis=1)
    return int(present.nonzero()[0][int(draw * present.sum())]) if present.any() else 0
