"""The codecs whose records are image files. Either decodes both formats, since a file's bytes tell its format."""

import numpy as np

from pipeline.base import limits
from pipeline.base.dtypes import ValueType
from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs import imagefiles
from pipeline.store.codecs.base import PayloadError, Payloads, SingleValueCodec, Wanted
from pipeline.store.codecs.sink import FrameSink

_CHANNELS = {"uint8": (1, 2, 3, 4), "uint16": (1, 2, 3, 4), "float32": (1,)}


class ImageCodec(SingleValueCodec):
    holds_images = True

    def check(self, kind: ValueType) -> None:
        sides = kind.shape
        if len(sides) != 3 or sides[2] not in _CHANNELS.get(kind.dtype.name, ()) or 0 in sides:
            raise UsageError(
                f"The {self.name} codec holds images (height x width x 1 to 4 channels of uint8 or uint16, or one "
                f"of float32), but the field is {kind.type_name}. Use raw, lz4 or zstd."
            )
        limits.check("The number of pixels in an image", (sides[0] or 1) * (sides[1] or 1), limits.IMAGE_PIXELS)

    def decode_value(self, kind: ValueType, payload: Bytes, out: Array, slot: int) -> None:
        channels = kind.shape[2] or 0
        if out.dtype == object:
            out[slot] = imagefiles.decode(payload, kind.dtype, channels)
        else:
            imagefiles.decode(payload, kind.dtype, channels, out[slot])

    def decode_frames(self, kind: ValueType, payloads: Payloads, wanted: Wanted, sink: FrameSink) -> None:
        files = payloads.split()
        for record, slots in wanted.slots_by_step().items():
            try:
                sink.put_file(slots, files[record])
            except DataError as error:
                raise PayloadError(str(error), record) from error


class Jpeg(ImageCodec):
    name = "jpeg"
    is_lossy = True

    def encode(self, kind: ValueType, steps: Array, quality: int) -> Bytes:
        pixels = np.ascontiguousarray(steps[0])
        if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):
            raise UsageError(f"JPEG holds 1 or 3 channels of uint8, not {pixels.shape[2]} of {pixels.dtype}. Use png.")
        return imagefiles.encode_jpeg(pixels, quality)


class Png(ImageCodec):
    name = "png"

    def encode(self, kind: ValueType, steps: Array, quality: int) -> Bytes:
        return imagefiles.encode_png(np.ascontiguousarray(steps[0]))
