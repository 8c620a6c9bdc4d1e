"""What a read takes from which shard, and where it puts it. Integers only; executors and storage do the I/O.

The kernel takes these tuples as they are, so kernel/module.c follows their order.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.types import Array
from pipeline.store.format import container
from pipeline.store.format.layout import Layout

# What an executor says of a row that failed. A negative code is an errno.
CUT_SHORT, FAILS_CHECKSUM, BUS_ERROR = 1, 2, 3
SCALING_PERIOD, _SCALING_ENTRIES = 24, 32

Failure = tuple[int, int, int]  # the row, the code, and the record's position in its file
Outputs = dict[Any, Any]  # arrays; `piecewise` and the codecs also take a `FrameSink`


class RowError(Exception):
    """One row cannot be read. Whoever knows the row's episode raises `kind`, with that before `problem`.

    The `file` at fault is the episode's shard, unless another is given.
    """

    def __init__(self, row: int, kind: type[Exception], problem: str, file: object = None) -> None:
        super().__init__(row, kind, problem, file)
        self.row, self.kind, self.problem, self.file = row, kind, problem, file


class Target(NamedTuple):
    """The `size` bytes at `offset` in each step go to `out[key]`; with a `scaling`, each as a float32."""

    key: Hashable
    offset: int
    size: int
    scaling: Array | None = None


class StepRead(NamedTuple):
    """Steps of a fixed-size group, as (rows, steps). One outside its episode gives zeros, or else the nearest step."""

    group: int
    steps: Array
    zero_pad: bool
    targets: tuple[Target, ...]


class RecordRead(NamedTuple):
    """Whole payloads. Each of `records` is a row of the plan, a logical offset, a size, and an offset in `out[key]`."""

    key: Hashable
    records: Array


class PacketRead(RecordRead):
    """A video's headers and packets."""


class ReadPlan(NamedTuple):
    """A row is a window of one episode. It has that episode's index entry, and its shard, or -1 to be left alone."""

    groups: Array
    entries: Array
    shards: Array
    reads: tuple[StepRead | RecordRead, ...]

    def with_reads(self, reads: tuple[StepRead | RecordRead, ...]) -> "ReadPlan":
        return ReadPlan(self.groups, self.entries, self.shards, reads)


def group_table(layout: Layout) -> Array:
    """The `groups` of a plan: (step_bytes, steps_per_record, per_step) of each fixed-size group."""
    rows = [(g.step_bytes, g.steps_per_record, g.per_step) for g in layout.groups if not g.is_indexed]
    return np.array(rows, np.int64).reshape(-1, 3)


def scaling_table(terms: Sequence[Array]) -> Array:
    """A target's `scaling`, from the coarse, fine, scale, shift, low and high of each channel.

    A byte `x` becomes `clip((x - coarse - fine) / scale + shift, low, high)`. The channels must divide the period.
    """
    return np.array([np.resize(term, _SCALING_ENTRIES) for term in terms], np.float32)


def records_of(plan: ReadPlan, read: StepRead | RecordRead) -> tuple[Array, Array, Array]:
    """The row, logical offset and size of each payload that a read needs. Some may come more than once."""
    if isinstance(read, RecordRead):
        row, start, size, _ = read.records[plan.shards[read.records[:, 0]] >= 0].T
        return row, start, size
    begin = plan.entries["offset"]
    for step_bytes, per_record, per_step in plan.groups[: read.group].tolist():
        begin = begin + container.extent(steps_in(plan, per_step), step_bytes, per_record)
    step_bytes, per_record, per_step = plan.groups[read.group].tolist()
    lengths = steps_in(plan, per_step)
    steps = read.steps.clip(0, lengths[:, None] - 1)
    needed = (steps == read.steps if read.zero_pad else True) & (steps >= 0) & (plan.shards >= 0)[:, None]
    row, number = needed.nonzero()[0], steps[needed] // per_record
    size = np.minimum(per_record, lengths[row] - number * per_record) * step_bytes
    return row, begin[row] + number * container.chunk_size(per_record * step_bytes) + container.lead(size), size


def steps_in(plan: ReadPlan, per_step: int) -> Array:
    """The steps that a group holds of each row's episode."""
    return np.asarray(plan.entries["length"] if per_step else np.ones(len(plan.entries), np.int64))
