"""Which stretches of which shards a plan needs. No I/O."""

import numpy as np

from pipeline.base.types import Array
from pipeline.store.format import container
from pipeline.store.format.container import CHECK
from pipeline.store.read.plan import ReadPlan, StepRead, records_of

Span = tuple[int, int, int, int]  # the row that needs it, its shard, and where in the file it starts and stops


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
    leads = np.append(True, (windows[1:] != windows[:-1]) | (begins[1:] - ends[:-1] > largest_hole)).nonzero()[0]
    shards = plan.shards[rows[leads]]
    table = np.array([rows[leads], shards, begins[leads], np.minimum(np.maximum.reduceat(ends, leads), sizes[shards])])
    return list(zip(*table[:, (table[2] >= 0) & (table[2] < table[3])].tolist(), strict=True))
