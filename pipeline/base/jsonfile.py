"""Reads JSON as editors and other tools save it."""

import json
from typing import Any

from pipeline.base import limits
from pipeline.base.errors import DataError

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the data. Run `git lfs pull` to fetch it."

# What code that walks a parsed document raises when the document has another shape.
MALFORMED = (KeyError, IndexError, TypeError, AttributeError, ValueError, OverflowError)


def parse_object(data: bytes | str, where: object) -> dict[str, Any]:
    """Parses a JSON object in UTF-8, -16 or -32, with or without a byte order mark."""
    limits.check(f"{where}: the size in bytes", len(data), limits.JSON_BYTES)
    if isinstance(data, bytes) and data.startswith(LFS_POINTER):
        raise DataError(f"{where} {LFS_ADVICE}")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not valid JSON: {error}. Correct it, or restore it from a copy.") from error
    if not isinstance(document, dict):
        raise DataError(f"{where} holds a JSON {type(document).__name__}, but must hold an object.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {key!r} has two different values")
        result[key] = value
    return result


def explain(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
