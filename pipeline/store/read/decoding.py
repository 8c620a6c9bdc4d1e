"""Reads an indexed field's records, once its offsets are known, and has its codec decode them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.base import buffers
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.codecs.base import PayloadError, Payloads, Wanted
from pipeline.store.codecs.sink import FrameSink
from pipeline.store.format.fields import Field
from pipeline.store.read import packets
from pipeline.store.read.indexed import IndexedSteps, Listing
from pipeline.store.read.linked_records import LinkedRecords
from pipeline.store.read.packets import ClipRead
from pipeline.store.read.plan import PacketRead, ReadPlan, RecordRead, RowError
from pipeline.store.read.shards import ShardBytes


class Records(NamedTuple):
    """Records of one field that are read into one buffer, where they lie between `edges`.

    Each of `runs` is one call of the codec: the next records' numbers of steps, and which of those go where.
    """

    name: str
    read: RecordRead
    edges: Array
    runs: Sequence[tuple[Array, Wanted]]

    @classmethod
    def at(
        cls, name: str, places: Array, plan: ReadPlan, shard_sizes: Array, runs: Sequence[tuple[Array, Wanted]] = ()
    ) -> "Records":
        """`places` is their rows, logical offsets and sizes."""
        rows, starts, sizes = places
        if (outside := (sizes <= 0) | (starts <= 0) | (sizes > shard_sizes[plan.shards[rows]] - starts)).any():
            raise _badly_stored(name, rows[outside.argmax()], "A record lies outside its shard.")
        edges = np.zeros(len(sizes) + 1, np.int64)
        sizes.cumsum(out=edges[1:])
        return cls(name, RecordRead(name, np.array([rows, starts, sizes, edges[:-1]]).T.copy()), edges, runs)

    @property
    def rows(self) -> Array:
        return self.read.records[:, 0]

    def payloads(self, plan: ReadPlan, source: ShardBytes) -> Payloads:
        """Checked, and not decoded."""
        data = buffers.scratch(int(self.edges[-1]))
        source.execute(plan.with_reads((self.read,)), {self.name: data})
        return Payloads(data.data, self.edges, np.ones(len(self.edges) - 1, np.int64))

    def blaming(self, first: int) -> contextlib.AbstractContextManager[None]:
        """For the decoding of the records from `first` on."""
        return blaming(self.name, self.rows[first:])


def listed_records(name: str, listing: Listing, plan: ReadPlan, shard_sizes: Array) -> Records:
    return Records.at(name, np.array(listing[:3]), plan, shard_sizes, [(listing.steps, listing.wanted)])


def clip_reads(
    directories: Records, listing: Listing, plan: ReadPlan, source: ShardBytes, whole_groups: Array | None = None
) -> list[ClipRead]:
    with blaming(directories.name, directories.rows):
        return packets.clip_reads(listing, directories.payloads(plan, source), whole_groups)


def packets_of(name: str, clips: list[ClipRead], plan: ReadPlan, shard_sizes: Array) -> Records:
    runs = [(clip.row, *run) for clip in clips for run in clip.runs()]
    places = np.array([(row, *place) for row, own, _ in runs for place in own]).T
    found = Records.at(name, places, plan, shard_sizes, [(np.ones(len(own), int), wanted) for _, own, wanted in runs])
    return found._replace(read=PacketRead(*found.read))


def decode(
    field: Field, records: Records | LinkedRecords, plan: ReadPlan, source: ShardBytes, out: Array | FrameSink
) -> None:
    data, first = records.payloads(plan, source).data, 0
    for steps, wanted in records.runs:
        payloads = Payloads(data, records.edges[first : first + len(steps) + 1], steps)
        with records.blaming(first):
            if isinstance(out, np.ndarray):
                field.coder.decode(field, payloads, wanted, _by_slot(field, out))
            elif out.needs(wanted.slots):
                field.coder.decode_frames(field, payloads, wanted, out)
        first += len(steps)


def put_blanks(field: Field, steps: IndexedSteps, out: Array | FrameSink) -> None:
    if steps.blank_slots and isinstance(out, np.ndarray):
        _by_slot(field, out)[steps.blank_slots] = field.blank((1,))
    elif isinstance(out, FrameSink):
        out.put_blank(steps.blank_slots)


def is_dense_for(field: Field, out: Array | FrameSink) -> bool:
    """Whether a view gives one shape to a field whose shape varies, as a size bucket's does."""
    return not field.is_fixed and isinstance(out, np.ndarray) and out.dtype != object


def is_ragged_for(field: Field | None, out: object) -> bool:
    """Whether a view lets a field's one shape vary, as `concat` does for images of unlike sizes."""
    return isinstance(out, np.ndarray) and out.dtype.hasobject and field is not None and field.is_fixed


def unstack(values: Array, rows: Array, out: Array) -> None:
    """Puts the frames of the `rows` that are true into an array of arrays."""
    for place in np.ndindex(out.shape):
        if rows[place[0]]:
            out[place] = values[place].copy()


def stack(name: str, values: Array, out: Array) -> None:
    """Copies an array of arrays into a dense one. None leaves its place alone, and an empty array is padding."""
    shape = out.shape[values.ndim :]
    for place, value in np.ndenumerate(values):
        if value is not None and value.size and value.shape != shape:
            raise _badly_stored(name, place[0], f"Its shape changes from {shape} to {value.shape} in mid-episode.")
        if value is not None:
            out[place] = value if value.size else 0


def _by_slot(field: Field, out: Array) -> Array:
    return out.reshape(len(out) * out.shape[1], *out.shape[2:]) if field.per_step else out


@contextlib.contextmanager
def blaming(name: str, rows: Array | Sequence[int]) -> Iterator[None]:
    """`rows` has the row of each record."""
    try:
        yield
    except DataError as error:
        raise _badly_stored(name, rows[error.record if isinstance(error, PayloadError) else 0], str(error)) from error


def _badly_stored(name: str, row: int, problem: str) -> RowError:
    advice = "It was stored that way; leave the episode out with source.select."
    return RowError(row, DataError, f"field {name!r}: {problem} {advice}")
