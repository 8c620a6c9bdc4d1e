"""Assigns episodes to splits by a key of their own, so that no other episode can move them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array


def assign(keys: Array, fractions: Mapping[str, float], seed: int, lineage: Sequence[str] = ()) -> dict[str, Array]:
    """A mask over the keys for each split. `lineage` names earlier splits, so that a split of one draws anew."""
    if not isinstance(fractions, Mapping):
        raise UsageError(f"Give the splits as in {{'train': 0.95, 'val': 0.05}}, not as {fractions!r}.")
    names = sorted(fractions)
    sizes = [arguments.real(f"The fraction of {name!r}", fractions[name], 0, 1) for name in names]
    if not math.isclose(math.fsum(sizes), 1, abs_tol=1e-6):
        raise UsageError(f"The fractions must add up to 1, but {dict(fractions)} add up to {math.fsum(sizes):g}.")
    points = hashing.uniform(hashing.make_key(arguments.integer("seed", seed), "split", *lineage), keys)
    edges = np.cumsum(sizes)
    which = (edges[:-1] / edges[-1]).searchsorted(points, side="right")
    return {name: which == names.index(name) for name in fractions}


def group_keys(column: Array) -> Array:
    """A 64-bit key for each value of a per-episode field. It does not depend on the dtype's width."""
    values = [np.asarray(value, object).ravel().tolist() for value in column.tolist()]
    texts = (ascii([item + 0.0 if isinstance(item, float) else item for item in value]) for value in values)
    return np.fromiter(map(hashing.make_key, texts), np.uint64, len(column))
