"""Finds a camera's blank frames, and its runs of frames that are the same."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.base.types import Array

_GRID = 16  # the pixels along a side that are looked at first
_BLANK_RANGE, _BLANK_NOISE = 24, 3  # in levels of 255: a covered lens has some noise
_CODED_MOST, _CODED_MEAN = 32, 1.5  # by which a video codec changes a frame that is repeated


class Watched(NamedTuple):
    blank: list[int]
    still: list[range]  # runs of at least two steps
    runs: int  # all, also those of one step


def watch(frames: Iterable[Array], is_video: bool) -> Watched:
    blank, starts = [], []
    first, first_grid, step = None, np.zeros(0), -1
    for step, frame in enumerate(frames):
        grid = frame[:: max(1, frame.shape[0] // _GRID), :: max(1, frame.shape[1] // _GRID)]
        if _is_blank(grid) and _is_blank(frame):
            blank.append(step)
            starts.append(step)
            first = None
        # A run is compared with its first frame, so that a slow change adds up.
        elif first is None or not (_is_same(grid, first_grid, is_video) and _is_same(frame, first, is_video)):
            starts.append(step)
            first, first_grid = frame, grid
    runs = itertools.starmap(range, itertools.pairwise([*starts, step + 1]))
    return Watched(blank, [run for run in runs if len(run) > 1], len(starts))


def _is_blank(frame: Array) -> bool:
    if frame.dtype != np.uint8:
        return not frame.size or bool(frame.min() == frame.max())
    channels = [frame] if frame.ndim < 3 or frame.shape[2] > 4 else [frame[..., n] for n in range(frame.shape[2])]
    return all(own.max() - own.min() <= _BLANK_RANGE and own.std() <= _BLANK_NOISE for own in channels)


def _is_same(frame: Array, other: Array, is_video: bool) -> bool:
    """A live sensor never gives the same frame twice, but a video codec smooths its noise away."""
    if frame.shape != other.shape:
        return False
    if not is_video or frame.dtype != np.uint8:
        return bool((frame == other).all())
    difference = np.maximum(frame, other) - np.minimum(frame, other)
    return bool(difference.max() <= _CODED_MOST and difference.mean() <= _CODED_MEAN)
