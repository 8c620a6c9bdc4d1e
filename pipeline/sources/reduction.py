"""`source.reduce`: one value for each episode, from a field that is read a few megabytes at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.base import arguments
from pipeline.base.dtypes import is_float
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.statistics.compute import CHUNK_VALUES, Episodes, covering

_OPERATIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_ENDS = ("first", "last")


def reduced(source: Episodes, name: str, how: str, lengths: Array, name_of: Callable[[int], str]) -> Array:
    """Over each episode's first `lengths` steps."""
    arguments.choice("reduction", how, (*_OPERATIONS, *_ENDS))
    field = source.fields[name]
    if not field.per_step:
        raise UsageError(f"{name!r} has one value per episode already. Use source.column({name!r}).")
    if how not in _ENDS and (not field.is_fixed or field.dtype.kind == "c"):
        raise UsageError(f"{name!r} is {field.type_name}, and only real numbers of one shape have a {how}.")
    values = _ends(source, name, how, lengths) if how in _ENDS else _folded(source, name, how, lengths)
    if field.is_fixed and how not in ("sum", "any", "all") and not lengths.all():
        if not is_float(values.dtype):
            raise UsageError(
                f"{name_of(int(lengths.argmin()))} has no recorded step, and so no {how} of {name!r}. Select "
                "the others first, as in source.select(source.lengths > 0)."
            )
        values[lengths == 0] = np.nan
    return values


def _ends(source: Episodes, name: str, how: str, lengths: Array) -> Array:
    values, filled = source.fields[name].blank((len(lengths),)), lengths.nonzero()[0]
    steps = np.zeros_like(filled) if how == "first" else lengths[filled] - 1
    values[filled] = source.gather(filled, {name: steps[:, None]})[0][name][:, 0]
    return values


def _folded(source: Episodes, name: str, how: str, lengths: Array) -> Array:
    field, operation = source.fields[name], _OPERATIONS[how]
    dtype: Any = bool if how in ("any", "all") else field.dtype
    if operation is np.add:  # so that nothing overflows, and long sums keep their digits
        dtype = np.float64 if how == "mean" or is_float(dtype) else np.uint64 if dtype == np.uint64 else np.int64
    values = np.full((len(lengths), *field.known_shape), how == "all", dtype)
    for episodes, steps in covering(lengths, True, max(1, CHUNK_VALUES // max(math.prod(field.known_shape), 1))):
        part = operation.reduce(source.gather(episodes, {name: steps})[0][name].astype(dtype, copy=False), axis=1)
        is_first = steps is not None and not steps[0, 0]
        values[episodes] = part if is_first else operation(values[episodes], part)
    return values / lengths.clip(1).reshape(-1, *[1] * len(field.shape)) if how == "mean" else values
