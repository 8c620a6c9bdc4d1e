"""Joins consecutive image transforms, so that no batch is made between them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.base.dtypes import ValueType
from pipeline.base.types import Array
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.stage import Stage
from pipeline.ops.frames.transform import FrameTransform, run
from pipeline.ops.normalize import Normalize
from pipeline.ops.padding import Blanks, blank_steps
from pipeline.ops.transform import BatchTransform


class FramePass(BatchTransform):
    """Several image transforms as one. It makes all their draws, even if it is for only some of their `fields`."""

    def __init__(self, transforms: Sequence[FrameTransform], fields: Iterable[str] | None = None) -> None:
        super().__init__(fields or dict.fromkeys(name for transform in transforms for name in transform.fields))
        self.transforms = transforms

    def only(self, fields: Iterable[str]) -> "FramePass":
        return FramePass(self.transforms, fields)

    def _check_fields(self, element: Mapping[str, Any], names: Sequence[str]) -> None:
        for transform in self.transforms:
            transform._check_fields(element, [name for name in transform.fields if name in names])

    def apply(self, batch: dict[str, Any]) -> None:
        run(self.transforms, batch, [name for name in self.fields if name in batch])  # a goal may have been dropped


def grouped(transforms: Sequence[BatchTransform]) -> list[BatchTransform]:
    """The same work, with each run of image transforms, and the `Normalize` of their fields, as a `FramePass`."""
    result: list[BatchTransform] = []
    rest = list(transforms)
    while rest:
        result += _take_pass(rest) if isinstance(rest[0], FrameTransform) else [rest.pop(0)]
    return result


def _take_pass(rest: list[BatchTransform]) -> list[BatchTransform]:
    """Takes a run from the front of `rest`. A `Normalize` of other fields does not end it, but is put after it."""
    members: list[FrameTransform] = []
    put_off: list[BatchTransform] = []
    while rest and not any(set(later.fields) & set(rest[0].fields) for later in put_off):
        transform = rest[0]
        if isinstance(transform, FrameTransform):
            members.append(transform)
        elif type(transform) is Normalize:
            images = {name for member in members for name in member.fields}
            inside = [name for name in transform.fields if name in images and transform.is_per_channel(name)]
            outside = [name for name in transform.fields if name not in inside]
            members += [_NormalizeFrames(transform.only(inside))] if inside else []
            put_off += [transform.only(outside)] if outside else []
        else:
            break
        del rest[0]
    return [FramePass(members), *put_off]


class _NormalizeFrames(FrameTransform):
    is_random = needs_channels_last = False

    def __init__(self, normalize: Normalize) -> None:
        super().__init__(normalize.fields)
        self._normalize = normalize
        self._tables: dict[tuple[str, ValueType], Array | None] = {}

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        name, kind = given.name, ValueType(given.dtype, given.size if given.is_bare else given.shape)
        if (name, kind) not in self._tables:
            self._normalize.scaled(name, kind.empty((0,)), 1)  # refuses what it cannot scale
            self._tables[name, kind] = self._normalize.as_scaling_table(name, kind)
        return _Scale(given, self._normalize, self._tables[name, kind])

    def stage_in(self, batch: dict[str, Any], given: Frames, keys: Array) -> Stage:
        stage = self.stage_for(given, keys)
        blanks = blank_steps(batch, given.name, given.leading) if self._normalize.keeps_padding else None
        return stage if blanks is None else _KeepBlanks(stage, blanks)


class _KeepBlanks(Stage):
    needs_clip = True

    def __init__(self, stage: Stage, blanks: Blanks) -> None:
        super().__init__(stage.given, stage.result)
        where = np.ravel(blanks.where).repeat(math.prod(self.given.leading[np.ndim(blanks.where) :]))
        self._stage, self._is_certain = stage, blanks.is_certain
        self._places = self.given.by_row(np.flatnonzero(where).tolist())

    def write(self, row: int, frames: Array, out: Array) -> None:
        self._stage.write(row, frames, out)
        for place in self._places.get(row, ()):
            if self._is_certain or not frames[place].any():
                out[place] = 0


class _Scale(Stage):
    def __init__(self, given: Frames, normalize: Normalize, table: Array | None) -> None:
        super().__init__(given, given._replace(dtype=normalize.dtype))
        self._normalize, self._table = normalize, table

    def write(self, row: int, frames: Array, out: Array) -> None:
        if self._table is None or self._loops.scale is None:
            values = frames[..., 0] if self.given.is_bare else frames
            out[...] = self._normalize.scaled(self.given.name, values, 1).reshape(out.shape)
        elif out.dtype == np.float32:
            self._loops.scale(self._table, self._contiguous(frames), out)
        else:
            wide = self._spare("float32", self.given._replace(dtype=np.dtype(np.float32)), len(frames))
            self._loops.scale(self._table, self._contiguous(frames), wide)
            out[...] = wide
