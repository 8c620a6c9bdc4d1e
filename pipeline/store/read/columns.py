"""Per-episode values that are in memory: those of the index, and those that `with_columns` has added."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.base.types import Array
from pipeline.store.codecs.sink import FrameSink
from pipeline.store.read.cost import Cost
from pipeline.store.read.plan import Outputs


@dataclass(frozen=True, eq=False, slots=True)
class ColumnRead:
    """A read of added columns, which needs no I/O. `places` has each row's place in them, or -1 to be left alone."""

    columns: Mapping[str, Array]
    places: Array

    def row_bytes(self) -> Array:
        return np.zeros(len(self.places))

    def run(self, out: Outputs) -> Cost:
        rows = (self.places >= 0).nonzero()[0]
        for name, column in self.columns.items():
            put_rows(out[name], rows, column[self.places[rows]])
        return Cost()


def put_rows(out: Array | FrameSink, rows: Array, values: Array) -> None:
    if isinstance(out, FrameSink):
        for row, value in zip(rows.tolist(), values, strict=True):
            out.put(row, value[None])
    elif values.dtype == object and len(values) and isinstance(values[0], np.ndarray) and values.ndim == 1:
        for row, value in zip(rows.tolist(), values, strict=True):
            out[row] = copy.copy(value)  # keeps a caller's edits out of the column
    else:
        out[rows] = values
