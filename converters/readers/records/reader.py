"""What the readers of record files share: cutting files into units, and taking samples."""

import itertools
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from converters.model.episode import SKIP_ADVICE
from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from converters.readers.records import arrayrecord, tfrecord
from converters.readers.records.record import Record
from converters.readers.units import even_units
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
        samples = _Samples(parse, self.options.skips_errors)
        spread = range(0, len(self.files), -(-len(self.files) // _SAMPLED_FILES))
        reserve = (number for number in range(len(self.files)) if number not in spread)  # if those have no good record
        for turn, number in enumerate(itertools.chain(spread, reserve)):
            if samples.found and (turn >= len(spread) or samples.size > _SAMPLED_BYTES):
                break
            samples.fill(self.records(Unit(number, 0)), share=(turn + 1) / len(spread))
        if not samples.found:
            problem = samples.first_problem or f"{self.files[0]} has no records."
            raise DataError(f"The input holds no episodes. {problem}")
        return samples.found


class _Samples(Generic[T]):
    def __init__(self, parse: Callable[[bytes | bytearray], T], skips_errors: bool) -> None:
        self._parse, self._skips_errors = parse, skips_errors
        self.found: list[tuple[str, T]] = []
        self.size = 0
        self.first_problem: str | None = None

    def fill(self, records: Iterator[Record], share: float) -> None:
        """Takes at least one good record, and goes on until this share of the allowance is used."""
        for record in records:
            self.size += len(record.data or b"")
            try:
                self.found.append((record.where, self._parse(record.take())))
            except DataError as error:
                self.first_problem = self.first_problem or f"{record.where}: {error}"
                if not self._skips_errors:
                    raise DataError(f"{self.first_problem} {SKIP_ADVICE}") from error
                continue
            if len(self.found) >= share * _SAMPLED_RECORDS or self.size >= share * _SAMPLED_BYTES:
                return
