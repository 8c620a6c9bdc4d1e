"""What one sidecar holds."""

import io
import json
import zipfile
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from converters.model.refusals import BadInput
from converters.model.sidecars import ARRAYS, Key
from converters.model.text import as_saved_text
from converters.readers.numpy import npy
from converters.readers.sidecars import delimited
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.files.location import Location

JSON_LINES = (".jsonl", ".ndjson")


class Content(NamedTuple):
    """Either `records` as JSON has them, of which a log has one for each frame, or `arrays`."""

    records: list[dict[str, Any]]
    arrays: dict[str, Array]


def fetch(file: Location, suffix: str) -> bytes:
    most = limits.RECORD_BYTES if suffix in ARRAYS else limits.JSON_BYTES
    limits.check("Its size in bytes", len(data := file.read(0, most + 1)), most)
    if data.startswith(jsonfile.LFS_POINTER):
        raise DataError(f"it {jsonfile.LFS_ADVICE}")
    return data


def parse(data: bytes, suffix: str, texts: Collection[Key] = ()) -> Content:
    """A file of one value has it under "". `texts` are the columns that stay text, whatever they look like."""
    if suffix in ARRAYS:
        return Content([], dict(_arrays(data)))
    if (text := as_saved_text(data)) is None:
        raise BadInput("it is not text in UTF-8.", remedy="Or save it as UTF-8.")
    if suffix == ".txt":
        return Content([{"": text.strip()}], {})
    if suffix == ".cls":
        return Content([{"": int(text) if text.strip().isdecimal() and len(text) < 19 else text.strip()}], {})
    if suffix == ".json":
        return Content([jsonfile.parse_object(text, "it")], {})
    if suffix in JSON_LINES:
        return Content([_line(line, n) for n, line in enumerate(text.split("\n"), 1) if line.strip()], {})
    return Content(delimited.records(text, texts), {})


def _line(line: str, number: int) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"line {number:,} is not valid JSON ({error}). Each line must hold one frame's values."
        ) from None
    return value if isinstance(value, dict) else {"": value}


def _arrays(data: bytes) -> Iterator[tuple[str, Array]]:
    if not data.startswith(b"PK"):
        yield from _columns("", npy.StoredArray(partial(io.BytesIO, data), len(data)))
        return
    with npy.as_data_errors(), zipfile.ZipFile(io.BytesIO(data)) as archive:
        limits.check("Its size in bytes", sum(own.file_size for own in archive.infolist()), limits.RECORD_BYTES)
        for own in archive.infolist():
            stored = npy.StoredArray(partial(archive.open, own), own.file_size)
            yield from _columns(own.filename.removesuffix(".npy"), stored)


def _columns(name: str, stored: npy.StoredArray) -> Iterator[tuple[str, Array]]:
    if stored.dtype.hasobject:
        raise DataError("it holds pickled objects. Save plain arrays, as with np.savez(file, **arrays).")
    whole = stored[()]
    for part in stored.dtype.names or [""]:
        array = whole[part] if part else whole
        if array.dtype.kind not in "biufU":
            raise DataError(f"it holds values of the type {array.dtype}. Save numbers or text.")
        yield f"{name}/{part}".strip("/"), array.astype(array.dtype.newbyteorder("="), copy=False)
