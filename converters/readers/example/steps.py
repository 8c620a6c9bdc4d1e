"""Gathers records that hold one step each into episodes, which may run across files."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.model.episode import PIECE_BYTES, Entry, Episode, LocatedError, concatenated
from converters.model.inputs import InputFile
from converters.readers.base import Unit
from converters.readers.cuts import Cut
from converters.readers.records.record import Record
from pipeline.base.errors import DataError
from pipeline.store.toolkit import EncodedImages

_PIECE_STEPS = 4096


class _Step(NamedTuple):
    episode: int
    where: str
    size: int
    values: dict[str, Any] | DataError
    unit: int


def episodes(
    units: Sequence[Unit],
    first: int,
    stop: int,
    files: Sequence[InputFile],
    records: Callable[[Unit], Iterator[Record]],
    decode: Callable[[Record], dict[str, Any]],
    cut: Cut | None,
    tally: Callable[[int], None],
) -> Iterator[Entry]:
    """Without a `cut`, each unit is an episode.

    A task cannot tell whether its first record begins an episode. So a cut belongs to the task that holds the last
    good record before it: a task passes over its records up to the first cut it sees, and reads on past its end.
    """

    def steps() -> Iterator[_Step]:
        episode, last, last_unit = 0, None, first
        damage: list[_Step] = []
        for number in range(first, len(units) if cut else stop):
            for record in records(units[number]):
                size = len(record.data or b"")
                tally(record.size if number < stop else 0)
                try:
                    values = decode(record)
                except DataError as error:
                    damage = damage or [_Step(episode, record.where, 0, error, number)]
                    yield _Step(episode if cut else number, record.where, 0, error, number)
                    continue
                if cut:
                    mark = cut.marks({key: [values[key]] for key in cut.keys})[0]
                    if last is not None and cut.between(last, mark):
                        if last_unit >= stop:
                            return
                        episode += 1
                        if damage and cut.kind != "episode_start":  # it may have been this episode's first step
                            yield damage[0]._replace(episode=episode)
                    elif first and not episode and number >= stop:
                        return  # no episode begins in this task
                    last, last_unit, damage = mark, number, []
                yield _Step(episode if cut else number, record.where, size, values, number)

    for episode, group in itertools.groupby(steps(), lambda step: step.episode):
        if episode or not first:
            yield _entry(group, lambda unit: str(files[units[unit].file]))


def _entry(steps: Iterator[_Step], file_of: Callable[[int], str]) -> Entry:
    start = next(steps)
    return Entry(start.where, lambda: _pieces(start.where, itertools.chain([start], steps)), file=file_of(start.unit))


def _pieces(begins: str, steps: Iterator[_Step]) -> Iterator[Episode]:
    held: list[dict[str, Any]] = []
    size = 0
    for step in steps:
        if isinstance(step.values, DataError):
            others = "".join(f" Also {s.where}: {s.values}" for s in steps if isinstance(s.values, DataError))
            raise LocatedError(step.where, f"It spoils the episode that begins at {begins}.{others}") from step.values
        if size >= PIECE_BYTES or len(held) >= _PIECE_STEPS:
            yield _stacked(held)
            held, size = [], 0
        held.append(step.values)
        size += step.size
    yield _stacked(held)


def _stacked(steps: list[dict[str, Any]]) -> Episode:
    def column(values: list[Any]) -> Any:
        if isinstance(values[0], EncodedImages):
            return concatenated(values)
        regular = len({np.shape(value) for value in values}) == 1 and not isinstance(values[0], str | bytes)
        return np.stack(values) if regular else values

    return Episode({name: column([step[name] for step in steps]) for name in steps[0]})
