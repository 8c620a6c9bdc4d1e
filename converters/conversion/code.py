"""A digest of a transform's code and of the constants that it can reach, however deeply nested.

Lists, dicts, sets and other objects that can change are left out: functions often keep their tallies in them. Of a
dataclass or parsed arguments only the attributes that the code names count, since others may number the task.
"""

import argparse
import contextlib
import dataclasses
import enum
import functools
import numbers
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

_LITERALS = (numbers.Number, str, bytes, types.NoneType, range, slice, enum.Enum, os.PathLike, np.dtype)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_CONTAINERS = (list, dict, set)
_OWN_PACKAGES = ("pipeline", "converters")


def digest(transform: Any) -> str:
    # Finding an attribute's name can lead to more code, and so to more names.
    names: frozenset[str] = frozenset()
    while True:
        result, found = _walk(transform, names)
        if found <= names:
            return result
        names |= found


def _walk(transform: Any, names: frozenset[str]) -> tuple[str, set[str]]:
    """The digest, with these attributes of settings, and the names in all the code that it met."""
    hasher, waiting = xxhash.xxh3_64(), [transform, _state(transform)]
    seen: dict[int, Any] = {}  # holds on to them, so that no id is used twice
    while waiting:
        value = waiting.pop()
        if (text := _literal(value)) is not None:
            hasher.update(text.encode(errors="surrogatepass") + b"\0")
        elif id(value) not in seen:
            seen[id(value)] = value
            hasher.update(type(value).__name__.encode() + b"\0")
            waiting += [*_parts(value, is_root=value is transform), *_settings(value, names)]
    codes = [value for value in seen.values() if isinstance(value, types.CodeType)]
    return hasher.hexdigest(), {name for code in codes for name in code.co_names}


def _settings(value: Any, names: frozenset[str]) -> list[Any]:
    if isinstance(value, argparse.Namespace):
        own = list(vars(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        own = [field.name for field in dataclasses.fields(value)]
    else:
        return []
    return _constants(getattr(value, name, None) for name in own if name in names)


def _state(transform: Any) -> Any:
    """The attributes of a callable object, or of a bound method's."""
    return getattr(getattr(transform, "__self__", transform), "__dict__", None)


def _literal(value: Any) -> str | None:
    if isinstance(value, _LITERALS):
        return repr(value)
    if isinstance(value, frozenset):  # its order differs from run to run
        return repr(sorted(_literal(item) or digest(item) for item in value))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}{xxhash.xxh3_64_hexdigest(value.tobytes())}"
    if isinstance(value, types.BuiltinFunctionType | np.ufunc):
        return value.__name__
    return None


def _parts(value: Any, is_root: bool) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType | type) and not is_root and _is_library(value):
        return [value.__qualname__, getattr(value, "__wrapped__", None)]
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_constants(_reached(value))]
    return _object_parts(value)


def _object_parts(value: Any) -> list[Any]:
    if isinstance(value, type):
        # The __init__ of a dataclass names all its attributes.
        called = ("__call__",) if dataclasses.is_dataclass(value) else ("__call__", "__init__")
        members = (item for name, item in vars(value).items() if not name.startswith("__") or name in called)
        return [value.__bases__, *_constants(members)]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [type(value), getattr(value, "__dict__", {}).get("__wrapped__")]  # as jax.jit and functools.cache have


def _constants(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if not isinstance(value, _CONTAINERS)]


def _reached(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    yield from map(function.__globals__.get, _names(function.__code__))


def _names(code: types.CodeType) -> Iterator[str]:
    """With those in its comprehensions, lambdas and inner functions."""
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_library(value: types.FunctionType | type) -> bool:
    module = str(value.__module__)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in (*sys.stdlib_module_names, *_OWN_PACKAGES) or file.startswith(_LIBRARIES)
