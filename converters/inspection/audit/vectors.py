"""What one pass keeps of a field of numbers, and the jumps and scales that stand out among all episodes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.base.types import Array

_SAMPLED_STEPS = 64  # of an episode, for its medians
_LEAPS_KEPT = 64  # of an episode
_ISOLATED = 6  # times its episode's usual change
_FAR, _FAR_ALONE = 5, 25  # times the other episodes' largest change or, without enough of those, its own usual one
_LEVELS = 4  # a dimension with so few values is a flag or a gripper
_SCALE, _SPREAD = 8, 4
_SMOOTH = 0.27  # pace over span, which is about 0.35 for noise
_NOISE = 6  # the most that noise spans, in paces
_IDLE = 20  # times less than the field's other dimensions span
_FEWEST = 3  # episodes, for one to stand out


class Summary(NamedTuple):
    """Each is (episodes, dimensions)."""

    size: Array  # the median magnitude
    pace: Array  # the upper quartile of the changes from step to step
    leap: Array  # the largest change
    low: Array
    high: Array


class Leap(NamedTuple):
    """A change that is far larger than its own episode's others."""

    row: int
    step: int
    dimension: int
    size: float
    is_switch: bool  # between two levels, as of a gripper whose sensor has noise


def changes(values: Array) -> Array:
    """The magnitudes of the changes along axis 1. Those from or to a value that is not finite count as none."""
    with np.errstate(all="ignore"):
        found: Array = np.abs(values[:, 1:] - values[:, :-1])
    found[~np.isfinite(found)] = 0
    return found


def summarise(values: Array) -> tuple[Summary, list[Leap]]:
    """`values` are (episodes, steps, dimensions), with at least two steps, and NaN for any that is not finite."""
    moves, every = changes(values), max(1, values.shape[1] // _SAMPLED_STEPS)
    size, pace = _quantile(np.nan_to_num(np.abs(values[:, ::every])), 0.5), _quantile(moves[:, ::every], 0.75)
    leaps, largest = [], moves.max(axis=1)
    for row, dimension in zip(*(largest > _ISOLATED * pace).nonzero(), strict=True):
        own = values[row, :, dimension]
        sizes = _unwrapped(own, moves[row, :, dimension])
        largest[row, dimension] = sizes.max()
        steps = (sizes > max(_ISOLATED * pace[row, dimension], sizes.max() / 4)).nonzero()[0][:_LEAPS_KEPT]
        if len(steps) and len(np.unique(own[::every])) > _LEVELS and not _is_counter(own):
            is_switch = _has_two_levels(own[~np.isnan(own)], pace[row, dimension])
            leaps += [Leap(int(row), int(step) + 1, int(dimension), float(sizes[step]), is_switch) for step in steps]
    return Summary(size, pace, largest, np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)), leaps


def _is_counter(values: Array) -> bool:
    """It counts up, and begins again at 0 or 1."""
    return bool(((values[1:] == values[:-1] + 1) | (values[1:] == 0) | (values[1:] == 1)).all())


def _has_two_levels(values: Array, pace: float) -> bool:
    is_high = values > values.min() / 2 + values.max() / 2
    return all(len(own) > 2 and np.ptp(own) <= _NOISE * pace for own in (values[is_high], values[~is_high]))


def _quantile(values: Array, share: float) -> Array:
    place = int(share * (values.shape[1] - 1))
    return np.partition(values, place, axis=1)[:, place]


def _unwrapped(values: Array, moves: Array) -> Array:
    """An angle that wraps round, or a quaternion that changes its sign, has not moved."""
    with np.errstate(all="ignore"):
        mirrored = np.abs(values[1:] + values[:-1])
    turns = [np.where(np.abs(moves - turn) < 0.1 * turn, np.abs(moves - turn), moves) for turn in (2 * math.pi, 360)]
    return np.array(np.fmin(np.minimum(*turns), np.where(mirrored < 0.2 * moves, mirrored, moves)))


def jumps(summary: Summary, leaps: list[Leap], is_command: bool) -> Iterator[tuple[Leap, float]]:
    """Those leaps that the other episodes' come nowhere near, each with how many times the usual it is."""
    usual, span = _among(summary.leap, 0.75), usual_span(summary)
    is_alone = len(summary.leap) < _FEWEST
    for leap in () if is_alone and is_command else leaps:  # only other episodes show how abrupt commands may be
        if leap.is_switch and (is_alone or len(span) <= 2 or _IDLE * span[leap.dimension] < span.max()):
            continue
        own = summary.pace[leap.row, leap.dimension]
        limit = _FAR_ALONE * own if is_alone else max(_FAR * usual[leap.dimension], span[leap.dimension] / 2)
        if leap.size > limit > 0 and (is_alone or _moves_smoothly(summary, leap.dimension)):
            yield leap, leap.size / (own if is_alone else usual[leap.dimension])


def usual_span(summary: Summary) -> Array:
    with np.errstate(all="ignore"):
        return _among(np.nan_to_num(summary.high - summary.low), 0.5)


def is_smooth(pace: Array | float, span: Array | float) -> Array:
    """Whether values move, and more than noise does."""
    return np.asarray((pace > 0) & (pace < _SMOOTH * span))


def _moves_smoothly(summary: Summary, dimension: int) -> bool:
    """A sensor that is mostly at rest, or a gripper that is seldom used, may leap."""
    return bool(_among(summary.pace[:, dimension], 0.5) > 0)


def _among(values: Array, share: float) -> Array:
    return np.asarray(np.quantile(values, share, axis=0, method="lower"))


def scales(summary: Summary) -> Iterator[tuple[int, list[int], float]]:
    """Each episode whose values are of another magnitude: its row, the dimensions, and by what factor.

    A robot that rests has small values too, but does not move at their scale as the others do at theirs. Likewise,
    where the others rest, one that moves or closes its gripper has large values, but not more noise too.
    """
    if len(summary.size) < _FEWEST:
        return
    with np.errstate(all="ignore"):
        size, pace, span = map(_with_whole, (summary.size, summary.pace, np.nan_to_num(summary.high - summary.low)))
        low, middle, high = (np.quantile(size, share, axis=0, method="nearest") for share in (0.3, 0.5, 0.7))
        factor, rough = size / middle, pace / size
        usual_rough, usual_pace = np.quantile(np.nan_to_num(rough), 0.5, axis=0), _among(pace, 0.5)
        is_as_rough = rough > usual_rough / 4
        is_whole = np.arange(size.shape[1]) == size.shape[1] - 1
        is_alike = (low > 0) & (high < _SPREAD * low) | is_whole & _has_a_gap(factor[:, -1])
        # One dimension may well be near zero by chance, or rest in most episodes.
        is_large = (factor > _SCALE) & (
            is_whole | (size > _SCALE * _among(np.fmax(*map(np.abs, _ends(summary))), 0.75))
        )
        is_large &= np.where(
            usual_pace > 0,
            is_as_rough | (usual_rough < 0.5) & is_smooth(usual_pace, _among(span, 0.5)),
            is_whole & (summary.size.shape[1] > 2),  # fewer that stay as they are, are flags or fingers
        )
        is_small = is_whole & (factor < 1 / _SCALE) & (usual_rough < 0.5) & is_as_rough & (rough < 4 * usual_rough)
    for row in ((is_large | is_small) & is_alike).any(axis=1).nonzero()[0].tolist():
        dimensions = ((is_large | is_small)[row] & is_alike).nonzero()[0]
        found = factor[row, dimensions[-1]] if is_whole[dimensions[-1]] else factor[row, dimensions].max()
        yield row, [] if is_whole[dimensions[-1]] else dimensions.tolist(), float(found)


def _with_whole(values: Array) -> Array:
    """Adds a dimension that stands for all."""
    return np.hstack([values, np.linalg.norm(values, axis=1, keepdims=True)])


def _has_a_gap(factors: Array) -> bool:
    """Whether most episodes are alike and all others far off, as when a second robot recorded in another unit."""
    distances = np.fmax(factors, 1 / factors)
    return bool((distances < _SPREAD).mean() > 0.5 and ((distances < _SPREAD) | (distances > 2 * _SCALE)).all())


def _ends(summary: Summary) -> list[Array]:
    return [np.pad(np.nan_to_num(own), ((0, 0), (0, 1))) for own in (summary.low, summary.high)]
