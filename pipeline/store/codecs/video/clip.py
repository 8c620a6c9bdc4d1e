"""A stretch of video that decodes by itself, and which of its packets a choice of steps needs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.base.types import Array
from pipeline.store.codecs.video import bitstream, decoding
from pipeline.store.codecs.video.stream import Stream


@dataclass(frozen=True, eq=False)
class Clip:
    """Packets in the order of decoding. Step `i` is the frame of packet `shown[i]`, decoded from `entries[i]` on."""

    stream: Stream
    packets: Sequence[bytes]
    skippable: Sequence[bool] | Array  # of each packet: whether no other needs it
    shown: Array
    entries: Array

    def __len__(self) -> int:
        return len(self.shown)

    def of_steps(self, steps: Any) -> "Clip":
        """Some steps, at least one, without the packets before and after those that they need."""
        shown, entries = self.shown[steps], self.entries[steps]
        first, stop = int(entries.min()), int(shown.max()) + 1
        packets, skippable = self.packets[first:stop], self.skippable[first:stop]
        return replace(self, packets=packets, skippable=skippable, shown=shown - first, entries=entries - first)

    def __iter__(self) -> Iterator[Array]:
        """The steps' frames. Only those that are decoded before their turn are held."""
        shown = self.shown.tolist()
        decoded, uses, held = self._decoded(set(shown)), Counter(shown), dict[int, Array]()
        for number in shown:
            while number not in held:
                held.update([next(decoded)])
            uses[number] -= 1
            yield held[number] if uses[number] else held.pop(number)
        next(decoded, None)  # lets the decoder finish, to be used again

    def _decoded(self, wanted: set[int]) -> Iterator[tuple[int, Array]]:
        for run in runs(zip(self.entries.tolist(), self.shown.tolist(), strict=True)):
            fed = [number for number in run if number in wanted or not self.skippable[number]]
            chosen = [place for place, number in enumerate(fed) if number in wanted]
            packets = list(self.packets[run.start : run.stop])  # at once, since linked ones must be read
            for place, frame in decoding.decode(self.stream, [packets[number - run.start] for number in fed], chosen):
                yield fed[place], frame


def runs(needs: Iterable[tuple[int, int]]) -> list[range]:
    """The packets to decode in one go each, for some (entry point, packet). A gap is passed over by starting anew."""
    result: list[range] = []
    for entry, packet in sorted(set(needs)):
        if result and entry <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, packet + 1))
        else:
            result.append(range(entry, packet + 1))
    return result


def clip_of(stream: Stream, packets: Sequence[bytes], shown: Array, entries: Array) -> Clip:
    """For packets from a file, of which nothing more is known yet."""
    own_parameters = any(bitstream.has_own_parameters(stream.codec, stream.extradata, packet) for packet in packets)
    skippable = bitstream.skippable(stream.codec, stream.extradata, packets)
    return Clip(replace(stream, reusable=stream.reusable and not own_parameters), packets, skippable, shown, entries)


def of_independent_frames(stream: Stream, packets: Sequence[bytes]) -> Clip:
    numbers = np.arange(len(packets))
    return Clip(stream, packets, [True] * len(packets), numbers, numbers)
