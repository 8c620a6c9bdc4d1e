"""Encodes frames as short closed groups. The bytes depend on the frames and the settings alone."""

import os
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.store.codecs.video import bitstream, colour, decoding
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.codecs.video.stream import Stream

_RATE = 30  # only rate control sees it
_SMALLEST_SIDE = 16
_BT601, _LIMITED_RANGE = 6, 1
_H264_REMARK = 6  # the unit in which x264 lists its settings


class Settings(NamedTuple):
    keyframes: int = 8
    quality: int | None = None  # the encoder's CRF: lower is better and larger


def x264(settings: Settings) -> tuple[str, dict[str, str]]:
    group = f"keyint={settings.keyframes}:min-keyint={settings.keyframes}:scenecut=0:bframes=0"
    thrifty = "trellis=2:subme=9"  # decoding takes its time by the bit
    own = f"{group}:{thrifty}:cpu-independent=1:stitchable=1"
    return "libx264", {"crf": str(settings.quality), "tune": "fastdecode,psnr", "x264-params": own}


def _svt_av1(settings: Settings) -> tuple[str, dict[str, str]]:
    os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for every clip
    own = f"keyint={settings.keyframes}:irefresh-type=2:scd=0:lp=1:fast-decode=1"
    return "libsvtav1", {"crf": str(settings.quality), "preset": "8", "svtav1-params": own}


def encode(codec: str, pixels: str, frames: Array, settings: Settings) -> Clip:
    av = decoding.import_av()
    count, height, width, _ = frames.shape
    context = _encoder(av, codec, height, width, settings)
    reformatter, packets = av.video.reformatter.VideoReformatter(), []
    padding = ((0, context.height - height), (0, context.width - width), (0, 0))
    for number, frame in enumerate(frames):
        padded = np.pad(frame, padding, "edge")
        given = av.VideoFrame.from_ndarray(padded if padded.shape[2] == 3 else padded[..., 0], pixels)
        picture = _as_yuv(reformatter, given)
        picture.pts = number
        packets += context.encode(picture)
    packets += context.encode(None)
    stream = Stream(codec, pixels, height, width, _BT601, _LIMITED_RANGE, extradata=bytes(context.extradata or b""))
    shown = np.array([packet.pts for packet in packets]).argsort()
    keyframes = np.array([number for number, packet in enumerate(packets) if packet.is_keyframe])
    entries = keyframes[keyframes.searchsorted(shown, side="right") - 1]
    return Clip(
        stream, [_without_remarks(stream, bytes(packet)) for packet in packets], [False] * count, shown, entries
    )


def _encoder(av: Any, codec: str, height: int, width: int, settings: Settings) -> Any:
    name, options = {"h264": x264, "av1": _svt_av1}[codec](settings)
    try:
        context = av.CodecContext.create(name, "w")
        # Colour has half the resolution, so sides must be even. The stream's header has the true size.
        context.height, context.width = (max(side + side % 2, _SMALLEST_SIDE) for side in (height, width))
        context.pix_fmt, context.colorspace, context.color_range = "yuv420p", _BT601, _LIMITED_RANGE
        context.time_base, context.framerate, context.thread_count = Fraction(1, _RATE), Fraction(_RATE), 1
        context.flags |= av.codec.context.Flags.global_header
        context.options = options
        context.open()
    except (ValueError, av.FFmpegError) as error:
        raise UsageError(
            f"PyAV's {name} cannot encode frames of {height}x{width}: {error}. Use another codec."
        ) from error
    return context


def _as_yuv(reformatter: Any, frame: Any) -> Any:
    return reformatter.reformat(
        frame, format="yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG", interpolation=colour.EXACT, threads=1
    )


def _without_remarks(stream: Stream, packet: bytes) -> bytes:
    if stream.codec != "h264":
        return packet
    units = bitstream.units(stream.codec, stream.extradata, packet)
    return b"".join(b"\0\0\1" + unit for unit in units if unit[0] & 31 != _H264_REMARK)
