"""Looks at every episode, from whichever reader, for signs that it is not one unbroken recording."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.readers.base import Reader

_START_FLAG = re.compile(r"(.*/)?is_first")
_COUNTER = re.compile(r"(.*/)?(frame|step|time_?step)_(index|idx|number|id)")
_GAP = 1.5  # times the smallest rise


def watched(pieces: Iterable[Episode], reader: Reader, file: str) -> Iterator[Episode]:
    """Passes the pieces on, and adds what it sees to the reader's findings."""
    counter = reader.options.episode_counter
    columns: dict[str, list[Any]] = {}
    for piece in pieces:
        for name, values in piece.steps.items():
            is_watched = name == counter or _START_FLAG.fullmatch(name) or _COUNTER.fullmatch(name)
            if is_watched and _are_numbers(values):
                columns.setdefault(name, []).append(values.flatten())
        yield piece
    for name, parts in columns.items():
        if doubt := _doubt(name, np.concatenate(parts)):
            reader.findings.add(doubt, file, is_loss=True)


def _are_numbers(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.size == len(values)


def _doubt(name: str, values: Any) -> str:
    if _START_FLAG.fullmatch(name):
        restarts = values[1:].any()
        return f"{name!r} is set inside an episode, which may be several. A transform can cut it" if restarts else ""
    rises = np.diff(values.astype(np.float64))
    if len(rises) and rises.min() < 0:
        return f"{name!r} goes back inside an episode, which may be several"
    if len(rises) and rises.max() > _GAP * rises.min() > 0:
        return f"{name!r} has gaps inside an episode; the steps around each gap are joined"
    return ""
