"""`size_buckets`: sorts episodes by the size of their frames into loaders, which then alternate."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from pipeline.base import arguments
from pipeline.base.dtypes import frame_axes
from pipeline.base.errors import DataWarning, UsageError, some
from pipeline.base.types import Array
from pipeline.loading.alternate import Alternate
from pipeline.loading.loader import Loader
from pipeline.ops.resize import Resize
from pipeline.ops.user.wrapping import as_batch_transforms
from pipeline.sampling.starts import SelectedStarts, Starts
from pipeline.sampling.streams import STREAM
from pipeline.sampling.window import Window, as_window
from pipeline.sources.exclusion import Ids, excluding
from pipeline.sources.mixture import Component, components_of
from pipeline.sources.source import EpisodeSource


@dataclass(frozen=True, init=False)
class SizeBucket:
    """One shape of batch, for `size_buckets`.

        pipeline.SizeBucket(16, (256, 448), 8)

    Args:
        window: The number of steps in a row, or a `Window`.
        size: The frames' (height, width), or one number for a square.
        global_batch_size: The rows of all hosts together.
    """

    window: Window
    size: tuple[int, int]
    global_batch_size: int

    def __init__(self, window: int | Window, size: int | tuple[int, int], global_batch_size: int) -> None:
        vars(self).update(
            window=as_window(window),
            size=arguments.frame_size("size", size),
            global_batch_size=arguments.batch_size("global_batch_size", global_batch_size),
        )


def size_buckets(
    source: EpisodeSource, field: str, buckets: Mapping[str, SizeBucket], **loader_options: Any
) -> Alternate:
    """An `Alternate` of a loader for each bucket that gets episodes. Each episode comes as often as from one loader.

        shapes = {"wide": pipeline.SizeBucket(16, (256, 448), 8), "photo": pipeline.SizeBucket(1, 256, 128)}
        batches = iter(pipeline.size_buckets(source, "video", shapes, seed=1))

    An episode goes to the bucket nearest in aspect ratio among those whose window it fills, and is resized and cropped.
    A field that is no image, such as latents, is never resized: a bucket takes the episodes of exactly its size.

    Args:
        source: The episodes.
        field: The name of the field whose size decides.
        buckets: A `SizeBucket` by name.
        loader_options: Any other arguments of `Loader`. The `transforms` follow the resizing.
    """
    _check(source, buckets, loader_options)
    names, sampling = sorted(buckets), loader_options.get("sampling", "episode")
    sizes, is_image = source.frame_sizes(field), source.fields[field].is_image
    rates = [_rates(source, buckets[name].window) for name in names]
    starts = [_starts(source, buckets[name].window, own, sampling) for name, own in zip(names, rates, strict=True)]
    chosen = _chosen(source, sizes, is_image, [buckets[name] for name in names], rates, starts)
    _report_left_out(source, field, sizes, chosen)
    options = dict(loader_options)
    transforms, fields = as_batch_transforms(options.pop("transforms", ())), options.pop("fields", None)
    if fields is None:
        fields = [name for name, own in source.fields.items() if own.is_fixed]
    fields = list(dict.fromkeys([field, *arguments.names(fields)]))
    excluded = _excluded(source, options.pop("exclude", None), chosen, names)
    loaders, batches = {}, {}
    for number in np.unique(chosen[chosen >= 0]).tolist():
        bucket, episodes = buckets[name := names[number]], source.select(chosen == number)
        resizing = [Resize(field, bucket.size, fit="crop")] if is_image else []
        loaders[name] = loader = Loader(
            episodes if is_image else _of_size(episodes, field, bucket.size),
            bucket.window,
            bucket.global_batch_size,
            fields=fields,
            exclude=source.ids[excluded & (chosen == number)],
            transforms=[*resizing, *transforms],
            **options,
        )
        assert loader.epoch_size
        weight = _mean_weight(episodes, starts[number][chosen == number], sampling)
        batches[name] = loader.epoch_size * Fraction(weight) / bucket.global_batch_size
    # As integers, so that doubling all batch sizes keeps exactly the same turns.
    scale = math.lcm(*(own.denominator for own in batches.values()))
    weights = {name: int(own * scale) for name, own in batches.items()}
    return Alternate(loaders, weights if options.get("num_epochs") is None else None, options.get("seed", 0))


def _check(source: object, buckets: Mapping[str, SizeBucket], options: Mapping[str, Any]) -> None:
    if not isinstance(source, EpisodeSource):
        raise UsageError(f"size_buckets takes an EpisodeSource, not {source!r}. Combine several with concat.")
    if not arguments.mapping("buckets", buckets):
        raise UsageError("size_buckets needs at least one SizeBucket.")
    for name, bucket in buckets.items():
        if not isinstance(name, str) or not isinstance(bucket, SizeBucket):
            raise UsageError(f"buckets maps names to SizeBuckets, but has {name!r}: {bucket!r}.")
    if own := options.keys() & {"window", "global_batch_size"}:
        raise UsageError(f"Each SizeBucket has its own {min(own)}, so leave it out of size_buckets.")


def _excluded(source: EpisodeSource, exclude: Ids | None, chosen: Array, names: Sequence[str]) -> Array:
    """A bucket cannot be dropped for it, since that would change every other row and the state."""
    marked = components_of(excluding(source, exclude))[0].source.excluded
    if marked is None:
        return np.zeros(len(source), bool)
    if emptied := [names[number] for number in np.setdiff1d(chosen[chosen >= 0], chosen[~marked])]:
        raise UsageError(
            f"exclude leaves no episode in the bucket {some(map(repr, emptied))}. Exclude fewer, or start a new order "
            "without them: pass source.select(~np.isin(source.ids, ids)) as the source."
        )
    return marked


def _rates(source: EpisodeSource, window: Window) -> Array | None:
    """Clips must have one if the window goes by time. A photo gets 0."""
    if window.fps is None:
        return None
    Component("", source.select(source.lengths > 1)).rates_for(window)
    return np.nan_to_num(source.fps)


def _starts(source: EpisodeSource, window: Window, rates: Array | None, sampling: str) -> Array:
    """How many windows each episode gives. One whose weight is 0 gives none."""
    selected, weights = source.constraints
    window, rates = (Window(1), None) if sampling == STREAM else (window, rates)
    valid = Starts(source.lengths if rates is None else source.lengths * (rates > 0), window, sampling == "tile", rates)
    starts = valid if selected is None else SelectedStarts(valid, selected)
    counts = np.zeros(len(source), np.int64)
    counts[starts.episodes] = starts.counts
    return counts if weights is None else counts * (weights > 0)


def _chosen(
    source: EpisodeSource,
    sizes: Array,
    is_image: bool,
    buckets: Sequence[SizeBucket],
    rates: Sequence[Array | None],
    starts: Sequence[Array],
) -> Array:
    """The number of each episode's bucket, or -1."""
    chosen, best = np.full(len(source), -1), np.full((len(source), 5), np.inf)
    heights, widths = sizes.clip(1).T
    for number, (bucket, counts) in enumerate(zip(buckets, starts, strict=True)):
        (height, width), window = bucket.size, bucket.window
        is_padded = source.lengths < window.spans(rates[number])
        # By products and one division, so that equal ratios tie exactly on every CPU.
        ours, theirs = heights * width, widths * height
        distortion = np.maximum(ours, theirs) / np.minimum(ours, theirs)
        upscaling = np.maximum(height / heights, width / widths).clip(1)
        largest = -window.length * height * width, -height * width
        rank = np.column_stack(np.broadcast_arrays(is_padded, distortion, upscaling, *largest))
        first_difference = (rank != best).argmax(axis=1)[:, None]
        wins = np.take_along_axis(rank < best, first_difference, axis=1)[:, 0] & (counts > 0)
        wins &= is_image | (sizes == bucket.size).all(axis=1)
        chosen[wins], best[wins] = number, rank[wins]
    return chosen


def _report_left_out(source: EpisodeSource, field: str, sizes: Array, chosen: Array) -> None:
    selected, weights = source.constraints
    left_out = (chosen < 0) & (True if weights is None else weights > 0)
    if selected is not None:
        left_out &= np.isin(np.arange(len(source)), selected.episode)
    kinds, counts = np.unique(np.column_stack([source.lengths, sizes])[left_out], axis=0, return_counts=True)
    listed = some(
        f"{steps:,} steps of {height}x{width}" for steps, height, width in kinds[(-counts).argsort()].tolist()
    )
    exactly = "" if source.fields[field].is_image else f", and of exactly its size, since {field!r} is never resized"
    fix = f"An episode needs a bucket whose window it fills{exactly}."
    if not (chosen >= 0).any():
        raise UsageError(f"No episode of {source.path} fits a bucket: they have {listed or 'no steps'}. {fix}")
    if left_out.any():
        first = source.table.name_of(int(left_out.argmax()))
        count = f"{left_out.sum():,} of {len(source):,} episodes"
        message = f"Leaving out {count}, which fit no bucket: they have {listed}. {fix} The first is {first}."
        warnings.warn(message, DataWarning, stacklevel=3)


def _of_size(source: EpisodeSource, name: str, size: tuple[int, int]) -> EpisodeSource:
    """A view in which the field has one shape, and so comes as a dense array."""
    field = source.fields[name]
    sides = dict(zip(frame_axes(field) or (), size, strict=True))
    dense = replace(field, shape=tuple(sides.get(axis, side) for axis, side in enumerate(field.shape)))
    if not dense.is_fixed:
        raise UsageError(f"{name!r} is {field.type_name}, but only a height and a width may vary in a size bucket.")
    return source._over(replace(source.table, fields={**source.fields, name: dense}), source.constraints)


def _mean_weight(source: EpisodeSource, starts: Array, sampling: str) -> float:
    """Of an epoch's samples. The sum is exact, since it decides the order on every host."""
    if (weights := source.constraints.weights) is None:
        return 1
    items = starts.clip(max=1) if sampling == "episode" else starts
    return math.fsum((weights * items).tolist()) / int(items.sum())
