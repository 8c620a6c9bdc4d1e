"""What a reader needs to hand over a video's packets."""

from pipeline.store.codecs.video.bitstream import has_own_parameters, opens_with_missing_references
from pipeline.store.codecs.video.clip import Clip, clip_of
from pipeline.store.codecs.video.decoding import import_av
from pipeline.store.codecs.video.depth import DEPTH_FORMATS, DEPTH_PIXELS, depth_scale, millimetres
from pipeline.store.codecs.video.entry_points import is_closed
from pipeline.store.codecs.video.linked import PLACE, LinkedFile, LinkedPackets, check_files, packet_checksum
from pipeline.store.codecs.video.scanning import SCANNED_CODECS, Scanner
from pipeline.store.codecs.video.stream import DECODERS, PIXELS, Stream
from pipeline.store.codecs.video.value import EncodedVideo, KnownHash

__all__ = [
    "DECODERS", "DEPTH_FORMATS", "DEPTH_PIXELS", "PIXELS", "PLACE", "SCANNED_CODECS", "Clip", "EncodedVideo",
    "KnownHash", "LinkedFile", "LinkedPackets", "Scanner", "Stream", "check_files", "clip_of", "depth_scale",
    "has_own_parameters", "import_av", "is_closed", "millimetres", "opens_with_missing_references", "packet_checksum",
]  # fmt: skip
