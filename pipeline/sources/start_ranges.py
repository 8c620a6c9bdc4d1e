"""Turns what `select_starts` is given, a field's name, masks or lists of pairs, into ranges of steps."""

import math
from collections.abc import Iterable, Iterator, Mapping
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
    if isinstance(given, str):
        is_negated = given.startswith("~") and given not in source.fields
        return _where(source, given[1:] if is_negated else given, value=not is_negated)
    if isinstance(given, Iterator):
        given = list(given)
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise _unusable(given)
    return (_masked if _holds_bools(given) else _listed)(source.lengths, given)


def _where(source: Episodes, name: str, value: bool) -> Ranges:
    """The steps at which a field has that value. It is read a part at a time, so only the ranges take memory."""
    arguments.choice("field", name, source.fields)
    field = source.fields[name]
    problem = UsageError(
        f"select_starts needs a field with one bool per step, or only 0 and 1, but {name!r} is {field}. Give masks or "
        "ranges instead; source.select filters whole episodes."
    )
    if not field.is_fixed or not field.per_step or math.prod(field.known_shape) != 1:
        raise problem
    parts = []
    for episodes, steps in covering(source.lengths, per_step=True, size=_STEPS_AT_ONCE):
        assert steps is not None
        flags = source.gather(episodes, {name: steps})[0][name].reshape(steps.shape)
        if field.dtype != bool and ((flags != 0) & (flags != 1)).any():
            raise problem
        parts.append(ranges.where(episodes, steps[0, 0], flags == value))
    return ranges.union(parts)


def _holds_bools(given: Any) -> bool:
    """Going by the first entry that is not empty."""
    try:
        return next((np.asarray(own).dtype == bool for own in given if np.size(own)), False)
    except (TypeError, ValueError):
        return False


def _masked(lengths: Array, given: Any) -> Ranges:
    """`given` has a mask for each episode, or is one mask of all steps, end to end."""
    mask = np.asarray(given) if np.ndim(next(iter(given))) == 0 else _end_to_end(lengths, given)
    if mask.dtype != bool:
        raise _unusable(given)
    if len(mask) != lengths.sum():
        raise UsageError(
            f"The mask has {len(mask):,} entries, but the source has {lengths.sum():,} steps. Give a bool for each "
            "step; source.select filters whole episodes."
        )
    ends = lengths.cumsum()
    follows = np.append(False, mask[1:] & mask[:-1])  # whether a step continues a range
    follows[ends[ends < len(mask)]] = False
    first, last = np.flatnonzero(mask & ~follows), np.flatnonzero(mask & ~np.append(follows[1:], False))
    episode = ends.searchsorted(first, side="right")
    before = (ends - lengths)[episode]
    return Ranges(episode, first - before, last + 1 - before)


def _end_to_end(lengths: Array, given: Any) -> Array:
    masks = [np.asarray(own) for own in given]
    if len(masks) != len(lengths):
        raise UsageError(
            f"select_starts got the masks of {len(masks):,} episodes, but the source has {len(lengths):,}. Give one "
            "for each, or a single one of shape (steps,) for all."
        )
    for episode, (mask, length) in enumerate(zip(masks, lengths, strict=True)):
        if mask.shape not in ((length,), (length, 1)) or (length and mask.dtype != bool):
            raise UsageError(
                f"Episode {episode} needs a mask of {length:,} bools, one for each step, but has {mask.dtype} values "
                f"of shape {mask.shape}."
            )
    return np.concatenate([mask.ravel() for mask in masks if mask.size])


def _unusable(given: Any) -> UsageError:
    return UsageError(
        "select_starts takes the name of a bool field or, for each episode, a mask of bools or a list of integer "
        f"(first, stop) ranges, as in [[(0, 10), (25, 40)], [], [(3, 9)]]; not this {type(given).__name__}."
    )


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
    try:
        if isinstance(given, np.ndarray) and given.ndim == 3:
            counts, pairs = np.full(len(given), given.shape[1]), given.reshape(-1, given.shape[2])
        else:
            by_episode = list(given)
            counts = np.array([len(own) for own in by_episode], np.int64)
            pairs = np.array([_ends(pair) for own in by_episode for pair in own] or np.zeros((0, 2), np.int64))
    except (TypeError, ValueError):
        raise _unusable(given) from None
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu":
        raise _unusable(given)
    return counts, pairs.astype(np.int64)


def _ends(pair: Any) -> Any:
    """A `range` of two steps would otherwise pass for a pair, and lose its second step."""
    if not isinstance(pair, range):
        return pair
    return (pair.start, pair.stop) if pair.step == 1 else None
