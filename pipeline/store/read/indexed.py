"""Plans the read of an indexed group, whose records vary in size: which are needed, and then where they lie. No I/O."""

from typing import NamedTuple

import numpy as np

from pipeline.base import limits
from pipeline.base.types import Array
from pipeline.store.codecs.base import Wanted
from pipeline.store.codecs.registry import CODECS
from pipeline.store.format.layout import Group
from pipeline.store.read.plan import ReadPlan, steps_in

_ROW_SHIFT = limits.STEPS.bit_length()
_MOST_ROWS = 1 << (62 - _ROW_SHIFT)
_PART_BYTES = 64 << 20


class Listing(NamedTuple):
    """The distinct records that some rows need, in order, and which of their steps go where."""

    rows: Array
    starts: Array
    sizes: Array
    steps: Array
    wanted: Wanted
    numbers: Array  # of the wanted steps, in their episodes

    def without_repeats(self) -> "Listing":
        """For a video, whose steps share directories: each of a row's only once."""
        ranks = np.unique(self.starts, return_inverse=True)[1]
        leaders, record = _distinct((self.rows - self.rows[0] << _ROW_SHIFT) + ranks)
        rows, starts, sizes, steps = (column[leaders] for column in self[:4])
        return Listing(rows, starts, sizes, steps, Wanted(record[self.wanted.steps], self.wanted.slots), self.numbers)


class Choice(NamedTuple):
    """All of a `Listing` that is known before the offsets group has been read."""

    rows: Array
    episode_offsets: Array
    offsets_at: Array  # for each record, a slot whose entry in the offsets group locates it
    steps: Array
    wanted: Wanted
    numbers: Array

    def located(self, places: Array) -> Listing:
        """`places` is the (slots, 2) that the offsets group holds."""
        offsets, sizes = places.take(self.offsets_at, axis=0).T
        return Listing(self.rows, self.episode_offsets + offsets, sizes, self.steps, self.wanted, self.numbers)


class IndexedSteps(NamedTuple):
    """The (rows, steps) to read of one field. Its `choices` are parts that bound the memory for decoding."""

    steps: Array
    choices: list[Choice]
    blank_slots: list[int]  # which are padded with zeros


def plan_indexed(group: Group, plan: ReadPlan, steps: Array, zero_pad: bool) -> IndexedSteps:
    width, active = steps.shape[1], (plan.shards >= 0)[:, None]
    lengths = steps_in(plan, group.per_step)
    nearest = np.minimum(np.maximum(steps, 0), lengths[:, None] - 1)
    found = (nearest >= 0) & (nearest == steps) if zero_pad else nearest >= 0
    needed, at_once = active & found, _rows_at_once(group, width)
    choices = []
    for first in range(0, len(steps), at_once):
        if len(slots := needed[first : first + at_once].ravel().nonzero()[0] + first * width):
            choices.append(_choose(group, plan, lengths, slots // width, slots, nearest.take(slots)))
    return IndexedSteps(steps, choices, np.flatnonzero(active & ~found).tolist() if zero_pad else [])


def _rows_at_once(group: Group, width: int) -> int:
    codec = CODECS[group.codec]
    if codec.holds_video:  # only its packets are held
        return _MOST_ROWS
    copies = 1 if codec.holds_images else 2  # the payloads, and what they expand to before it is handed out
    row_bytes = copies * (width + 2 * (group.steps_per_record - 1)) * group.step_bytes
    return min(_MOST_ROWS, max(1, _PART_BYTES // max(row_bytes, 1)))


def _choose(group: Group, plan: ReadPlan, lengths: Array, row: Array, slots: Array, numbers: Array) -> Choice:
    """Each of the `slots` is in a `row`, and takes the step of that row's episode that `numbers` gives."""
    number, step_in_record = np.divmod(numbers, group.steps_per_record)
    leaders, record = _distinct((row - row[0] << _ROW_SHIFT) + number)
    rows = row[leaders]
    counts = np.minimum(group.steps_per_record, lengths[rows] - number[leaders] * group.steps_per_record)
    wanted = Wanted((counts.cumsum() - counts)[record] + step_in_record, slots)
    return Choice(rows, plan.entries["offset"][rows], slots[leaders], counts, wanted, numbers)


def _distinct(keys: Array) -> tuple[Array, Array]:
    """The index and the inverse that np.unique gives, but quickly for keys that are sorted."""
    rises = keys[1:] - keys[:-1]
    if rises.min(initial=0) < 0:
        return np.unique(keys, return_index=True, return_inverse=True)[1:]
    leads = np.concatenate([[True], rises > 0])
    return leads.nonzero()[0], leads.cumsum() - 1
