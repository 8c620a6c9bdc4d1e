"""All of the store that `converters` may use. File names, manifests and record layouts stay behind it."""

from pipeline.store.codecs.encoded import EncodedImages
from pipeline.store.codecs.imagefiles import encode_png
from pipeline.store.codecs.imagefiles import probe as probe_image
from pipeline.store.codecs.imagefiles import sniff as sniff_image
from pipeline.store.codecs.registry import CODECS, PNG, RAW, VIDEO, ZSTD, for_image_files
from pipeline.store.format.fields import Field, check_names
from pipeline.store.toolkit import video
from pipeline.store.toolkit.contents import Addition, Contents, datasets_in, is_dataset
from pipeline.store.toolkit.destination import Destination, PartWriter
from pipeline.store.toolkit.episodes import StoredEpisodes
from pipeline.store.toolkit.estimate import SizeEstimator
from pipeline.store.write.change import APPEND, CREATE, OVERWRITE
from pipeline.store.write.digest import Digest
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.sharing import remove_if_empty
from pipeline.store.write.values import MismatchError, as_steps, conform, conform_all, decoded, infer
from pipeline.store.write.writer import SHARD_SIZE

__all__ = [  # noqa: RUF022
    # Fields, and values that fit them
    "Field", "MismatchError", "as_steps", "check_names", "conform", "conform_all", "decoded", "infer",
    # Image files and codecs
    "EncodedImages", "encode_png", "probe_image", "sniff_image", "CODECS", "PNG", "RAW", "ZSTD", "for_image_files",
    # Video, and the settings of lossy codecs
    "Lossy", "VIDEO", "video",
    # Writing a dataset in parts
    "Destination", "PartWriter", "SHARD_SIZE", "SizeEstimator", "APPEND", "CREATE", "OVERWRITE", "remove_if_empty",
    # Looking at a finished one
    "Addition", "Contents", "Digest", "StoredEpisodes", "datasets_in", "is_dataset",
]  # fmt: skip
