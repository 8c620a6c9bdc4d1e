"""A read: what a request takes from which shard, as plain data, and the rounds in which its bytes are got."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline import kernel
from pipeline.base.errors import mark_episode_named
from pipeline.base.types import Array
from pipeline.files.storage.base import Range
from pipeline.files.storage.disk import DiskStorage
from pipeline.store.format.layout import OFFSETS
from pipeline.store.read import decoding, piecewise
from pipeline.store.read.columns import ColumnRead
from pipeline.store.read.cost import Cost
from pipeline.store.read.datasets import DatasetGroup
from pipeline.store.read.decoding import Records
from pipeline.store.read.indexed import IndexedSteps, Listing, plan_indexed
from pipeline.store.read.linked_files import RootedFile
from pipeline.store.read.linked_records import LinkedRecords
from pipeline.store.read.packets import ClipRead
from pipeline.store.read.plan import Outputs, ReadPlan, RowError, StepRead, Target
from pipeline.store.read.request import Request
from pipeline.store.read.shards import ShardBytes


@dataclass(frozen=True, eq=False, slots=True)
class Read:
    """Making one does no I/O. `plan` has the fields whose place follows from the index.

    The records of the `indexed` fields vary in size, so `offsets` must first say where they lie.
    Each of `cached` is for one more field, of which a frame cache decides what is to be read.
    """

    datasets: DatasetGroup
    request: Request
    plan: ReadPlan
    offsets: tuple[StepRead, ...]
    indexed: dict[str, IndexedSteps]
    cached: tuple[Request, ...]

    @classmethod
    def of(cls, datasets: DatasetGroup, request: Request) -> "Read":
        kernel.warn_once_if_missing()
        request, cached = _without_cached(request) if request.cached else (request, ())
        rows, indexed = datasets.plan_rows(request.episodes), {}
        shared: dict[tuple[int, int, bool], tuple[Array, list[Target]]] = {}
        for name, given in request.steps.items():
            if name not in datasets.targets or (given is not None and not given.size):
                continue
            group, target = datasets.targets[name]
            steps = np.zeros((len(request.episodes), 1), np.int64) if given is None else given
            zero_pad = request.pads_with_zeros(name)
            if target.key != name:
                indexed[name] = plan_indexed(datasets.layout.group_of[name], rows, steps, zero_pad)
            elif name in request.scalings:
                target = target._replace(scaling=request.scalings[name])
            # Fields that share a group and an array of steps come from one pass over its records.
            shared.setdefault((group, id(given), zero_pad), (steps, []))[1].append(target)
        values, offsets = list[StepRead](), list[StepRead]()
        for (group, _, zero_pad), (steps, own) in shared.items():
            read = StepRead(group, steps, zero_pad, tuple(own))
            (offsets if isinstance(own[0].key, tuple) else values).append(read)
        return cls(datasets, request, rows.with_reads(tuple(values)), tuple(offsets), indexed, cached)

    @property
    def first_round(self) -> ReadPlan:
        return self.plan.with_reads(self.plan.reads + self.offsets) if self.offsets else self.plan

    @property
    def files(self) -> Array:
        return self.plan.shards

    @property
    def has_distant_links(self) -> bool:
        return bool(self.indexed) and not self.datasets.distant_fields.isdisjoint(self.indexed)

    def linked_file(self, name: str, clip: ClipRead) -> RootedFile:
        assert clip.link
        with decoding.blaming(name, [clip.row]):
            return self.datasets.linked_file(self.request.episodes[clip.row], clip.link.key)

    def first_ranges(self) -> list[Range]:
        return self.datasets.shards.ranges(self.first_round)

    def bounds(self) -> Iterator[Range]:
        assert self.datasets.shards.borders
        return self.datasets.shards.borders.bounds(self.first_round, has_indexed=bool(self.indexed))

    def row_bytes(self) -> Array:
        """About how many bytes each row will fetch, if indexed records are of average size."""
        datasets, sizes = self.datasets, {}
        for name, steps in self.request.steps.items():
            if (group := datasets.layout.group_of.get(name)) and (steps is None or steps.size):
                size = datasets.step_bytes[name]
                spanned, count = (0, 1) if steps is None else (np.ptp(steps, axis=1), steps.shape[1])
                one_by_one = count * (group.steps_per_record * size + datasets.shards.storage.largest_hole)
                sizes[group.fields, id(steps)] = np.minimum((spanned + group.steps_per_record) * size, one_by_one)
        return np.asarray(sum(sizes.values()) * (self.files >= 0))

    def pieces(self, most_bytes: int) -> list["Read"]:
        """Reads of consecutive rows that together do this one's work. Each fetches about so much, or one row."""
        sizes, episodes = self.row_bytes(), self.request.episodes
        if sizes.sum() <= most_bytes:
            return [self]
        piece_of_row = np.where(episodes >= 0, (sizes.cumsum() - sizes) // most_bytes, -1)
        masked = (np.where(piece_of_row == piece, episodes, -1) for piece in np.unique(piece_of_row[episodes >= 0]))
        return [Read.of(self.datasets, self.request._replace(episodes=own)) for own in masked]


def _without_cached(request: Request) -> tuple[Request, tuple[Request, ...]]:
    others = {name: steps for name, steps in request.steps.items() if name not in request.cached}
    cached = tuple(request._replace(steps={name: s}) for name, s in request.steps.items() if name not in others)
    return request._replace(steps=others, cached={}), cached


AnyRead = Read | ColumnRead


class Reading:
    """A read under way. Whoever drives `rounds` provides each one's bytes, and then calls `run`.

    Without a `disk` to read in place, they are fetched into `bytes`. The rounds also find the clips that are `linked`,
    which may then be fetched. `run` gets those that are not.
    """

    def __init__(self, read: Read, disk: DiskStorage | None) -> None:
        self.read, self.bytes = read, ShardBytes(read.datasets.shards, disk)
        self._records: list[Records] = []
        self.linked: list[LinkedRecords] = []

    def rounds(self) -> Iterator[ReadPlan]:
        """Each follows from the bytes of the one before: values and offsets, then records, then a video's packets."""
        read = self.read
        yield read.first_round
        if not read.indexed:
            return
        sizes, fields = read.datasets.shards.storage.sizes, read.datasets.layout.fields
        listings = [(name, listing) for name, own in self.listings().items() for listing in own]
        found = [decoding.listed_records(name, listing, read.plan, sizes) for name, listing in listings]
        yield read.plan.with_reads(tuple(records.read for records in found))
        videos = [number for number, records in enumerate(found) if fields[records.name].coder.holds_video]
        for number in videos:  # so far, these are only their directories
            name, listing = listings[number]
            clips = decoding.clip_reads(found[number], listing, read.plan, self.bytes, read.request.whole_groups)
            if linked := [(clip, read.linked_file(name, clip)) for clip in clips if clip.link]:
                self.linked.append(LinkedRecords(name, linked))
            if stored := [clip for clip in clips if not clip.link]:
                found.append(decoding.packets_of(name, stored, read.plan, sizes))
        if packets := found[len(listings) :]:
            yield read.plan.with_reads(tuple(records.read for records in packets))
        self._records = [records for number, records in enumerate(found) if number not in videos]

    def listings(self) -> dict[str, list[Listing]]:
        """Where the indexed fields' records lie, once the first round is there."""
        read, listings = self.read, {}
        places = {(OFFSETS, name): np.empty((own.steps.size, 2), np.int64) for name, own in read.indexed.items()}
        self.bytes.execute(read.plan.with_reads(read.offsets), places)
        for name, own in read.indexed.items():
            listings[name] = [choice.located(places[OFFSETS, name]) for choice in own.choices]
            if read.datasets.layout.fields[name].coder.holds_video:
                listings[name] = [listing.without_repeats() for listing in listings[name]]
        return listings

    def wait_for_all_rounds(self) -> "Reading":
        for plan in self.rounds():
            self.bytes.provide(plan)
        return self

    def run(self, out: Outputs) -> Cost:
        """Checks and decodes into `out`, which has an array or a `FrameSink` by field."""
        read, fields = self.read, self.read.datasets.layout.fields
        dense = [name for name in read.indexed if decoding.is_dense_for(fields[name], out[name])]
        given, out = out, out | {n: np.full(out[n].shape[: 1 + fields[n].per_step], None, object) for n in dense}
        ragged = [name for name in read.request.steps if decoding.is_ragged_for(fields.get(name), out.get(name))]
        if ragged:
            out |= {name: fields[name].empty(out[name].shape) for name in ragged}
        if read.plan.reads:
            piecewise.execute(self.bytes, read.plan, out, fields)
        for name, own in read.indexed.items():
            decoding.put_blanks(fields[name], own, out[name])
        to_decode: list[Records | LinkedRecords] = [*self._records, *self.linked]
        for records in to_decode:
            decoding.decode(fields[records.name], records, read.plan, self.bytes, out[records.name])
        for name in dense:
            decoding.stack(name, out[name], given[name])
        for name in ragged:
            decoding.unstack(out[name], read.request.episodes >= 0, given[name])
        for name in read.datasets.columns.intersection(read.request.steps):
            read.datasets.copy_column(name, read.request.episodes, out[name])
        images = [own for name, own in read.indexed.items() if name in read.datasets.compressed_images]
        return Cost(self.bytes.count, sum(len(choice.wanted.slots) for own in images for choice in own.choices))


@contextlib.contextmanager
def explaining(read: Read) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        error.__traceback__ = None  # its frames hold the fetched bytes
        raise mark_episode_named(read.datasets.explained(error, read.plan, read.request)) from error.__cause__
