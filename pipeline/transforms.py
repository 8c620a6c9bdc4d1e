"""Grain transforms. One element is one host's whole batch, since Grain would read and copy rows one by one."""

from pipeline.chain.plan import Plan, Rows, ShardRows
from pipeline.chain.read import ReadWindows
from pipeline.chain.slicing import SliceWindows
from pipeline.ops.alternatives import PickOne
from pipeline.ops.batch import Batch
from pipeline.ops.caching import CacheFrames
from pipeline.ops.channels import ChannelsFirst, ChannelsLast
from pipeline.ops.colour import ColorJitter
from pipeline.ops.normalize import Normalize
from pipeline.ops.pixels import Cutout, Dequantize, PixelNoise
from pipeline.ops.resize import RandomResizedCrop, Resize
from pipeline.ops.spatial import CenterCrop, RandomCrop, RandomFlip, RandomShift
from pipeline.ops.structure import Cast, PadVector, Rename, TimeMajor
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.per_sample import PerSample

__all__ = [
    "Batch", "BatchTransform", "CacheFrames", "Cast", "CenterCrop", "ChannelsFirst", "ChannelsLast", "ColorJitter",
    "Cutout", "Dequantize", "Normalize", "PadVector", "PerSample", "PickOne", "PixelNoise", "Plan", "RandomCrop",
    "RandomFlip", "RandomResizedCrop", "RandomShift", "ReadWindows", "Rename", "Resize", "Rows", "ShardRows",
    "SliceWindows", "TimeMajor",
]  # fmt: skip
