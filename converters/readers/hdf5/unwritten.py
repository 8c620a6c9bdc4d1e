"""Steps that a recorder made room for and never wrote. HDF5 hands out the fill value for them without a word."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.findings import Finding
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix
from converters.readers import timeline
from converters.readers.hdf5.arrays import Dataset
from converters.readers.tables.table import DerivedArray, Table, Unreadable, check_size, step_bytes, steps_at_once
from pipeline.base import limits
from pipeline.base.errors import some

_TRIM = Fix("to end the episode where the recording ends", absent_chunks="trim")
_FILL = Fix("if the fill value is what was meant there", absent_chunks="fill")


def settled(table: Table, options: Options) -> Table:
    """The table as --absent-chunks has it. Without that, one with unwritten steps is refused."""
    datasets = {name: array for name, array in table.arrays.items() if isinstance(array, Dataset)}
    absent = {name: steps for name, array in datasets.items() if (steps := array.unwritten())}
    needed = list(filter(options.needs, absent))
    if options.absent_chunks == "fill":
        for name, steps in absent.items():
            size = len(steps) * step_bytes(datasets[name])
            limits.check(f"The size in bytes of what was never written of {name!r}", size, limits.VALUE_BYTES)
        text = f"all or part of {some(map(repr, needed))} was never written, and holds only its fill value"
        return table.noting(Finding(text)) if needed else table
    timed = _timed(datasets, options)
    length = min((array.shape[0] for array in timed.values()), default=0)
    recorded = _recorded_steps(timed, absent, length)
    short = [name for name in needed if name in timed and 0 < absent[name].start < recorded]
    end = min([recorded, *(_end_before(absent[name].start, name, timed[name]) for name in short)])
    holes = [name for name in absent if name not in timed or absent[name].start < end]
    if end < length and options.absent_chunks != "trim":
        blank = some(map(repr, short)) or "all"
        problem = f"it has room for {length:,} steps, but {blank} is blank or was never written from step {end:,} on."
        is_sparse = recorded == length > 2 * end  # as a reward that is written only where there is one
        raise BadInput(problem, fixes=[_FILL] if is_sparse else [_TRIM, _FILL])
    if holes_needed := list(filter(options.needs, holes)):
        problem = f"all or part of {some(map(repr, holes_needed))} was never written."
        raise BadInput(problem, fixes=[*[_FILL] * (end == length), Fix("to do without", drop=holes_needed)])
    arrays = {**table.arrays, **dict.fromkeys(holes, Unreadable("was never written."))}
    if end == length:
        return replace(table, arrays=arrays)
    arrays |= {
        n: DerivedArray((end, *own.shape[1:]), own.dtype, own.__getitem__) for n, own in timed.items() if n not in holes
    }
    return table.noting(Finding("--absent-chunks trim: the blank steps at the end are left out"), arrays=arrays)


def _timed(datasets: Mapping[str, Dataset], options: Options) -> dict[str, Dataset]:
    columns = {name: timeline.ArrayInfo.of(own) for name, own in datasets.items() if own.shape and options.needs(name)}
    if not columns or options.axes in ("none", "reversed") or options.episode_ends or options.episode_lengths:
        return {}
    length = timeline.ranked_lengths(columns)[0]
    fitting = {
        name: own for name, own in datasets.items() if own.shape and own.shape[0] and abs(own.shape[0] - length) <= 1
    }
    return dict(sorted(fitting.items(), key=lambda item: step_bytes(item[1])))  # the cheapest to look at first


def _recorded_steps(timed: Mapping[str, Dataset], absent: Mapping[str, range], length: int) -> int:
    """Room that was never written shows as absent chunks or, in a chunk or an array without any, as the fill value."""
    is_sure, ends = bool(absent.keys() & timed.keys()), []
    for name, array in timed.items():
        ends.append(_end_of_values(name, array, min(array.stored_steps(), length)))
        if ends[-1] >= length - (not is_sure):
            return length
    if not is_sure and sum(map(bool, ends)) < 2:  # one array may well come to rest
        return length
    return max(ends, default=length)


def _end_before(absent: int, name: str, array: Dataset) -> int:
    """The last chunk that was written may be so only in part."""
    end = _end_of_values(name, array, absent)
    return end if end > absent - array.dataset.chunks[0] else absent


def _end_of_values(name: str, array: Dataset, stop: int) -> int:
    check_size(name, array, skipped_axes=1)
    at_once = 1
    while stop:
        start = max(0, stop - at_once)
        values = array.dataset[start:stop]
        if len(steps := _are_set(values, array.dataset).any(axis=tuple(range(1, values.ndim))).nonzero()[0]):
            return start + int(steps[-1]) + 1
        stop, at_once = start, min(8 * at_once, steps_at_once(array))
    return 0


def _are_set(values: Any, dataset: Any) -> Any:
    if values.dtype.hasobject:
        return np.reshape([not hasattr(item, "__len__") or len(item) > 0 for item in values.flat], values.shape)
    fill = dataset.fillvalue
    return ~np.isnan(values) if values.dtype.kind == "f" and np.isnan(fill) else values != fill
