"""Nested dicts, and the flat keys that stand for their values."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.ops.spec import MASK

KeyPath = tuple[Any, ...]


def nest(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The same arrays in nested dicts, with the keys split at "/". It copies nothing, and works inside `jax.jit`.

        images = pipeline.nest(batch)["image"]

    The window's own `_mask` becomes `["_mask"]["*"]`, beside those of the fields.

    Args:
        batch: A batch or a sample.
    """
    values = flattened(arguments.mapping("nest's argument", batch))
    return from_paths(((MASK, "*") if key == MASK else tuple(key.split("/")), value) for key, value in values.items())


def paths_in(values: Mapping[str, Any], above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for name, value in values.items():
        yield from paths_in(value, (*above, name)) if isinstance(value, Mapping) else [((*above, name), value)]


def key_of(path: KeyPath) -> str:
    return "/".join(map(str, path))


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    result = {}
    for path, value in paths_in(values):
        if (key := key_of(path)) in result:
            raise UsageError(f"{key!r} is there twice, as a flat key and in nested dicts. Rename or drop one.")
        result[key] = value
    return result


def from_paths(items: Iterable[tuple[KeyPath, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for path, value in items:
        level = result
        for depth, name in enumerate(path, 1):
            is_last = depth == len(path)
            if name in level and (is_last or not isinstance(level[name], dict)):
                raise UsageError(f"{key_of(path[:depth])!r} would be both a value and a dict of others. Rename it.")
            level = level.setdefault(name, value if is_last else {})
    return result
