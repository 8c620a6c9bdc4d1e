"""`PickOne`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch, leading_axes
from pipeline.ops.clips import Clips
from pipeline.ops.goals import FieldTransform
from pipeline.ops.padding import real_dimensions
from pipeline.ops.spec import MASK, dimensions_of, mask_of


class PickOne(FieldTransform):
    """Keeps one of several alternatives, such as captions or cameras. Empty strings and absent fields are passed over.

        pipeline.PickOne(["instruction", "instruction_2", "instruction_3"])

    Args:
        fields: One field with the alternatives along its first axis, or several, whose first name the result takes.
        first: Keeps the first in place of a random one, as for evaluation.
    """

    def __init__(self, fields: str | Iterable[str], *, first: bool = False) -> None:
        super().__init__(fields)
        self.first = arguments.boolean("first", first)

    def apply(self, batch: dict[str, Any]) -> None:
        batch = self.planned(batch)
        key = batch.next_key(*self.purpose)
        for fields in (self.named, *self._goals()):
            self._keep_one(batch, fields, key)

    def _goals(self) -> Iterator[list[str]]:
        """Each goal's keys, in the order of the alternatives."""
        links = self.followers or {}
        for goal in dict.fromkeys(link.goal for link in links.values()):
            keys = {link.field: key for key, link in links.items() if link.goal == goal}
            if not (missing := [name for name in self.named if name not in keys]):
                yield [keys[name] for name in self.named]
            elif not self.first:
                raise UsageError(
                    f"PickOne may pick {missing[0]!r}, which the goal {goal!r} lacks. Add it to that Goal."
                )

    def _keep_one(self, batch: Batch, fields: Sequence[str], key: np.uint64) -> None:
        name = fields[0]
        axis, value = leading_axes(batch, name), batch[name]
        clips = Clips.of(batch, name, value.shape[:axis], "PickOne")
        keys = clips.keys(key, lasting=True) if clips else hashing.draw(key, batch.samples)
        draws = hashing.uniform(keys, 0) * (not self.first)
        if len(fields) > 1:
            if len({(batch[other].shape, batch[other].dtype) for other in fields}) > 1:
                raise UsageError(f"The alternatives of {self!r} must agree in shape and dtype.")
            if len({batch.spec.of(other).pads_with_zeros for other in fields} - {()}) > 1:
                raise UsageError(f"The alternatives of {self!r} are padded in different ways. Give them one `pad`.")
            value = np.stack([batch[other] for other in fields], axis)
        blank = batch.spec.of(name).blank
        if value.ndim > axis and value.shape[axis]:
            _pick_along(batch, fields, np.moveaxis(value, axis, 1), draws, clips)
        elif isinstance(blank, np.ndarray) and 0 not in blank.shape[1:]:
            by_step = draws.repeat(np.diff(clips.edges)).reshape(value.shape) if clips else draws
            _pick_from_lists(batch, name, blank, by_step)
        else:
            raise UsageError(f"{name!r} holds one value, so there is nothing for PickOne to choose from.")
        for other in fields[1:]:
            del batch[other]
            batch.pop(mask_of(other), None)
            batch.pop(dimensions_of(other), None)


def _pick_along(batch: Batch, fields: Sequence[str], options: Array, draws: Array, clips: Clips | None) -> None:
    """`options` is (rows, alternatives, ...)."""
    name, specs = fields[0], [batch.spec.of(other) for other in fields]
    per_step, rows = bool(specs[0].per_step), np.arange(len(options))
    masks = _masks(batch, fields, options.shape[: 2 + per_step])
    index: tuple[Array, ...]
    if clips:
        index = rows[:, None], _picks_by_step(options, masks, draws, clips), np.arange(options.shape[2])
    else:
        real = np.asarray(masks.any(axis=2) if per_step else masks)
        index = rows, np.array([_pick(*row) for row in zip(options, draws, real, strict=True)], np.int64)
    sizes_differ = len({spec.real_size for spec in specs}) > 1
    if len(fields) > 1 and (sizes_differ or any(dimensions_of(other) in batch for other in fields)):
        whole, own = np.ones((len(rows), options.shape[-1]), bool), [real_dimensions(batch, other) for other in fields]
        marks = np.stack([whole if marks is None else marks for marks in own], 1)[index[:2]]
        batch[dimensions_of(name)] = marks.any(axis=1) if clips else marks
        batch.declare(dimensions_of(name), per_step=False)
    batch[name] = options[index]
    if any(mask_of(other) in batch for other in fields):
        batch[mask_of(name)] = masks[index]
        batch.declare(mask_of(name), per_step=per_step)
        absent = tuple(map(all, zip(*(spec.absent for spec in specs), strict=False)))
        batch.declare(name, mask=mask_of(name), padded=any(spec.padded for spec in specs), absent=absent)


def _picks_by_step(options: Array, masks: Array, draws: Array, clips: Clips) -> Array:
    picks = np.zeros((len(options), options.shape[2]), np.int64)
    for first, size, draw in zip(clips.edges.tolist(), np.diff(clips.edges).tolist(), draws, strict=False):
        row, step = divmod(first, picks.shape[1])
        steps = slice(step, step + size)
        picks[row, steps] = _pick(options[row, :, steps], draw, np.asarray(masks[row, :, steps].any(axis=1)))
    return picks


def _pick_from_lists(batch: Batch, name: str, blank: Array, draws: Array) -> None:
    """For a field whose number of alternatives varies. `draws` is by row, or by row and step."""
    lists = batch[name]
    batch[name] = out = np.zeros((*lists.shape, *blank.shape[1:]), blank.dtype)
    if blank.dtype == object:
        out[...] = ""
        batch.declare(name, blank="")
    for place in np.ndindex(lists.shape):
        if len(lists[place]):
            out[place] = lists[place][_pick(lists[place], float(draws[place[: draws.ndim]]))]


def _masks(batch: Batch, fields: Sequence[str], shape: tuple[int, ...]) -> Array:
    """Where each alternative has real data: (rows, alternatives), then steps if it has them."""
    default = batch[MASK] if MASK in batch and len(shape) == 3 else np.ones(shape[:1] + shape[2:], bool)
    return np.broadcast_to(np.stack([batch.get(mask_of(name), default) for name in fields], 1), shape)


def _pick(options: Array, draw: float, present: Array | bool = True) -> int:
    present = np.broadcast_to(present, len(options))
    if options.dtype == object:
        present = present & np.vectorize(len, otypes=[bool])(options).reshape(len(options), -1).any(axis=1)
    return int(present.nonzero()[0][int(draw * present.sum())]) if present.any() else 0
