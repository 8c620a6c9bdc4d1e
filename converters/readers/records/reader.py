"""What the readers of record files share: cutting files into units, and taking samples."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from converters.model.episode import SKIP_ADVICE
from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit, even_units
from converters.readers.records import arrayrecord, tfrecord
from converters.readers.records.record import Record
from pipeline.base.errors import DataError
from pipeline.files.local import Local

T = TypeVar("T")

_SAMPLED_FILES = 8
_SAMPLED_RECORDS = 32
_SAMPLED_BYTES = 32 << 20


class RecordReader(Reader):
    cuts_across_files = True

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self._container, self._counts = members.kind, members.record_counts
        self.compressed = self._container == arrayrecord.KIND or bool(
            tfrecord.compression(self.files[0].location.read(0, 12))
        )

    def units(self, size: int) -> list[Unit]:
        units = []
        for number, file in enumerate(self.files):
            # Hopping through a remote file would take a request per record.
            if file.size <= size or not isinstance(file.location, Local) or self.options.episode_per_file:
                units.append(Unit(number, file.size))
            elif self._container == arrayrecord.KIND:
                units += even_units(number, file.size, max(arrayrecord.count(file.location), 1), size)
            else:
                with file.location.open() as stream:
                    cuts = tfrecord.boundaries(stream, file.size, size)
                for (start, record), stop in itertools.zip_longest(cuts, [at for at, _ in cuts[1:]]):
                    units.append(Unit(number, (stop or file.size) - start, start, stop, record))
        return units

    def records(self, unit: Unit) -> Iterator[Record]:
        file = self.files[unit.file]
        count = self._counts.get(str(file))
        if self._container == arrayrecord.KIND:
            yield from arrayrecord.records(file.location, file.size, unit.start, unit.stop, count)
            return
        with file.location.open() as stream:
            yield from tfrecord.records(stream, str(file), file.size, unit.start, unit.stop, unit.record, count)

    def samples(self, parse: Callable[[bytes | bytearray], T]) -> list[tuple[str, T]]:
        """The first records of a few files from across the input, each with its place."""
        found: list[tuple[str, T]] = []
        total, first_problem = 0, None
        spread = range(0, len(self.files), -(-len(self.files) // _SAMPLED_FILES))
        for turn, number in enumerate([*spread, *(n for n in range(len(self.files)) if n not in spread)]):
            if found and (turn >= len(spread) or total > _SAMPLED_BYTES):
                break
            share = (turn + 1) / len(spread)
            for record in self.records(Unit(number, 0)):
                try:
                    total += len(record.data or b"")
                    found.append((record.where, parse(record.take())))
                except DataError as error:
                    first_problem = first_problem or f"{record.where}: {error}"
                    if not self.options.skips_errors:
                        raise DataError(f"{first_problem} {SKIP_ADVICE}") from error
                    continue
                if len(found) >= share * _SAMPLED_RECORDS or total >= share * _SAMPLED_BYTES:
                    break
        if not found:
            raise DataError(f"The input holds no episodes. {first_problem or f'{self.files[0]} has no records.'}")
        return found
