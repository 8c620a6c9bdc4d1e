"""Turns what `select_starts` is given, the name of a field or lists of pairs, into ranges of steps."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.sampling import ranges
from pipeline.sampling.ranges import Ranges
from pipeline.statistics.compute import Episodes, covering

_STEPS_AT_ONCE = 1 << 18


def starts_of(source: Episodes, given: Any) -> Ranges:
    return _where_true(source, given) if isinstance(given, str) else _listed(source.lengths, given)


def _where_true(source: Episodes, name: str) -> Ranges:
    """The steps at which a field is true. It is read a part at a time, so only the ranges take memory."""
    arguments.choice("field", name, source.fields)
    field = source.fields[name]
    if field.dtype != bool or not field.per_step or math.prod(field.known_shape) != 1:
        raise UsageError(
            f"select_starts needs a field with one bool per step, but {name!r} is {field}. Store such a field, or give "
            "ranges; source.select filters whole episodes."
        )
    parts = []
    for episodes, steps in covering(source.lengths, per_step=True, size=_STEPS_AT_ONCE):
        assert steps is not None
        values, _ = source.gather(episodes, {name: steps})
        parts.append(ranges.where(episodes, steps[0, 0], values[name].reshape(steps.shape)))
    return ranges.union(parts)


def _listed(lengths: Array, given: Any) -> Ranges:
    """`given` has a list of (first, stop) for each episode."""
    counts, pairs = _flattened(given)
    if len(counts) != len(lengths):
        raise UsageError(
            f"select_starts got the ranges of {len(counts):,} episodes, but the source has {len(lengths):,}. Give [] "
            "for an episode without starts."
        )
    listed = Ranges(np.repeat(np.arange(len(counts)), counts), pairs[:, 0], pairs[:, 1])
    wrong = (listed.first < 0) | (listed.stop < listed.first) | (listed.stop > lengths[listed.episode])
    if wrong.any():
        episode, first, stop = (column[wrong.argmax()] for column in listed)
        advice = " For windows that reach before step 0, give the Window negative offsets." if first < 0 else ""
        raise UsageError(
            f"source[{episode}] has the range ({first}, {stop}), but a range needs 0 <= first <= stop <= "
            f"{lengths[episode]}, the episode's length.{advice}"
        )
    return ranges.union([listed])


def _flattened(given: Any) -> tuple[Array, Array]:
    """How many ranges each episode has, and all of them as (ranges, 2)."""
    problem = UsageError(
        "select_starts takes the name of a bool field or, for each episode, a list of integer (first, stop) ranges, as "
        f"in [[(0, 10), (25, 40)], [], [(3, 9)]]; not this {type(given).__name__}."
    )
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise problem
    try:
        if isinstance(given, np.ndarray) and given.ndim == 3:
            counts, pairs = np.full(len(given), given.shape[1]), given.reshape(-1, given.shape[2])
        else:
            by_episode = list(given)
            counts = np.array([len(own) for own in by_episode], np.int64)
            pairs = np.array([_ends(pair) for own in by_episode for pair in own] or np.zeros((0, 2), np.int64))
    except (TypeError, ValueError):
        raise problem from None
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu":
        raise problem
    return counts, pairs.astype(np.int64)


def _ends(pair: Any) -> Any:
    """A `range` of two steps would otherwise pass for a pair, and lose its second step."""
    if not isinstance(pair, range):
        return pair
    return (pair.start, pair.stop) if pair.step == 1 else None
