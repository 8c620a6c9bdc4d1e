"""The records of other people's ArrayRecord files."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from array_record.python.array_record_module import ArrayRecordReader

from converters.model.inputs import Input
from converters.readers import damage
from converters.readers.records.record import Record
from pipeline.base.errors import DataError
from pipeline.files.local import Local

NAME_HINT = r"array_?record"
_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"


def has_magic(start: bytes) -> bool:
    return start.startswith(b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f")


@contextlib.contextmanager
def _local_path(file: Input, source: BinaryIO) -> Iterator[str]:
    if isinstance(file.location, Local):
        yield file.location.path
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(source, copy)
        copy.flush()
        yield copy.name


def _open(path: str) -> Any:
    reader = ArrayRecordReader(path, _OPTIONS)
    if not reader.ok():  # a damaged file opens without an exception, and reports no records
        _close(reader)
        raise DataError(
            "it is truncated or damaged, or a Riegeli file without ArrayRecord's index, as when its writer was never "
            "closed. Copy or download it again, or read it with the riegeli library in a reader function."
        )
    return reader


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


def records(file: Input, source: BinaryIO, start: int, stop: int | None, expected: int | None) -> Iterator[Record]:
    with _local_path(file, source) as path:
        try:
            reader = _open(path)
        except DataError as error:
            yield Record(f"{file}, record {start}", file.size, problem=str(error))
            return
        try:
            total = reader.num_records()
            for number in range(start, total if stop is None else stop):
                record = Record(f"{file}, record {number}", file.size // total)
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
