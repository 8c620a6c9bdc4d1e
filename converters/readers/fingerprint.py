"""Tells one version of a user's reader from another, so that a conversion never mixes the episodes of two."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import xxhash

from converters.model.episode import Episode, Reader
from pipeline.base.errors import DataError, UsageError
from pipeline.store.toolkit import Digest, conform, infer

_PLAIN = (str, bytes, int, float, bool, type(None))


def name_of(reader: Reader) -> str:
    own = reader.func if isinstance(reader, functools.partial) else reader
    return str(getattr(own, "__name__", type(own).__name__))


def of(reader: Reader, first: Episode) -> str:
    """Its code, and the `first` piece that it gives, which shows changes in libraries and settings files too."""
    fields, values = {}, {}
    for name, value in first.steps.items():
        with contextlib.suppress(DataError, UsageError):
            fields[name] = infer(name, value)
            values[name] = conform(name, value, fields[name])
    digest = Digest({name: fields[name] for name in values})
    for name, value in values.items():
        digest.update(name, value)
    return xxhash.xxh3_64_hexdigest(ascii([digest.finish(0), *_parts(reader, set())]).encode())


def _parts(value: Any, seen: set[int]) -> Iterator[object]:
    """What a function does, with the constants that it uses and the functions of its own file that it calls."""
    if isinstance(value, _PLAIN):
        yield value
    elif isinstance(value, tuple | frozenset):
        for item in value if isinstance(value, tuple) else sorted(value, key=ascii):
            yield from _parts(item, seen)
    elif isinstance(value, CodeType):
        yield from _parts((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif inspect.ismethod(value):
        yield from _parts(value.__func__, seen)
    elif callable(value) and inspect.isfunction(call := type(value).__call__):  # an object of the user's own class
        yield from _parts(call, seen)
    elif inspect.isfunction(value) and id(value) not in seen:
        seen.add(id(value))
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        used += inspect.getclosurevars(value).nonlocals.values()
        own = [item for item in used if not callable(item) or getattr(item, "__module__", "") == value.__module__]
        yield from _parts((value.__code__, value.__defaults__, *own), seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()
