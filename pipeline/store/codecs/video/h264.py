"""Reads from H.264's headers in which order frames are shown, so that a container's times can be checked."""

from typing import NamedTuple

_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_CHROMA_444, _IDR = 3, 5
_SLICE_HEADER_BYTES = 24  # that hold the count


class _Bits:
    """Of a unit, behind its first byte. Reading past the end raises ValueError."""

    def __init__(self, unit: bytes) -> None:
        data = unit[1:].replace(b"\0\0\3", b"\0\0")
        self._value, self._left = int.from_bytes(data, "big"), 8 * len(data)

    def take(self, count: int) -> int:
        self._left -= count
        taken, self._value = self._value >> self._left, self._value & (1 << self._left) - 1
        return taken

    def golomb(self) -> int:
        return self.take(2 * (self._left - self._value.bit_length()) + 1) - 1


class PictureOrder(NamedTuple):
    """The widths in bits of two counters in each slice. Without the second, frames are shown as they are decoded."""

    frame_bits: int
    count_bits: int

    def count(self, unit: bytes) -> int:
        """The low bits of a slice's picture order count."""
        bits = _Bits(unit[:_SLICE_HEADER_BYTES])
        bits.golomb(), bits.golomb(), bits.golomb(), bits.take(self.frame_bits)
        if unit[0] & 31 == _IDR:
            bits.golomb()
        return bits.take(self.count_bits)


def picture_order(extradata: bytes) -> PictureOrder | None:
    """From an MP4's one sequence parameter set. None where only decoding can tell which frames the packets give.

    An interlaced frame may be two packets, and FFmpeg decodes 4:4:4 by the encoder's name in the first packet.
    """
    if len(extradata) < 8 or extradata[0] != 1 or extradata[5] & 31 != 1:
        return None
    bits = _Bits(extradata[8:][: int.from_bytes(extradata[6:8], "big")])
    profile, _, _ = bits.take(8), bits.take(16), bits.golomb()
    if profile in _HIGH_PROFILES:
        if bits.golomb() == _CHROMA_444:
            return None
        bits.golomb(), bits.golomb(), bits.take(1)
        for number in range(8 * bits.take(1)):
            _skip_scaling_list(bits, (16 if number < 6 else 64) * bits.take(1))
    frame_bits, kind = bits.golomb() + 4, bits.golomb()
    count_bits = bits.golomb() + 4 if kind == 0 else 0
    bits.golomb(), bits.take(1), bits.golomb(), bits.golomb()
    return PictureOrder(frame_bits, count_bits) if kind in (0, 2) and bits.take(1) else None


def _skip_scaling_list(bits: _Bits, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = bits.golomb()
        if not (scale := (scale + ((code + 1) // 2 if code % 2 else -(code // 2))) % 256):
            break
