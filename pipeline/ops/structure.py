"""Transforms of a batch's keys, axes and dtypes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base import arguments, hashing
from pipeline.base.dtypes import as_dtype, exact_cast, is_float
from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch, leading_axes
from pipeline.ops.spec import MASK, dimensions_of, mask_of
from pipeline.ops.transform import BatchTransform


class Cast(BatchTransform):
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
        self.names = {**names, **{of(old): of(new) for old, new in names.items() for of in (mask_of, dimensions_of)}}

    def apply(self, batch: dict[str, Any]) -> None:
        if len(set(map(self._new, batch))) < len(batch):
            raise UsageError(f"{self!r} would give two fields one name. The batch has {list(batch)}.")
        renamed = {self._new(name): value for name, value in batch.items()}
        batch.clear()
        batch.update(renamed)
        if isinstance(batch, Batch):
            keys = batch.spec.declared.items()
            declared = {self._new(name): key._replace(mask=key.mask and self._new(key.mask)) for name, key in keys}
            batch.spec = batch.spec._replace(declared=declared)

    def _new(self, name: str) -> str:
        return self.names.get(name, name)


class PadVector(BatchTransform):
    """Lengthens the last axis with zeros, as for the actions of robots with fewer joints.

        pipeline.PadVector(["action", "state"], 32, mask=True)

    Args:
        fields: The name of a field of vectors, or several.
        size: The length to give them.
        mask: Adds `_dims/<field>` for each: (rows, size), and true for the real dimensions.
    """

    def __init__(self, fields: str | Iterable[str], size: int, *, mask: bool = False) -> None:
        super().__init__(fields)
        self.size, self.mask = arguments.integer("size", size, 1), arguments.boolean("mask", mask)

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self.fields:
            value = np.asarray(batch[name])
            leading = leading_axes(batch, name)
            if value.dtype == object or value.ndim <= leading or value.shape[-1] > self.size:
                found = f"{value.dtype} of shape {value.shape[leading:]}"
                raise UsageError(f"PadVector needs vectors of at most {self.size} numbers, but {name!r} holds {found}.")
            batch[name] = self._padded(value)
            if (marks := dimensions_of(name)) in batch or self.mask:
                rows = value.shape[:1] if value.ndim > 1 else ()
                batch[marks] = self._padded(batch.get(marks, np.ones((*rows, value.shape[-1]), bool)))
                if isinstance(batch, Batch):
                    batch.declare(marks, per_step=False)

    def _padded(self, value: Array) -> Array:
        result = np.zeros((*value.shape[:-1], self.size), value.dtype)
        result[..., : value.shape[-1]] = value
        return result


class TimeMajor(BatchTransform):
    """Puts time before rows, (steps, rows, ...), as `jax.lax.scan` wants it. It comes after the other transforms.

        pipeline.TimeMajor()

    Args:
        fields: The keys to change. The default is all per-step fields and masks.
    """

    def __init__(self, fields: str | Iterable[str] = ()) -> None:
        self.fields = arguments.names(fields)

    def apply(self, batch: dict[str, Any]) -> None:
        batch = self.planned(batch)
        per_step = {name: batch.spec.of(name).per_step for name in batch}
        unclear = [name for name, value in batch.items() if per_step[name] is None and np.ndim(value) != 1]
        if unclear and not self.fields:
            raise UsageError(f"TimeMajor cannot tell whether {unclear[0]!r} has a time axis. Name the fields that do.")
        for name in self.fields or [name for name in batch if per_step[name]]:
            if per_step[name] is False or np.ndim(batch[name]) < 2:
                raise UsageError(f"{name!r} has no time axis, so TimeMajor cannot move it.")
            batch[name] = np.ascontiguousarray(batch[name].swapaxes(0, 1))
            batch.declare(name, time_major=True)


class PickOne(BatchTransform):
    """Keeps one of several alternatives, such as captions or cameras. Empty strings and absent fields are passed over.

        pipeline.PickOne(["instruction", "instruction_2", "instruction_3"])

    Args:
        fields: One field with the alternatives along its first axis, or several, whose first name the result takes.
        first: Keeps the first in place of a random one, as for evaluation.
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
        blank = batch.spec.of(name).blank
        if value.ndim > axis and value.shape[axis]:
            self._pick_along(batch, value, axis, draws)
        elif isinstance(blank, np.ndarray) and 0 not in blank.shape[1:]:
            self._pick_from_lists(batch, value, blank, draws)
        else:
            raise UsageError(f"{name!r} holds one value, so there is nothing for PickOne to choose from.")
        for other in self.fields[1:]:
            del batch[other]
            batch.pop(mask_of(other), None)
            batch.pop(dimensions_of(other), None)

    def _pick_along(self, batch: Batch, value: Array, axis: int, draws: Array) -> None:
        name, options, per_step = self.fields[0], np.moveaxis(value, axis, 1), axis == 2
        masks = self._masks(batch, options.shape[: axis + 1])
        rows, real = np.arange(len(options)), np.asarray(masks.any(axis=2) if per_step else masks)
        picks = np.array([_pick(*row) for row in zip(options, draws, real, strict=True)], np.int64)
        batch[name] = options[rows, picks]
        if len(self.fields) > 1 and any(dimensions_of(other) in batch for other in self.fields):
            whole = np.ones((len(rows), value.shape[-1]), bool)
            marks = np.stack([batch.get(dimensions_of(other), whole) for other in self.fields], 1)
            batch[dimensions_of(name)] = marks[rows, picks]
            batch.declare(dimensions_of(name), per_step=False)
        if any(mask_of(other) in batch for other in self.fields):
            batch[mask_of(name)] = masks[rows, picks]
            batch.declare(mask_of(name), per_step=per_step)
            batch.declare(name, mask=mask_of(name), padded=any(batch.spec.of(other).padded for other in self.fields))

    def _pick_from_lists(self, batch: Batch, lists: Array, blank: Array, draws: Array) -> None:
        """For a field whose number of alternatives varies."""
        name = self.fields[0]
        batch[name] = out = np.zeros((*lists.shape, *blank.shape[1:]), blank.dtype)
        if blank.dtype == object:
            out[...] = ""
            batch.declare(name, blank="")
        for place in np.ndindex(lists.shape):
            if len(lists[place]):
                out[place] = lists[place][_pick(lists[place], float(draws[place[0]]))]

    def _masks(self, batch: Batch, shape: tuple[int, ...]) -> Array:
        """Where each alternative has real data: (rows, alternatives), then steps if it has them."""
        default = batch[MASK] if MASK in batch and len(shape) == 3 else np.ones(shape[:1] + shape[2:], bool)
        return np.broadcast_to(np.stack([batch.get(mask_of(name), default) for name in self.fields], 1), shape)


def _pick(options: Array, draw: float, present: Array | bool = True) -> int:
    present = np.broadcast_to(present, len(options))
    if options.dtype == object:
        present = present & np.vectorize(len, otypes=[bool])(options).reshape(len(options), -1).any(axis=1)
    return int(present.nonzero()[0][int(draw * present.sum())]) if present.any() else 0
