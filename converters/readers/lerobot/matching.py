"""Decides which frames of a video are an episode's, by its pointers, the count of its steps, and the keyframes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from converters.readers.lerobot.episodes import ListedEpisode
from pipeline.base.errors import DataError
from pipeline.base.types import Array

_MOST_DRIFT = 2  # frames; an episode that starts further from its counted place has a pointer that is simply wrong
_TOLERANCE = 0.25  # of a frame, where no count confirms the timestamps


class Place(NamedTuple):
    start: float  # in seconds
    frames: range | None = None  # by their numbers in the order of display, if it is known which are its own
    problem: str = ""


def places(
    episodes: Sequence[ListedEpisode], camera: str, times: Array, keyframes: Array, fps: float
) -> dict[int, Place]:
    """By number, for all the episodes in one video. `times` are those of its frames, and `keyframes` some of them."""
    numbers, lengths = [own.number for own in episodes], np.array([own.length for own in episodes])
    starts, ends = np.array([own.videos[camera][1:] for own in episodes]).T
    order, keys = starts.argsort(kind="stable"), np.flatnonzero(np.isin(times, keyframes))
    # In frames: where the pointers begin, how long they say that they are, and the room up to the next.
    pointed, stated, ranks = _nearest(times, starts), np.rint((ends - starts) * fps), order.argsort()
    room = np.diff(pointed[order], append=len(times))[ranks]
    # Where the steps before each put it, whether the episodes lie by their numbers or by their pointers.
    counts = lengths.cumsum() - lengths, lengths[order].cumsum()[ranks] - lengths
    counted = max(counts, key=lambda own: (own == pointed).sum())

    # A dropped or doubled frame moves the borders from where the steps count them. LeRobot joins a clip per episode,
    # so they lie on keyframes.
    are_borders = (abs(times[pointed] - starts) * fps <= 0.5).all() and (
        (room == stated).all()
        or ((room <= lengths).all() and room[order[-1]] == lengths[order[-1]])
        or (np.isin(pointed, keys).all() and not np.isin(counted, keys).all())
    )
    has_frame_per_step = lengths.sum() == len(times)
    is_unsaid = len(episodes) == 1 or not (starts > 0).any()
    claimed, by_time = np.fmin(stated, lengths), _nearest(times, times[0] + counted / fps)
    rivals = _rivals(starts * fps, claimed, order)
    dropped = int(lengths.sum() - np.rint((times[-1] - times[0]) * fps) - 1)

    def place(n: int) -> Place:
        start, first = float(starts[n]), int(pointed[n])
        if are_borders and not is_unsaid:
            return Place(start, range(first, first + room[n]))
        if has_frame_per_step and (is_unsaid or (not np.isnan(start) and abs(first - counted[n]) <= _MOST_DRIFT)):
            return Place(start, range(counted[n], counted[n] + lengths[n]))
        return Place(start, range(len(times)) if len(times) < lengths[n] else None, problem(n, first))

    def problem(n: int, first: int) -> str:
        if np.isnan(starts[n]):
            return "the episode's start in it is not given."
        if has_frame_per_step:
            return f"the episode is said to start at frame {first:,}, but {counted[n]:,} steps come before it."
        if n in rivals:
            return f"episode {numbers[rivals[n]]} is said to have some of the same frames, so a pointer is stale."
        if claimed[n] < lengths[n]:
            return f"the episode is said to have {claimed[n]:,.0f} frames in it, for {lengths[n]:,} steps."
        follows_all = 0 < n == numbers[n] - numbers[0]  # else the frames of others lie before it
        if follows_all and abs(first - by_time[n]) <= _MOST_DRIFT and by_time[n] in keys and first not in keys:
            return f"the episode is said to start at frame {first:,}, but a keyframe puts it at {by_time[n]:,}."
        for border in (first, first + lengths[n]) if 0 < dropped <= _MOST_DRIFT and len(episodes) > 1 else ():
            if border < len(times) and border not in keys and np.isin(border - 1 - np.arange(dropped), keys).any():
                return f"it lacks {dropped} of its frames, and its keyframes are not where the episode begins and ends."
        return ""

    return {number: place(n) for n, number in enumerate(numbers)}


def _rivals(starts: Array, claimed: Array, order: Array) -> dict[int, int]:
    """For an episode that claims some frames of another, that other."""
    rivals: dict[int, int] = {}
    furthest, end = 0, -np.inf
    for n in order.tolist():
        if starts[n] < end - 0.5:
            rivals |= {n: furthest, furthest: n}
        if starts[n] + claimed[n] > end:
            furthest, end = n, starts[n] + claimed[n]
    return rivals


def frames_of(place: Place, times: Array, timestamps: Array, fps: float) -> Array:
    """A frame for each row. LeRobot records one per row, so where the counts agree, timestamps have no say."""
    own = place.frames
    if own is not None and len(own) < len(timestamps):
        raise DataError(f"it has {len(own):,} frames for the episode's {len(timestamps):,} steps.")
    if place.problem:
        raise DataError(place.problem)
    if own is not None and len(own) == len(timestamps):
        return np.array(own)
    own, wanted = own or range(len(times)), place.start + timestamps
    frames: Array = _nearest(times, wanted).clip(own[0], own[-1])
    if not (is_near := abs(times[frames] - wanted) * fps <= _TOLERANCE).all():
        step = int(is_near.argmin())
        nearest = f"the nearest of its {len(times):,} frames is at {times[frames[step]]:.4f} s"
        raise DataError(f"step {step} wants the frame at {wanted[step]:.4f} s, but {nearest}.")
    if (repeats := np.diff(frames) <= 0).any():
        raise DataError(f"the timestamp of step {repeats.argmax() + 1} does not lead to a later frame.")
    return frames


def _nearest(times: Array, wanted: Array) -> Array:
    return np.asarray(np.searchsorted((times[1:] + times[:-1]) / 2, wanted))
