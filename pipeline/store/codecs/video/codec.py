"""The codecs whose records are packets: `video` keeps those that it is given, and `h264` and `av1` make their own."""

import itertools
from collections.abc import Iterator

import imagecodecs
import numpy as np

from pipeline.base import limits
from pipeline.base.dtypes import ValueType
from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array
from pipeline.store.codecs.base import Codec, PayloadError, Payloads, Wanted
from pipeline.store.codecs.sink import FrameSink
from pipeline.store.codecs.video import decoding, encoding
from pipeline.store.codecs.video.clip import Clip, of_independent_frames
from pipeline.store.codecs.video.stream import LOSSLESS, Stream, pixels_for


class Video(Codec):
    """Frames that come as arrays are stored without loss."""

    name = "video"
    holds_video = True
    _holds = "height x width x 1 or 3 channels of uint8, or one of uint16"

    def _holds_type(self, kind: ValueType) -> bool:
        return len(kind.shape) == 3 and 0 not in kind.shape and pixels_for(kind.dtype, kind.shape[2]) is not None

    def check(self, kind: ValueType) -> None:
        if not self._holds_type(kind):
            raise UsageError(
                f"The {self.name} codec holds frames ({self._holds}), but the field is {kind.type_name}. Use zstd."
            )
        limits.check(
            "The number of pixels in a frame", (kind.shape[0] or 1) * (kind.shape[1] or 1), limits.IMAGE_PIXELS
        )

    def encode(self, frames: Array, settings: encoding.Settings) -> Clip:
        """`frames` is (steps, height, width, channels)."""
        stream = Stream(LOSSLESS, _pixels_of(frames), frames.shape[1], frames.shape[2])
        return of_independent_frames(stream, [bytes(imagecodecs.zstd_encode(f.tobytes(), level=3)) for f in frames])

    def decode(self, kind: ValueType, payloads: Payloads, wanted: Wanted, out: Array) -> None:
        for slot, frame in _frames(kind, payloads, wanted):
            out[slot] = frame.copy() if out.dtype == object else frame

    def decode_frames(self, kind: ValueType, payloads: Payloads, wanted: Wanted, sink: FrameSink) -> None:
        for slot, frame in _frames(kind, payloads, wanted):
            sink.put(slot, frame[None])


class Reencoded(Video):
    is_lossy = True
    _holds = "height x width x 1 or 3 channels of uint8"

    def __init__(self, name: str, default_quality: int, qualities: range) -> None:
        self.name, self.default_quality, self.qualities = name, default_quality, qualities

    def _holds_type(self, kind: ValueType) -> bool:
        return super()._holds_type(kind) and kind.dtype == np.uint8

    def encode(self, frames: Array, settings: encoding.Settings) -> Clip:
        quality = self.default_quality if settings.quality is None else settings.quality
        if quality not in self.qualities:
            first, last = self.qualities[0], self.qualities[-1]
            raise UsageError(f"The video quality of {self.name} runs from {first} to {last}, but is {quality}.")
        return encoding.encode(self.name, _pixels_of(frames), frames, settings._replace(quality=quality))


def _pixels_of(frames: Array) -> str:
    return str(pixels_for(frames.dtype, frames.shape[3]))


def _frames(kind: ValueType, payloads: Payloads, wanted: Wanted) -> Iterator[tuple[int, Array]]:
    """Each slot and its frame. The first payload is the stream's header; the others are one run of packets."""
    header, *packets = (payloads.data[low:high] for low, high in itertools.pairwise(payloads.edges.tolist()))
    slots = wanted.slots_by_step()
    try:
        stream = Stream.from_bytes(bytes(header))
        if stream.dtype != kind.dtype or not kind.fits(stream.shape):
            raise DataError(f"A video has {stream.dtype} frames of {stream.shape}, but its field is {kind.type_name}.")
        for step, frame in decoding.decode(stream, packets, slots):
            for slot in slots[step]:
                yield slot, frame
    except DataError as error:
        raise PayloadError(str(error)) from error
