"""Every codec, by the name that manifests and users call it."""

from pipeline.store.codecs.base import Codec
from pipeline.store.codecs.general import Lz4, Raw, Zstd
from pipeline.store.codecs.images import Jpeg, Png

RAW, LZ4, ZSTD, JPEG, PNG = Raw(), Lz4(), Zstd(), Jpeg(), Png()
CODECS: dict[str, Codec] = {codec.name: codec for codec in (RAW, LZ4, ZSTD, JPEG, PNG)}


def for_image_files(file_format: str | None) -> Codec:
    """The codec that keeps files of a format as they are. PNG's also stands for the formats without one."""
    return JPEG if file_format == JPEG.name else PNG
