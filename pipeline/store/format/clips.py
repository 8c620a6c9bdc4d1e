"""A video clip as records: its header, a record per packet, and a directory per entry point.

The offsets group leads from a step to its directory, and that to the header and the packets. A linked clip is only
directories, each with the header and the places of several entry points' packets.
"""

import bisect
import itertools
import struct
from typing import NamedTuple

import numpy as np

from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.codecs.video.linked import PLACE, LinkedPackets
from pipeline.store.format import container

# How far the header and the first packet lie before the directory; the header's size; the first step's number in the
# episode; the first packet's number in the clip; the number of packets.
_HEAD = struct.Struct("<qqIqII")
_SKIPPABLE = 1 << 31  # in a packet's size
# Zero; the file's key; the first step of the clip, and its own; its first packet's number in the clip; the number of
# packets; the header's size.
_LINKED_HEAD = struct.Struct("<qQqqIII")
_LINKED_STEPS = 64  # at least, so that the header and the record's framing add little


class Link(NamedTuple):
    key: int  # of the file
    header: bytes
    checksums: dict[int, int]  # by the packet's offset


class Directory(NamedTuple):
    """Of one entry point. With a `link`, offsets are in that file, and `header` only tells clips apart."""

    header: tuple[int, int]  # a logical offset and a size
    first_step: int
    shown: list[int]  # the packet of each step from the first on, by its number in the clip
    entry: int
    packets: dict[int, tuple[int, int, bool]]  # by number: the logical offset, the size, and whether it is skippable
    link: Link | None = None

    def around(self, step: int) -> "Directory":
        if not 0 <= step - self.first_step < len(self.shown):
            raise DataError(f"A video's directory lacks step {step}.")
        return self


class LinkedDirectory:
    """Only the entry points that are asked for are unpacked."""

    def __init__(self, payload: Bytes) -> None:
        _, self._key, self._clip, self._step, self._packet, count, size = _LINKED_HEAD.unpack_from(payload)
        self._header = bytes(payload[_LINKED_HEAD.size :][:size])
        self._places = np.frombuffer(payload, PLACE, count, _LINKED_HEAD.size + size)
        rest = np.frombuffer(payload, "<u4", offset=_LINKED_HEAD.size + size + self._places.nbytes)
        self._entries, self._shown = rest.reshape(2, -1).tolist()
        self._last: Directory | None = None

    def around(self, step: int) -> Directory:
        """The part that has this step."""
        if self._last and 0 <= step - self._last.first_step < len(self._last.shown):
            return self._last
        entries, first = self._entries, step - self._step
        if not 0 <= first < len(entries):
            raise DataError(f"A video's directory lacks step {step}.")
        entry, stop = entries[first], first + 1
        while first and entries[first - 1] == entry:
            first -= 1
        while stop < len(entries) and entries[stop] == entry:
            stop += 1
        shown = self._shown[first:stop]
        places = self._places[entry : max(shown) + 1].tolist()
        if not entry <= min(shown) <= max(shown) < len(self._places) or min(places)[0] < 0:
            raise DataError("A video's directory is malformed: it points outside its clip.")
        entry += self._packet
        packets = {n: (at, size % _SKIPPABLE, size >= _SKIPPABLE) for n, (at, size, _) in enumerate(places, entry)}
        link = Link(self._key, self._header, {at: checksum for at, _, checksum in places})
        shown = [self._packet + number for number in shown]
        self._last = Directory((self._clip, 0), self._step + first, shown, entry, packets, link)
        return self._last


def records(clip: Clip, first_step: int) -> tuple[list[Bytes], Array]:
    """The payloads, and the number among them of each step's directory."""
    payloads: list[Bytes] = [clip.stream.to_bytes(), *clip.packets]
    sizes = np.array([len(payload) for payload in payloads])
    ends = container.chunk_size(sizes).cumsum()
    starts, at = (ends - container.CHECK - sizes).tolist(), int(ends[-1])
    marked = (sizes[1:] + _SKIPPABLE * np.array(clip.skippable)).astype("<u4")
    cuts = [0, *(np.diff(clip.entries).nonzero()[0] + 1).tolist(), len(clip)]
    for first, stop in itertools.pairwise(cuts):
        entry, shown = int(clip.entries[first]), clip.shown[first:stop]
        listed = marked[entry : shown.max() + 1]
        body = listed.tobytes() + (shown - entry).astype("<u4").tobytes()
        own = at + int(container.lead(_HEAD.size + len(body)))
        head = _HEAD.pack(own - starts[0], own - starts[1 + entry], sizes[0], first_step + first, entry, len(listed))
        payloads.append(head + body)
        at = own + len(payloads[-1]) + container.CHECK
    return payloads, (len(sizes) + np.arange(len(cuts) - 1)).repeat(np.diff(cuts))


def linked_records(clip: Clip, first_step: int, key: int) -> tuple[list[Bytes], Array]:
    """As `records`, for a clip whose packets stay in the file that has this `key`."""
    assert isinstance(clip.packets, LinkedPackets)
    header, places = clip.stream.to_bytes(), clip.packets.places.copy()
    places["size"][np.asarray(clip.skippable, bool)] += _SKIPPABLE
    borders, cuts = [*(np.diff(clip.entries).nonzero()[0] + 1).tolist(), len(clip)], [0]
    while cuts[-1] < len(clip):
        cuts.append(borders[bisect.bisect_left(borders, min(cuts[-1] + _LINKED_STEPS, len(clip)))])
    payloads: list[Bytes] = []
    for first, stop in itertools.pairwise(cuts):
        numbers = np.array([clip.entries[first:stop], clip.shown[first:stop]])
        low, high = int(numbers.min()), int(numbers.max()) + 1
        head = _LINKED_HEAD.pack(0, key, first_step, first_step + first, low, high - low, len(header))
        payloads.append(head + header + places[low:high].tobytes() + (numbers - low).astype("<u4").tobytes())
    return payloads, np.arange(len(payloads)).repeat(np.diff(cuts))


def parse(payload: Bytes, start: int) -> Directory | LinkedDirectory:
    """`start` is the payload's own logical offset."""
    try:
        if payload[:8] == bytes(8):
            return LinkedDirectory(payload)
        to_header, to_packets, header_size, first_step, entry, count = _HEAD.unpack_from(payload)
        numbers = struct.unpack(f"<{(len(payload) - _HEAD.size) // 4}I", payload[_HEAD.size :])
        if not 0 < to_packets < to_header < start or max(numbers[count:]) >= count:
            raise ValueError("it points outside its clip")
    except (struct.error, ValueError) as error:
        raise DataError(f"A video's directory is malformed: {error}.") from error
    sizes = [size % _SKIPPABLE for size in numbers[:count]]
    gaps = (size + container.CHECK + container.lead_of(following) for size, following in itertools.pairwise(sizes))
    starts = itertools.accumulate(gaps, initial=start - to_packets)
    packets = dict(enumerate(zip(starts, sizes, (size >= _SKIPPABLE for size in numbers), strict=False), entry))
    return Directory((start - to_header, header_size), first_step, [entry + n for n in numbers[count:]], entry, packets)
