"""Statistics of what comes out of a loader's transforms."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from pipeline.base import hashing
from pipeline.base.dtypes import ValueType
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.explanation import name_episode
from pipeline.chain.plan import Rows
from pipeline.chain.steps import Chain
from pipeline.chain.without_images import large_fields, without_reading
from pipeline.ops.batch import Batch
from pipeline.ops.real_values import Values, values_of
from pipeline.ops.stand_ins import FieldNeeded
from pipeline.sources.mixture import components_of
from pipeline.sources.source import EpisodeSource
from pipeline.statistics.accumulator import Accumulator
from pipeline.statistics.compute import (
    LARGEST_VECTOR,
    channel_shape,
    has_channels_first,
    listed,
    not_finite,
    pixels_of,
    report_values_left_out,
    varying_channels,
)
from pipeline.statistics.results import FieldStats, Statistics

T = TypeVar("T")

# The same on every host, so that they all round alike.
_ROWS_AT_ONCE, _ROWS_WITH_IMAGES = 1024, 16
_FRAME_KEY = hashing.make_key("statistics", "frame")


def measure(chain: Chain, names: Sequence[str], samples: int, frames: int) -> Statistics:
    if chain.shard.start_sample >= chain.end:
        raise UsageError("The loader has no samples: its start_sample is past its last epoch.")
    try:
        images = _reading_little(chain, names, 1, lambda batches: _images_among(names, next(batches)))
        sums: dict[str, _Sum] = {}
        # Apart, since images are needed of far fewer samples.
        for keys, count in ((images, min(samples, frames)), ([n for n in names if n not in images], samples)):
            if keys:
                sums |= _reading_little(chain, keys, count, functools.partial(_summed, chain, keys))
    finally:
        chain.close_files()
    result = Statistics({name: sums[name].result() for name in names})
    report_values_left_out(
        result, {name: listed(list(own.spoilt), lambda found: name_episode(*found)) for name, own in sums.items()}
    )
    return result


def _reading_little(chain: Chain, names: Sequence[str], samples: int, use: Callable[[Iterator[Batch]], T]) -> T:
    """Hands `use` the first samples without images, and starts again with each that turns out to be needed."""
    large = large_fields(chain)
    unread = large.difference(names)
    while unread:
        try:
            return use(_batches(without_reading(chain, unread), samples, unread != large))
        except FieldNeeded as needed:
            unread.remove(needed.field)
        except Exception:  # a transform may not take a stand-in at all; a true error comes again below
            break
    return use(_batches(chain, samples, bool(large)))


def _batches(chain: Chain, samples: int, has_images: bool) -> Iterator[Batch]:
    """Of all hosts' rows."""
    at_once = _ROWS_WITH_IMAGES if has_images else _ROWS_AT_ONCE
    start = chain.shard.start_sample
    stop = min(start + samples, chain.end)
    size = chain.batch_size if chain.read.is_stream else at_once
    for first in range(start, stop, size):
        rows = range(min(size, stop - first))
        for low in rows[::at_once]:
            yield chain.batch_of(Rows(first, size, rows[low : low + at_once], start))


def _images_among(names: Sequence[str], batch: Batch) -> list[str]:
    return [name for name in names if _is_image(values_of(batch, name))]


def _is_image(found: Values) -> bool:
    """Arrays too large for statistics by dimension count too."""
    if found.values.dtype == object:
        return True
    shape = found.values.shape[2:]
    return (len(shape) == 3 and shape[2] <= 4 < min(shape[:2])) or math.prod(shape) > LARGEST_VECTOR


def _summed(chain: Chain, names: Sequence[str], batches: Iterator[Batch]) -> dict[str, "_Sum"]:
    sums: dict[str, _Sum] = {}
    for batch in batches:
        for name in names:
            found = values_of(batch, name)
            if name not in sums:
                sums[name] = _SumOfFrames(chain, name, found) if found.values.dtype == object else _Sum(found)
            if len(places := sums[name].add(found, batch)):
                sums[name].spoilt |= dict.fromkeys(_episodes_at(chain, batch, name, found, places))
    return sums


def _episodes_at(
    chain: Chain, batch: Batch, name: str, found: Values, places: Array
) -> list[tuple[EpisodeSource, int]]:
    """Those that a key's values at these flat (row, step) places come from."""
    plan = chain.slice.planner.plan_samples(batch.samples, chain.batch_size)
    rows, steps = np.divmod(places, found.real.shape[1])
    if plan.stream is None:
        episodes = (plan.goals[link.goal].episode if (link := batch.spec.goals.get(name)) else plan.episode)[rows]
    elif (by_step := plan.stream.episodes).shape == found.real.shape:
        episodes = by_step[rows, steps]
    else:  # a transform has changed the steps, so it may be any of the row's
        rows, episodes = np.unique(rows).repeat(by_step.shape[1]), by_step[np.unique(rows)].ravel()
    pairs = dict.fromkeys(zip(plan.source[rows].tolist(), episodes.tolist(), strict=True))
    return [(chain.read.outliner.component_of(source).source, episode) for source, episode in pairs if episode >= 0]


class _Sum:
    """Of one key. An image counts by channel, and with one random frame of each sample."""

    def __init__(self, first: Values) -> None:
        self._is_image, self._dtype = _is_image(first), first.values.dtype
        step_shape = first.values.shape[2:]
        self._shape = channel_shape(step_shape) if self._is_image else step_shape
        self._accumulator = Accumulator(math.prod(self._shape))
        self.spoilt: dict[tuple[EpisodeSource, int], None] = {}  # the episodes with values that are not finite

    def add(self, found: Values, batch: Batch) -> Array:
        """Returns the flat (row, step) places of values that are not finite."""
        values, real, dimensions = found
        real = _one_of_each_row(real, batch) if self._is_image else real
        chosen, size = values[real], math.prod(self._shape)
        if dimensions is not None:
            own = np.expand_dims(dimensions[real.nonzero()[0]], tuple(range(1, chosen.ndim - 1)))
            dimensions = np.broadcast_to(own, chosen.shape).reshape(-1, size)
        if chosen.size:
            self._accumulator.add(chosen.reshape(-1, size), dimensions)
        return np.array(not_finite(np.flatnonzero(real), chosen), np.int64)

    def result(self) -> FieldStats:
        return self._accumulator.result(self._shape, self._dtype.name)


class _SumOfFrames(_Sum):
    """Of a key whose size varies."""

    def __init__(self, chain: Chain, name: str, first: Values) -> None:
        frames = [np.asarray(own) for own in first.values.flat]
        frames = [own for own in frames if own.size] or frames
        stored = (part.schema.get(name) for part in components_of(chain.source))
        kind: ValueType | None = next((own for own in stored if own and own.fits(frames[0].shape)), None)
        if kind is None or kind.is_fixed:  # a transform has made it, and only the values show what varies
            sides = [set(own) for own in zip(*(frame.shape for frame in frames), strict=False)]
            is_first = len(sides) > 2 and len(sides[0]) == 1 < len(sides[-1])
            shape = (*frames[0].shape[:-2], None, None) if is_first else (None, None, *frames[0].shape[2:])
            kind = ValueType(frames[0].dtype, shape if frames[0].ndim > 1 else (None,))
        if (channels := varying_channels(kind)) is None:
            raise UsageError(f"Statistics need real numbers of one shape, or frames, but {name!r} is {kind.type_name}.")
        self._name, self._kind, self._shape, self._dtype = name, kind, channels, frames[0].dtype
        self._accumulator, self.spoilt = Accumulator(math.prod(channels)), {}

    def add(self, found: Values, batch: Batch) -> Array:
        real, spoilt = _one_of_each_row(found.real, batch), []
        for place, frame in zip(np.flatnonzero(real), found.values[real], strict=True):
            if frame.size and not self._kind.fits(frame.shape):
                raise UsageError(f"{self._name!r} has frames of {self._kind.type_name}, and one of {frame.shape}.")
            self._accumulator.add(pixels_of(frame, self._shape, has_channels_first(self._kind)))
            spoilt += not_finite(np.array([place]), frame[None])
        return np.array(spoilt, np.int64)

    def result(self) -> FieldStats:
        return replace(super().result(), channels_first=has_channels_first(self._kind))


def _one_of_each_row(real: Array, batch: Batch) -> Array:
    picks = hashing.below(_FRAME_KEY, batch.samples, real.sum(axis=1).clip(1))
    return np.asarray(real & (real.cumsum(axis=1) == picks[:, None] + 1))
