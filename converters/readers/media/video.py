"""Video files, an episode each, decoded to RGB a few frames at a time."""

import contextlib
import functools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES, Entry, Episode
from converters.model.inputs import FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from pipeline.base import limits
from pipeline.base.errors import DataError, import_extra
from pipeline.base.types import Array

# Playlists and the like would make FFmpeg open other files or addresses.
_FORMATS = "mov,matroska,avi,ogg,flv,mpeg,mpegts,asf,yuv4mpegpipe"


def _has_magic(start: bytes) -> bool:
    is_mp4 = start[4:8] in (b"ftyp", b"moov", b"mdat")
    is_avi = start.startswith(b"RIFF") and start[8:12] == b"AVI "
    return is_mp4 or is_avi or start.startswith((b"\x1a\x45\xdf\xa3", b"OggS", b"FLV\x01", b"\x00\x00\x01\xba"))


VIDEO = FileKind("video", _has_magic, r"\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|m?ts|wmv|y4m)$")


class VideoReader(Reader):
    kinds = (VIDEO,)
    subject = "video files"
    accepts = ("fps", "episode_per_file")
    layout = "video files"
    compressed = True
    expansion = 50

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self.bind(["video", "file_name"])
        with contextlib.suppress(DataError), _opened(self.files[0]) as (container, stream):
            if _pixel_format(stream) == "rgb24" and stream.format and stream.format.components[0].bits > 8:
                self.losses.append(f"The videos' {stream.format.name} pixels are cut to 8 bits.")
            if container.streams.audio:
                self.losses.append("The videos' sound is not converted.")

    def read(self, unit: Unit) -> Iterator[Entry]:
        file = self.files[unit.file]
        with _opened(file) as (container, stream):
            rate = self.options.fps or stream.average_rate or 30
            steps = round((container.duration or 0) / 1e6 * rate)
        self.consumed += unit.size
        yield Entry(str(file), functools.partial(self._pieces, file), steps)

    def _pieces(self, file: InputFile) -> Iterator[Episode]:
        held: list[Array] = []
        metadata = {"file_name": file.location.name}
        with _opened(file) as (container, stream):
            frames = _decoded(container, stream)
            for frame in _resampled(frames, stream, self.options.fps) if self.options.fps else frames:
                pixels = np.atleast_3d(frame.to_ndarray(format=_pixel_format(stream)))
                if held and (len(held) * pixels.nbytes >= PIECE_BYTES or pixels.shape != held[0].shape):
                    piece, held = np.stack(held), []
                    yield Episode({"video": piece}, metadata)
                held.append(pixels)
        if not held:
            raise DataError("it holds no frame that can be decoded.")
        yield Episode({"video": np.stack(held)}, metadata)


@contextlib.contextmanager
def _opened(file: InputFile) -> Iterator[tuple[Any, Any]]:
    av = import_extra("av", "video", "Reading video files")
    try:
        with (
            file.location.open() as source,
            av.open(source, "r", container_options={"format_whitelist": _FORMATS}) as container,
        ):
            if not container.streams.video:
                raise DataError("it holds no video stream.")
            stream, *others = container.streams.video
            if any(not _is_cover_art(other) for other in others):
                raise DataError("it holds several video streams. Give each a file of its own, as with ffmpeg -map.")
            limits.check("The number of pixels in a frame", stream.width * stream.height, limits.IMAGE_PIXELS)
            # By default a decoder papers over damage with made-up pixels.
            stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(limits.IMAGE_PIXELS)}
            yield container, stream
    except av.FFmpegError as error:
        raise DataError(
            f"it is damaged or truncated, or no video ({error.strerror}). Copy or encode it again."
        ) from error


def _is_cover_art(stream: Any) -> bool:
    return stream.codec_context.name in ("mjpeg", "png") and stream.frames <= 1 and not stream.average_rate


def _pixel_format(stream: Any) -> str:
    """Deep grey video is depth, whose low bits matter."""
    return (
        str(stream.format.name).replace("be", "le")
        if stream.format and stream.format.name.startswith("gray16")
        else "rgb24"
    )


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    packets, end = 0, Fraction(0)
    for packet in container.demux():
        if packet.dts is not None or packet.pts is not None:
            end = max(end, (max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
        if packet.stream is not stream:
            continue
        packets += packet.size > 0
        for frame in packet.decode():
            if frame.is_corrupt:
                raise DataError(f"the frame at {frame.time} s is damaged. Copy or encode the file again.")
            yield frame
    if _is_truncated(container, stream, packets, end):
        raise DataError(f"it is truncated after {packets:,} frames ({float(end):.1f} s). Copy it again.")


def _is_truncated(container: Any, stream: Any, packets: int, end: Fraction) -> bool:
    """FFmpeg takes the end of the file for the end of the video, so the header's promise is checked here."""
    if "mp4" in container.format.name:  # an edit list can leave frames out of the index
        return packets < len(getattr(stream, "index_entries", range(stream.frames)))
    promised = stream.frames * stream.time_base if container.format.name == "avi" else (container.duration or 0) / 1e6
    return bool(end < promised - max(0.25, 2 / (stream.average_rate or 1)))


def _resampled(frames: Iterator[Any], stream: Any, fps: float) -> Iterator[Any]:
    """The frame on screen at 0, 1/fps, 2/fps, ... seconds."""
    rate, period = (
        Fraction(fps).limit_denominator(100_000),
        1 / Fraction(stream.average_rate or stream.guessed_rate or 30),
    )
    slack = min(stream.time_base, period / 4)  # timestamps are rounded to the time base
    shown: Any = None
    origin: Any = None
    time, step = -period, 0
    for frame in frames:
        time = time + period if frame.pts is None else frame.pts * stream.time_base
        origin = time if origin is None else origin
        while shown is not None and step / rate < time - origin - slack:
            yield shown
            step += 1
        shown = frame
    while shown is not None and step / rate < time - origin + period - slack:
        yield shown
        step += 1
