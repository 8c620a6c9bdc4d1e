"""`source.with_columns`: per-episode fields that a view holds in memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.sources.table import AddedColumns, EpisodeTable
from pipeline.store.format.fields import Field, check_names
from pipeline.store.write import values


def with_columns(table: EpisodeTable, given: Mapping[str, Any]) -> EpisodeTable:
    fields, columns = {}, {}
    for name, own in arguments.mapping("columns", given).items():
        fields[name], columns[name] = _column(name, own, len(table))
    check_names({**table.fields, **fields})
    rest = table.only(table.fields.keys() - fields.keys())
    added = AddedColumns(columns, np.append(np.arange(len(table)), -1))
    return replace(rest, added=(*rest.added, added), fields={**table.fields, **fields})


def _column(name: str, given: Any, episodes: int) -> tuple[Field, Array]:
    """The field that the writer would make of these values, and they as a read gives them."""
    given = np.asanyarray(given) if hasattr(given, "__array__") else given
    is_sequence = isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0
    if not is_sequence or len(given) != episodes:
        found = f"has {len(given):,}" if is_sequence else f"is a {type(given).__name__}"
        raise UsageError(
            f"The column {name!r} needs a list or an array with a value for each of the source's {episodes:,} "
            f"episodes, but {found}. From a dict by id, make [by_id[id] for id in source.ids.tolist()]."
        )
    if getattr(given, "dtype", np.dtype(object)).kind in "OUT" and all(isinstance(value, str) for value in given):
        return Field(str, per_step=False), np.array(list(map(str, given)), object)  # ten times as fast as below
    field = replace(values.infer(name, given), codec="raw")
    conformed = values.conform(name, given, field)
    field = replace(field, per_step=False)
    if isinstance(conformed, np.ndarray):
        # The caller's later edits must change no batch. A mapped file may be larger than the memory, though.
        return field, conformed.copy() if conformed.flags.writeable else conformed
    column = field.blank((episodes,))
    for episode, value in enumerate(values.decoded(conformed, field)):
        column[episode] = np.array(value)[()]
    return field, column
