"""Feeds a source's fields to accumulators, a few megabytes at a time."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import DataWarning, UsageError, some
from pipeline.base.types import Array
from pipeline.sampling.permutation import permute
from pipeline.statistics.accumulator import Accumulator
from pipeline.statistics.results import Statistics
from pipeline.store.format.fields import Field, is_float

if TYPE_CHECKING:
    from pipeline.sources.source import EpisodeSource

_CHUNK_VALUES = 1 << 20
_LARGEST_VECTOR = 1 << 14  # the percentile buffers take at least 32 KiB per dimension


def statistics(source: "EpisodeSource", fields: str | Iterable[str] | None, frames: int, seed: int) -> Statistics:
    known = source.fields
    frames, seed = arguments.integer("frames", frames, 1), arguments.integer("seed", seed)
    if fields is None:
        fields = [name for name, field in known.items() if _is_vector(field)]
        if large := [
            n for n, f in known.items() if n not in fields and f.is_fixed and is_float(f.dtype) and not f.is_image
        ]:
            message = f"Leaving out {some(large)}: too large for statistics by dimension. Name them to sample them."
            warnings.warn(message, DataWarning, stacklevel=3)
    chosen = {name: known[name] for name in arguments.names(fields, known)}
    shapes = {name: _shape(name, field) for name, field in chosen.items()}
    sums = {name: Accumulator(math.prod(shape)) for name, shape in shapes.items()}
    vectors = [name for name, field in chosen.items() if _is_vector(field)]
    for per_step in (True, False):
        names = [name for name in vectors if chosen[name].per_step == per_step]
        size = max(1, _CHUNK_VALUES // max(1, sum(math.prod(shapes[name]) for name in names)))
        for episodes, steps in _everything(source.lengths, per_step, size) if names else ():
            for name, values in source.gather(episodes, dict.fromkeys(names, steps))[0].items():
                sums[name].add(values.reshape(len(episodes) if steps is None else steps.size, math.prod(shapes[name])))
    for name in chosen.keys() - vectors:
        for frame in _sampled_frames(source, name, frames, seed):
            sums[name].add(frame.reshape(-1, math.prod(shapes[name])))

    result = Statistics({name: sums[name].result(shapes[name], field.dtype_name) for name, field in chosen.items()})
    for name, stats in result.items():
        if (nans := stats.nan_count.sum()) + (infs := stats.inf_count.sum()):
            message = f"{name!r} holds {nans:,} NaN and {infs:,} infinite values; its statistics leave them out."
            warnings.warn(message, DataWarning, stacklevel=3)
    return result


def _is_vector(field: Field) -> bool:
    small = math.prod(field.known_shape) <= _LARGEST_VECTOR
    return field.is_fixed and not field.is_image and field.dtype.kind != "c" and small


def _shape(name: str, field: Field) -> tuple[int, ...]:
    if _is_vector(field):
        return field.known_shape
    # An array too large for statistics by dimension, such as a depth map, is taken as an image.
    if field.is_image or (field.is_fixed and field.dtype.kind != "c"):
        channels = field.known_shape[-1]
        return (channels,) if len(field.shape) > 2 and channels <= _LARGEST_VECTOR else ()
    raise UsageError(f"{name!r} is {field.type_name}. Statistics need real numbers of a fixed shape, or images.")


def _everything(lengths: Array, per_step: bool, size: int) -> Iterator[tuple[Array, Array | None]]:
    """Covers all steps once. Episodes of one length are read together, so that short ones cost little each."""
    if not per_step:
        yield from ((np.arange(at, min(at + size, len(lengths))), None) for at in range(0, len(lengths), size))
        return
    order = lengths.argsort(kind="stable")
    for alike in np.split(order, np.diff(lengths[order]).nonzero()[0] + 1) if len(order) else ():
        length = int(lengths[alike[0]])
        at_once = max(1, size // max(length, 1))
        for at in range(0, len(alike), at_once):
            episodes = alike[at : at + at_once]
            for start in range(0, length, size):
                yield episodes, np.tile(np.arange(start, min(start + size, length)), (len(episodes), 1))


def _sampled_frames(source: "EpisodeSource", name: str, frames: int, seed: int) -> Iterator[Array]:
    per_step = source.fields[name].per_step
    counts = source.lengths if per_step else np.ones(len(source), np.int64)
    total, ends = int(counts.sum()), counts.cumsum()
    places = np.arange(min(frames, total))
    for place in np.sort(permute(hashing.make_key(seed, "statistics"), places * 0, places, total)):
        episode = int(ends.searchsorted(place, side="right"))
        step = int(place - ends[episode] + counts[episode])
        yield (
            source.read(episode, step, step + 1, name)[name][0] if per_step else source.read(episode, 0, 0, name)[name]
        )
