"""Finds the sides that vary in the input and that a transform makes constant, as by `tokens[:16]`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode, Transform
from pipeline.store.toolkit import EncodedImages, Field

_Shapes = dict[str, set[tuple[int, ...] | None]]  # None for a value that is no array


class Trimming:
    """Hears of sampled episodes before and after the transform."""

    def __init__(self) -> None:
        self.before: _Shapes = defaultdict(set)
        self.after: _Shapes = defaultdict(set)

    def observed(self, transform: Transform) -> Transform:
        def observe(episode: Episode) -> Any:
            add_shapes(self.before, episode)
            return transform(episode)

        return observe

    def narrowed(self, name: str, field: Field) -> Field:
        """One episode cannot tell `x[:3]` from `x[:-1]`, so the input's side must have been seen to vary."""
        before, after = _sides(self.before[name], field), _sides(self.after[name], field)
        if not before or not after:
            return field
        shape = [
            min(new) if side is None and len(new) == 1 < len(old) else side
            for side, old, new in zip(field.shape, before, after, strict=True)
        ]
        return replace(field, shape=tuple(shape))


def add_shapes(shapes: _Shapes, *episodes: Episode) -> None:
    for episode in episodes:
        for name, values in episode.steps.items():
            shapes[name] |= _step_shapes(values)
        for name, value in episode.metadata.items():
            shapes[name].add(_shape(value))


def _step_shapes(values: Any) -> set[tuple[int, ...] | None]:
    if isinstance(values, EncodedImages):
        return {(header.height, header.width, values.channels) for header in values.headers}
    if isinstance(values, np.ndarray) and not values.dtype.hasobject:
        return {values.shape[1:]}
    return set(map(_shape, values)) if isinstance(values, list | np.ndarray) else {None}


def _shape(value: Any) -> tuple[int, ...] | None:
    return value.shape if isinstance(value, np.ndarray) else None


def _sides(shapes: set[tuple[int, ...] | None], field: Field) -> list[set[int]]:
    """The sizes that each axis has had."""
    if any(shape is None or len(shape) != len(field.shape) for shape in shapes):
        return []
    return [set(sizes) for sizes in zip(*filter(None, shapes), strict=True)]
