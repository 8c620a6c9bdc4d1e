"""Finds HEVC frames that were only partly decoded.

Damage can end a slice early. FFmpeg reports nothing, and the rest of the frame keeps what its buffer held before, so
it depends on earlier reads. Here every buffer is marked before the decoder gets it, and no mark may survive.
"""

import contextlib
import weakref
from typing import Any

import numpy as np

from pipeline.base.types import Array

_MARK = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 16  # the least that a slice can leave out
_UNFILTERED_LINE = 4  # of a block: deblocking its neighbours does not reach it
_BUFFERS = 12  # more than a decoder and its reader use at a time, in all usual streams


class Lease:
    """Goes with a packet into the decoder, which drops it with the frame. It is dead once nobody needs the pixels."""


class MarkedBuffers:
    def __init__(self, av: Any, decoder: Any, first_packet: bytes) -> None:
        """Fills the decoder's pool with marked buffers. New ones hold zeros, which a picture may have too."""
        decoder.copy_opaque = True
        self._held: list[tuple[weakref.ref[Lease], Any]] = []
        packet, frames = av.Packet(len(first_packet)), []
        packet.update(first_packet)
        for _ in range(_BUFFERS):
            with contextlib.suppress(av.FFmpegError):  # it is reported when the packet is really decoded
                frames += decoder.decode(packet)
                frames += decoder.decode(None)
            decoder.flush_buffers()
        for frame in frames:
            _mark(frame)

    def prepare(self, packet: Any) -> None:
        """Call it before decoding each packet. It gives back the buffers that are no longer in use."""
        held, self._held = self._held, []
        for lease, frame in held:
            if lease() is None:
                _mark(frame)
            else:
                self._held.append((lease, frame))
        packet.opaque = Lease()

    def take(self, frame: Any) -> Lease:
        """The frame's pixels stay as they are only while the result is kept."""
        lease: Lease = frame.opaque or Lease()
        frame.opaque = None
        self._held.append((weakref.ref(lease), frame))
        return lease


def has_mark(frame: Any) -> bool:
    return any((lines == _MARK).any() for lines in _marked_lines(frame))


def _mark(frame: Any) -> None:
    frame.make_writable()  # a copy, should the decoder still refer to it
    for lines in _marked_lines(frame):
        lines[...] = _MARK


def _marked_lines(frame: Any) -> tuple[Array, Array]:
    """Some of the first plane's lines, as words. The last is for blocks that the frame's edge cuts short."""
    plane, depth = frame.planes[0], 1 if frame.format.components[0].bits <= 8 else 2
    words: Array = np.ndarray((plane.height, plane.width * depth // 8), np.uint64, plane, 0, (plane.line_size, 8))
    return words[_UNFILTERED_LINE::_BLOCK], words[-1:]
