"""Gathers records that hold one step each into episodes, which may run across units and files."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from converters.model.episode import PIECE_BYTES, Episode, concatenated
from converters.model.format import Description, Entry, Facts, Item, Unit
from converters.model.inputs import SHARD, Input
from converters.model.options import Options
from converters.model.refusals import BadInput, bad_input
from converters.readers.cuts import Cut
from converters.readers.records import files, inference, lists
from converters.readers.records.layout import FeatureReader, Features, RecordLayout, by_name, fitted
from converters.readers.records.protos import Example
from converters.readers.records.record import Record
from pipeline.base.errors import DataError
from pipeline.store.toolkit import EncodedImages

_PIECE_STEPS = 4096


def split(example: Example, options: Options) -> tuple[Features, None]:
    return dict(sorted(lists.plain_features(example, options).items())), None


def fit(examples: Sequence[Example], options: Options) -> RecordLayout:
    """Every key is one value."""
    found = by_name([split(example, options)[0] for example in examples])
    fields = fitted(found, lambda name: inference.single(name, found[name], False, options), options)
    return RecordLayout({name: FeatureReader(field, lists.one) for name, field in fields.items()}, options, split)


def grouped(units: Iterable[Unit], size: int) -> list[Unit]:
    """Joins small files, since the records around a unit's start are read twice. See `_records`."""
    joined: list[Unit] = []
    for unit in units:
        are_whole = all(not own.start and own.stop is None for own in (*joined[-1:], unit))
        if joined and are_whole and unit.size and joined[-1].size + unit.size <= size:
            joined[-1] = joined[-1]._replace(size=joined[-1].size + unit.size)
        else:
            joined.append(unit)
    return joined


def _records(inputs: Sequence[Input], unit: Unit, lacks_files: bool) -> Iterator[tuple[Record, Input, bool]]:
    """All from the unit's start on, each with whether it is the unit's own: so are further files, within its size."""

    def hole(before: Input | None, after: Input | None, is_own: bool) -> Iterator[tuple[Record, Input, bool]]:
        if lacks_files and (beside := before or after) and _is_shard_between(before, after):
            yield Record(str(beside), 0, problem="the shard next to it is missing."), beside, is_own

    file, number = inputs[unit.input], unit.first
    yield from () if unit.input or unit.start else hole(None, file, True)
    for record in files.records(file, unit.start, unit.stop, number):
        yield record, file, True
        number += 1
    if unit.stop is not None:
        yield from ((record, file, False) for record in files.records(file, unit.stop, None, number))
    left = unit.size - file.size  # above 0 only for a group of whole files
    for before, file in itertools.pairwise(itertools.islice(inputs, unit.input, None)):
        yield from hole(before, file, left > 0)
        yield from ((record, file, left > 0) for record in files.records(file))
        left -= file.size
    yield from hole(inputs[-1], None, False)


def _is_shard_between(before: Input | None, after: Input | None) -> bool:
    one, two = (SHARD.fullmatch(str(file)) for file in (before, after))
    if one and two and one[1] == two[1]:
        return int(two[2]) > int(one[2]) + 1
    return bool((one and int(one[2]) + 1 < int(one[4])) or (two and int(two[2])))


class _Step(NamedTuple):
    episode: int
    record: Record
    file: Input
    nbytes: int
    values: Features | DataError


def entries(description: Description, unit: Unit, decode: Callable[[Record], Features]) -> Iterator[Entry]:
    """The episodes that begin in the unit. Without a cut, a unit is an episode.

    A unit cannot tell whether its first record begins an episode. So a cut belongs to the unit that holds the last
    good record before it: a unit passes over its records up to the first cut it sees, and reads on past its end.
    """
    cut = Cut(description.options) if description.options.cut else None
    inputs = description.inputs if cut else description.inputs[: unit.input + 1]
    is_first = not cut or not (unit.input or unit.start)

    def steps() -> Iterator[_Step]:
        episode, last, last_is_own = 0, None, False
        damage: _Step | None = None
        for record, file, is_own in _records(inputs, unit, bool(cut and description.problems)):
            if not (is_own or episode or is_first or last_is_own):
                return  # no episode begins in this unit
            nbytes = len(record.data or b"")
            try:
                values = decode(record)
            except DataError as error:
                yield (step := _Step(episode, record, file, 0, error))
                damage = damage or step
                continue
            if cut:
                mark = cut.marks({key: [values[key]] for key in cut.keys})[0]
                if last is not None and cut.between(last, mark):
                    if not last_is_own:
                        return
                    episode += 1
                    if damage and cut.kind != "episode_start":  # it may have been this episode's first step
                        yield damage._replace(episode=episode)
                last, last_is_own, damage = mark, is_own, None
            yield _Step(episode, record, file, nbytes, values)

    for episode, own in itertools.groupby(steps(), lambda step: step.episode):
        if episode or is_first:
            first = next(own)
            yield Entry(first.record.where, partial(_pieces, first, own), file=str(first.file))  # noqa: B031


def _pieces(first: _Step, rest: Iterator[_Step]) -> Iterator[Item]:
    held: list[Features] = []
    nbytes = size = 0
    for step in itertools.chain([first], rest):
        if isinstance(step.values, DataError):
            bad = [(s.record.where, bad_input(s.values, "").problem) for s in rest if isinstance(s.values, DataError)]
            others = "".join(f" Also {where}: {problem}" for where, problem in bad)
            own = bad_input(step.values, "")
            problem = f"{own.problem} It spoils the episode that begins at {first.record.where}.{others}"
            raise BadInput(problem, step.record.where, own.fixes, file=str(step.file)) from step.values
        if nbytes >= PIECE_BYTES or len(held) >= _PIECE_STEPS:
            yield from (Facts(size=size), _stacked(held))
            held, nbytes, size = [], 0, 0
        held.append(step.values)
        nbytes, size = nbytes + step.nbytes, size + step.record.size
    yield from (Facts(size=size), _stacked(held))


def _stacked(steps: Sequence[Features]) -> Episode:
    def column(values: list[Any]) -> Any:
        if isinstance(values[0], EncodedImages):
            return concatenated(values)
        regular = len({np.shape(value) for value in values}) == 1 and not isinstance(values[0], str | bytes)
        return np.stack(values) if regular else values

    names = set(steps[0]).intersection(*steps)  # a dropped field may be absent or unreadable in some
    return Episode({name: column([step[name] for step in steps]) for name in steps[0] if name in names})
