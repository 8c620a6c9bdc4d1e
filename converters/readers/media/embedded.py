"""Whole video files that another format holds as bytes."""

import contextlib
from typing import NamedTuple

import numpy as np

from converters.model.episode import concatenated
from converters.model.findings import Finding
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
    findings: list[Finding]


def is_video(start: bytes) -> bool:
    """Stricter than for a file, since any array of bytes is asked."""
    is_avi = start.startswith(b"RIFF") and start[8:12] == b"AVI "
    return is_avi or start[4:8] == b"ftyp" or start.startswith(b"\x1a\x45\xdf\xa3")


def load(data: bytes) -> Embedded:
    """The frames as their packets where those can be kept, and else decoded."""
    with video_file.opened(data) as opened:
        pace = opened.survey().pace
    uneven = [Finding(timing.UNEVEN, is_uneven=True)] if pace.rate and not pace.fps else []
    with video_file.opened(data) as opened, contextlib.suppress(CannotKeepError):
        keeper = Keeper(hashes_frames=True)
        if opened.codec in video.DECODERS and (pieces := list(keeper.pieces(opened.frames(keeper.add_packet)))):
            return Embedded(concatenated(pieces) if pieces[1:] else pieces[0], pace.fps, opened.findings() + uneven)
    with video_file.opened(data) as opened:
        return Embedded(_decoded(opened), pace.fps, opened.findings() + uneven)


def _decoded(opened: video_file.VideoFile) -> Array:
    frames: list[Array] = []
    for frame in opened.frames():
        frames.append(frame.pixels())
        size = len(frames) * frames[0].nbytes
        limits.check("The size in bytes of a video whose packets cannot be kept", size, limits.VALUE_BYTES)
    if len({frame.shape for frame in frames}) != 1:
        raise DataError("its video holds no frame that can be decoded, or frames of several sizes.")
    return np.stack(frames)
