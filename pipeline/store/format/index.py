"""The index file: a table with a row per episode, then a column for each small per-episode field."""

import struct
from collections.abc import Mapping

import numpy as np
import xxhash

from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.store.codecs.general import SIZE_BYTES
from pipeline.store.codecs.registry import RAW
from pipeline.store.format import origins
from pipeline.store.format.fields import Field
from pipeline.store.format.manifest import Manifest, Section
from pipeline.store.format.names import MANIFEST

# `offset` is the logical offset of the episode's first chunk in its shard. `seal` keys its checksums.
ROW = np.dtype([("length", "<i8"), ("id", "<u8"), ("seal", "<u8"), ("offset", "<i8")])


def column_entry(value: Array, field: Field) -> bytes:
    """One episode's part of a column. A column is these parts end to end."""
    return value.tobytes() if field.is_fixed else bytes(RAW.encode(field, value[None]))


def sections(table: bytes, columns: Mapping[str, bytes]) -> tuple[Section, dict[str, Section]]:
    """Where they lie once they are joined in this order."""
    found, offset = [], 0
    for data in (table, *columns.values()):
        found.append(Section(offset, len(data), xxhash.xxh3_64_hexdigest(data)))
        offset += len(data)
    return found[0], dict(zip(columns, found[1:], strict=True))


def read_section(file: Location, section: Section) -> bytes:
    return checked(file, read_bytes(file, section.offset, section.size), section)


def read_bytes(file: Location, start: int = 0, size: int | None = None) -> bytes:
    try:
        return file.read(start, size)
    except FileNotFoundError:
        raise DataError(f"{file} is missing, or {MANIFEST} is another dataset's. Restore it from a copy.") from None


def checked(file: Location, data: bytes, section: Section) -> bytes:
    if len(data) != section.size or xxhash.xxh3_64_hexdigest(data) != section.checksum:
        raise _damaged(file, "fails its checksum" if len(data) == section.size else "is truncated")
    return data


def read_table(file: Location, manifest: Manifest) -> Array:
    data = read_section(file, manifest.table)
    if len(data) != ROW.itemsize * sum(shard.episodes for shard in manifest.shards):
        raise _damaged(file, "does not list the manifest's episodes")
    table = np.frombuffer(data, ROW)
    for name, most in (("length", limits.STEPS), ("offset", 2**56)):
        if table[name].min(initial=0) < 0 or table[name].max(initial=0) > most:
            raise _damaged(file, f"holds an impossible {name}")
    return table


def parse_column(file: Location, data: bytes, field: Field, count: int) -> Array:
    if field.is_fixed:
        if len(data) != count * field.nbytes:
            raise _damaged(file, "holds a column of the wrong size")
        return np.frombuffer(data, field.dtype).reshape(count, *field.known_shape)
    view, at = memoryview(data), 0
    column = field.blank((count,))
    for episode in range(count):
        end = at + SIZE_BYTES + int.from_bytes(view[at : at + SIZE_BYTES], "little")
        try:
            RAW.decode_value(field, view[at:end], column, episode)
        except DataError as error:
            raise _damaged(file, f"holds a bad value for episode {episode}") from error
        at = end
    return column


def read_origins(file: Location, section: Section, count: int) -> Array:
    data = read_section(file, section)
    try:
        return origins.parse(data, count)
    except (ValueError, struct.error) as error:
        raise _damaged(file, "holds a bad origin") from error


def _damaged(file: Location, problem: str) -> DataError:
    return DataError(f"{file} {problem}: it is damaged, or it and {MANIFEST} are of different datasets. Restore them.")
