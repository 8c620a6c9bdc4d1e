"""Finds each episode's rows, and reads them."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.model.inputs import Input
from converters.model.refusals import BadInput, Fix
from converters.readers import arrow
from converters.readers.lerobot.columns import numbers_of
from converters.readers.lerobot.episodes import ListedEpisode
from pipeline.base.errors import DataError, some

_MOST_RUNS = 16  # of one episode; more show that rows are shuffled


class RowRange(NamedTuple):
    path: str
    start: int
    stop: int


def rows_in(runs: Sequence[RowRange]) -> int:
    return sum(run.stop - run.start for run in runs)


def scan(given: Input, paths: Sequence[str]) -> tuple[dict[int, list[RowRange]], list[str]]:
    """The runs by episode, and why files cannot be read. Pointers go stale, so the rows' `episode_index` decides."""
    found: dict[int, list[RowRange]] = {}
    problems = []
    for path in paths:
        try:
            for number, runs in _runs_of(given, path).items():
                found.setdefault(number, []).extend(runs)
        except DataError as error:
            problems.append(str(error))
    return found, problems


def _runs_of(given: Input, path: str) -> dict[int, list[RowRange]]:
    found: dict[int, list[RowRange]] = defaultdict(list)
    with contextlib.closing(arrow.Parquet(given.companion(path), path)) as table:
        if "episode_index" not in table.columns:
            raise DataError(f"{path} has no column 'episode_index'.")
        at = 0
        for batch in table.batches(["episode_index"]):
            numbers = numbers_of("episode_index", batch)
            edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
            for start, stop in itertools.pairwise(edges):
                runs = found[numbers[start].item()]
                first = runs.pop().start if runs and runs[-1].stop == at + start else at + start
                runs.append(RowRange(path, first, at + stop))
                if len(runs) > _MOST_RUNS:
                    raise DataError(f"{path} has the rows of its episodes mixed. Sort it by 'index'.")
            at += len(numbers)
    return found


class RowReader:
    """Keeps the last file open, since the next episode is likely in it too. `scanned` is for files that are shared."""

    def __init__(self, given: Input, scanned: Mapping[int, list[RowRange]] | None) -> None:
        self._given, self._scanned = given, scanned
        self._open: arrow.Parquet | None = None

    def of(self, episode: ListedEpisode) -> list[RowRange]:
        if not episode.length:
            raise DataError("it has no steps.")
        path, scanned = episode.data_path, self._scanned
        runs = [RowRange(path, 0, self.file(path).rows)] if scanned is None else scanned.get(episode.number, [])
        for choice in (runs, [run for run in runs if run.path == path]):  # a left-over file may hold it again
            if rows_in(choice) == episode.length:
                return choice
        paths = some(dict.fromkeys(run.path for run in runs))
        raise DataError(f"it is listed with {episode.length:,} steps, but has {rows_in(runs):,} rows in {paths}.")

    def file(self, path: str) -> arrow.Parquet:
        if self._open is None or self._open.name != path:
            self.close()
            self._open = arrow.Parquet(self._given.companion(path), path)
        return self._open

    def read(self, runs: Sequence[RowRange], columns: Sequence[str], start: int, stop: int) -> Any:
        """A table of an episode's steps."""
        tables = list(self._tables(runs, columns, start, stop))
        with arrow.as_data_errors(runs[0].path):
            return arrow.import_arrow().concat_tables(tables)

    def _tables(self, runs: Sequence[RowRange], columns: Sequence[str], start: int, stop: int) -> Iterator[Any]:
        for path, first, end in runs:
            if start < end - first and stop > 0:
                require(file := self.file(path), columns)
                yield file.read(columns, first + max(start, 0), min(first + stop, end))
            start, stop = start - (end - first), stop - (end - first)

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None


def require(file: arrow.Parquet, columns: Sequence[str]) -> None:
    if lacking := [name for name in columns if name not in file.columns]:
        raise BadInput(f"{file.name} has no column {lacking[0]!r}.", fixes=[Fix("to convert the rest", drop=lacking)])
