"""Applies a source's first transforms while it is being read, with the results that they give afterwards."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.base import buffers
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.grouping import FramePass, grouped
from pipeline.ops.frames.program import Program
from pipeline.ops.frames.stage import Stage
from pipeline.ops.frames.transform import FrameTransform, deliver, stages_for
from pipeline.ops.normalize import Normalize
from pipeline.ops.transform import BatchTransform
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field

Stages = Mapping[str, Sequence[Stage]]  # by field


class Fusion:
    """A read goes `prepare`, `begin`, the reading with `scalings`, `finish`.

    `time_axes` has each field's, as `(length,)` or `()`. Threads may share it once it has absorbed all.
    """

    def __init__(
        self, component: Component, fields: Mapping[str, Field], time_axes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._component, self._fields, self._time_axes = component, fields, time_axes
        self.scalings: dict[str, Array] = {}  # by stored name, for the `Request`
        self._normalized: dict[str, Normalize] = {}
        self._on_frames: Sequence[FrameTransform] = ()
        self._sunk: list[str] = []  # the fields that go through those while they are read
        self._leaves_fields = False

    def absorb(self, transforms: Sequence[BatchTransform]) -> list[BatchTransform]:
        """Takes over what it can of the first transforms, and returns those that finish the work."""
        return grouped(transforms) if self._sunk else self._absorb_frames(grouped(self._absorb_scalings(transforms)))

    def _absorb_frames(self, transforms: list[BatchTransform]) -> list[BatchTransform]:
        """Takes over the first pass of image transforms, for each field that nothing has changed before it."""
        before = list(itertools.takewhile(lambda transform: type(transform) is Normalize, transforms))
        first = transforms[len(before)] if len(before) < len(transforms) else None
        if not isinstance(first, FramePass):
            return transforms
        changed = set(self._normalized).union(*(normalize.fields for normalize in before))
        self._sunk = [name for name in first.fields if name not in changed and self._can_sink(name)]
        self._on_frames = first.transforms if self._sunk else ()
        rest_of_pass = first.without(self._sunk)
        self._leaves_fields = bool(rest_of_pass)
        return [*before, *rest_of_pass, *transforms[len(before) + 1 :]]

    def _can_sink(self, name: str) -> bool:
        field = self._fields.get(name)
        if field is None or not field.per_step or not field.is_numeric or 0 in field.shape:
            return False
        return len(field.shape) == 3 or (len(field.shape) == 2 and field.is_fixed)

    def _absorb_scalings(self, transforms: Sequence[BatchTransform]) -> list[BatchTransform]:
        """Takes over each leading `Normalize` that the executor can apply as it reads."""
        leading: list[Any] = list(itertools.takewhile(lambda transform: type(transform) is Normalize, transforms))
        left, touched = [], set(self._normalized)
        for normalize in leading:
            scalings = {name: None if name in touched else self._scaling(normalize, name) for name in normalize.fields}
            touched.update(scalings)
            if any(scaling is None for scaling in scalings.values()):
                left.append(normalize)
                continue
            self._normalized |= dict.fromkeys(scalings, normalize)
            self.scalings |= {self._component.stored_names[name]: np.asarray(table) for name, table in scalings.items()}
        return [*left, *transforms[len(leading) :]]

    def _scaling(self, normalize: Normalize, name: str) -> Array | None:
        if name not in self._fields or not self._component.source.backing.scales(self._component.stored_names[name]):
            return None
        return normalize.as_scaling_table(name, self._fields[name])

    def prepare(self, batch: Batch) -> Stages:
        """Makes the draws of the image transforms that it has taken over. The batch has its masks, and no data yet."""
        if not self._sunk:
            return {}
        rows = batch.samples.shape
        kinds = {
            name: Frames.of_type(batch, name, rows + self._time_axes[name], self._fields[name]) for name in self._sunk
        }
        # The rest of the pass must get the same draws, so the batch must not know that they have been made.
        return stages_for(self._on_frames, batch.with_values(batch) if self._leaves_fields else batch, kinds)

    def begin(self, rows: int, stages: Stages) -> dict[str, Any]:
        """What to read the fields into that it takes over. A `FrameSink` among them takes any split into rows."""
        outputs: dict[str, Any] = {name: Program(own) for name, own in stages.items()}
        for name in self._normalized:
            outputs[name] = buffers.empty((rows, *self._time_axes[name], *self._fields[name].known_shape), np.float32)
        return outputs

    def finish(self, batch: Batch, outputs: Mapping[str, Any], filler: Array | None) -> None:
        """Puts those fields into the batch. `filler` marks the rows that were not read."""
        for name, output in outputs.items():
            if isinstance(output, Program):
                if filler is not None:
                    output.put_blank(np.flatnonzero(filler.repeat(output.given.per_clip)).tolist())
                deliver(output, batch)
                continue
            if filler is not None:
                output[filler] = self._normalized[name].scaled(name, self._fields[name].blank((1,)))
            batch[name] = output.astype(self._normalized[name].dtype, copy=False)
