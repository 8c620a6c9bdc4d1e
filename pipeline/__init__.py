"""Fast, deterministic, resumable batches of episodes for JAX.

Names load on first use: importing Grain takes seconds, and writing or converting data never needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pipeline.base.version import __version__ as __version__

if TYPE_CHECKING:
    from pipeline import jasmine as jasmine
    from pipeline import torch as torch
    from pipeline.base.errors import DataError as DataError
    from pipeline.base.errors import DataWarning as DataWarning
    from pipeline.base.errors import UsageError as UsageError
    from pipeline.chain.explanation import Excerpt as Excerpt
    from pipeline.chain.explanation import ExplainedRow as ExplainedRow
    from pipeline.chain.explanation import Explanation as Explanation
    from pipeline.chain.plan import Plan as Plan
    from pipeline.chain.plan import Rows as Rows
    from pipeline.chain.plan import ShardRows as ShardRows
    from pipeline.chain.read import ReadWindows as ReadWindows
    from pipeline.chain.slicing import SliceWindows as SliceWindows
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
    from pipeline.ops.alternatives import PickOne as PickOne
    from pipeline.ops.batch import Batch as Batch
    from pipeline.ops.caching import CacheFrames as CacheFrames
    from pipeline.ops.channels import ChannelsFirst as ChannelsFirst
    from pipeline.ops.channels import ChannelsLast as ChannelsLast
    from pipeline.ops.colour import ColorJitter as ColorJitter
    from pipeline.ops.nesting import nest as nest
    from pipeline.ops.normalize import Normalize as Normalize
    from pipeline.ops.pixels import Cutout as Cutout
    from pipeline.ops.pixels import Dequantize as Dequantize
    from pipeline.ops.pixels import PixelNoise as PixelNoise
    from pipeline.ops.preprocessing import Preprocessing as Preprocessing
    from pipeline.ops.resize import RandomResizedCrop as RandomResizedCrop
    from pipeline.ops.resize import Resize as Resize
    from pipeline.ops.spatial import CenterCrop as CenterCrop
    from pipeline.ops.spatial import RandomCrop as RandomCrop
    from pipeline.ops.spatial import RandomFlip as RandomFlip
    from pipeline.ops.spatial import RandomShift as RandomShift
    from pipeline.ops.structure import Cast as Cast
    from pipeline.ops.structure import PadVector as PadVector
    from pipeline.ops.structure import Rename as Rename
    from pipeline.ops.structure import TimeMajor as TimeMajor
    from pipeline.ops.transform import BatchTransform as BatchTransform
    from pipeline.ops.user.per_sample import PerSample as PerSample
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

_EXPORTS = {
    "base.errors": "DataError DataWarning UsageError",
    "chain.explanation": "Excerpt ExplainedRow Explanation",
    "chain.plan": "Plan Rows ShardRows",
    "chain.read": "ReadWindows",
    "chain.slicing": "SliceWindows",
    "checkpoint": "IteratorRestore IteratorSave",
    "loading.alternate": "Alternate AlternateIterator",
    "loading.buckets": "SizeBucket size_buckets",
    "loading.dropin": "get_dataloader",
    "loading.iterator": "IteratorStats LoaderIterator",
    "loading.loader": "Loader",
    "ops.alternatives": "PickOne",
    "ops.batch": "Batch",
    "ops.caching": "CacheFrames",
    "ops.channels": "ChannelsFirst ChannelsLast",
    "ops.colour": "ColorJitter",
    "ops.nesting": "nest",
    "ops.normalize": "Normalize",
    "ops.pixels": "Cutout Dequantize PixelNoise",
    "ops.preprocessing": "Preprocessing",
    "ops.resize": "RandomResizedCrop Resize",
    "ops.spatial": "CenterCrop RandomCrop RandomFlip RandomShift",
    "ops.structure": "Cast PadVector Rename TimeMajor",
    "ops.transform": "BatchTransform",
    "ops.user.per_sample": "PerSample",
    "sampling.goals": "Goal",
    "sampling.window": "Window",
    "sources.mixture": "Mixture",
    "sources.source": "EpisodeSource concat",
    "statistics.results": "FieldStats Statistics",
    "store.codecs.encoded": "EncodedImages",
    "store.format.fields": "Field",
    "store.write.parts": "join_parts",
    "store.write.writer": "EpisodeWriter",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name in ("checkpoint", "jasmine", "torch"):
            return importlib.import_module(f"pipeline.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
        return getattr(importlib.import_module(f"pipeline.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
