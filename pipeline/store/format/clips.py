"""A video clip as records: its header, a record per packet, and a directory per entry point.

The offsets group leads from a step to its directory, and that to the header and the packets.
"""

import itertools
import struct
from typing import NamedTuple

import numpy as np

from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.format import container

# How far the header and the first packet lie before the directory; the header's size; the first step's number in the
# episode; the first packet's number in the clip; the number of packets.
_HEAD = struct.Struct("<qqIqII")
_SKIPPABLE = 1 << 31  # in a packet's size


class Directory(NamedTuple):
    header: tuple[int, int]  # a logical offset and a size
    first_step: int
    shown: list[int]  # the packet of each step from the first on, by its number in the clip
    entry: int
    packets: dict[int, tuple[int, int, bool]]  # by number: the logical offset, the size, and whether it is skippable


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


def parse(payload: Bytes, start: int) -> Directory:
    """`start` is the payload's own logical offset."""
    try:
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
