"""The records of other people's ArrayRecord files."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from array_record.python.array_record_module import ArrayRecordReader

from converters.model.inputs import FileKind
from converters.readers import damage
from converters.readers.records.record import Record
from pipeline.base.errors import DataError
from pipeline.files.local import Local
from pipeline.files.location import Location

_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 1 << 16, 24, 40  # of Riegeli, the format beneath


def _has_magic(start: bytes) -> bool:
    return start.startswith(b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f")


KIND = FileKind("arrayrecord", _has_magic, r"array_?record", holds_records=True)


@contextlib.contextmanager
def _local_path(file: Location) -> Iterator[str]:
    if isinstance(file, Local):
        yield file.path
        return
    with tempfile.NamedTemporaryFile() as copy, file.open() as source:
        shutil.copyfileobj(source, copy)
        copy.flush()
        yield copy.name


def _open(path: str) -> Any:
    reader = ArrayRecordReader(path, _OPTIONS)
    if not reader.ok():  # a damaged file opens without an exception, and reports no records
        _close(reader)
        if _is_plain_riegeli(path):
            raise DataError(
                "it is a whole Riegeli file without ArrayRecord's index, or its writer was never closed. Read it with "
                "the riegeli library, and write the episodes with pipeline.EpisodeWriter."
            )
        raise DataError("it is truncated or damaged, or no ArrayRecord file. Copy or download it again.")
    return reader


def _is_plain_riegeli(path: str) -> bool:
    """Whether the file ends with a whole chunk. An ArrayRecord is padded to whole blocks, and a cut falls anywhere."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = file.read(8)
        last_block = file.seek(size - size % _BLOCK)
        block = file.read()
    if not _has_magic(start) or len(block) < _BLOCK_HEADER:
        return False
    at = int.from_bytes(block[16:24], "little") if last_block else _BLOCK_HEADER  # where its first chunk begins
    while at + _CHUNK_HEADER <= len(block):
        header = block[at : at + _CHUNK_HEADER]
        data_bytes, records = int.from_bytes(header[8:16], "little"), int.from_bytes(header[25:32], "little")
        at += max(_CHUNK_HEADER + data_bytes, records)  # a chunk is padded to a byte per record
    return at == len(block)


def _close(reader: Any) -> None:
    """Only closing tells why a reader has failed."""
    try:
        reader.close()
    except RuntimeError as error:
        damage.raise_if_unread(error)


def count(file: Local) -> int:
    try:
        reader = _open(file.path)
    except DataError:
        return 0  # reading it reports the damage
    total: int = reader.num_records()
    _close(reader)
    return total


def records(file: Location, size: int, start: int, stop: int | None, expected: int | None) -> Iterator[Record]:
    with _local_path(file) as path:
        try:
            reader = _open(path)
        except DataError as error:
            yield Record(f"{file}, record {start}", size, problem=str(error))
            return
        try:
            total = reader.num_records()
            for number in range(start, total if stop is None else stop):
                record = Record(f"{file}, record {number}", size // total)
                try:
                    reader.seek(number)
                    record.data = reader.read()
                except (RuntimeError, IndexError, MemoryError) as error:
                    damage.raise_if_unread(error)
                    record.problem = f"it is damaged ({error}). Copy or download the file again."
                    _close(reader)
                    reader = _open(path)
                yield record
            if stop is None and expected not in (None, total):
                problem = f"the file has {total:,} records, but dataset_info.json lists {expected:,}."
                yield Record(f"{file}, record {total}", 0, problem=problem)
        finally:
            _close(reader)
