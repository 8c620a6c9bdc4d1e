"""Plans the read of a listed group, whose records vary in size, from what its offsets group says. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.base import limits
from pipeline.base.types import Array
from pipeline.store.codecs.base import Payloads, Wanted
from pipeline.store.format.layout import Group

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

    def records(self) -> Array:
        """As a `RecordRead` takes them, with the payloads end to end."""
        return np.array([self.rows, self.starts, self.sizes, self.sizes.cumsum() - self.sizes]).T.copy()

    def payloads(self, data: Array) -> Payloads:
        return Payloads(data.data, np.append(0, self.sizes.cumsum()), self.steps)


def listings(
    group: Group, entries: Array, active: Array, steps: Array, places: Array, zero_pad: bool
) -> Iterator[Listing]:
    """Covers the `active` rows, in parts that bound the memory for decoding.

    `entries` are the rows' index entries, and `places` the (rows, steps, 2) that the offsets group holds for `steps`.
    """
    width = steps.shape[1]
    lengths = entries["length"] if group.per_step else np.ones(len(entries), np.int64)
    nearest = np.minimum(np.maximum(steps, 0), lengths[:, None] - 1)
    needed = (active & (lengths > 0))[:, None] & (nearest == steps if zero_pad else np.ones(width, bool))
    row_bytes = (width + 2 * group.steps_per_record) * group.step_bytes
    at_once = min(_MOST_ROWS, max(1, _PART_BYTES // max(row_bytes, 1)))
    for first in range(0, len(steps), at_once):
        slots = needed[first : first + at_once].ravel().nonzero()[0] + first * width
        if not len(slots):
            continue
        row = slots // width
        number, step_in_record = np.divmod(nearest.ravel()[slots], group.steps_per_record)
        leaders, record = _distinct((row - first << _ROW_SHIFT) + number)
        rows = row[leaders]
        counts = np.minimum(group.steps_per_record, lengths[rows] - number[leaders] * group.steps_per_record)
        offsets, sizes = places.reshape(-1, 2)[slots[leaders]].T
        wanted = Wanted((counts.cumsum() - counts)[record] + step_in_record, slots)
        yield Listing(rows, entries["offset"][rows] + offsets, sizes, counts, wanted)


def _distinct(keys: Array) -> tuple[Array, Array]:
    """The index and the inverse that np.unique gives, but quickly for keys that are sorted."""
    rises = keys[1:] - keys[:-1]
    if rises.min(initial=0) < 0:
        return np.unique(keys, return_index=True, return_inverse=True)[1:]
    leads = np.append(True, rises > 0)
    return leads.nonzero()[0], leads.cumsum() - 1
