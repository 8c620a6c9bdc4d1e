"""`--axes`: arrays that hold many episodes side by side, and the signs that the first axis is not time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from converters.model.episode import PIECE_BYTES
from converters.model.findings import Findings
from converters.model.options import Options
from converters.readers import timeline
from converters.readers.tables.table import Table
from converters.readers.timeline import Column
from pipeline.base.errors import DataError, UsageError

_MOST_CAMERAS = 4
_BLOCK_BYTES = 4 * PIECE_BYTES
_SMALLEST_BLOCK = 1 << 16


class _Batch:
    """An array with an axis of episodes. It reads many episodes at once, since their steps may be interleaved."""

    def __init__(self, array: Any, axis: int, budget: int) -> None:
        self.array, self.axis = array, axis
        episode_bytes = math.prod(array.shape) // max(array.shape[axis], 1) * array.dtype.itemsize
        self._at_once = max(budget // max(episode_bytes, 1), len(array.shape) == 1)
        self._first, self._block = -1, None

    def read(self, episode: int, steps: Any) -> Any:
        if not self._at_once:  # one episode alone is larger than a block
            own, steps = slice(episode, episode + 1), slice(None) if steps == () else steps
            return self.array[steps, own][:, 0] if self.axis else self.array[own, steps][0]
        first = episode - episode % self._at_once
        if first != self._first or self._block is None:
            own = slice(first, first + self._at_once)
            self._first, self._block = first, self.array[:, own].swapaxes(0, 1) if self.axis else self.array[own]
        return self._block[episode - first, ...][steps]


class _Clip:
    def __init__(self, batch: _Batch, episode: int) -> None:
        self._batch, self._episode, self.dtype = batch, episode, batch.array.dtype
        self.shape = tuple(side for axis, side in enumerate(batch.array.shape) if axis != batch.axis)

    def __getitem__(self, steps: Any) -> Any:
        if isinstance(steps, tuple) and steps:
            return self[steps[0]][:, steps[1]]
        return self._batch.read(self._episode, steps)


def clips(table: Table, options: Options) -> Iterator[Table]:
    """The table's episodes. An array without their axis is shared by all."""
    axis = str(options.axes).split(",").index("episode")
    wide = {name: Column.of(array) for name, array in table.arrays.items() if len(array.shape) > 1}
    if not wide:
        raise UsageError(f"{table.where}: --axes {options.axes} needs an array of two axes or more. Leave it out.")
    count = timeline.ranked_lengths({name: own._replace(shape=own.shape[axis:]) for name, own in wide.items()})[0]
    places = {name: _episode_axis(array.shape, axis, count) for name, array in table.arrays.items()}
    total = sum(math.prod(array.shape) for array in table.arrays.values())
    batches = {
        name: _Batch(array, place, _BLOCK_BYTES * math.prod(array.shape) // max(total, 1) + _SMALLEST_BLOCK)
        for name, array in table.arrays.items()
        if (place := places[name]) is not None
    }
    if not count:
        raise DataError("its axis of episodes is empty.")
    for episode in range(count):
        arrays = table.arrays | {name: _Clip(batch, episode) for name, batch in batches.items()}
        yield replace(table, where=f"{table.where}, episode {episode}", arrays=arrays)


def _episode_axis(shape: tuple[int, ...], usual: int, count: int) -> int | None:
    return next((axis for axis in (usual, 0) if shape[axis : axis + 1] == (count,)), None)


def check_first_is_time(table: Table, columns: Mapping[str, Column], findings: Findings) -> None:
    """Refuses arrays that are surely several clips, and shows both readings of those that may be."""
    name, widest = max(columns.items(), key=lambda item: len(item[1].shape))
    if widest.is_one_picture and table.has_siblings:
        text = f"{name!r} is shaped like one image, yet its first axis is taken for time. If a file is a step"
        findings.add(f"{text}, pass --axes none; if not, --axes step", table.file, is_loss=True)
    if not _may_be_clips(columns, widest):
        return
    first, second = widest.shape[:2]
    if len(columns) > 1 and widest.holds_frames and len(widest.shape) > 4 and second > _MOST_CAMERAS:
        raise UsageError(
            f"{table.where}: all arrays begin with the axes {first:,} x {second:,}, and {name!r} has the shape "
            f"{widest.shape}, so the first axis may not be time. Pass --axes episode,step, or --axes step,episode, "
            "or --axes step."
        )
    findings.add(
        f"{name!r} has the shape {widest.shape}; its first axis is taken for time, as with --axes step. With --axes "
        f"episode,step it is {first:,} episodes of {second:,} steps, and with --axes step,episode {second:,} of "
        f"{first:,}",
        table.file,
        is_loss=True,
    )


def _may_be_clips(columns: Mapping[str, Column], widest: Column) -> bool:
    shape = widest.shape
    if len(shape) < 3:
        return False
    is_stack_of_videos = len(shape) > 4 or (len(shape) == 4 and min(shape[1], shape[3]) > _MOST_CAMERAS)
    alike = [own for own in columns.values() if len(own.shape) > 1 and abs(own.shape[1] - shape[1]) <= 1]
    others = [name for name, own in columns.items() if own not in alike]
    if any(map(timeline.is_named_like_steps, others)):
        return False
    if widest.holds_frames:
        return is_stack_of_videos
    return len(alike) > 1 or len(columns) == 1
