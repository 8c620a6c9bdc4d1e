"""Executes a plan some of whose outputs are sinks. Their frames pass through a small buffer, a piece at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.store.codecs.sink import PIECE_BYTES, FrameSink
from pipeline.store.format.fields import Field
from pipeline.store.read.plan import Outputs, ReadPlan, RowError, StepRead
from pipeline.store.read.shards import ShardBytes


def execute(source: ShardBytes, plan: ReadPlan, out: Outputs, fields: Mapping[str, Field]) -> None:
    """As `source.execute`."""
    if all(isinstance(output, np.ndarray) for output in out.values()):
        source.execute(plan, out)
        return
    whole, in_pieces = [], []
    for read in plan.reads:
        assert isinstance(read, StepRead)
        fused = [target for target in read.targets if isinstance(out[target.key], FrameSink)]
        in_pieces += [read._replace(targets=(target,)) for target in fused]
        if others := tuple(target for target in read.targets if not isinstance(out[target.key], FrameSink)):
            whole.append(read._replace(targets=others))
    if whole:
        source.execute(plan.with_reads(tuple(whole)), out)
    for read in in_pieces:
        _feed(source, plan, read, out[name := read.targets[0].key], fields[str(name)])


def _feed(source: ShardBytes, plan: ReadPlan, read: StepRead, sink: FrameSink, field: Field) -> None:
    (target,), width = read.targets, read.steps.shape[1]
    at_once = max(1, PIECE_BYTES // target.size)
    buffer = np.empty((at_once, *field.known_shape), field.dtype)
    for rows, columns in _pieces(plan, width, at_once):
        steps = np.ascontiguousarray(read.steps[rows, columns])
        frames = buffer[: steps.size]
        piece = ReadPlan(plan.groups, plan.entries[rows], plan.shards[rows], (read._replace(steps=steps),))
        try:
            source.execute(piece, {target.key: frames})
        except RowError as error:
            error.row += rows.start
            raise
        sink.put(rows.start * width + columns.start, frames)


def _pieces(plan: ReadPlan, width: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Several whole rows, or a part of one. Rows that are to be left alone are in no piece."""
    edges = np.flatnonzero(np.diff(plan.shards >= 0, prepend=False, append=False))
    rows_at_once = max(1, most // width)
    for first, stop in edges.reshape(-1, 2).tolist():
        for row in range(first, stop, rows_at_once):
            for column in range(0, width, most):
                yield slice(row, min(row + rows_at_once, stop)), slice(column, column + most)
