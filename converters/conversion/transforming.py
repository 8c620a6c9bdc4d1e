"""Calls the user's transform, checks what it returns, and tells what its results keep of the input."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.conversion import ids
from converters.conversion.lazy_frames import LazyFrames, Videos
from converters.model.episode import Episode, Lineage, Transform
from converters.model.findings import Finding
from converters.model.format import Facts, Item
from pipeline.base.errors import UsageError


def results(transform: Transform, whole: Episode, facts: Facts, file: str, where: str) -> list[list[Item]]:
    """The items of each episode that the transform makes of one."""
    length, videos = len(whole), Videos()
    steps, metadata = _writable(videos.wrapped(whole.steps)), _writable(whole.metadata)
    returned = _call(transform, Episode(steps, metadata, file, whole.fps, Lineage(range(length), whole.fps)), where)
    found: list[list[Item]] = []
    for number, result in enumerate(returned if isinstance(returned, list) else [returned]):
        if not result.steps:
            raise UsageError(
                f"`transform` returned no per-step field for {where}, and an episode needs one. Keep a small one, such "
                "as {'step': np.arange(len(episode))}, or add per-episode values with source.with_columns."
            )
        restored, strides = videos.restored(result.steps)
        fps = _rate(result, strides, whole.fps, length)
        own = facts._replace(padded=_padded(result, facts.padded, length), origin=facts.origin + _place(result, length))
        found.append([Episode(restored, result.metadata, fps=fps), own])
        if isinstance(returned, list):
            found[-1][1] = ids.of_clip(own, number, result)
        if whole.fps and not fps:
            found[-1].append(Finding("the transform changed the number of steps and set no fps, so the rate is lost"))
    return found


def _place(result: Episode, length: int) -> str:
    if not (steps := result.input_steps) or steps == range(length):
        return ""
    return f", steps {steps.start} to {steps.stop}" + f" by {steps.step}" * (steps.step != 1)


def _rate(result: Episode, strides: set[int], fps: float | None, length: int) -> float | None:
    """An episode that was shortened by hand may have been trimmed or thinned out. Only a video shows which."""
    is_own = result.fps is not None and (result.lineage is None or result.fps != result.lineage.fps)
    if is_own or (result.input_steps is not None and result.fps is not None):
        return result.fps
    if fps and len(strides) == 1 and min(strides) > 0:
        return fps / min(strides)
    return fps if len(result) == length else None


def _padded(result: Episode, padded: Mapping[str, int], length: int) -> dict[str, int]:
    """Of steps that were moved in another way than by slicing, nothing is known."""
    steps = range(length) if result.input_steps is None and len(result) == length else result.input_steps
    if not steps or steps.step < 0:
        return {}
    return {name: sum(step >= length - n for step in steps[-n:]) for name, n in padded.items() if name in result.steps}


def _writable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Formats hand over read-only views of what they have loaded, and a transform may edit in place."""
    return {name: value.copy() if _is_read_only(value) else value for name, value in values.items()}


def _is_read_only(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable


def _call(transform: Transform, episode: Episode, where: str) -> Episode | list[Episode]:
    """The result for the `episode` at `where`. None becomes an empty list."""
    try:
        result: object = transform(episode)
        if isinstance(result, Iterable) and not isinstance(result, Mapping | str | bytes | np.ndarray):
            result = list(result) if isinstance(result, list | tuple) else [_snapshot(item) for item in result]
    except StopIteration as error:
        raise RuntimeError(f"`transform` raised StopIteration for {where}.") from error
    except Exception as error:
        error.add_note(f"Raised by `transform` for {where}.")
        raise
    if result is None or isinstance(result, Episode):
        return [] if result is None else result
    items: list[Any] = result if isinstance(result, list) else [result]
    if wrong := [type(item).__name__ for item in items if not isinstance(item, Episode)]:
        found = f"list with a {wrong[0]}" if items is result else wrong[0]
        raise UsageError(f"`transform` must return an Episode, a list of them or None, but returned a {found}.")
    return items


def _snapshot(item: object) -> object:
    """A generator may yield one episode, or one array, again and again with other values."""
    if not isinstance(item, Episode):
        return item
    return replace(item, steps=_copied(item.steps), metadata=_copied(item.metadata))


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: copy.deepcopy(v) if isinstance(v, np.ndarray | list | LazyFrames) else v for name, v in values.items()
    }
