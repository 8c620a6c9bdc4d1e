"""Assigns episodes to splits by a key of their own, so that no other episode can move them."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array

ORDERS = ("given", "sorted")


def assign(
    keys: Array, fractions: Mapping[str, float], seed: int, lineage: Sequence[str] = (), order: str = "sorted"
) -> dict[str, Array]:
    """A mask over the keys for each split. `lineage` names earlier splits, so that a split of one draws anew."""
    ranges = ranges_of(fractions, order)
    points = hashing.uniform(hashing.make_key(arguments.integer("seed", seed), "split", *lineage), keys)
    return {name: (ranges[name][0] <= points) & (points < ranges[name][1]) for name in fractions}


def ranges_of(fractions: Mapping[str, float], order: str) -> dict[str, tuple[float, float]]:
    """Each split's part of [0, 1). They lie end to end, in the dict's order or in that of their names."""
    if not isinstance(fractions, Mapping):
        raise UsageError(f"Give the splits as in {{'train': 0.95, 'val': 0.05}}, not as {fractions!r}.")
    arguments.choice("order", order, ORDERS)
    names = list(fractions) if order == "given" else sorted(fractions)
    sizes = [arguments.real(f"The fraction of {name!r}", fractions[name], 0, 1) for name in names]
    if not math.isclose(math.fsum(sizes), 1, abs_tol=1e-6):
        raise UsageError(f"The fractions must add up to 1, but {dict(fractions)} add up to {math.fsum(sizes):g}.")
    edges = np.cumsum([0, *sizes])
    return dict(zip(names, itertools.pairwise((edges / edges[-1]).tolist()), strict=True))


def order_matters(fractions: Mapping[str, float]) -> bool:
    given, by_name = (ranges_of(fractions, order) for order in ORDERS)
    return any(not np.allclose(given[name], by_name[name], rtol=0) for name in fractions if fractions[name])


def group_keys(column: Array) -> Array:
    """A 64-bit key for each value of a per-episode field. It does not depend on the dtype's width."""
    values = [np.asarray(value, object).ravel().tolist() for value in column.tolist()]
    texts = (ascii([item + 0.0 if isinstance(item, float) else item for item in value]) for value in values)
    return np.fromiter(map(hashing.make_key, texts), np.uint64, len(column))
