"""Runs a field's stages on its frames as they arrive, into the batch."""

import itertools
from collections.abc import Sequence

import numpy as np

from pipeline.base import buffers
from pipeline.base.types import Array, Bytes
from pipeline.ops.frames.stage import Stage, View
from pipeline.store.codecs.sink import PIECE_BYTES, FrameSink


class Program(FrameSink):
    """The first stages take frames at once. From the first that needs a clip on, they wait for the row to be whole."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.given, self.result = stages[0].given, stages[-1].result
        self._stages, self._per_clip = stages, self.given.per_clip
        early = list(itertools.takewhile(lambda stage: not stage.needs_clip, stages))
        self._early, self._late = early or [View.unchanged(self.given)], stages[len(early) :]
        self._values = buffers.empty(self.result.batch_shape, self.result.dtype)
        self._out = self._values.reshape(self.given.rows, self._per_clip, *self.result.shape)
        self._awaited = [self._per_clip] * self.given.rows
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
        clips = values.reshape(self.given.rows, self._per_clip, *self.given.shape)
        at_once = max(1, PIECE_BYTES // max(1, self.blank.nbytes))
        if self._stages[0].needs_clip:
            at_once = max(1, self._per_clip)
        for row, first in itertools.product(range(len(clips)), range(0, self._per_clip, at_once)):
            self._put_in_row(row, first, clips[row, first : first + at_once])

    def put(self, slot: int, frames: Array) -> None:
        row, first = divmod(slot, self._per_clip)
        if frames.ndim == 3:  # of a bare field
            frames = frames[..., None]
        while len(frames) > (room := self._per_clip - first):
            self._put_in_row(row, first, frames[:room])
            row, first, frames = row + 1, 0, frames[room:]
        self._put_in_row(row, first, frames)

    def put_file(self, slots: list[int], file: Bytes) -> None:
        row, first = divmod(slots[0], self._per_clip)
        clip = self._clip(row)
        if len(self._early) == 1:
            self._early[0].write_file(row, file, clip[first : first + 1])
        else:
            _run(self._early[1:], row, self._early[0].apply_file(row, file), clip[first : first + 1])
        for slot in slots[1:]:
            clip[slot % self._per_clip] = clip[first]
        self._count(row, len(slots), clip)

    def put_blank(self, slots: list[int]) -> None:
        # They are only noted, or every padded row would hold a clip's memory until its other frames came.
        for slot in slots:
            row, place = divmod(slot, self._per_clip)
            self._blanks.setdefault(row, []).append(place)
            self._awaited[row] -= 1
            if not self._awaited[row]:
                self._complete(row, self._clip(row))

    def finish(self) -> Array:
        """The field's values."""
        assert not any(self._awaited), f"Some frames of {self.given.name!r} were not read."
        return self._values

    def _put_in_row(self, row: int, first: int, frames: Array) -> None:
        count = len(frames)
        if count == self._per_clip:
            _run(self._stages, row, frames, self._out[row])
            self._awaited[row] -= count
        else:
            clip = self._clip(row)
            _run(self._early, row, frames, clip[first : first + count])
            self._count(row, count, clip)

    def _clip(self, row: int) -> Array:
        """Where the early stages' results go."""
        if not self._late:
            return np.asarray(self._out[row])
        if row not in self._open_clips:
            spare = self._spare_clips
            self._open_clips[row] = spare.pop() if spare else self._late[0].given.empty(self._per_clip)
        return self._open_clips[row]

    def _count(self, row: int, frames: int, clip: Array) -> None:
        self._awaited[row] -= frames
        if not self._awaited[row]:
            self._complete(row, clip)

    def _complete(self, row: int, clip: Array) -> None:
        if blanks := self._blanks.pop(row, None):
            _run(self._early, row, self.blank[None], clip[blanks[0], None])
            clip[blanks[1:]] = clip[blanks[0]]
        if self._late:
            _run(self._late, row, clip, self._out[row])
            self._spare_clips.append(self._open_clips.pop(row))


def _run(stages: Sequence[Stage], row: int, frames: Array, out: Array) -> None:
    for stage in stages[:-1]:
        frames = stage.apply(row, frames)
    stages[-1].write(row, frames, out)
