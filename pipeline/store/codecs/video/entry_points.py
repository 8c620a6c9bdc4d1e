"""Tells the packets after which, by their standard, nothing refers to an earlier one."""

from collections.abc import Iterator

from pipeline.store.codecs.video.bitstream import units
from pipeline.store.codecs.video.stream import Stream

_H264_SLICES, _H264_IDR = range(1, 6), 5
_HEVC_SLICES, _HEVC_IDR = range(32), (19, 20)
_AV1_SEQUENCE_HEADER, _AV1_FRAMES = 1, (3, 6)
_VP9_FORMAT_BYTES = 9


def is_closed(stream: Stream, packet: bytes) -> bool:
    """By the packet's own bits, since a container may flag any packet as a keyframe."""
    if stream.codec == "av1":
        return _is_av1_key_frame(packet)
    if stream.codec == "vp9":
        # The frame marker, profile 0 to 2, no repeat of an old frame, a key frame, and shown.
        return packet[0] & 0b11001110 == 0b10000010 and packet[0] & 0b00110000 != 0b00110000
    heads = [unit[0] for unit in units(stream.codec, stream.extradata, packet)]
    if stream.codec == "h264":
        return {head & 31 for head in heads if head & 31 in _H264_SLICES} == {_H264_IDR}
    slices = {head >> 1 & 63 for head in heads if head >> 1 & 63 in _HEVC_SLICES}
    return bool(slices) and slices <= set(_HEVC_IDR)


def frame_format(codec: str, keyframe: bytes) -> bytes:
    """The bytes in which a keyframe states the frames' size and colours. In H.264 and HEVC, parameter sets do."""
    if codec == "av1":
        headers = (keyframe[at : at + size] for kind, at, size in _av1_units(keyframe) if kind == _AV1_SEQUENCE_HEADER)
        return next(headers, b"")
    return keyframe[:_VP9_FORMAT_BYTES] if codec == "vp9" else b""


def _is_av1_key_frame(packet: bytes) -> bool:
    has_sequence_header = False
    for kind, at, _ in _av1_units(packet):
        if kind == _AV1_SEQUENCE_HEADER:
            has_sequence_header = not packet[at] & 0b1000  # that of a still picture changes what follows
        elif kind in _AV1_FRAMES:
            return has_sequence_header and packet[at] >> 4 == 0b0001  # no repeat of an old frame, a key frame, shown
    return False


def _av1_units(packet: bytes) -> Iterator[tuple[int, int, int]]:
    """The type, the offset and the size of each unit that is not empty."""
    at = 0
    while at < len(packet) and packet[at] & 0b10:  # it states its size
        kind, size = packet[at] >> 3 & 15, 0
        at += 2 if packet[at] & 0b100 else 1
        for place, byte in enumerate(packet[at : at + 8]):
            size, at = size | (byte & 127) << 7 * place, at + 1
            if byte < 128:
                break
        if size and at < len(packet):
            yield kind, at, size
        at += size
