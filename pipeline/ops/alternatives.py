"""`PickOne`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.base import hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch, leading_axes
from pipeline.ops.spec import MASK, dimensions_of, mask_of
from pipeline.ops.transform import BatchTransform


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
