"""Assigns episodes to splits by a key of their own, so that no other episode can move them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array

LARGEST, GIVEN, SORTED = ORDERS = "largest", "given", "sorted"


class SplitHistory(NamedTuple):
    """Which splits a source's episodes have been through, so that a split of a split draws anew.

    It is kept by episode, since the parts of a `concat` must split as they do alone.
    """

    paths: tuple[tuple[str, ...], ...] = ((),)
    path_of: Array | None = None  # each episode's, if there are several
    differs_from_sorted: bool = False  # whether the default order chose other episodes than it did in earlier releases
    has_default_order: bool = False
    is_of_unlike_parts: bool = False  # whether a concat was split part by part, which earlier releases did not do

    def of_episodes(self, chosen: Array) -> "SplitHistory":
        return self if self.path_of is None else self._replace(path_of=self.path_of[chosen])

    def numbers(self, episodes: int) -> Array:
        return np.zeros(episodes, np.int32) if self.path_of is None else self.path_of


def concatenated(parts: Sequence[tuple[SplitHistory, int]]) -> SplitHistory:
    """Each part comes with its number of episodes."""
    paths = tuple(dict.fromkeys(path for own, _ in parts for path in own.paths))
    path_of = None
    if len(paths) > 1:
        path_of = np.concatenate(
            [np.array([*map(paths.index, own.paths)], np.int32)[own.numbers(size)] for own, size in parts]
        )
    return SplitHistory(paths, path_of, *map(any, zip(*(own[2:] for own, _ in parts), strict=True)))


def assign(
    keys: Array, fractions: Mapping[str, float], seed: int, history: SplitHistory, order: str | None
) -> dict[str, tuple[Array, SplitHistory]]:
    """For each split, a mask over the keys and the history of those that it takes."""
    ranges = ranges_of(fractions, LARGEST if order is None else order)
    _check_equal_keys_draw_alike(keys, history)
    draws = np.array([hashing.make_key(arguments.integer("seed", seed), "split", *path) for path in history.paths])
    points = hashing.uniform(draws[history.numbers(len(keys))], keys)
    by_name, found = ranges_of(fractions, SORTED), {}
    for name in fractions:
        mask = (ranges[name][0] <= points) & (points < ranges[name][1])
        step = name if order == SORTED else f"#{list(ranges).index(name)}"
        has_moved = history.has_default_order or (not order and not np.allclose(ranges[name], by_name[name], rtol=0))
        paths = tuple((*path, step) for path in history.paths)
        own = SplitHistory(
            paths,
            history.path_of,
            history.differs_from_sorted or has_moved,
            history.has_default_order or not order,
            history.is_of_unlike_parts or len(paths) > 1,
        )
        found[name] = mask, own.of_episodes(mask)
    return found


def ranges_of(fractions: Mapping[str, float], order: str) -> dict[str, tuple[float, float]]:
    """Each split's part of [0, 1). They lie end to end, in the order of the result."""
    if not isinstance(fractions, Mapping):
        raise UsageError(f"Give the splits as in {{'train': 0.95, 'val': 0.05}}, not as {fractions!r}.")
    arguments.choice("order", order, ORDERS)
    sizes = {name: arguments.real(f"The fraction of {name!r}", size, 0, 1) for name, size in fractions.items()}
    if not math.isclose(total := math.fsum(sizes.values()), 1, abs_tol=1e-6):
        raise UsageError(f"The fractions must add up to 1, but {dict(fractions)} add up to {total:g}.")
    names = list(sizes) if order == GIVEN else sorted(sizes)
    if order == LARGEST:
        names.sort(key=lambda name: -round(sizes[name], 6))  # so that 1 - 0.9 ties with 0.1
    edges = np.cumsum([0, *(sizes[name] for name in names)])
    return dict(zip(names, itertools.pairwise((edges / edges[-1]).tolist()), strict=True))


def _check_equal_keys_draw_alike(keys: Array, history: SplitHistory) -> None:
    if history.path_of is None:
        return
    order = keys.argsort(kind="stable")
    clashes = ((np.diff(keys[order]) == 0) & (np.diff(history.path_of[order]) != 0)).nonzero()[0]
    if len(clashes):
        raise UsageError(
            f"source[{order[clashes[0]]}] and source[{order[clashes[0] + 1]}] belong in one split, by their parent or "
            "by `by`, but they came into this concat through different splits, and so would be drawn apart. "
            "Concatenate the whole sources, and split that."
        )


def group_keys(column: Array) -> Array:
    """A 64-bit key for each value of a per-episode field. It does not depend on the dtype's width."""
    values = [np.asarray(value, object).ravel().tolist() for value in column.tolist()]
    texts = (ascii([item + 0.0 if isinstance(item, float) else item for item in value]) for value in values)
    return np.fromiter(map(hashing.make_key, texts), np.uint64, len(column))
