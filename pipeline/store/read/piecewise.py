"""Executes a plan some of whose outputs are sinks. Their frames pass through a small buffer, a piece at a time."""

from collections.abc import Iterator

import numpy as np

from pipeline.store.codecs.sink import PIECE_BYTES, FrameSink
from pipeline.store.read.executors import Executor
from pipeline.store.read.extents import Extents
from pipeline.store.read.plan import Failure, Outputs, ReadPlan, StepRead


def execute(executor: Executor, plan: ReadPlan, extents: Extents, out: Outputs) -> tuple[int, list[Failure]]:
    """As `executor.execute`."""
    if all(isinstance(output, np.ndarray) for output in out.values()):
        return executor.execute(plan, extents, out)
    whole, in_pieces = [], []
    for read in plan.reads:
        assert isinstance(read, StepRead)
        sunk = [target for target in read.targets if isinstance(out[target.key], FrameSink)]
        in_pieces += [read._replace(targets=(target,)) for target in sunk]
        if others := tuple(target for target in read.targets if not isinstance(out[target.key], FrameSink)):
            whole.append(read._replace(targets=others))
    total, failures = executor.execute(plan.with_reads(tuple(whole)), extents, out)
    for read in in_pieces:
        if not failures:
            bytes_read, failures = _feed(executor, plan, read, extents, out[read.targets[0].key])
            total += bytes_read
    return total, failures


def _feed(
    executor: Executor, plan: ReadPlan, read: StepRead, extents: Extents, sink: FrameSink
) -> tuple[int, list[Failure]]:
    (target,), width, total = read.targets, read.steps.shape[1], 0
    at_once = max(1, PIECE_BYTES // target.size)
    buffer = np.empty((at_once, *sink.blank.shape), sink.blank.dtype)
    for rows, columns in _pieces(plan, width, at_once):
        steps = np.ascontiguousarray(read.steps[rows, columns])
        frames = buffer[: steps.size]
        piece = ReadPlan(plan.groups, plan.entries[rows], plan.shards[rows], (read._replace(steps=steps),))
        bytes_read, failures = executor.execute(piece, extents, {target.key: frames})
        if failures:
            return total, [(rows.start + row, code, position) for row, code, position in failures]
        total += bytes_read
        sink.put(rows.start * width + columns.start, frames)
    return total, []


def _pieces(plan: ReadPlan, width: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Several whole rows, or a part of one. Rows that are to be left alone are in no piece."""
    edges = np.flatnonzero(np.diff(plan.shards >= 0, prepend=False, append=False))
    rows_at_once = max(1, most // width)
    for first, stop in edges.reshape(-1, 2).tolist():
        for row in range(first, stop, rows_at_once):
            for column in range(0, width, most):
                yield slice(row, min(row + rows_at_once, stop)), slice(column, column + most)
