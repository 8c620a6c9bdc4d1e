"""The little that is worth knowing of H.264's and HEVC's packets without decoding them. They are lists of units."""

from collections.abc import Iterator, Sequence

_START = b"\0\0\1"
_H264_SLICES, _H264_IDR, _H264_PARAMETERS = range(1, 6), 5, (7, 8)
_HEVC_SLICES, _HEVC_UNREFERENCED, _HEVC_PARAMETERS = range(32), range(0, 16, 2), (32, 33, 34)


def units(codec: str, extradata: bytes, packet: bytes) -> Iterator[bytes]:
    """Nothing for other codecs. Units have start codes or, if the extradata is an MP4's, their lengths before them."""
    length_at = {"h264": 4, "hevc": 21}.get(codec)
    if length_at is None:
        return
    if extradata[:1] != b"\1" or len(extradata) <= length_at:
        yield from (unit.rstrip(b"\0") for unit in packet.split(_START)[1:] if unit.rstrip(b"\0"))
        return
    at, width = 0, (extradata[length_at] & 3) + 1
    while at + width < len(packet):
        size = int.from_bytes(packet[at : at + width], "big")
        if size:
            yield packet[at + width : at + width + size]
        at += width + size


def _kind(codec: str, unit: bytes) -> int:
    return unit[0] & 31 if codec == "h264" else unit[0] >> 1 & 63


def has_own_parameters(codec: str, extradata: bytes, packet: bytes) -> bool:
    """Whether it sets parameters other than those in the extradata."""
    kinds = _H264_PARAMETERS if codec == "h264" else _HEVC_PARAMETERS
    return any(_kind(codec, unit) in kinds and unit not in extradata for unit in units(codec, extradata, packet))


def opens_with_missing_references(codec: str, extradata: bytes, packet: bytes) -> bool:
    """Whether an H.264 stream that begins with this packet was cut out of a longer one."""
    return codec == "h264" and all(_kind(codec, unit) != _H264_IDR for unit in units(codec, extradata, packet))


def skippable(codec: str, extradata: bytes, packets: Sequence[bytes]) -> list[bool]:
    """For each packet, whether the standard says that no other frame refers to it."""
    slices = _H264_SLICES if codec == "h264" else _HEVC_SLICES
    heads = [[u[:2].ljust(2, b"\0") for u in units(codec, extradata, p) if _kind(codec, u) in slices] for p in packets]
    # In HEVC such a frame may still serve frames of a higher temporal layer.
    top_layer = max((head[1] & 7 for own in heads for head in own), default=0)

    def is_unreferenced(head: bytes) -> bool:
        if codec == "h264":
            return not head[0] & 0x60
        return _kind(codec, head) in _HEVC_UNREFERENCED and head[1] & 7 == top_layer

    return [
        bool(own) and all(map(is_unreferenced, own)) and not has_own_parameters(codec, extradata, packet)
        for own, packet in zip(heads, packets, strict=True)
    ]
