"""Turns a table of named arrays into episodes, which are read a piece at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.model.format import Entry, Facts, Gap, Item, failed
from converters.model.options import Options
from converters.model.refusals import Question
from converters.readers import alignment
from converters.readers.tables import axes, encoded, roles
from converters.readers.tables.table import Table, TableDescription, Unreadable, check_size, plain, steps_at_once
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.store.toolkit import sniff_image


def entries(table: Table, description: TableDescription) -> Iterator[Entry]:
    try:
        for clip in axes.time_first(table, description.options):
            try:
                yield from _entries(clip, description)
            except DataError as error:
                yield failed(clip.where, error, clip.size)
    except DataError as error:
        yield failed(table.where, error, table.size)
    except MemoryError:
        yield failed(table.where, DataError("an array that must be read whole does not fit in memory."), table.size)
    except Question as question:
        raise question.at(table.where) from None


def _entries(table: Table, description: TableDescription) -> Iterator[Entry]:
    options = description.options
    limits.check("The number of fields", len(table.arrays), limits.FIELDS)
    _check_readable(table.arrays, options)
    table = encoded.recognised(table, options)
    found = roles.assign(table, description)
    shared = whole_values(table, found.whole, options)
    is_cut, total = len(found.edges) > 2, max(found.edges[-1], 1)
    for number, (begin, end) in enumerate(itertools.pairwise(found.edges)):
        yield Entry(
            f"{table.where}, steps {begin} to {end}" if is_cut else table.where,
            functools.partial(_items, table, found, shared, number, options),
            table.size * (end - begin) // total if is_cut else table.size,
            end - begin,
        )


def _check_readable(arrays: Mapping[str, Any], options: Options) -> None:
    for name, array in arrays.items():
        if isinstance(array, Unreadable) and options.needs(name):
            raise array.refusal(name)


def _each(arrays: Mapping[str, Any], options: Options, read: Callable[[str, Any], Any]) -> dict[str, Any]:
    """A dropped array is read only for the episode's id, and left out if it cannot be."""
    values = {}
    for name, array in arrays.items():
        try:
            values[name] = read(name, array)
        except DataError:
            if options.needs(name):
                raise
    return values


def whole_values(table: Table, arrays: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """These arrays as one value each, with the table's other such values."""

    def read(name: str, array: Any) -> Any:
        check_size(name, array)
        return array[()]

    _check_readable(arrays, options)
    values = {**table.metadata, **table.context, **_each(arrays, options, read)}
    return {name: plain(value, _keeps_bytes(name, options)) for name, value in values.items()}


def _keeps_bytes(name: str, options: Options) -> bool:
    declared = options.declared(name)
    return declared is not None and declared.dtype_name == "bytes"


def _items(table: Table, found: roles.Roles, shared: dict[str, Any], number: int, options: Options) -> Iterator[Item]:
    begin, end = found.edges[number : number + 2]
    is_last = number == len(found.edges) - 2  # only its end can have been filled up
    yield from (item for item in (*table.findings, *found.told) if is_last or not isinstance(item, Facts))
    own = {name: axes.entry_of(array, number) for name, array in found.listed.items()}
    metadata = shared | whole_values(replace(table, metadata={}, context={}), own, options) if own else shared
    rates = {getattr(array, "fps", None) for array in found.timed.values()} - {None}
    timed, at_once = found.timed, steps_at_once(*found.timed.values())
    starts = sorted({begin, *range(begin, end, at_once), *(step for step in table.gaps if begin < step < end)})
    for at, stop in zip(starts, [*starts[1:], end], strict=True):
        if at > begin and at in table.gaps:
            yield Gap(table.gaps[at])
        steps = _each(timed, options, functools.partial(_steps, begin=at, end=stop, options=options))
        timed = {name: timed[name] for name in steps}
        yield Episode(steps, metadata, fps=next(iter(rates)) if len(rates) == 1 else None)


def _steps(name: str, array: Any, begin: int, end: int, options: Options) -> Any:
    """Steps past the array's end, which --align asks for, are filled up."""
    check_size(name, array, skipped_axes=1)
    first, keeps_bytes = max(0, min(begin, array.shape[0] - 1)), _keeps_bytes(name, options)
    values = plain(array[first : min(end, array.shape[0])], keeps_bytes)
    if isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1 and not keeps_bytes:
        are_images = [isinstance(item, bytes) and bool(sniff_image(item)) for item in values]
        if any(are_images) and not all(are_images):
            raise encoded.no_image(name, first + are_images.index(False))
    declared = options.declared(name)
    if declared and declared.shape == (*getattr(values, "shape", ())[1:], 1):  # grey frames get their channel axis
        values = values[..., None]
    if (first, len(values)) == (begin, end - begin):
        return values
    return alignment.fitted(values, end - first)[begin - first :]
