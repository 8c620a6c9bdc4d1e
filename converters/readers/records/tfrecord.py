"""TFRecord framing, plain or inside gzip or zlib. Both CRCs of every record are checked."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from crc32c import crc32c

from converters.readers.records.record import Record
from pipeline.base import limits
from pipeline.base.errors import DataError

_HEADER, _FOOTER = 12, 4
_BLOCK = 1 << 16
_GROWTH = 1 << 24
_AGAIN = "Copy or download the file again."


def masked_crc(data: bytes | bytearray) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes | bytearray) -> int | None:
    if len(header) < _HEADER:
        return None
    length, crc = struct.unpack_from("<QI", header)
    return length if masked_crc(header[:8]) == crc else None


def compression(start: bytes) -> str | None:
    # The CRC comes first: a plain file whose first record has 35,615 bytes starts like gzip.
    if _length(start) is not None or len(start) < 2:
        return None
    if start.startswith(b"\x1f\x8b"):
        return "gzip"
    if start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0:
        return "zlib"
    return None


def is_tfrecord(start: bytes) -> bool:
    try:
        inflated = zlib.decompressobj(47).decompress(start, _HEADER) if compression(start) else start
    except zlib.error:
        return False
    return _length(inflated) is not None


class _Inflater(io.RawIOBase):
    """Reads any number of gzip members or zlib streams, one after another."""

    def __init__(self, file: BinaryIO, kind: str) -> None:
        self._file, self._kind, self._pending = file, kind, b""
        self._stream = zlib.decompressobj(47)
        self.produced = 0

    @property
    def ratio(self) -> float:
        return (self._file.tell() - len(self._pending)) / max(self.produced, 1)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = self._pending or self._file.read(_BLOCK)
            if self._stream.eof:
                if not data:
                    return 0
                self._pending = data = data.lstrip(b"\0")  # tape and block devices pad with zeros
                if not data:
                    continue
                self._stream = zlib.decompressobj(47)
            try:
                out = self._stream.decompress(data, len(buffer))
            except zlib.error as error:
                raise DataError(f"the {self._kind} stream is damaged ({error})") from error
            self._pending = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            if out:
                buffer[: len(out)] = out
                self.produced += len(out)
                return len(out)
            if not data and not self._stream.eof:
                raise DataError(f"the file is truncated in the middle of its {self._kind} stream")


def records(
    file: BinaryIO,
    name: str,
    size: int,
    start: int = 0,
    stop: int | None = None,
    number: int = 0,
    count: int | None = None,
) -> Iterator[Record]:
    """The records from byte `start`, where record `number` begins. Damage comes as a record with a problem.

    `count` is how many records the whole file should hold.
    """
    kind = compression(file.read(_HEADER))
    file.seek(start)
    inflater = _Inflater(file, kind) if kind else None
    stream: Any = io.BufferedReader(inflater, _BLOCK) if inflater else file
    at = start
    while stop is None or at < stop:
        where = f"{name}, record {number} (byte {at:,}{' after decompression' if kind else ''})"
        try:
            record = _next_record(stream, where, None if kind else size - at)
        except DataError as error:
            resume = None if kind else _next_header(file, at + 1, size)
            yield _damaged(where, error, 0 if kind else (resume or size) - at, is_last=resume is None)
            if resume is None:
                return
            at, number = file.seek(resume), number + 1
            count = None  # the bytes passed over may have held any number of records
            continue
        if record is None:
            yield from _miscounted(where, number, count)
            return
        at, number = at + record.size, number + 1
        if inflater:
            record.size = round(record.size * inflater.ratio)
        yield record


def _damaged(where: str, error: DataError, size: int, is_last: bool) -> Record:
    lost = "the rest of the file" if is_last else f"the {size:,} bytes up to the next intact record"
    return Record(where, size, problem=f"{error}, so {lost} cannot be read. {_AGAIN}")


def _miscounted(where: str, found: int, expected: int | None) -> Iterator[Record]:
    if expected is not None and found != expected:
        problem = f"the file ends after {found:,} records, but dataset_info.json lists {expected:,}. {_AGAIN}"
        yield Record(where, 0, problem=problem)


def _next_record(stream: BinaryIO, where: str, left: int | None) -> Record | None:
    header = stream.read(_HEADER)
    if not header:
        return None
    if len(header) < _HEADER:
        raise DataError(f"the file is truncated, {len(header)} bytes into the record's header")
    length = _length(header)
    if length is None:
        raise DataError(f"the length's CRC does not match (found {header.hex()}): it is damaged, or no TFRecord")
    if length > limits.RECORD_BYTES:
        raise DataError(f"the record claims {length:,} bytes, above the limit of {limits.RECORD_BYTES:,}")
    truncated = DataError(f"the file is truncated inside a record of {length:,} bytes")
    if left is not None and _HEADER + length + _FOOTER > left:
        raise truncated
    data: bytes | bytearray = stream.read(length if left is not None else min(length, _GROWTH))
    if len(data) < length:  # a compressed stream must deliver before more is allocated
        data = bytearray(data)
        try:
            while block := stream.read(min(length - len(data), _GROWTH)):
                data += block
        except MemoryError:
            raise DataError(f"a record of {length:,} bytes does not fit in memory") from None
    footer = stream.read(_FOOTER)
    if len(footer) < _FOOTER:
        raise truncated
    if masked_crc(data) != int.from_bytes(footer, "little"):
        return Record(where, _HEADER + length + _FOOTER, problem=f"the data's CRC does not match. {_AGAIN}")
    return Record(where, _HEADER + length + _FOOTER, data)


def _next_header(file: BinaryIO, start: int, size: int) -> int | None:
    """Looks for the next place that holds a length which fits the file, followed by its CRC."""
    for at in range(start, size, 16 * _BLOCK):
        file.seek(at)
        block = file.read(16 * _BLOCK + _HEADER - 1)
        if len(block) >= _HEADER:
            lengths = np.ndarray((len(block) - _HEADER + 1,), "<u8", block, strides=(1,))
            for place in ((lengths > 0) & (lengths < size - at)).nonzero()[0].tolist():
                if _length(block[place : place + _HEADER]) is not None:
                    return int(at + place)
    return None


def has_traces(start: bytes, size: int) -> bool:
    """Whether a file that does not begin like a TFRecord may be a damaged one: some CRC in it matches."""
    if kind := compression(start):
        try:
            start, size = zlib.decompressobj(47).decompress(start, 16 * _BLOCK), limits.RECORD_BYTES
        except zlib.error:
            return kind == "gzip" or start[:1] == b"\x78"  # other bytes pass for zlib's too easily
    if len(start) < _HEADER:
        return True
    for length in (int.from_bytes(start[:8], "little"), size - _HEADER - _FOOTER):  # as stated, or as the only record
        end = _HEADER + length
        if 0 < length <= len(start) and start[end : end + _FOOTER] == struct.pack("<I", masked_crc(start[_HEADER:end])):
            return True
    return _next_header(io.BytesIO(start), 0, size) is not None


def boundaries(file: BinaryIO, size: int, spacing: int) -> list[tuple[int, int]]:
    """(byte, record number) of records about `spacing` bytes apart, found by hopping from header to header."""
    found, at, number = [(0, 0)], 0, 0
    while (length := _length(file.read(_HEADER))) is not None and at + _HEADER + length + _FOOTER <= size:
        if at - found[-1][0] >= spacing:
            found.append((at, number))
        at, number = file.seek(at + _HEADER + length + _FOOTER), number + 1
    return found
