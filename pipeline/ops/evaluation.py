"""The built-in transforms as JSON, and what each does outside training."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.ops.alternatives import PickOne
from pipeline.ops.channels import ChannelsFirst, ChannelsLast
from pipeline.ops.colour import ColorJitter
from pipeline.ops.normalize import Normalize
from pipeline.ops.pixels import Cutout, Dequantize, PixelNoise
from pipeline.ops.resize import CenterResizedCrop, RandomResizedCrop, Resize
from pipeline.ops.spatial import CenterCrop, RandomCrop, RandomFlip, RandomShift
from pipeline.ops.structure import Cast, PadVector, Rename, TimeMajor
from pipeline.ops.transform import BatchTransform

_KEPT = (Cast, CenterCrop, ChannelsFirst, ChannelsLast, Normalize, PadVector, Rename, Resize)
_LEFT_OUT = (ColorJitter, Cutout, PixelNoise, RandomShift, TimeMajor)  # a sample has no rows to put after its steps
_FORMS: Mapping[type[BatchTransform], Callable[[Any], BatchTransform | None]] = {
    **dict.fromkeys(_KEPT, lambda own: own),
    **dict.fromkeys(_LEFT_OUT, lambda own: None),
    Dequantize: lambda own: Dequantize(own.fields, own.bits, noise=False, range=own.range),
    PickOne: lambda own: PickOne(own.fields, first=True),
    RandomCrop: lambda own: CenterCrop(own.fields, own.size),
    RandomFlip: lambda own: own if own.probability == 1 else None,
    RandomResizedCrop: lambda own: CenterResizedCrop(own.fields, own.size, own.scale, own.ratio, method=own.method),
}
_CLASSES = {cls.__name__: cls for cls in _FORMS}


def evaluation_form(transform: BatchTransform) -> BatchTransform | None:
    if getattr(transform, "reduce_jpeg", False):
        raise UsageError(
            f"{transform!r} has reduce_jpeg=True, whose pixels only a JPEG decoder gives. Train without it or, to "
            "accept slightly other pixels, give Preprocessing the same transform without it."
        )
    return _FORMS[type(transform)](transform)


def to_json(transform: Any) -> dict[str, Any]:
    """Its class and its arguments. A subclass may do anything, so it counts as the user's own."""
    if type(transform) not in _FORMS:
        own = getattr(transform, "transform", transform)
        name = getattr(own, "__name__", type(own).__name__)
        raise UsageError(
            f"Preprocessing takes instances of built-in transforms, and cannot save your {name}. Leave it out, and "
            "call it yourself before or after."
        )
    known = vars(transform)
    if isinstance(transform, Normalize):
        known = {**known, **transform.settings}
    elif isinstance(transform, Rename):
        known = {"names": {name: transform.new_names[name] for name in transform.fields}}
    settings = {name: _plain(known[name]) for name in inspect.signature(type(transform)).parameters}
    return {"transform": type(transform).__name__, **settings}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, np.dtype):
        return value.name
    values = np.asarray(value)
    # JSON has no NaN, which the statistics of a skipped dimension may be.
    return (np.where(np.isfinite(values), values, np.array(None)) if values.dtype.kind == "f" else values).tolist()


def from_json(document: Mapping[str, Any]) -> BatchTransform:
    """No setting takes its default, so a lost line or a later release cannot change a value."""
    arguments.choice("transform", document["transform"], _CLASSES)
    cls = _CLASSES[document["transform"]]
    names = inspect.signature(cls).parameters
    for name in document:
        arguments.choice(f"setting of {cls.__name__}", name, ["transform", *names])
    return cls(**{name: document[name] for name in names})
