"""Runs a field's stages on its frames as they arrive, into the batch."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pipeline.base import buffers
from pipeline.base.types import Array, Bytes
from pipeline.ops.frames.stage import ClipChange, Stage, View
from pipeline.store.codecs.sink import PIECE_BYTES, FrameSink


class Program(FrameSink):
    """The first stages take frames at once. From the first that needs a clip on, they wait for the row to be whole."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.given, self.result = stages[0].given, stages[-1].result
        self._per_clip, self._edges = self.given.per_clip, self.given.edges
        early = list(itertools.takewhile(lambda stage: not stage.needs_clip, stages))
        self._late, self._begins_late = stages[len(early) :], not early
        early = early or [View.unchanged(self.given)]
        self._write, self._write_early, self._write_late = map(joined, (stages, early, self._late))
        self._write_file = joined_from_file(early)
        self._values = buffers.empty(self.result.batch_shape, self.result.dtype)
        self._out = self._clips_of(self._values, self.result.shape)
        self._sizes = list(map(len, self._out))
        self._awaited = self._sizes.copy()
        self._blanks: dict[int, list[int]] = {}
        self._open_clips: dict[int, Array] = {}
        self._spare_clips: list[Array] = []

    @property
    def blank(self) -> Array:
        return np.zeros([side or 0 for side in self.given.shape], self.given.dtype)

    def put_all(self, values: Array) -> None:
        """Takes the whole field, as a batch holds it."""
        if self.given.varies:
            for slot, frame in enumerate(values.flat):
                self.put(slot, frame[None])
            return
        self._put_clips(range(self.given.rows), self._clips_of(values, self.given.shape))

    def _clips_of(self, values: Array, frame: tuple[int, ...]) -> list[Array]:
        if not self.given.cuts:
            return list(values.reshape(self.given.rows, self._per_clip, *frame))
        frames = values.reshape(self._edges[-1], *frame)
        return [frames[first:stop] for first, stop in itertools.pairwise(self._edges)]

    def put_rows(self, rows: Sequence[int], values: Array) -> None:
        """Takes these rows of a field whose frames have one size."""
        self._put_clips(rows, values.reshape(len(rows), self._per_clip, *self.given.shape))

    def _put_clips(self, rows: Sequence[int], clips: Iterable[Array]) -> None:
        frame_bytes = math.prod(self.given.shape) * self.given.dtype.itemsize
        at_once = max(1, self._per_clip if self._begins_late else PIECE_BYTES // max(1, frame_bytes))
        for row, clip in zip(rows, clips, strict=True):
            for first in range(0, len(clip), at_once):
                self._put_in_row(row, first, clip[first : first + at_once])

    def put_blank_rows(self, rows: Array) -> None:
        self.put_blank((rows[:, None] * self._per_clip + np.arange(self._per_clip)).ravel().tolist())

    def put(self, slot: int, frames: Array) -> None:
        row, first = self._locate(slot)
        if frames.ndim == 3:  # of a bare field
            frames = frames[..., None]
        while len(frames) > (room := self._sizes[row] - first):
            self._put_in_row(row, first, frames[:room])
            row, first, frames = row + 1, 0, frames[room:]
        self._put_in_row(row, first, frames)

    def put_file(self, slots: list[int], file: Bytes) -> None:
        # It spares calls, since each one runs from a cache that the last frame has emptied.
        row, first = self._locate(slots[0])
        clip = self._open_clips[row] if row in self._open_clips else self._clip(row)
        self._write_file(row, file, clip[first : first + 1])
        if len(slots) > 1:
            for slot in slots[1:]:
                clip[slot - self._edges[row]] = clip[first]
        self._awaited[row] -= len(slots)
        if not self._awaited[row]:
            self._complete(row, clip)

    def put_blank(self, slots: list[int]) -> None:
        # They are only noted, or every padded row would hold a clip's memory until its other frames came.
        for slot in slots:
            row, place = self._locate(slot)
            self._blanks.setdefault(row, []).append(place)
            self._awaited[row] -= 1
            if not self._awaited[row]:
                self._complete(row, self._clip(row))

    def finish(self) -> Array:
        """The field's values."""
        assert not any(self._awaited), f"Some frames of {self.given.name!r} were not read."
        return self._values

    def _locate(self, slot: int) -> tuple[int, int]:
        row = bisect.bisect(self._edges, slot) - 1
        return row, slot - self._edges[row]

    def _put_in_row(self, row: int, first: int, frames: Array) -> None:
        count = len(frames)
        if count == self._sizes[row]:
            self._write(row, frames, self._out[row])
            self._awaited[row] -= count
        else:
            clip = self._clip(row)
            self._write_early(row, frames, clip[first : first + count])
            self._awaited[row] -= count
            if not self._awaited[row]:
                self._complete(row, clip)

    def _clip(self, row: int) -> Array:
        """Where the early stages' results go."""
        if not self._late:
            return self._out[row]
        if row not in self._open_clips:
            spare = self._spare_clips
            self._open_clips[row] = spare.pop() if spare else self._late[0].given.empty(self._per_clip)
        return self._open_clips[row]

    def _complete(self, row: int, clip: Array) -> None:
        if blanks := self._blanks.pop(row, None):
            self._write_early(row, self.blank[None], clip[blanks[0], None])
            clip[blanks[1:]] = clip[blanks[0]]
        if self._late:
            self._write_late(row, clip[: self._sizes[row]], self._out[row])
            self._spare_clips.append(self._open_clips.pop(row))


def joined(stages: Sequence[Stage]) -> ClipChange:
    """One `write` for several stages in a row."""

    def write(row: int, frames: Array, out: Array) -> None:
        for stage in stages[:-1]:
            frames = stage.apply(row, frames)
        stages[-1].write(row, frames, out)

    return stages[0].write if len(stages) == 1 else write


def joined_from_file(stages: Sequence[Stage]) -> Callable[[int, Bytes, Array], None]:
    """Likewise, one `write_file`."""
    first, rest = stages[0], joined(stages[1:])
    if len(stages) == 1:
        return first.write_file
    return lambda row, file, out: rest(row, first.apply_file(row, file), out)
