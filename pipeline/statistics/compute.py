"""Feeds a source's fields to accumulators, a few megabytes at a time."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np

from pipeline.base import arguments, axes, hashing
from pipeline.base.dtypes import ValueType, frame_axes, is_float
from pipeline.base.errors import DataWarning, UsageError, some
from pipeline.base.types import Array
from pipeline.sampling.permutation import permute
from pipeline.statistics.accumulator import Accumulator
from pipeline.statistics.results import FieldStats, Statistics
from pipeline.store.format.fields import Field

T = TypeVar("T")

CHUNK_VALUES = 1 << 20
_NAMED = 3
LARGEST_VECTOR = 1 << 14  # the percentile buffers take at least 32 KiB per dimension
_CALLER = 4  # the stack level of whoever called `source.stats`, seen from a helper of `statistics`


class Episodes(Protocol):
    """The part of a source that statistics need."""

    @property
    def fields(self) -> Mapping[str, Field]: ...

    @property
    def lengths(self) -> Array: ...

    def gather(self, episodes: Array, steps: Mapping[str, Array | None]) -> tuple[dict[str, Array], int]: ...


def statistics(
    source: Episodes,
    padded: Callable[[str], Array],
    name_of: Callable[[int], str],
    fields: str | Iterable[str] | None,
    frames: int,
    seed: int,
) -> Statistics:
    """`padded` gives, for a field, how many of each episode's last steps do not count."""
    known = source.fields
    frames, seed = arguments.integer("frames", frames, 1), arguments.integer("seed", seed)
    names = _default_fields(known) if fields is None else arguments.names(fields, known)
    shapes = {name: _shape(name, known[name]) for name in names}
    sums = {name: Accumulator(math.prod(shape)) for name, shape in shapes.items()}
    vectors = [name for name in names if is_vector(known[name])]
    spoilt: dict[str, set[int]] = {name: set() for name in names}  # the episodes with values that are not finite
    for per_step in (True, False):
        own = {name: sums[name] for name in vectors if known[name].per_step == per_step}
        _add_all_values(source, own, per_step, {name: counts for name in own if (counts := padded(name)).any()}, spoilt)
    for name in shapes.keys() - vectors:
        for episode, frame in _sampled_frames(source, name, padded(name), frames, seed):
            sums[name].add(pixels_of(frame, shapes[name], has_channels_first(known[name])))
            spoilt[name].update(not_finite(np.array([episode]), frame[None]))
    found = {name: sums[name].result(shapes[name], known[name].dtype_name) for name in names}
    result = Statistics({n: replace(own, channels_first=has_channels_first(known[n])) for n, own in found.items()})
    report_values_left_out(result, {name: listed(sorted(own), name_of) for name, own in spoilt.items()})
    return result


def _default_fields(known: Mapping[str, Field]) -> tuple[str, ...]:
    vectors = tuple(name for name, field in known.items() if is_vector(field))
    usable = {name: field for name, field in known.items() if field.is_fixed or varying_channels(field) is not None}
    floats = [name for name, field in usable.items() if is_float(field.dtype) and not field.is_image]
    if large := [name for name in floats if name not in vectors]:
        message = f"Leaving out {some(large)}: too large for statistics by dimension. Name them to sample them."
        warnings.warn(message, DataWarning, stacklevel=_CALLER)
    return vectors


def not_finite(episodes: Array, values: Array) -> list[int]:
    """Those of the episodes, one for each row of the values, that have such a value."""
    if not is_float(values.dtype) or (is_finite := np.isfinite(values)).all():
        return []
    return list(episodes[~is_finite.reshape(len(values), -1).all(axis=1)].tolist())


def listed(episodes: Sequence[T], name_of: Callable[[T], str]) -> str:
    """Only the first few are named, since that reads the origins."""
    more = f" and {len(episodes) - _NAMED:,} more" if len(episodes) > _NAMED else ""
    return "; ".join(map(name_of, episodes[:_NAMED])) + more


def report_values_left_out(result: Mapping[str, FieldStats], places: Mapping[str, str]) -> None:
    for name, stats in result.items():
        nans, infs = stats.nan_count.sum(), stats.inf_count.sum()
        if nans or infs:
            message = f"{name!r} holds {nans:,} NaN and {infs:,} infinite values; its statistics leave them out."
            warnings.warn(f"{message} They are in {places[name]}.", DataWarning, stacklevel=_CALLER)


def is_vector(field: Field) -> bool:
    small = math.prod(field.known_shape) <= LARGEST_VECTOR
    return field.is_fixed and not field.is_image and field.dtype.kind != "c" and small


def channel_shape(image: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of an image's statistics: an entry per channel or, if it has no channels, one in all."""
    return image[-1:] if len(image) > 2 and image[-1] <= LARGEST_VECTOR else ()


def varying_channels(field: ValueType) -> tuple[int, ...] | None:
    """The other axes of frames, such as latents, whose height or width varies. None for any other field."""
    if field.is_fixed or field.dtype.kind == "c" or (sides := frame_axes(field)) is None:
        return None
    rest = tuple(side or 0 for axis, side in enumerate(field.shape) if axis not in sides)
    is_frame = rest or field.shape == (None, None)  # ?x4 is a list of boxes
    return rest if is_frame and 0 < math.prod(rest) <= LARGEST_VECTOR else None


def has_channels_first(field: ValueType) -> bool:
    return bool(varying_channels(field)) and frame_axes(field) != (0, 1)


def pixels_of(frame: Array, channels: tuple[int, ...], are_first: bool) -> Array:
    """A row for each."""
    return frame.reshape(math.prod(channels), -1).T if are_first else frame.reshape(-1, math.prod(channels))


def _shape(name: str, field: Field) -> tuple[int, ...]:
    if is_vector(field):
        return field.known_shape
    if (channels := varying_channels(field)) is not None:
        return channels
    # An array too large for statistics by dimension, such as a depth map, is taken as an image.
    if field.is_image or (field.is_fixed and field.dtype.kind != "c"):
        if not field.is_image and len(field.shape) > 2 and axes.looks_channels_first(field.shape[-3:]):
            raise UsageError(
                f"Statistics of images are per channel, but {name!r} is {field.type_name}, with the channels first. "
                f"Give a Loader transforms=[ChannelsLast({name!r})], and use loader.stats."
            )
        return channel_shape(field.known_shape)
    raise UsageError(f"{name!r} is {field.type_name}. Statistics need real numbers of a fixed shape, or frames.")


def _add_all_values(
    source: Episodes,
    sums: Mapping[str, Accumulator],
    per_step: bool,
    padded: Mapping[str, Array],
    spoilt: Mapping[str, set[int]],
) -> None:
    if not sums:
        return
    known = source.fields
    dimensions = {name: math.prod(known[name].known_shape) for name in sums}
    at_once = max(1, CHUNK_VALUES // max(1, sum(dimensions.values())))
    for episodes, steps in covering(source.lengths, per_step, at_once):
        values, _ = source.gather(episodes, dict.fromkeys(sums, steps))
        count = len(episodes) if steps is None else steps.size
        for name, accumulator in sums.items():
            rows = values[name].reshape(count, dimensions[name])
            if name in padded:
                rows = rows[(steps < (source.lengths[episodes] - padded[name][episodes])[:, None]).ravel()]
            accumulator.add(rows)
            spoilt[name].update(not_finite(episodes, values[name]))


def covering(lengths: Array, per_step: bool, size: int) -> Iterator[tuple[Array, Array | None]]:
    """Covers all steps once. Episodes of one length are read together, so that short ones cost little each."""
    if not per_step:
        yield from ((np.arange(at, min(at + size, len(lengths))), None) for at in range(0, len(lengths), size))
        return
    order = lengths.argsort(kind="stable")
    changes = np.diff(lengths[order]).nonzero()[0] + 1
    for alike in filter(len, np.split(order, changes)):
        length = int(lengths[alike[0]])
        at_once = max(1, size // max(length, 1))
        for at in range(0, len(alike), at_once):
            episodes = alike[at : at + at_once]
            for start in range(0, length, size):
                yield episodes, np.tile(np.arange(start, min(start + size, length)), (len(episodes), 1))


def _sampled_frames(source: Episodes, name: str, padded: Array, frames: int, seed: int) -> Iterator[tuple[int, Array]]:
    per_step = source.fields[name].per_step
    counts = source.lengths - padded if per_step else np.ones_like(source.lengths)
    total, ends = int(counts.sum()), counts.cumsum()
    places = np.arange(min(frames, total))
    chosen = permute(hashing.make_key(seed, "statistics"), np.zeros_like(places), places, total)
    for place in np.sort(chosen):
        episode = ends.searchsorted([place], side="right")
        step = (place - ends[episode] + counts[episode])[:, None]
        values, _ = source.gather(episode, {name: step if per_step else None})
        yield int(episode[0]), values[name][0, 0] if per_step else values[name][0]
