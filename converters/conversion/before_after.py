"""What sampled episodes show of a transform: which sides it makes constant, and which vectors it leaves alone."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode, Transform
from pipeline.store.toolkit import EncodedImages, Field


class SeenValues:
    """The shapes that each field has had, and the rows of the `vectors`."""

    def __init__(self, vectors: Collection[str]) -> None:
        self.shapes: dict[str, set[tuple[int, ...] | None]] = defaultdict(set)  # None for a value that is no array
        self.rows: dict[str, set[tuple[Any, ...]]] = {name: set() for name in vectors}

    def add(self, episode: Episode) -> None:
        for name, values in episode.steps.items():
            self.shapes[name] |= _step_shapes(values)
            if name in self.rows and isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "iuf":
                self.rows[name].update(map(tuple, np.nan_to_num(values.astype(np.float32)).tolist()))
        for name, value in episode.metadata.items():
            self.shapes[name].add(_shape(value))

    def feeding(self, transform: Transform) -> Transform:
        """The transform, whose inputs are added here."""

        def observed(episode: Episode) -> Any:
            self.add(episode)
            return transform(episode)

        return observed


def narrowed(name: str, field: Field, before: SeenValues, after: SeenValues) -> Field:
    """As by `tokens[:16]`. One episode cannot tell that from `x[:-1]`, so the input's side must be seen to vary."""
    olds, news = _sides(before.shapes[name], field), _sides(after.shapes[name], field)
    if not olds or not news:
        return field
    sides = zip(field.shape, olds, news, strict=True)
    shape = tuple(min(new) if own is None and len(new) == 1 < len(old) else own for own, old, new in sides)
    return replace(field, shape=shape)


def is_left_alone(name: str, before: SeenValues, after: SeenValues) -> bool:
    """If not, the names of its dimensions may no longer be true."""
    return bool(after.rows[name]) and after.rows[name] <= before.rows[name]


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
