"""Finds each episode's rows, and reads them."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.readers.lerobot.meta import Listed
from converters.readers.whole import arrow
from converters.readers.whole.folder import Folder
from converters.readers.wording import drop_flags
from pipeline.base.errors import DataError, some

_MOST_RUNS = 16  # of one episode; more show that rows are shuffled


class Run(NamedTuple):
    path: str
    start: int
    stop: int


class Whereabouts:
    """For files that hold many episodes. Pointers go stale, so the rows' own `episode_index` decides."""

    def __init__(self, folder: Folder, paths: Sequence[str]) -> None:
        self.runs: dict[int, list[Run]] = defaultdict(list)
        self.problems: list[str] = []  # of the files that cannot be read
        for path in paths:
            try:
                found = _scan(folder, path)
            except DataError as error:
                self.problems.append(str(error))
                continue
            for number, runs in found.items():
                self.runs[number] += runs

    def of(self, episode: Listed) -> list[Run]:
        runs = self.runs.get(episode.number, [])
        pointed_at = [run for run in runs if run.path == episode.data_path]
        for choice in (runs, pointed_at):  # a file that was left behind may hold the episode again
            if rows_in(choice) == episode.length:
                return choice
        if not runs:
            reason = self.problems[0] if self.problems else f"They should be in {episode.data_path}."
            raise DataError(f"no data file has its rows. {reason}")
        paths = some(dict.fromkeys(run.path for run in runs))
        raise DataError(f"it is listed with {episode.length:,} steps, but has {rows_in(runs):,} rows in {paths}.")


def rows_in(runs: Sequence[Run]) -> int:
    return sum(run.stop - run.start for run in runs)


def _scan(folder: Folder, path: str) -> dict[int, list[Run]]:
    found: dict[int, list[Run]] = defaultdict(list)
    with contextlib.closing(arrow.Parquet(folder.file(path), path)) as table:
        if "episode_index" not in table.columns:
            raise DataError(f"{path} has no column 'episode_index'.")
        at = 0
        for batch in table.batches(["episode_index"]):
            numbers = numbers_of("episode_index", batch)
            edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
            for start, stop in itertools.pairwise(edges):
                runs = found[numbers[start].item()]
                first = runs.pop().start if runs and runs[-1].stop == at + start else at + start
                runs.append(Run(path, first, at + stop))
                if len(runs) > _MOST_RUNS:
                    raise DataError(f"{path} has the rows of its episodes mixed. Sort it by 'index'.")
            at += len(numbers)
    return found


def numbers_of(name: str, table: Any) -> Any:
    """A column with one number per row, be it bare or in a list."""
    values = arrow.to_numpy(name, table[name])
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf" or values.size != len(values):
        raise DataError(f"{name!r} must hold one number per row, but is {table[name].type}.")
    return values.reshape(-1)


class Rows:
    """Keeps the last file open, since the next episode is likely in it too."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._open: arrow.Parquet | None = None

    def file(self, path: str) -> arrow.Parquet:
        if self._open is None or self._open.name != path:
            self.close()
            self._open = arrow.Parquet(self._folder.file(path), path)
        return self._open

    def read(self, runs: Sequence[Run], columns: Sequence[str], start: int, stop: int) -> Any:
        """A table of an episode's steps."""
        tables = list(self._tables(runs, columns, start, stop))
        with arrow.as_data_errors(runs[0].path):
            return arrow.import_arrow().concat_tables(tables)

    def _tables(self, runs: Sequence[Run], columns: Sequence[str], start: int, stop: int) -> Iterator[Any]:
        for path, first, end in runs:
            if start < end - first and stop > 0:
                file = self.file(path)
                if lacking := [name for name in columns if name not in file.columns]:
                    raise DataError(f"{path} has no column {lacking[0]!r}. Pass {drop_flags(lacking)}.")
                yield file.read(columns, first + max(start, 0), min(first + stop, end))
            start, stop = start - (end - first), stop - (end - first)

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None
