"""Reads, pads and masks the windows of one source."""

from collections.abc import Sequence

import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import MASK, Batch, mask_of
from pipeline.ops.user import as_batch_transforms
from pipeline.sampling.window import Window
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field


class SourceReader:
    def __init__(self, component: Component, window: Window, fields: Sequence[str] | None) -> None:
        self.component, self.window = component, window
        self._stored, schema = component.stored_names, component.schema
        if component.fields is not None:
            fields = arguments.names([name for name in component.fields if name not in component.absent], schema)
        elif fields is None:
            fields = [name for name, field in schema.items() if field.is_fixed]
        self.fields = {name: schema[name] for name in fields if name in schema}
        if not self.fields:
            raise UsageError(
                f"There is nothing to read from {component.source.path}. Name its fields in `fields`: {list(schema)}."
            )
        self._steps = {key: window.steps(key) for key in (None, *window.offsets) if key is None or key in self.fields}
        self._blanks = {
            name: field.blank((1,)).flat[0]
            for name, field in self.fields.items()
            if not field.is_fixed and 0 not in field.shape
        }
        self.transforms = as_batch_transforms(component.transforms)

    @property
    def longest(self) -> int:
        if not self.component.source.lengths.any():
            raise UsageError(f"{self.component.source.path} gives no step to read. Check its filter or split.")
        return int(self.component.source.lengths.argmax())

    def read(self, samples: Array, episodes: Array, starts: Array, seed: int) -> Batch:
        source, pad, real = self.component.source, self.window.pad, episodes >= 0
        if has_filler := not real.all():
            episodes, starts = episodes[real], starts[real]
        last = source.lengths[episodes][:, None] - 1
        wanted = {key: starts[:, None] + offsets for key, offsets in self._steps.items()}
        steps = {key: np.minimum(np.maximum(value, 0), last) for key, value in wanted.items()}
        key_of = {name: name if name in steps else None for name in self.fields}
        request = {self._stored[n]: steps[key_of[n]] if field.per_step else None for n, field in self.fields.items()}
        stored, bytes_read = source.gather(episodes, request)
        values = {name: stored[self._stored[name]] for name in self.fields}
        masks = {key: steps[key] == wanted[key] for key in steps if pad or key}
        for name, field in self.fields.items():
            if pad == "zero" and field.per_step:
                values[name][~masks[key_of[name]]] = field.blank((1,))
        values |= {mask_of(key) if key else MASK: mask for key, mask in masks.items()}
        if has_filler:
            values = {name: self._with_filler(name, value, real) for name, value in values.items()}
        per_step = {name: name not in self.fields or self.fields[name].per_step for name in values}
        batch = Batch(values, samples, seed, per_step)
        batch.bytes_read, batch.blanks = bytes_read, self._blanks
        for transform in self.transforms:
            batch = transform.map(batch)
        return batch

    def _with_filler(self, name: str, value: Array, real: Array) -> Array:
        field = self.fields.get(name, Field(bool))  # the other keys are masks
        result = field.blank((len(real), *value.shape[1 : 1 + field.per_step]))
        result[real] = value
        return result
