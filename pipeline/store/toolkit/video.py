"""What a reader needs to hand over a video's packets."""

from pipeline.store.codecs.video.bitstream import has_own_parameters, opens_with_missing_references, units
from pipeline.store.codecs.video.clip import Clip, clip_of
from pipeline.store.codecs.video.decoding import import_av
from pipeline.store.codecs.video.stream import DECODERS, PIXELS, Stream
from pipeline.store.codecs.video.value import EncodedVideo, KnownHash

__all__ = [
    "DECODERS", "PIXELS", "Clip", "EncodedVideo", "KnownHash", "Stream", "clip_of", "has_own_parameters", "import_av",
    "opens_with_missing_references", "units",
]  # fmt: skip
