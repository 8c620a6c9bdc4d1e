"""Turns unpickled dicts and lists into named arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from converters.model.findings import Finding
from converters.model.options import Options
from converters.model.refusals import Fix, Question, unknown_layout
from converters.readers import timeline
from converters.readers.numpy.npy import StoredArray
from converters.readers.tables import axes, groups
from converters.readers.tables.table import Items, Table, Unreadable, members
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.base.types import Array

_SAMPLED_ITEMS = 8
_LONGEST_SIDE = 4  # of a step's own matrices, such as a pose


def table(value: Any, where: str, size: int, options: Options) -> Table:
    """Nested names are joined with "/". What is already an array stays as it is."""
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict | np.ndarray) or item == [] or _are_dicts(item) for item in items):
        kind = f"list of {type(items[0]).__name__}s" if items is value else type(value).__name__
        raise unknown_layout(f"it holds a pickled {kind}, but only dicts and arrays, or lists of those, are known.")
    if len({item.shape[1:] for item in items if isinstance(item, np.ndarray)}) > 1:
        raise unknown_layout("it holds a pickled list of unlike arrays, with no names to tell what each is.")
    arrays: dict[str, Any] = {}
    blank = []
    for path, item in _leaves(value if items else {}, "", options):
        parent, number, rest = path.partition(groups.LIST_ITEM)
        name = parent + number + rest.replace("/steps/", "/", 1) if number else path.removeprefix("steps/")
        if name in arrays:
            raise DataError(f"two of its values would be named {name!r}.")
        if item is None or (isinstance(item, list) and item and all(own is None for own in item)):
            blank.append(name.partition(number)[2].partition("/")[2] if number else name)
        else:
            arrays |= members(name, _column(item))
    text = f"{some(map(repr, dict.fromkeys(blank)))} is None throughout, and is left out"
    return Table(where, size, arrays, findings=(Finding(text, is_harmless=True),) if blank else ())


def _leaves(value: Any, prefix: str, options: Options | None) -> Iterator[tuple[str, Any]]:
    """Without `options`, a list of dicts can only be one of steps."""
    if options and _are_episodes(value, prefix, options):
        value, options = {f"{groups.LIST_ITEM}{number}": item for number, item in enumerate(value)}, None
    elif _are_dicts(value):
        keys = dict.fromkeys(key for step in value for key in step)
        limits.check("The number of fields", len(keys), limits.FIELDS)
        value, options = {key: _recorded([step.get(key) for step in value]) for key in keys}, None
    if not isinstance(value, dict):
        yield prefix.removesuffix("/"), value
        return
    for key, item in value.items():
        yield from _leaves(item, f"{prefix}{key}/", options)


def _recorded(values: list[Any]) -> list[Any]:
    """The last step often has an observation and no action. That is for --align to settle."""
    return values[:-1] if len(values) > 1 and values[-1] is None and values[-2] is not None else values


def _are_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _are_episodes(value: Any, prefix: str, options: Options) -> bool:
    """Whether a list holds episodes, and not steps. It asks where it may be either."""
    if not isinstance(value, list) or not value or options.axes in ("step", "none"):
        return False
    if not _are_dicts(value):
        return any(map(_are_dicts, value)) and all(
            item == [] or _are_dicts(item) for item in value if type(item) is list
        )
    if options.axes or all(_are_dicts(item.get("steps")) for item in value):
        return options.axes in (None, "episode,step")
    runs = [run for item in value[:_SAMPLED_ITEMS] if (run := _run_in(item))]
    if 2 * len(runs) <= len(value[:_SAMPLED_ITEMS]) or prefix.endswith("steps/"):
        return False
    if len({length for length, _ in runs}) > 1 and all(has_actions for _, has_actions in runs):
        return True
    raise Question(
        f"each dict in its list{f' {prefix[:-1]!r}' if prefix else ''} holds arrays of one length.",
        fixes=[Fix("if each is an episode", axes="episode,step"), Fix("if each is a step", axes="step")],
    )


def _run_in(item: dict[Any, Any]) -> tuple[int, bool] | None:
    """If a dict looks like a whole episode: its length, and whether actions or rewards have that."""
    shapes = {name: shape for name, own in _leaves(item, "", None) if (shape := _shape(own))}
    if not shapes:
        return None
    length = timeline.ranked_lengths({name: timeline.ArrayInfo(own, len(own) > 3) for name, own in shapes.items()})[0]
    timed = {name: len(shape) for name, shape in shapes.items() if abs(shape[0] - length) <= 1}
    has_rewards = any(map(axes.ONE_NUMBER.fullmatch, timed)) and length > 1
    has_table = any(rank in (2, 4) for rank in timed.values())
    has_actions = has_rewards or (has_table and length > _LONGEST_SIDE and any(map(axes.ACTIONS.fullmatch, timed)))
    is_uniform = len(timed) == len(shapes) and has_table and min(timed.values()) < 3
    return (length, has_actions) if len(timed) > 1 and (has_actions or is_uniform) else None


def _shape(value: Any) -> tuple[int, ...]:
    """Of a list, by its first item."""
    return (len(value), *_shape(value[0])) if isinstance(value, list) and value else getattr(value, "shape", ())


def _column(value: Any) -> Any:
    if isinstance(value, StoredArray | Unreadable):
        return value
    try:
        return Items.of([_array(item) for item in value]) if isinstance(value, list) and value else _array(value)
    except (DataError, TypeError) as error:
        return Unreadable(f"cannot be read: {error}")


def _array(value: Any) -> Array:
    if value is None or isinstance(value, dict):
        raise DataError("some steps lack it, which others have.")
    limits.check("the size in bytes of one value", _size(value), limits.VALUE_BYTES)
    try:
        array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    except (ValueError, OverflowError) as error:
        raise DataError("it holds a value that is no array.") from error
    if array.dtype.kind == "S" and isinstance(value, list):  # NumPy's own strings drop the zeros at their end
        return np.array(value, object)
    return array.astype(object) if array.dtype.kind == "U" else array


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else getattr(value, "nbytes", 8)
