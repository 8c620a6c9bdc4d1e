"""Plans the read of a listed group, whose records vary in size, from what its offsets group says. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.base import limits
from pipeline.base.types import Array
from pipeline.store.codecs.base import Wanted
from pipeline.store.codecs.registry import CODECS
from pipeline.store.format.layout import Group
from pipeline.store.read.plan import ReadPlan

_ROW_SHIFT = limits.STEPS.bit_length()
_MOST_ROWS = 1 << (62 - _ROW_SHIFT)
_PART_BYTES = 32 << 20


class Listing(NamedTuple):
    """The distinct records that some rows need, in order, and which of their steps go where."""

    rows: Array
    starts: Array
    sizes: Array
    steps: Array
    wanted: Wanted
    numbers: Array  # of the wanted steps, in their episodes


def listings(group: Group, plan: ReadPlan, steps: Array, places: Array, zero_pad: bool) -> Iterator[Listing]:
    """Covers the plan's rows, in parts that bound the memory for decoding.

    `places` is the (rows, steps, 2) that the offsets group holds for `steps`.
    """
    width, places = steps.shape[1], places.reshape(-1, 2)
    lengths = plan.entries["length"] if group.per_step else np.ones(len(plan.entries), np.int64)
    nearest = np.minimum(np.maximum(steps, 0), lengths[:, None] - 1)
    needed = ((plan.shards >= 0) & (lengths > 0))[:, None] & (nearest == steps if zero_pad else np.ones(width, bool))
    is_video = CODECS[group.codec].holds_video  # it is decoded in place, and its steps share directories
    row_bytes = 0 if is_video else (width + 2 * group.steps_per_record) * group.step_bytes
    at_once = min(_MOST_ROWS, max(1, _PART_BYTES // max(row_bytes, 1)))
    for first in range(0, len(steps), at_once):
        slots = needed[first : first + at_once].ravel().nonzero()[0] + first * width
        if not len(slots):
            continue
        row, numbers = slots // width, nearest.ravel()[slots]
        number, step_in_record = np.divmod(numbers, group.steps_per_record)
        names = np.unique(places[slots, 0], return_inverse=True)[1] if is_video else number
        leaders, record = _distinct((row - first << _ROW_SHIFT) + names)
        rows, (offsets, sizes) = row[leaders], places[slots[leaders]].T
        counts = np.minimum(group.steps_per_record, lengths[rows] - number[leaders] * group.steps_per_record)
        wanted = Wanted((counts.cumsum() - counts)[record] + step_in_record, slots)
        yield Listing(rows, plan.entries["offset"][rows] + offsets, sizes, counts, wanted, numbers)


def _distinct(keys: Array) -> tuple[Array, Array]:
    """The index and the inverse that np.unique gives, but quickly for keys that are sorted."""
    rises = keys[1:] - keys[:-1]
    if rises.min(initial=0) < 0:
        return np.unique(keys, return_index=True, return_inverse=True)[1:]
    leads = np.append(True, rises > 0)
    return leads.nonzero()[0], leads.cumsum() - 1
