"""All that a decoder needs besides the packets, and how a decoded frame becomes an array."""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError
from pipeline.base.lazy import cached_property
from pipeline.base.types import Array
from pipeline.store.codecs.video import colour
from pipeline.store.codecs.video.depth import DEPTH_PIXELS, millimetres

LOSSLESS = "zstd"  # each packet is one frame's array, compressed
DECODERS = {"h264": "h264", "hevc": "hevc", "vp9": "vp9", "av1": "libdav1d"}
# FFmpeg's pixel formats. Deep grey is depth, so it keeps its values and is not stretched to 16 bits.
PIXELS = {"rgb24": ("uint8", 3), "gray": ("uint8", 1)} | {f"gray{n}le": ("uint16", 1) for n in (9, 10, 12, 14, 16)}
_UNSPECIFIED = 2


@dataclass(frozen=True)
class Stream:
    """A frame is converted to `pixels`, cut to `height` and `width`, and then transposed and flipped."""

    codec: str
    pixels: str
    height: int
    width: int
    colorspace: int = _UNSPECIFIED  # what the container says, for a stream that does not
    color_range: int = 0
    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False
    reusable: bool = True  # false if packets carry parameter sets, which a decoder would remember in the next stream
    strict: bool = False  # true if nobody has decoded the packets yet, so that they may be damaged
    depth: str = ""  # the scale by which codes become millimetres
    extradata: bytes = b""

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(PIXELS[self.pixels][0])

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        sides = (self.width, self.height) if self.transpose else (self.height, self.width)
        return *sides, PIXELS[self.pixels][1]

    def array_of(self, frame: Any, reformatter: Any, threads: int = 1) -> Array:
        """A PyAV frame's pixels, which may be a view of it."""
        is_other = (frame.height, frame.width) != (self.height, self.width)
        if is_other and (self.strict or frame.height < self.height or frame.width < self.width):
            raise DataError(f"A video frame is {frame.height}x{frame.width}, not {self.height}x{self.width}.")
        whole = colour.converted(frame, self.pixels, self.dtype, self.shape[2], reformatter, threads)
        pixels = whole[: self.height, : self.width]
        pixels = np.take(millimetres(self.depth), pixels, mode="clip") if self.depth else pixels
        if not (self.transpose or self.flip_rows or self.flip_columns):
            return pixels
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]

    def to_bytes(self) -> bytes:
        """JSON of the values that are not the default, a zero byte, and the extradata."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        stated = {name: value for name, value in values.items() if name != "extradata" and value != defaults[name]}
        return json.dumps(stated, separators=(",", ":")).encode() + b"\0" + self.extradata

    @classmethod
    @functools.lru_cache(256)
    def from_bytes(cls, data: bytes) -> "Stream":
        text, _, extradata = data.partition(b"\0")
        values = jsonfile.parse_object(text, "A video's header")
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        understood = all(type(value) is types.get(name) for name, value in values.items())
        if not understood or values.get("codec") not in (LOSSLESS, *DECODERS) or values.get("pixels") not in PIXELS:
            raise DataError(f"A video's header, {values}, is not of this release. Upgrade episode-pipeline.")
        height, width = values.setdefault("height", 0), values.setdefault("width", 0)
        if min(height, width) < 1:
            raise DataError(f"A video's header gives it the size {height}x{width}.")
        limits.check("The number of pixels in a frame", height * width, limits.IMAGE_PIXELS)
        if (depth := values.get("depth")) and (values["pixels"], millimetres(depth).itemsize) != (DEPTH_PIXELS, 2):
            raise DataError(f"A video's header has the depth scale {depth!r}, which its pixels cannot hold.")
        return cls(**values, extradata=extradata)


def pixels_for(dtype: np.dtype[Any], channels: int | None) -> str | None:
    """The pixel format of arrays, if they have one."""
    return next((name for name, kind in reversed(PIXELS.items()) if kind == (dtype.name, channels)), None)
