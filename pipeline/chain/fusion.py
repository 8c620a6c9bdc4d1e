"""Applies a source's first transforms while it is being read, with the results that they give afterwards."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.base import buffers
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.normalize import Normalize
from pipeline.ops.transform import BatchTransform
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field


class Fusion:
    """A read goes `begin`, the reading with `scalings`, `finish`. Threads may share it once it has absorbed all."""

    def __init__(self, component: Component, fields: Mapping[str, Field]) -> None:
        self._component, self._fields = component, fields
        self.scalings: dict[str, Array] = {}  # by stored name, for the `Request`
        self._normalized: dict[str, Normalize] = {}

    def absorb(self, transforms: Sequence[BatchTransform]) -> list[BatchTransform]:
        """Takes over each leading `Normalize` that the executor can apply as it reads. Returns the other transforms."""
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

    def begin(self, batch: Batch, steps: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """What to read the fields into that it takes over. One may be a `FrameSink`, which takes any split into rows.

        The batch has its masks, and `steps` has each field's time axis, as `(length,)` or `()`.
        """
        rows = batch.samples.shape
        return {
            name: buffers.empty(rows + steps[name] + self._fields[name].known_shape, np.float32)
            for name in self._normalized
        }

    def finish(self, batch: Batch, outputs: Mapping[str, Any], filler: Array | None) -> None:
        """Puts those fields into the batch. `filler` marks the rows that were not read."""
        for name, normalize in self._normalized.items():
            if filler is not None:
                outputs[name][filler] = normalize.scaled(name, self._fields[name].blank((1,)))
            batch[name] = outputs[name].astype(normalize.dtype, copy=False)
