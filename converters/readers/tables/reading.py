"""`probe` and `read` for any format that can open an input as tables."""

import contextlib
import glob
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np

from converters.model.format import Entry, Unit, failed
from converters.model.inputs import Input, natural_key
from converters.model.options import BORDER_ARRAYS, BOUNDARIES, Options
from converters.model.refusals import SKIP, BadInput, Question, bad_input
from converters.readers.tables import axes, episodes, groups, roles, step_files
from converters.readers.tables.table import Table, TableDescription
from pipeline.base import limits
from pipeline.base.errors import DataError

ACCEPTS = (*BOUNDARIES, *BORDER_ARRAYS, "per_episode", "steps_from", "axes", "align", "group")
_SAMPLED_INPUTS = 4
_SAMPLED_TABLES = 8  # of each

# A failed entry stands for a table that cannot be opened.
Tables = Generator[Table | Entry, None, None]
Opener = Callable[[Input, Options, Unit], Tables]


def probe(
    inputs: Sequence[Input], options: Options, opener: Opener, layout: str, sampled: int = _SAMPLED_INPUTS
) -> TableDescription:
    if options.axes == "none":
        options.refuse("a file per step (--axes none)", "episode_per_file", *BORDER_ARRAYS, "align", "group")
        inputs = sorted(inputs, key=lambda own: natural_key(own.root.path))
    sample = _sample(inputs, options, opener, sampled)
    fullest = sorted(sample, key=lambda table: -len(table.arrays))
    names = list(dict.fromkeys(name for own in fullest for name in (*own.arrays, *own.metadata, *own.context)))
    limits.check("The number of fields", len(names), limits.FIELDS)
    lost = [name for table in sample for finding in table.findings for name in finding.lost]
    options = replace(options, drop=[_with_members(name, names) for name in options.drop]).bound([*names, *lost])
    description = TableDescription(
        inputs=inputs,
        options=options,
        layout=layout,
        names=names,
        outside_id=frozenset(name for table in sample for name in table.context),
        compressed=any(table.is_compressed for table in sample),
    )
    return description if options.axes == "none" else roles.surveyed(description, sample)


def _with_members(name: str, names: Sequence[str]) -> str:
    """To drop a dict is to drop all that it holds."""
    is_dict = name not in names and any(own.startswith(f"{name}/") for own in names)
    return f"{glob.escape(name)}/*" if is_dict else name


def _sample(inputs: Sequence[Input], options: Options, opener: Opener, count: int) -> list[Table]:
    """The first tables of a few inputs from all over. Their files are closed, so only the shapes are of use."""
    sample: list[Table] = []
    errors: list[BadInput] = []
    spread = sorted(set(np.linspace(0, len(inputs) - 1, count, dtype=int).tolist()))
    for place, number in enumerate([*spread, *range(len(inputs))]):
        if place >= len(spread) and (sample or (errors and not options.skips_errors)):
            break
        try:
            with contextlib.closing(_tables(inputs[number], options, opener, Unit(number, 0))) as tables:
                for table in itertools.islice(_readable(tables), _SAMPLED_TABLES):
                    sample.append(next(axes.time_first(table, options)))
        except DataError as error:
            errors.append(bad_input(error, inputs[number], str(inputs[number])))
        except Question as question:
            raise question.at(inputs[number], str(inputs[number])) from None
    if not sample:
        first = errors[0] if errors else BadInput("it holds no episode.", inputs[0])
        fixes = [*first.fixes, *[SKIP] * (not options.skips_errors)]
        raise BadInput(first.problem, first.where, fixes, first.remedy, first.file)
    return sample


def _readable(tables: Tables) -> Iterator[Table]:
    """Raises the first one's error if none is."""
    failures, is_any_good = [], False
    for table in tables:
        if isinstance(table, Table):
            is_any_good = True
            yield table
        else:
            failures.append(table)
    if failures and not is_any_good:
        failures[0].load()


def _tables(given: Input, options: Options, opener: Opener, unit: Unit) -> Tables:
    with contextlib.closing(opener(given, options, unit)) as tables:
        for table in tables:
            yield from groups.episodes(table, options) if isinstance(table, Table) else [table]


def units(description: TableDescription, size: int) -> list[Unit]:
    """An input each or, if those are steps, a folder each, whose `start` and `stop` count inputs."""
    inputs = description.inputs
    sizes = [own.size + sum(stat.size for stat in own.companions.values()) for own in inputs]
    if description.options.axes != "none":
        return [Unit(number, own) for number, own in enumerate(sizes)]
    runs = (list(run) for _, run in itertools.groupby(range(len(inputs)), lambda number: inputs[number].root))
    return [Unit(run[0], sum(sizes[number] for number in run), run[0], run[-1] + 1) for run in runs]


def read(description: TableDescription, unit: Unit, opener: Opener) -> Iterator[Entry]:
    given, options = description.inputs[unit.input], description.options
    if options.axes == "none":
        files = description.inputs[unit.start : unit.stop]
        try:
            folder = step_files.table(files, unit.size, options, lambda file: _step(file, options, opener))
        except DataError as error:
            yield failed(given.root, error, unit.size)
        else:
            yield from (entry._replace(file=given.root.path) for entry in episodes.entries(folder, description))
        return
    with contextlib.closing(_tables(given, options, opener, unit)) as tables:
        for table in tables:
            yield from episodes.entries(table, description) if isinstance(table, Table) else [table]


def _step(file: Input, options: Options, opener: Opener) -> dict[str, object]:
    with contextlib.closing(_tables(file, options, opener, Unit(0, 0))) as tables:
        steps = [episodes.whole_values(table, table.arrays, options) for table in _readable(tables)]
    if len(steps) != 1:
        raise Question("it holds episodes, but --axes none takes a file for one step.", file)
    return steps[0]
