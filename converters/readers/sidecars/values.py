"""The field that holds all the values which sidecars have for one key, and those values as it stores them."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.model.sidecars import Key
from pipeline.base import limits
from pipeline.base.dtypes import TEXT, is_float
from pipeline.base.errors import DataError
from pipeline.store.toolkit import Field

_MOST_KEYS = 256  # an object with more has data for keys, and stays JSON
_EXACT, _INT64 = 2**53, 2**63
_LARGE, _JSON, _OBJECT, _EMPTY = "large", "json", "object", "empty"  # beside the names of dtypes


class SidecarType(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()


_SCALARS = {
    bool: SidecarType("bool"),
    int: SidecarType("int64"),
    float: SidecarType("float64"),
    str: SidecarType("text"),
}


def type_of(value: Any, depth: int = 0) -> SidecarType | None:
    if value is None:
        return None
    if isinstance(value, np.ndarray | np.generic):
        return SidecarType("text" if value.dtype.kind == "U" else value.dtype.name, value.shape)
    if type(value) is int and abs(value) > _EXACT:
        return SidecarType(_LARGE if -_INT64 <= value < _INT64 else _JSON)
    if not isinstance(value, list) or depth > 8:
        return _SCALARS.get(type(value), SidecarType(_JSON))
    items = {type_of(item, depth + 1) for item in value}
    shapes = {item.shape if item else () for item in items} or {()}
    dtype = _shared({item.dtype for item in items if item}, None in items) if len(shapes) == 1 else _JSON
    return SidecarType(_JSON) if dtype == _JSON else SidecarType(dtype, (len(value), *shapes.pop()))


def _shared(dtypes: Collection[str], has_holes: bool) -> str:
    dtypes = set(dtypes) - {_EMPTY}
    if not dtypes:
        return "float64" if has_holes else _EMPTY
    if dtypes & {_JSON, _OBJECT, "text"}:
        return "text" if dtypes == {"text"} else _JSON
    dtype = np.result_type(*("int64" if own == _LARGE else own for own in dtypes))
    if _LARGE in dtypes:  # a float would round it
        return _JSON if has_holes or dtype.kind == "f" else _LARGE
    return "float64" if has_holes and dtype.kind != "f" else dtype.name


class Seen:
    """The values of one key so far, and of the keys in those that are objects."""

    def __init__(self) -> None:
        self.types: set[SidecarType] = set()
        self.count = self.nulls = 0
        self.inner: dict[str, Seen] = {}

    def add(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, dict) and depth < limits.NESTING:
            self.types.add(SidecarType(_OBJECT))
            for key, own in value.items():
                if key in self.inner or len(self.inner) <= (_MOST_KEYS if depth else limits.FIELDS):
                    (self.inner.get(key) or self.inner.setdefault(key, Seen())).add(own, depth + 1)
        elif found := type_of(value):
            self.types.add(found)
        self.count, self.nulls = self.count + (value is not None), self.nulls + (value is None)

    def leaves(self, key: Key = ()) -> Iterator[tuple[Key, "Seen"]]:
        if key and (self.types != {SidecarType(_OBJECT)} or not 0 < len(self.inner) <= _MOST_KEYS):
            yield key, self
            return
        for name, own in self.inner.items():
            yield from own.leaves((*key, name))

    def field(self, has_holes: bool, per_step: bool) -> Field:
        """Whatever is no array of numbers or of texts is kept as JSON text."""
        filled = [own.shape for own in self.types if own.dtype != _EMPTY]
        if len(set(map(len, filled))) != 1 or (not filled[0] and len(filled) < len(self.types)):
            return Field(str, (), per_step)
        shape = [sides[0] if len(set(sides)) == 1 else None for sides in zip(*filled, strict=True)]
        dtypes = {own.dtype for own in self.types}
        if shape and (_EMPTY in dtypes or "text" in dtypes):
            shape[0] = None
        dtype = _shared(dtypes, has_holes and None not in shape)
        return Field(str, (), per_step) if dtype == _JSON else Field(dtype.replace(_LARGE, "int64"), shape, per_step)


def has_blank(field: Field) -> bool:
    return field.dtype == TEXT or is_float(field.dtype) or None in field.shape


def picked(records: Iterable[Mapping[str, Any]], key: Key) -> list[Any]:
    values: list[Any] = list(records)
    for name in key:
        values = [own.get(name) if isinstance(own, dict) else None for own in values]
    return values


def stored(value: Any, field: Field) -> Any:
    """A missing one is empty, or NaN. The writer refuses what does not fit."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind == "U" else value
    if field.dtype == TEXT and not field.shape:
        return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if value is None or value == []:
        is_empty = None in field.shape or value is not None
        return (
            np.empty(field.known_shape if value is None else 0, field.dtype)
            if is_empty
            else np.full(field.shape, np.nan)
        )
    own = type_of(value)
    if not own or own.dtype == _JSON or (own.dtype == "text") != (field.dtype == TEXT):
        raise DataError(f"{json.dumps(value)[:40]} does not fit the type {field.type_name}")
    if own.dtype == "text":
        texts = np.array(value, object)
        texts[np.equal(texts, None)] = ""  # type: ignore[call-overload]
        return texts
    return np.array(value, {_LARGE: "int64", _EMPTY: "float64"}.get(own.dtype, own.dtype))[()]


def column(values: Sequence[Any], field: Field) -> Any:
    if field.is_numeric and not field.shape and set(map(type, values)) in ({int}, {float}, {bool}):  # the usual case
        return np.array(values)
    steps = [stored(value, field) for value in values]
    return np.array(steps) if field.is_fixed and len({np.shape(step) for step in steps}) == 1 else steps
