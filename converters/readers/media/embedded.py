"""Whole video files that another format holds as bytes."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from converters.model.episode import concatenated
from converters.readers.media import timing, video_file
from converters.readers.media.keeping import CannotKeepError, Keeper
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import video

MAGIC_BYTES = 16


class Embedded(NamedTuple):
    frames: video.EncodedVideo | Array
    fps: float | None
    losses: list[str]


def is_video(start: bytes) -> bool:
    """Stricter than for a file, since any array of bytes is asked."""
    is_avi = start.startswith(b"RIFF") and start[8:12] == b"AVI "
    return is_avi or start[4:8] == b"ftyp" or start.startswith(b"\x1a\x45\xdf\xa3")


def load(data: bytes) -> Embedded:
    """The frames as their packets where those can be kept, and else decoded."""
    with video_file.opened(data) as opened:
        fps, losses = float(rate) if (rate := opened.mean_rate()) else None, opened.losses()
    with video_file.opened(data) as opened:
        if opened.codec in video.DECODERS:
            with contextlib.suppress(CannotKeepError):
                return Embedded(_kept(opened, losses), fps, losses)
    with video_file.opened(data) as opened:
        return Embedded(_decoded(opened, losses), fps, losses)


def _paced(frames: Iterable[video_file.Frame], losses: list[str]) -> Iterator[video_file.Frame]:
    pace = timing.Pace()
    yield from pace.watch(frames)
    if pace.varies and timing.UNEVEN not in losses:
        losses.append(timing.UNEVEN)


def _kept(opened: video_file.VideoFile, losses: list[str]) -> video.EncodedVideo:
    keeper = Keeper()
    steps = _paced(opened.frames(keeper.add_packet), losses)
    pieces = [piece for piece in map(keeper.add_step, steps) if piece is not None] + keeper.finish()
    if not pieces:
        raise CannotKeepError("there are none")
    return pieces[0] if len(pieces) == 1 else concatenated(pieces)


def _decoded(opened: video_file.VideoFile, losses: list[str]) -> Array:
    frames: list[Array] = []
    for frame in _paced(opened.frames(), losses):
        frames.append(frame.pixels())
        size = len(frames) * frames[0].nbytes
        limits.check("The size in bytes of a video whose packets cannot be kept", size, limits.VALUE_BYTES)
    if len({frame.shape for frame in frames}) != 1:
        raise DataError("its video holds no frame that can be decoded, or frames of several sizes.")
    return np.stack(frames)
