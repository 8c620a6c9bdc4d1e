"""Grain transforms. One element is one host's whole batch, since Grain would read and copy rows one by one."""

from pipeline.transforms.batch import Batch, BatchTransform
from pipeline.transforms.normalize import Normalize
from pipeline.transforms.pixels import ColorJitter, Cutout, Dequantize, PixelNoise
from pipeline.transforms.plan import Plan, Rows, ShardRows, SliceWindows
from pipeline.transforms.read import ReadWindows
from pipeline.transforms.spatial import CenterCrop, RandomCrop, RandomFlip, Resize
from pipeline.transforms.structure import Cast, PadVector, PickOne, Rename, TimeMajor
from pipeline.transforms.user import PerSample

__all__ = [
    "Batch", "BatchTransform", "Cast", "CenterCrop", "ColorJitter", "Cutout", "Dequantize", "Normalize", "PadVector",
    "PerSample", "PickOne", "PixelNoise", "Plan", "RandomCrop", "RandomFlip", "ReadWindows", "Rename", "Resize", "Rows",
    "ShardRows", "SliceWindows", "TimeMajor",
]  # fmt: skip
