"""What the readers of named arrays share: NumPy, HDF5 and pickle files differ only in how they open a table."""

import abc
import contextlib
import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from converters.model.episode import Entry, failed
from converters.model.inputs import has_gaps, natural_key
from converters.model.options import BOUNDARIES
from converters.readers import timeline, wording
from converters.readers.base import Reader, Unit
from converters.readers.tables import arrays, step_files
from converters.readers.tables.table import Table, plain
from converters.readers.units import folder_units
from pipeline.base.errors import DataError, UsageError

_SAMPLED_TABLES = 8


class TableReader(Reader):
    accepts: ClassVar[tuple[str, ...]] = (*BOUNDARIES, "episode_ends", "per_episode", "steps_from", "axes", "align")

    @abc.abstractmethod
    def tables(self, unit: Unit) -> Generator[tuple[Table | Entry, int], None, None]:
        """Each table with its share of the unit's bytes. A failed entry stands for one that cannot be opened."""

    def look(self) -> None:
        """Binds the names in the first table, and notes what the first few leave in doubt."""
        if self._has_step_files:
            self.options.refuse("a file per step (--axes none)", "episode_per_file", "episode_ends", "align", "group")
            self.files = sorted(self.files, key=lambda file: natural_key(file.location.parent.path))
        self.bind_from_first(self._names)
        if not (self.options.axes or self.options.cut or self.options.episode_ends):
            with contextlib.suppress(DataError):  # reported when that file is read
                self._note_vectors()

    @property
    def _has_step_files(self) -> bool:
        return self.options.axes == "none"

    def _names(self, number: int) -> list[str]:
        with contextlib.closing(self.tables(Unit(number, 0))) as tables:
            for table, _ in tables:
                if isinstance(table, Table):
                    return [*table.arrays, *table.metadata]
                if not self.options.skips_errors:
                    table.load()
        raise DataError("it holds no episode that can be read.")

    def _note_vectors(self) -> None:
        lengths, vectors = set(), []
        tables = (table for number in range(len(self.files)) for table, _ in self.tables(Unit(number, 0)))
        for table in itertools.islice(tables, _SAMPLED_TABLES):
            found = {
                name: a for name, a in getattr(table, "arrays", {}).items() if a.shape and self.options.keeps(name)
            }
            columns = {
                name: timeline.Column.of(a) for name, a in found.items() if not self.options.is_per_episode(name)
            }
            if len(columns) < 2:
                return
            lengths.add(steps := timeline.ranked_lengths(columns)[0])
            vectors = [n for n, a in found.items() if n in columns and a.shape == (steps,) and a.dtype.kind in "iuf"]
            vectors = [name for name in vectors if timeline.may_be_vector(name, steps) and not _counts(found[name])]
            if len(lengths) > 1 or not vectors:
                return
        if vectors:
            self.notes.append(wording.chance_note(vectors, lengths.pop()))

    def units(self, size: int) -> list[Unit]:
        if not self._has_step_files:
            return self.file_units(size)
        return folder_units(files for _, files in itertools.groupby(self.files, lambda file: file.location.parent))

    def file_units(self, size: int) -> list[Unit]:
        return super().units(size)

    def read(self, unit: Unit) -> Iterator[Entry]:
        for table, size in [(self._folder(unit), unit.size)] if self._has_step_files else self.tables(unit):
            if isinstance(table, Entry):
                yield table
                continue
            table = replace(table, has_siblings=len(self.files) > 1 and not table.is_episode)
            try:
                yield from self._counted(table, size)
            except DataError as error:
                yield failed(table.where, error)

    def _counted(self, table: Table, size: int) -> Iterator[Entry]:
        """Shares `size` bytes of input out among the episodes, by their steps."""
        try:
            listed = list(arrays.entries(table, self.options, self.findings))
        except MemoryError:
            raise DataError("an array that must be read whole does not fit in memory.") from None
        total = sum(entry.steps or 1 for entry in listed)
        for entry in listed:
            self.consumed += size * (entry.steps or 1) // total
            yield entry

    def _folder(self, unit: Unit) -> Table:
        files = self.files[unit.start : unit.stop]
        if has_gaps(step_files.numbers(files)):
            text = "numbers are missing among the files; the steps around each gap are joined"
            self.findings.add(text, files[0].location.parent, is_loss=True)
        return step_files.table(files, lambda step: self._step(unit.start + step))

    def _step(self, number: int) -> dict[str, Any]:
        steps = []
        for table, _ in self.tables(Unit(number, 0)):
            if isinstance(table, Entry):
                table.load()
                continue
            values = {name: plain(array[()]) for name, array in table.arrays.items() if self.options.reads(name)}
            steps.append(values | {name: v for name, v in table.metadata.items() if self.options.reads(name)})
        if len(steps) != 1:
            raise UsageError(f"--axes none takes a file for one step, but {self.files[number]} holds episodes.")
        return steps[0]


def _counts(array: Any) -> bool:
    """Whole numbers that rise evenly number the steps."""
    rises = np.diff(array[:64])
    return array.dtype.kind != "f" and len(rises) > 1 and bool(rises.min() == rises.max() > 0)
