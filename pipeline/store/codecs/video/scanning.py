"""Makes a clip of packets without decoding them, where their standard says which frames they give."""

from dataclasses import replace

import numpy as np

from pipeline.base.types import Array
from pipeline.store.codecs.video import bitstream, entry_points, h264
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.codecs.video.linked import LinkedPackets
from pipeline.store.codecs.video.stream import Stream

# Not HEVC: its decoder leaves a damaged frame unfinished without a word, so each frame has to be looked at.
SCANNED_CODECS = ("av1", "h264", "vp9")


class Scanner:
    """Takes a whole stream's packets, in the order of decoding. It raises ValueError if they must be decoded."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._formats = stream, set[bytes]()
        self._order = h264.picture_order(stream.extradata) if stream.codec == "h264" else None
        self._counts: list[int] = []
        self._skippable: list[bool] = []
        _require(self._order or stream.codec != "h264")

    def add(self, packet: bytes, is_keyframe: bool) -> None:
        codec, extradata = self._stream.codec, self._stream.extradata
        if is_keyframe:
            self._formats.add(entry_points.frame_format(codec, packet))
            _require(len(self._formats) == 1 and entry_points.is_closed(self._stream, packet))
        if self._order:
            slices = [unit for unit in bitstream.units(codec, extradata, packet) if unit[0] & 31 in (1, 5)]
            _require(slices and not bitstream.has_own_parameters(codec, extradata, packet))
            self._skippable.append(not any(unit[0] & 0x60 for unit in slices))
            self._counts.append(self._order.count(slices[0]))

    def clip(self, packets: LinkedPackets, times: Array, are_keyframes: Array, are_hidden: Array) -> Clip:
        """The arguments are by packet. An edit list may hide some frames."""
        numbers, order = np.arange(len(packets)), times.argsort(kind="stable")
        entries = np.maximum.accumulate(numbers * are_keyframes)[order]
        _require(are_keyframes[0] and not are_hidden.all() and np.diff(times[order]).all())
        if self._order and self._order.count_bits:
            period = 1 << self._order.count_bits
            rises = np.diff(np.array(self._counts)[order]) % period
            is_next = np.where(np.diff(entries) == 0, (rises > 0) & (rises < period // 2), np.diff(entries) > 0)
            _require(is_next.all())
        else:
            _require((order == numbers).all())
        skippable, is_shown = np.array(self._skippable or np.zeros(len(packets), bool)), ~are_hidden[order]
        return Clip(replace(self._stream, strict=True), packets, skippable, order[is_shown], entries[is_shown])


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("Only decoding can tell which frames these packets give.")
