"""Every codec, by the name that manifests and users call it."""

from pipeline.store.codecs.base import Codec, SingleValueCodec
from pipeline.store.codecs.general import Lz4, Raw, Zstd
from pipeline.store.codecs.images import Jpeg, Png
from pipeline.store.codecs.video.codec import Reencoded, Video

RAW, LZ4, ZSTD, JPEG, PNG = Raw(), Lz4(), Zstd(), Jpeg(), Png()
VIDEO, H264, AV1 = Video(), Reencoded("h264", 24, range(52)), Reencoded("av1", 32, range(1, 64))
CODECS: dict[str, Codec] = {codec.name: codec for codec in (RAW, LZ4, ZSTD, JPEG, PNG, VIDEO, H264, AV1)}


def record_codec(name: str) -> SingleValueCodec:
    """The codec of a field whose records each decode by themselves: any but video."""
    codec = CODECS[name]
    assert isinstance(codec, SingleValueCodec)
    return codec


def for_image_files(file_format: str | None) -> Codec:
    """The codec that keeps files of a format as they are. PNG's also stands for the formats without one."""
    return JPEG if file_format == JPEG.name else PNG
