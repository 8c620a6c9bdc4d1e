"""What one transform does to one field of one batch."""

import abc
from collections.abc import Callable

import numpy as np

from pipeline.base.types import Array, Bytes
from pipeline.ops.frames import loops
from pipeline.ops.frames.field import Frames
from pipeline.store.codecs import imagefiles

ClipChange = Callable[[int, Array, Array], None]  # of a row, its clip, and where the result goes


class Stage(abc.ABC):
    """Takes some of a row's frames, as (n, height, width, channels) with any strides. One thread uses it."""

    needs_clip = False  # whether it must be given all of a row's frames at once

    def __init__(self, given: Frames, result: Frames) -> None:
        self.given, self.result = given, result
        self._loops = loops.chosen()
        self._spares: dict[str, Array] = {}

    @abc.abstractmethod
    def write(self, row: int, frames: Array, out: Array) -> None:
        """Puts its result in `out`, which is contiguous."""

    def apply(self, row: int, frames: Array) -> Array:
        """Returns its result, in memory that the next call may use again."""
        out = self._spare("result", self.result, len(frames))
        self.write(row, frames, out)
        return out

    def write_file(self, row: int, file: Bytes, out: Array) -> None:
        """As `write`, for one frame that is still an image file."""
        self.write(row, self._decoded(file), out)

    def apply_file(self, row: int, file: Bytes) -> Array:
        out = self._spare("result", self.result, 1)
        self.write_file(row, file, out)
        return out

    def _decoded(self, file: Bytes) -> Array:
        out = None if self.given.varies else self._spare("decoded", self.given, 1)[0]
        return imagefiles.decode(file, self.given.dtype, self.given.channels, out)[None]

    def _spare(self, purpose: str, like: Frames, count: int) -> Array:
        spare = self._spares.get(purpose)
        if spare is None or len(spare) < count:
            spare = self._spares[purpose] = like.empty(count)
        return spare if len(spare) == count else spare[:count]

    def _copy(self, frames: Array, out: Array) -> None:
        if frames.dtype == np.uint8:
            self._loops.copy(frames, out)
        else:
            out[...] = frames

    def _contiguous(self, frames: Array) -> Array:
        if frames.flags.c_contiguous:
            return frames
        packed = self._spare("packed", self.given, len(frames))
        self._copy(frames, packed)
        return packed


class View(Stage):
    """A stage that only chooses or reorders pixels, so that the next one can read them where they are."""

    def __init__(self, given: Frames, result: Frames, view: Callable[[int, Array], Array]) -> None:
        super().__init__(given, result)
        self._view = view

    @classmethod
    def unchanged(cls, given: Frames) -> "View":
        return cls(given, given, lambda row, frames: frames)

    def apply(self, row: int, frames: Array) -> Array:
        return self._view(row, frames)

    def apply_file(self, row: int, file: Bytes) -> Array:
        return self._view(row, self._decoded(file))

    def write(self, row: int, frames: Array, out: Array) -> None:
        self._copy(self._view(row, frames), out)


class ClipStage(Stage):
    """Changes the values of a whole clip. Frames that are masked and blank, as an absent camera's are, are spared.

    `change(row, clip, out)` gets contiguous arrays. A blank frame stays as it is, unless `blank_becomes` is given.
    """

    needs_clip = True

    def __init__(
        self,
        given: Frames,
        result: Frames,
        change: ClipChange,
        black: float = 0,
        blank_becomes: float | None = None,
    ) -> None:
        super().__init__(given, result)
        self._change, self._black, self._blank_becomes = change, black, blank_becomes

    def write(self, row: int, frames: Array, out: Array) -> None:
        clip = self._contiguous(frames)
        self._change(row, clip, out)
        masked = self.given.masked.get(row, ())
        for place in masked:
            if self._is_blank(clip[place], is_absent=len(masked) == len(clip)):
                out[place] = clip[place] if self._blank_becomes is None else self._blank_becomes

    def _is_blank(self, frame: Array, is_absent: bool) -> bool:
        if not frame.any() or (self._black and (frame == self._black).all()):
            return True
        # `Normalize` may have turned an absent camera's zeros into any one colour.
        corner = frame[:, :1, :1] if self.given.channels_first else frame[:1, :1]
        return is_absent and frame.dtype != np.uint8 and bool((frame == corner).all())
