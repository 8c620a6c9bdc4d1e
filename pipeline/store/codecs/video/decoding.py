"""Decodes runs of packets. Each thread keeps a few decoders, since opening one costs as much as several frames."""

import importlib
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import imagecodecs
import numpy as np

from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs.video.stream import DECODERS, LOSSLESS, Stream

KEPT_PER_THREAD = 8


def import_av() -> Any:
    return importlib.import_module("av")


class _Decoder:
    """It has no threads of its own, so it survives a fork."""

    def __init__(self, stream: Stream) -> None:
        self._av = import_av()
        self.context = self._av.CodecContext.create(DECODERS[stream.codec], "r")
        self.context.thread_count = 1
        self.context.colorspace, self.context.color_range = stream.colorspace, stream.color_range
        if stream.extradata:
            self.context.extradata = stream.extradata
        self.context.options = {"max_pixels": str(limits.IMAGE_PIXELS)}
        if stream.codec == "h264":  # or FFmpeg guesses how far frames are reordered, and drops some while it learns
            self.context.options |= {"strict": "strict"}
        if stream.strict:  # or it papers over damage, with pixels of earlier runs
            self.context.options |= {"err_detect": "explode"}
        self._is_strict = stream.strict
        self.reformatter = self._av.video.reformatter.VideoReformatter()

    def frames(self, packets: Sequence[Bytes]) -> Iterator[Any]:
        """In the order of display. A frame's `pts` is the number of its packet."""
        for number, payload in enumerate(packets):
            packet = self._av.Packet(len(payload))  # with the padding that FFmpeg reads past a packet's end
            packet.update(payload)
            packet.pts = number
            yield from self._decode(packet)
        yield from self._decode(None)
        self.context.flush_buffers()

    def _decode(self, packet: Any) -> list[Any]:
        try:
            frames: list[Any] = self.context.decode(packet)
        except self._av.InvalidDataError:
            if self._is_strict:
                raise
            return []  # the frames that lead an open group lack what they refer to, and are never wanted
        return frames


class _Idle(threading.local):
    def __init__(self) -> None:
        self.decoders: dict[Stream, _Decoder] = {}  # the one used last comes last


_idle = _Idle()


def decode(stream: Stream, packets: Sequence[Bytes], wanted: Collection[int]) -> Iterator[tuple[int, Array]]:
    """The number and the frame of each wanted packet, in the order of display. The first packet is an entry point."""
    if stream.codec == LOSSLESS:
        yield from ((number, _decompressed(stream, packets[number])) for number in sorted(wanted))
        return
    av, missing = import_av(), set(wanted)
    try:
        decoder = _idle.decoders.pop(stream, None) or _Decoder(stream)  # it goes back only if it ends its run cleanly
        frames = decoder.frames(packets)
        for frame in _undamaged(frames) if stream.strict else frames:
            if frame.pts in missing and not frame.is_corrupt:
                missing.remove(frame.pts)
                yield frame.pts, stream.array_of(frame, decoder.reformatter)
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise DataError(f"A {stream.codec} packet cannot be decoded: {error.strerror}.") from error
    if missing:
        raise DataError(f"{len(missing)} of {len(packets)} {stream.codec} packets give no frame, or a damaged one.")
    if stream.reusable:
        _idle.decoders[stream] = decoder
        if len(_idle.decoders) > KEPT_PER_THREAD:
            del _idle.decoders[next(iter(_idle.decoders))]


def _undamaged(frames: Iterable[Any]) -> Iterator[Any]:
    """Only the damaged frame itself is flagged, so each waits for all that it may refer to."""
    held, seen, awaited = deque[Any](), set(), 0
    for frame in frames:
        if frame.is_corrupt:
            raise DataError("A video frame is damaged.")
        held.append(frame)
        seen.add(frame.pts)
        while awaited in seen:
            awaited += 1
        while held and held[0].pts < awaited:
            yield held.popleft()
    yield from held


def _decompressed(stream: Stream, packet: Bytes) -> Array:
    frame = np.empty(stream.shape, stream.dtype)
    try:
        size = len(imagecodecs.zstd_decode(packet, out=frame.reshape(-1).view(np.uint8)))
    except (RuntimeError, ValueError) as error:
        raise DataError(f"A video frame cannot be decompressed: {error}.") from error
    if size != frame.nbytes:
        raise DataError(f"A video frame holds {size:,} bytes in place of {frame.nbytes:,}.")
    return frame
