"""A pickle, or a `.npy` of objects, that holds a list of step dicts or a dict of arrays."""

import io
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from converters.model.episode import Entry
from converters.model.inputs import FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers.base import Unit
from converters.readers.jasmine import unpickle
from converters.readers.pickles import columns
from converters.readers.tables import npy
from converters.readers.tables.reader import TableReader
from converters.readers.tables.table import Table
from pipeline.base import limits
from pipeline.base.errors import DataError, UsageError

PICKLE = FileKind("pickle", lambda start: False)  # beside other inputs a pickle is a side file, so `reclaim` decides
_START_BYTES = 256


class PickleReader(TableReader):
    kinds = (PICKLE,)
    subject = "pickled steps"
    layout = "pickled steps"

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self._lists_episodes = options.axes == "episode,step" and _is_list(_load(self.files[0]))
        if self._lists_episodes:
            self.options = replace(options, axes="step")
        self.look()

    @classmethod
    def reclaim(cls, files: Sequence[InputFile]) -> list[InputFile]:
        kind = npy.NUMPY if any(file.kind == npy.NUMPY for file in files) else None
        others = [file for file in files if file.kind not in (kind, None) and (file.is_frame or not file.may_be_frame)]
        candidates = [file for file in files if file.kind == kind and file.size]
        if others or not candidates or (kind and not _is_pickled(candidates[0])):
            return list(files)
        pickled = set(filter(_is_pickled, candidates))
        return [replace(file, kind=PICKLE) if file in pickled else file for file in files]

    def tables(self, unit: Unit) -> Generator[tuple[Table | Entry, int], None, None]:
        file = self.files[unit.file]
        value = _load(file)
        if not self._lists_episodes:
            if not self.options.axes and columns.are_episodes(value):
                raise UsageError(
                    f"{file}: each dict in its list holds arrays of one length. Pass --axes episode,step if each is "
                    "an episode, or --axes step if each is a step."
                )
            yield self._table(str(file), file, value), unit.size
        elif _is_list(value):
            for number, episode in enumerate(value):
                yield self._table(f"{file}, episode {number}", file, episode), unit.size // len(value)
        else:
            raise DataError("it holds no list of episodes, as the first file does.")

    def _table(self, where: str, file: InputFile, value: Any) -> Table:
        arrays, blank = columns.of(value, self.options.reads)
        for name in blank:
            self.findings.add(f"{name!r} is None throughout, and is left out", file, is_loss=False)
        return Table(where, str(file), arrays)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)


def _is_pickled(file: InputFile) -> bool:
    start = file.location.read(0, _START_BYTES)
    if file.kind:
        return start.startswith(b"\x93NUMPY") and b"'descr': '|O'" in start
    return unpickle.has_magic(start)


def _load(file: InputFile) -> Any:
    limits.check("The size in bytes of a pickle", file.size, limits.RECORD_BYTES)
    stream = io.BytesIO(file.location.read())
    if stream.getvalue().startswith(b"\x93NUMPY"):
        with npy.as_data_errors():
            npy.read_header(stream)
    return unpickle.load(stream.read(), objects=True)
