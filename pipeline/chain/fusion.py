"""Decides which transforms run while a batch is being read. They give the results that they would give afterwards."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.base.types import Array
from pipeline.chain.outline import Key
from pipeline.ops.alternatives import PickOne
from pipeline.ops.batch import Batch
from pipeline.ops.caching import CacheFrames
from pipeline.ops.frames.grouping import FramePass, grouped
from pipeline.ops.frames.stage import Stage
from pipeline.ops.frames.transform import FrameTransform, stages_for
from pipeline.ops.normalize import Normalize
from pipeline.ops.structure import Cast, PadVector
from pipeline.ops.transform import BatchTransform

Stages = Mapping[str, Sequence[Stage]]  # by key


@dataclass(frozen=True)
class Fusion:
    scalings: Mapping[str, Array]  # by key: the table with which the executor normalizes it
    normalized: Mapping[str, Normalize]  # by the same keys
    passes: Sequence[tuple[FramePass, Sequence[str]]]  # each with the keys whose frames it takes as they are decoded
    rest: Sequence[BatchTransform]  # what is left to do on the batch

    def stages(self, keys: Mapping[str, Key], batch: Batch) -> Stages:
        """Makes the draws of the `passes`. The batch has its masks, and no data yet."""
        if not self.passes:
            return {}
        stages: dict[str, list[Stage]] = {}
        trial = batch.with_values(batch, batch.spec)  # a copy, since `rest` counts the same draws
        for frame_pass, names in self.passes:
            for name in names:
                trial[name] = np.broadcast_to(keys[name].blank, batch.samples.shape + keys[name].like.shape[1:])
            unread = [name for name in names if not keys[name].is_decoded_early]
            stages |= stages_for(frame_pass.transforms, trial, names, unread)
        return stages


def fuse(keys: Mapping[str, Key], transforms: Sequence[BatchTransform]) -> Fusion:
    """Fuses each key's first transform, or first run of image transforms, if all before it leave the key alone."""
    steps, touched = grouped([each for each in transforms if not isinstance(each, CacheFrames)]), set[str]()
    scalings: dict[str, Array] = {}
    normalized: dict[str, Normalize] = {}
    passes: list[tuple[FramePass, Sequence[str]]] = []
    rest: list[BatchTransform] = []
    while steps and changes_only_its_fields(steps[0]):
        step, fused = steps.pop(0), []
        fresh = [name for name in step.fields if name in keys and name not in touched]
        touched.update(step.fields)
        if isinstance(step, Normalize):
            tables = {name: table for name in fresh if (table := _scaling(step, name, keys[name])) is not None}
            scalings, normalized, fused = scalings | tables, normalized | dict.fromkeys(tables, step), list(tables)
        elif isinstance(step, FramePass):
            passes.append((step, fused := [name for name in fresh if keys[name].takes_sink]))
        rest += _without(step, fused)
    while passes and not passes[-1][1]:
        passes.pop()
    return Fusion(scalings, normalized, passes, [*rest, *steps])


def changes_only_its_fields(transform: BatchTransform) -> bool:
    """Nor does it read any other key of data, or change a mask that other keys have."""
    kinds = FramePass | FrameTransform | Normalize | Cast | PadVector | PickOne | CacheFrames
    return isinstance(transform, kinds) and not any(name.startswith("_") for name in transform.fields)


def _scaling(normalize: Normalize, name: str, key: Key) -> Array | None:
    return normalize.as_scaling_table(name, key.field) if key.scales and key.field else None


def _without(step: BatchTransform, fused: Collection[str]) -> list[BatchTransform]:
    if not fused:
        return [step]
    assert isinstance(step, Normalize | FramePass)
    if left := [name for name in step.fields if name not in fused]:
        return [step.only(left)]
    return [_Drawn(step)] if isinstance(step, FramePass) else []


class _Drawn(BatchTransform):
    """Stands for a pass that is wholly fused, so that a later transform of the same kind still gets other draws."""

    def __init__(self, fused: FramePass) -> None:
        self.fields, self._purposes = (), tuple(each.purpose for each in fused.transforms if each.is_random)

    def apply(self, batch: dict[str, Any]) -> None:
        self.planned(batch).purposes += self._purposes

    def map(self, element: Any) -> Any:
        self.apply(element)  # in place, since the batch is still the loader's own
        return element
