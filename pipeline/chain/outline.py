"""All of a batch that needs no data: its masks, and the reads that will fill its other keys."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base import buffers
from pipeline.base.types import Array
from pipeline.chain.plan import Plan
from pipeline.ops.batch import Batch
from pipeline.ops.nesting import KeyPath
from pipeline.ops.spec import GoalLink, KeySpec
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field
from pipeline.store.read.cost import Cost, total
from pipeline.store.read.fetcher import Fetcher
from pipeline.store.read.frame_cache import CachedField
from pipeline.store.read.read import AnyRead

Outputs = dict[str, Any]  # by key: an array, or a `FrameSink` that transforms frames as they come


class Key(NamedTuple):
    """One of a batch's arrays of data."""

    like: Array  # of no rows
    blank: Array  # what a row without data holds
    field: Field | None  # None if only transforms make it
    scales: bool = False  # whether the executor can normalize it as it reads
    takes_sink: bool = False  # whether its frames can be handed over one by one
    is_decoded_early: bool = False  # whether a source's own transforms, or a cache, take its image files first
    is_allocated_by_fill: bool = False

    @classmethod
    def of(cls, field: Field, leading: tuple[int, ...], **more: bool) -> "Key":
        """`leading` has the number of steps in a row, if it has a time axis."""
        blank = np.zeros((), field.dtype) if field.is_fixed else field.blank((1,))
        is_frame = len(field.shape) == 3 or (len(field.shape) == 2 and field.is_fixed)
        more.setdefault("takes_sink", is_frame and field.is_numeric and 0 not in field.shape)
        return cls(field.empty((0, *leading)), blank, field, **more)

    def through(self, cached: CachedField) -> "Key":
        """As a frame cache gives it."""
        assert self.field
        result, leading = cached.recipe.result, self.like.shape[1 : self.like.ndim - 3 * self.field.is_fixed]
        key = Key.of(Field(result.dtype, result.shape, self.field.per_step), leading, is_decoded_early=True)
        return key._replace(takes_sink=self.takes_sink, is_allocated_by_fill=self.is_allocated_by_fill)

    def empty(self, rows: int) -> Array:
        values = buffers.empty((rows, *self.like.shape[1:]), self.like.dtype)
        if values.dtype == object:
            values[...] = self.blank
        return values


def spec_through(spec: KeySpec, cached: CachedField | None) -> KeySpec:
    """That of a key which may come from a frame cache."""
    if not cached or not cached.recipe.identity:
        return spec
    return spec._replace(channels_first=cached.recipe.channels_first, from_files=False)


class Fill:
    """Reads that put some rows of some keys in place. `stored` has each key's name in the dataset.

    With `shape`, the reads take the per-step keys, or only those in `shaped`, as so many (rows, steps).
    """

    is_nested = False

    def __init__(
        self,
        reads: Sequence[AnyRead],
        stored: Mapping[str, str],
        shape: tuple[int, int] | None = None,
        shaped: Mapping[str, str] | None = None,
    ) -> None:
        self.reads, self._stored, self._shape = reads, stored, shape
        self._shaped = stored if shaped is None else shaped

    def run_first(self, batch: Batch, fetcher: Fetcher) -> None:
        """If it `is_nested`, makes its own batch and sets its rows' masks, by which image transforms will go."""

    def run(self, keys: Mapping[str, Key], outputs: Outputs, fetcher: Fetcher) -> Cost:
        out = {stored: outputs[name] for name, stored in self._stored.items()}
        for name, stored in self._shaped.items() if self._shape else ():
            field = keys[name].field
            if self._shape and field and field.per_step and isinstance(out[stored], np.ndarray):
                out[stored] = out[stored].reshape(self._shape + field.empty((0,)).shape[1:])
        return total([fetcher.run(read, out) for read in self.reads])


class Outline(NamedTuple):
    """`batch` has None for each key of data. `blank_rows` has, by such a key, the rows that no fill will touch."""

    batch: Batch
    fills: Sequence[Fill]
    blank_rows: Mapping[str, Array]


class Outliner(abc.ABC):
    """Turns plans into outlines: of windows, of a stream or of a mixture. It never changes, so threads may share it."""

    keys: Mapping[str, Key]
    goals: Mapping[str, GoalLink] = {}
    paths: Mapping[str, KeyPath] = {}  # of the keys that a finished batch has in nested dicts
    component: Component

    def component_of(self, source: int) -> Component:
        """That of a plan's rows with this `source`."""
        return self.component

    @abc.abstractmethod
    def outline(self, plan: Plan, scalings: Mapping[str, Array]) -> Outline:
        """`scalings` has the table of each key that the executor is to normalize."""

    @abc.abstractmethod
    def sample_plan(self, rows: int, finite: bool) -> Plan:
        """A plan of no rows, or of one from the longest episode, to try transforms on."""

    @abc.abstractmethod
    def check_fit(self, plan: Plan) -> None:
        """A plan that was made for another window or source, or by hand, may name anything."""
