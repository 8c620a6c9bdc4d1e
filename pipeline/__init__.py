"""Fast, deterministic, resumable batches of episodes for JAX.

Names load on first use: importing Grain takes seconds, and writing or converting data never needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline import jasmine as jasmine
    from pipeline import torch as torch
    from pipeline import transforms as transforms
    from pipeline.base.errors import DataError as DataError
    from pipeline.base.errors import DataWarning as DataWarning
    from pipeline.base.errors import UsageError as UsageError
    from pipeline.chain.explanation import Excerpt as Excerpt
    from pipeline.chain.explanation import ExplainedRow as ExplainedRow
    from pipeline.chain.explanation import Explanation as Explanation
    from pipeline.checkpoint import IteratorRestore as IteratorRestore
    from pipeline.checkpoint import IteratorSave as IteratorSave
    from pipeline.loading.alternate import Alternate as Alternate
    from pipeline.loading.alternate import AlternateIterator as AlternateIterator
    from pipeline.loading.buckets import SizeBucket as SizeBucket
    from pipeline.loading.buckets import size_buckets as size_buckets
    from pipeline.loading.dropin import get_dataloader as get_dataloader
    from pipeline.loading.iterator import IteratorStats as IteratorStats
    from pipeline.loading.iterator import LoaderIterator as LoaderIterator
    from pipeline.loading.loader import Loader as Loader
    from pipeline.ops.nesting import nest as nest
    from pipeline.ops.preprocessing import Preprocessing as Preprocessing
    from pipeline.sampling.goals import Goal as Goal
    from pipeline.sampling.window import Window as Window
    from pipeline.sources.mixture import Mixture as Mixture
    from pipeline.sources.source import EpisodeSource as EpisodeSource
    from pipeline.sources.source import concat as concat
    from pipeline.statistics.results import FieldStats as FieldStats
    from pipeline.statistics.results import Statistics as Statistics
    from pipeline.store.codecs.encoded import EncodedImages as EncodedImages
    from pipeline.store.format.fields import Field as Field
    from pipeline.store.write.parts import join_parts as join_parts
    from pipeline.store.write.writer import EpisodeWriter as EpisodeWriter
    from pipeline.transforms import *  # noqa: F403

_EXPORTS = {
    "chain.explanation": "Excerpt ExplainedRow Explanation",
    "checkpoint": "IteratorRestore IteratorSave",
    "loading.alternate": "Alternate AlternateIterator",
    "loading.buckets": "SizeBucket size_buckets",
    "loading.dropin": "get_dataloader",
    "base.errors": "DataError DataWarning UsageError",
    "loading.iterator": "IteratorStats LoaderIterator",
    "loading.loader": "Loader",
    "ops.nesting": "nest",
    "ops.preprocessing": "Preprocessing",
    "sources.mixture": "Mixture",
    "sampling.goals": "Goal",
    "sampling.window": "Window",
    "sources.source": "EpisodeSource concat",
    "statistics.results": "FieldStats Statistics",
    "store.format.fields": "Field",
    "store.codecs.encoded": "EncodedImages",
    "store.write.parts": "join_parts",
    "store.write.writer": "EpisodeWriter",
    "transforms": (
        "Batch BatchTransform CacheFrames Cast CenterCrop ChannelsFirst ChannelsLast ColorJitter Cutout Dequantize "
        "Normalize PadVector PerSample PickOne PixelNoise Plan RandomCrop RandomFlip RandomResizedCrop RandomShift "
        "ReadWindows Rename Resize Rows ShardRows SliceWindows TimeMajor"
    ),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name in ("checkpoint", "jasmine", "torch", "transforms"):
            return importlib.import_module(f"pipeline.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
        return getattr(importlib.import_module(f"pipeline.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
