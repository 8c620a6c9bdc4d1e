"""Transforms of a batch's keys, axes and dtypes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base import arguments, limits
from pipeline.base.dtypes import as_dtype, exact_cast, is_float
from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch, leading_axes
from pipeline.ops.goals import FieldTransform, renamed
from pipeline.ops.padding import real_dimensions
from pipeline.ops.spec import dimensions_of, mask_of
from pipeline.ops.transform import BatchTransform


class Cast(FieldTransform):
    """Changes the dtype. Floats may round; any other change of value is an error.

        pipeline.Cast("buttons", "float32")

    Args:
        fields: The name of a numeric field, or several.
        dtype: The dtype to give them.
    """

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
    """Renames fields, with their masks.

        pipeline.Rename({"rgb": "video"})

    Args:
        names: The new name of each field, by its old one.
    """

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__(arguments.mapping("Rename's argument", names))
        marks = {of(old): of(new) for old, new in names.items() for of in (mask_of, dimensions_of)}
        self.new_names = {**names, **marks}

    def apply(self, batch: dict[str, Any]) -> None:
        if len(set(map(self._new, batch))) < len(batch):
            raise UsageError(f"{self!r} would give two fields one name. The batch has {list(batch)}.")
        values = {self._new(name): value for name, value in batch.items()}
        batch.clear()
        batch.update(values)
        if isinstance(batch, Batch):
            keys = batch.spec.declared.items()
            declared = {self._new(name): key._replace(mask=key.mask and self._new(key.mask)) for name, key in keys}
            batch.spec = batch.spec._replace(declared=declared, goals=renamed(batch.spec.goals, self.new_names))

    def _new(self, name: str) -> str:
        return self.new_names.get(name, name)


class PadVector(FieldTransform):
    """Lengthens the last axis with zeros, as for the actions of robots with fewer joints.

        pipeline.PadVector(["action", "state"], 32, mask=True)

    `loader.stats` does not count the zeros, and a later `Normalize` leaves them at 0.

    Args:
        fields: The name of a field of vectors, or several.
        size: The length to give them.
        mask: Adds `_dims/<field>` for each: (rows, size), and true for the real dimensions.
    """

    def __init__(self, fields: str | Iterable[str], size: int, *, mask: bool = False) -> None:
        super().__init__(fields)
        self.size, self.mask = arguments.integer("size", size, 1), arguments.boolean("mask", mask)
        arguments.at_most("size", self.size, limits.VALUE_BYTES, "Use a smaller size.")

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self.fields:
            value = np.asarray(batch[name])
            leading = leading_axes(batch, name)
            if value.dtype == object or value.ndim <= leading or value.shape[-1] > self.size:
                found = f"{value.dtype} of shape {value.shape[leading:]}"
                raise UsageError(f"PadVector needs vectors of at most {self.size} numbers, but {name!r} holds {found}.")
            step_bytes = math.prod(value.shape[leading:-1]) * self.size * value.itemsize
            padded = f"With PadVector, the number of bytes in a step of {name!r}"
            arguments.at_most(padded, step_bytes, limits.VALUE_BYTES, "Use a smaller size.")
            if (marks := dimensions_of(name)) in batch or self.mask:
                rows, real = value.shape[:1] if value.ndim > 1 else (), real_dimensions(batch, name)
                batch[marks] = self._padded(np.ones((*rows, value.shape[-1]), bool) if real is None else real)
                if isinstance(batch, Batch):
                    batch.declare(marks, per_step=False)
            elif isinstance(batch, Batch) and not batch.spec.of(name).real_size:
                batch.declare(name, real_size=value.shape[-1:])
            batch[name] = self._padded(value)

    def _padded(self, value: Array) -> Array:
        result = np.zeros((*value.shape[:-1], self.size), value.dtype)
        result[..., : value.shape[-1]] = value
        return result


class TimeMajor(BatchTransform):
    """Puts time before rows, (steps, rows, ...), as `jax.lax.scan` wants it. It comes after the other transforms.

        pipeline.TimeMajor()

    Args:
        fields: The keys to change, and with them the masks that cover no others. The default is all per-step keys.
    """

    def __init__(self, fields: str | Iterable[str] = ()) -> None:
        self.fields = arguments.names(fields)

    def apply(self, batch: dict[str, Any]) -> None:
        batch = self.planned(batch)
        per_step = {name: batch.spec.of(name).per_step for name in batch}
        unclear = [name for name, value in batch.items() if per_step[name] is None and np.ndim(value) != 1]
        if unclear and not self.fields:
            raise UsageError(f"TimeMajor cannot tell whether {unclear[0]!r} has a time axis. Name the fields that do.")
        names = self.fields or [name for name in batch if per_step[name]]
        masks = {name: mask for name in batch if (mask := batch.mask_key(name)) and np.ndim(batch[mask]) > 1}
        staying = {mask for name, mask in masks.items() if name not in names}
        for name in dict.fromkeys([*names, *(mask for mask in masks.values() if mask not in staying)]):
            if per_step[name] is False or np.ndim(batch[name]) < 2:
                raise UsageError(f"{name!r} has no time axis, so TimeMajor cannot move it.")
            batch[name] = np.ascontiguousarray(batch[name].swapaxes(0, 1))
            batch.declare(name, time_major=True)
