"""Decides which frames of a video are an episode's. Timestamps drift, so they are checked against the count."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from converters.readers.lerobot.meta import Listed
from pipeline.base.errors import DataError
from pipeline.base.types import Array

_MOST_DRIFT = 2  # frames; an episode that starts further from its counted place has a pointer that is simply wrong
_TOLERANCE = 0.25  # of a frame, where no count confirms the timestamps


class Place(NamedTuple):
    """What the list of episodes says of one episode in one video."""

    start: float | None  # in seconds
    counted: int  # the steps of the episodes before it
    total: int  # the steps of all episodes in the video
    is_in_order: bool  # whether the episodes' starts rise with their numbers
    overlaps: int | None  # an episode that claims some of the same frames


class Match(NamedTuple):
    frames: Array  # their numbers in the order of display
    remark: str = ""
    is_loss: bool = False


def places(episodes: Sequence[Listed], camera: str, fps: float) -> dict[int, Place]:
    """By episode number, for episodes that share a video."""
    if len(episodes) == 1:
        return {episodes[0].number: Place(episodes[0].videos[camera].start or 0, 0, episodes[0].length, True, None)}
    starts = {episode.number: episode.videos[camera].start for episode in episodes}
    ordered = sorted(episodes, key=lambda episode: starts[episode.number] or 0)
    overlaps: dict[int, int] = {}
    furthest, end = 0, -np.inf
    for episode in ordered:
        start = (starts[episode.number] or 0) * fps
        if start < end - 0.5:
            overlaps |= {episode.number: furthest, furthest: episode.number}
        if start + episode.length > end:
            furthest, end = episode.number, start + episode.length
    *before, total = itertools.accumulate((episode.length for episode in ordered), initial=0)
    is_in_order = ordered == list(episodes)
    return {
        episode.number: Place(starts[episode.number], counted, total, is_in_order, overlaps.get(episode.number))
        for episode, counted in zip(ordered, before, strict=True)
    }


def match(times: Array, keyframes: Array, place: Place, timestamps: Array, fps: float) -> Match:
    """`times` are those of the video's frames, `keyframes` some of them, and `timestamps` those of the rows."""
    if len(times) == place.total:
        return _by_count(times, place, timestamps)
    if place.start is None:
        raise DataError(
            f"it has {len(times):,} frames for {place.total:,} steps, and the episode's start is not given."
        )
    if place.overlaps is not None:
        raise DataError(f"episode {place.overlaps} is said to have some of the same frames, so a pointer is stale.")
    wanted = place.start + timestamps
    frames = _nearest(times, wanted)
    is_near = abs(times[frames] - wanted) * fps <= _TOLERANCE
    if not is_near.all():
        step = int(is_near.argmin())
        raise DataError(
            f"step {step} wants the frame at {wanted[step]:.4f} s, but the nearest of its {len(times):,} frames is at "
            f"{times[frames[step]]:.4f} s."
        )
    if (repeats := np.diff(frames) <= 0).any():
        raise DataError(f"the timestamp of step {repeats.argmax() + 1} does not lead to a later frame.")
    if _has_slipped(times, keyframes, place, int(frames[0])):
        raise DataError(
            f"the episode is said to start at frame {frames[0]:,}, but the steps before it and a keyframe point to "
            f"frame {place.counted:,}. Its timestamp has drifted."
        )
    more = "more" if len(times) > place.total else "fewer"
    return Match(frames, f"the video has {more} frames than its episodes have steps, so timestamps chose them", True)


def _has_slipped(times: Array, keyframes: Array, place: Place, first: int) -> bool:
    """LeRobot joins a clip per episode, so one begins on a keyframe."""
    if not place.counted or place.counted >= len(times) or abs(first - place.counted) > _MOST_DRIFT:
        return False
    return times[place.counted] in keyframes and times[first] not in keyframes


def _by_count(times: Array, place: Place, timestamps: Array) -> Match:
    """For a video with exactly a frame per step."""
    counted = place.counted + np.arange(len(timestamps))
    if place.start is None and place.is_in_order:
        return Match(counted)
    if np.array_equal(_nearest(times, (place.start or 0) + timestamps), counted):
        return Match(counted)
    first = int(_nearest(times, np.array([place.start or 0]))[0])
    is_alone = len(timestamps) == place.total
    if is_alone or (place.is_in_order and abs(first - place.counted) <= _MOST_DRIFT):
        return Match(counted, "timestamps miss their frames, so the frames, one per step, were taken in their order")
    raise DataError(
        f"the episode is said to start at {place.start} s, which is frame {first:,}, but the episodes before it have "
        f"{place.counted:,} steps. A pointer is stale."
    )


def _nearest(times: Array, wanted: Array) -> Array:
    return np.asarray(np.searchsorted((times[1:] + times[:-1]) / 2, wanted))
