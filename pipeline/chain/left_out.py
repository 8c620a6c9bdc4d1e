"""Warns of episodes that give no window, and refuses a source of which none does."""

import warnings
from collections.abc import Sequence

import numpy as np

from pipeline.base.errors import DataWarning, UsageError
from pipeline.base.types import Array
from pipeline.sampling.window import Window
from pipeline.sources.mixture import Component

_CALLER = 5  # the stack level of whoever built the Loader


def report_left_out(components: Sequence[Component], windows: Sequence[Window], served: Sequence[Array]) -> None:
    """`served` has, for each source, the episodes with a valid start."""
    counts_by_reason: dict[str, list[str]] = {}
    first = None
    for part, window, episodes in zip(components, windows, served, strict=True):
        wanted = _wanted(part)
        if part.source.excluded is not None and wanted[episodes].any():
            wanted &= ~part.source.excluded
            if not wanted[episodes].any():
                raise nothing_left(part)
        found = int(wanted[episodes].sum())
        if not found:
            raise UsageError(_why_none(part, window, wanted))
        if missing := wanted.sum() - found:
            count = f"{missing} of {len(wanted)} episodes{_of(part)}"
            counts_by_reason.setdefault(_reason(part, window), []).append(count)
            wanted[episodes] = False
            first = first or part.source.table.name_of(int(wanted.argmax()))
    if counts_by_reason:
        listed = "; ".join(f"{', '.join(counts)}: {reason}" for reason, counts in counts_by_reason.items())
        warnings.warn(f"Leaving out {listed}. The first is {first}.", DataWarning, stacklevel=_CALLER)


def nothing_left(part: Component) -> UsageError:
    fix = " To drop a source in mid-run, give it the weight 0 in the mixture's `schedule`." if part.name else ""
    return UsageError(f"exclude leaves no episode{_of(part)} that gives a window. Exclude fewer.{fix}")


def _wanted(part: Component) -> Array:
    """Which episodes the user has not ruled out, by selecting no start or with a weight of 0."""
    starts, weights = part.source.constraints
    wanted = np.full(len(part.source), starts is None)
    if starts is not None:
        wanted[starts.episode] = True
    return wanted if weights is None else wanted & (weights > 0)


def _of(part: Component) -> str:
    return f" of {part.name!r}" if part.name else ""


def _needed(window: Window) -> str:
    return f"{window.length} ticks at {window.fps:g} fps" if window.fps else f"{1 if window.pad else window.span} steps"


def _reason(part: Component, window: Window) -> str:
    if part.source.constraints.starts is not None:
        return "none of their selected starts is valid for the window. Window(pad=..., starts='all') keeps them"
    if window.pad or (window.span == 1 and not window.fps):
        return "they are empty"
    return f"they are shorter than {_needed(window)}. Window(pad=...) keeps them"


def _why_none(part: Component, window: Window, wanted: Array) -> str:
    source = part.source
    if not len(source):
        return f"The source{_of(part)} has no episodes ({source.path}). Check its filter or split."
    if not wanted.any():
        return f"No episode{_of(part)} has a selected start and a weight above 0. Check select_starts and weighted."
    if source.constraints.starts is not None:
        return f"No episode{_of(part)} gives a window: {_reason(part, window)}."
    return (
        f"No episode{_of(part)} is long enough: the window needs {_needed(window)}, but the longest of the "
        f"{wanted.sum():,} in {source.path} has {source.lengths[wanted].max()}. Shorten the window, or pad with "
        "Window(..., pad='edge')."
    )
