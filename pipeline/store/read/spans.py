"""Which stretches of which shards a plan needs. No I/O."""

import numpy as np

from pipeline.base.types import Array
from pipeline.store.format import container
from pipeline.store.format.container import CHECK
from pipeline.store.read.plan import ReadPlan, StepRead, records_of

Span = tuple[int, int, int, int]  # the row that needs it, its shard, and where in the file it starts and stops
_BETWEEN_RECORDS = 128  # more than the headers of a chunk and a block take


def spans(plan: ReadPlan, sizes: Array, largest_hole: int) -> list[Span]:
    """One per window and group, unless it has larger holes. `sizes` has each shard's size, at which spans are cut."""
    groups, found = [], []
    for number, read in enumerate(plan.reads):
        found.append(records_of(plan, read))
        groups.append(read.group if isinstance(read, StepRead) else len(plan.groups) + number)
    if not any(len(rows) for rows, _, _ in found):
        return []
    rows, starts, lengths = map(np.concatenate, zip(*found, strict=True))
    windows = np.repeat(groups, [len(own) for own, _, _ in found]) * len(plan.shards) + rows
    order = np.lexsort((starts, windows))
    rows, starts, lengths, windows = rows[order], starts[order], lengths[order], windows[order]
    begins, ends = container.position(starts - CHECK), container.position(starts + lengths + CHECK - 1) + 1
    holes = begins[1:] - ends[:-1]
    # A stream asks for a window's steps in a row each, so a row that goes on from the one before joins its span.
    same_episode = (np.diff(plan.shards[rows]) == 0) & (np.diff(plan.entries["offset"][rows]) == 0)
    next_row = (np.diff(rows) == 1) & (np.diff(windows) == 1)
    goes_on = next_row & same_episode & (np.diff(begins) >= 0) & (holes <= _BETWEEN_RECORDS)
    leads = np.append(True, ~np.where(np.diff(windows) == 0, holes <= largest_hole, goes_on)).nonzero()[0]
    shards = plan.shards[rows[leads]]
    table = np.array([rows[leads], shards, begins[leads], np.minimum(np.maximum.reduceat(ends, leads), sizes[shards])])
    return list(zip(*table[:, (table[2] >= 0) & (table[2] < table[3])].tolist(), strict=True))


def size_of(needed: list[Span]) -> int:
    return sum(stop - start for _, _, start, stop in needed)
