"""Calls the user's transform, and checks what it returns."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode, Transform
from pipeline.base.errors import UsageError


def writable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Readers hand over read-only views of what they have loaded, and a transform may edit in place."""
    return {name: value.copy() if _is_read_only(value) else value for name, value in values.items()}


def _is_read_only(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable


def call(transform: Transform, episode: Episode, where: str) -> Episode | list[Episode]:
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
    return {name: copy.deepcopy(v) if isinstance(v, np.ndarray | list) else v for name, v in values.items()}
