"""All of the store that `converters` may use. File names, manifests and record layouts stay behind it."""

from pipeline.store.codecs.encoded import EncodedImages
from pipeline.store.codecs.imagefiles import check as check_image
from pipeline.store.codecs.imagefiles import encode_png
from pipeline.store.codecs.imagefiles import probe as probe_image
from pipeline.store.codecs.imagefiles import sniff as sniff_image
from pipeline.store.codecs.orientation import AS_STORED, TURNS
from pipeline.store.codecs.registry import CODECS, PNG, RAW, VIDEO, ZSTD, for_image_files
from pipeline.store.format.fields import Field, can_vary_later, check_names, with_any_size
from pipeline.store.format.history import folders_in, read_commit, splits_in
from pipeline.store.format.links import LinkSettings
from pipeline.store.format.names import SKIPPED
from pipeline.store.toolkit import video
from pipeline.store.toolkit.contents import Addition, Contents, additions_of, datasets_in, is_dataset
from pipeline.store.toolkit.episodes import StoredEpisodes
from pipeline.store.toolkit.estimate import SizeEstimator
from pipeline.store.toolkit.tasks import FinishedParts, PartWriter
from pipeline.store.write.appending import check_joint_order
from pipeline.store.write.change import APPEND, CREATE, OVERWRITE, Change, is_private, private_job
from pipeline.store.write.commit import remove_dataset, tidy
from pipeline.store.write.digest import Digest
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.values import MismatchError, as_steps, conform, conform_all, decoded, infer, shapes_of
from pipeline.store.write.writer import SHARD_SIZE

__all__ = [  # noqa: RUF022
    # Fields, and values that fit them
    "Field", "MismatchError", "as_steps", "check_names", "conform", "conform_all", "decoded", "infer",
    "shapes_of", "can_vary_later", "with_any_size",
    # Image files and codecs
    "EncodedImages", "encode_png", "probe_image", "sniff_image", "CODECS", "PNG", "RAW", "ZSTD", "for_image_files",
    "AS_STORED", "TURNS", "check_image",
    # Video, and the settings of lossy codecs
    "LinkSettings", "Lossy", "VIDEO", "video",
    # Writing a dataset in parts
    "Change", "FinishedParts", "PartWriter", "SHARD_SIZE", "SizeEstimator", "APPEND", "CREATE", "OVERWRITE",
    "check_joint_order", "is_private", "private_job", "remove_dataset", "tidy",
    # Looking at a finished one
    "Addition", "Contents", "Digest", "SKIPPED", "StoredEpisodes", "additions_of", "datasets_in", "folders_in",
    "is_dataset", "read_commit", "splits_in",
]  # fmt: skip
