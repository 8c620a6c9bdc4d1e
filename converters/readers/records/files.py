"""Reads the records of either kind of file, and cuts files into units."""

import itertools
import re
from collections.abc import Iterator, Sequence

from converters.model.format import Unit
from converters.model.inputs import START_BYTES, Input
from converters.readers.records import arrayrecord, tfrecord
from converters.readers.records.record import Record
from converters.readers.records.tfds.catalogue import TfdsShard
from converters.readers.units import even_units
from pipeline.files.local import Local


def _is_array_record(file: Input, start: bytes) -> bool:
    """The name of a file with a damaged start tells which library can say what is wrong."""
    is_named_so = re.search(arrayrecord.NAME_HINT, file.location.name.lower())
    return arrayrecord.has_magic(start) or bool(is_named_so and start and not tfrecord.is_tfrecord(start))


def is_compressed(file: Input) -> bool:
    with file.open() as stream:
        start = stream.read(START_BYTES)
    return _is_array_record(file, start) or bool(tfrecord.compression(start))


def records(file: Input, start: int = 0, stop: int | None = None, number: int = 0) -> Iterator[Record]:
    count = file.count if isinstance(file, TfdsShard) else None
    with file.open() as stream:
        is_array_record = _is_array_record(file, stream.read(START_BYTES))
        stream.seek(0)
        if is_array_record:
            yield from arrayrecord.records(file, stream, start, stop, count)
        else:
            yield from tfrecord.records(stream, str(file), file.size, start, stop, number, count)


def units(inputs: Sequence[Input], size: int) -> Iterator[Unit]:
    """In a TFRecord, a unit's `start` and `stop` are bytes, and in an ArrayRecord they are records."""
    for number, file in enumerate(inputs):
        # Hopping through a remote file would take a request per record.
        if file.size <= size or not isinstance(file.location, Local):
            yield Unit(number, file.size)
            continue
        with file.open() as stream:
            if _is_array_record(file, stream.read(START_BYTES)):
                yield from even_units(number, file.size, max(arrayrecord.count(file.location), 1), size)
                continue
            stream.seek(0)
            cuts = tfrecord.boundaries(stream, file.size, size)
        for (start, first), stop in itertools.zip_longest(cuts, [at for at, _ in cuts[1:]]):
            yield Unit(number, (stop or file.size) - start, start, stop, first)
