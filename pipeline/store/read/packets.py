"""Plans which packets some steps of a video need, from their directories. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.codecs.base import PayloadError, Payloads, Wanted
from pipeline.store.codecs.video.clip import runs
from pipeline.store.format import clips
from pipeline.store.read.indexed import Listing


class Need(NamedTuple):
    """One wanted step."""

    slot: int
    entry: int
    packet: int


class ClipRead(NamedTuple):
    """The steps that one row wants of one clip, and all that their directories say of its packets."""

    row: int
    header: tuple[int, int]
    packets: dict[int, tuple[int, int, bool]]
    needs: list[Need]
    link: clips.Link | None

    def runs(self) -> Iterator[tuple[list[tuple[int, int]], Wanted]]:
        """For each run of packets: the (logical offset, size) of the header and of those, and where their frames go."""
        wanted = {need.packet for need in self.needs}
        for run in runs((need.entry, need.packet) for need in self.needs):
            fed = [number for number in run if number in wanted or not self.packets[number][2]]
            place = {number: i for i, number in enumerate(fed)}
            steps, slots = np.array([(place[need.packet], need.slot) for need in self.needs if need.packet in run]).T
            yield [self.header, *(self.packets[number][:2] for number in fed)], Wanted(steps, slots)

    def all_packets(self) -> Array:
        """From the first entry point to the last frame. One that lies between two directories' serves no step."""
        numbers = range(min(need.entry for need in self.needs), max(need.packet for need in self.needs) + 1)
        filler = (*(self.packets[numbers[0]][:2] if self.link else self.header), True)
        return np.array([self.packets.get(number, filler) for number in numbers])


def clip_reads(listing: Listing, payloads: Payloads, whole_groups: Array | None = None) -> list[ClipRead]:
    """`listing` is of the directories, which `payloads` holds. `whole_groups` is a request's."""
    reads: dict[tuple[int, tuple[int, int]], ClipRead] = {}
    opened: list[tuple[clips.Directory, ClipRead]] = []
    records, rows, starts, met = payloads.split(), listing.rows.tolist(), listing.starts.tolist(), set()
    parsed: dict[int, clips.Directory | clips.LinkedDirectory] = {}
    for record, slot, step in np.array([*listing.wanted, listing.numbers]).T.tolist():
        try:
            if record not in parsed:
                parsed[record] = clips.parse(records[record], starts[record])
            directory = parsed[record].around(step)
        except DataError as error:
            raise PayloadError(str(error), record) from error
        if (read := reads.get(clip := (rows[record], directory.header))) is None:
            read = reads[clip] = ClipRead(*clip, {}, [], directory.link and directory.link._replace(checksums={}))
        if (record, directory.first_step) not in met:
            met.add((record, directory.first_step))
            opened.append((directory, read))
            read.packets.update(directory.packets)
            if read.link and directory.link:
                read.link.checksums.update(directory.link.checksums)
        read.needs.append(Need(slot, directory.entry, directory.shown[step - directory.first_step]))
    if whole_groups is not None:
        _add_spares(listing, [(directory, read) for directory, read in opened if whole_groups[read.row]])
    return list(reads.values())


def _add_spares(listing: Listing, opened: list[tuple[clips.Directory, ClipRead]]) -> None:
    """The directories' steps that were not asked for. Their slots are negative."""
    asked = set(zip(listing.rows[listing.wanted.steps].tolist(), listing.numbers.tolist(), strict=True))
    for directory, read in opened:
        for step, packet in enumerate(directory.shown, directory.first_step):
            if (read.row, step) not in asked:
                read.needs.append(Need(~(read.row * limits.STEPS + step), directory.entry, packet))


def spare_step(slot: int) -> tuple[int, int]:
    """The row and the step of a negative slot."""
    return divmod(~slot, limits.STEPS)
