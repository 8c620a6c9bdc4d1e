"""Keeps a video's packets, and proves that decoding from each entry point gives the frames of the whole file.

The proof is to decode again, which halves the speed. With `trusts_standard` a closed entry point goes without, once the
first two have shown that a decoder which has only the packets agrees with the file's.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from converters.model.episode import PIECE_BYTES
from converters.readers.media.video_file import Frame
from pipeline.base.errors import DataError
from pipeline.store.toolkit import video

UNKEPT_ADVICE = "The frames are stored without loss, in far more space; --codec h264 makes them small"
DECODED_EXPANSION = 50  # roughly how much larger frames are than the packets that they come from
_PIECE_STEPS = 1024  # so that planning, which looks at the first piece, does not decode a whole film
_TRIED_GROUPS = _TRIED_STEPS = 2


class CannotKeepError(Exception):
    """The steps from the last piece on must be stored as frames."""


@dataclass
class _Group:
    """Consecutive steps that decode from one packet on."""

    entry: int
    step: int  # how many steps, and bytes of packets, had come when it began
    byte: int
    hasher: xxhash.xxh3_64  # of all the steps before it
    is_closed: bool  # whether the standard vouches for its entry point
    shown: list[int] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    is_proven: bool = False

    def absorb(self, following: "_Group") -> None:
        self.shown += following.shown
        self.digests += following.digests
        self.is_proven = False


class Keeper:
    """Takes the packets and the steps as the file is decoded, and gives pieces that decode by themselves.

    With `hashes_frames` they carry their frames' hash, which saves decoding them again for an id that digests them.
    """

    def __init__(self, trusts_standard: bool = False, hashes_frames: bool = False) -> None:
        self._hashes_frames = hashes_frames
        self._stream: video.Stream | None = None
        self._packets: list[bytes] = []
        self._first_packet = self._steps = self._bytes = 0
        self._is_reusable = True
        self._groups: list[_Group] = []
        self._open: _Group | None = None
        self._hasher = xxhash.xxh3_64()
        self._trials_left = _TRIED_GROUPS
        self._trusts_standard = trusts_standard
        self._scanned = 0  # the packets before this one were searched for parameter sets

    def add_packet(self, packet: bytes) -> None:
        self._packets.append(packet)
        self._bytes += len(packet)

    def add_step(self, frame: Frame) -> video.EncodedVideo | None:
        self._stream = self._stream or frame.stream
        if frame.stream != self._stream:
            raise CannotKeepError("their size changes")
        piece = None
        if self._open is None or frame.keyframe != self._open.entry:
            piece = self._close_group()
            is_closed = self._is_closed(frame.stream, frame.keyframe)
            self._open = _Group(frame.keyframe, self._steps, self._bytes, self._hasher.copy(), is_closed)
        self._steps += 1
        self._open.shown.append(frame.packet)
        if self._hashes_frames or self._trials_left or not self._open.is_closed:
            pixels = np.ascontiguousarray(frame.pixels()).data
            self._open.digests.append(xxhash.xxh3_64_intdigest(pixels))
            self._hasher.update(pixels if self._hashes_frames else b"")
        return piece

    def pieces(self, frames: Iterable[Frame]) -> Iterator[video.EncodedVideo]:
        """Of all these steps. More may follow in another call."""
        yield from filter(None, map(self.add_step, frames))
        yield from filter(None, [self._close_group()])
        self._prove_last_group()
        if self._groups:
            yield self._piece(self._groups, self._hasher)
            self._drop_packets_before(self._groups[-1].entry)
        self._groups, self._open = [], None

    def _is_closed(self, stream: video.Stream, entry: int) -> bool:
        """After parameter sets that the header lacks, any packet may rely on an earlier one."""
        if not self._trusts_standard or not 0 <= entry - self._first_packet < len(self._packets):
            return False
        unseen = self._packets[max(self._scanned - self._first_packet, 0) : entry + 1 - self._first_packet]
        self._scanned = max(self._scanned, entry + 1)
        if any(video.has_own_parameters(stream.codec, stream.extradata, packet) for packet in unseen):
            self._trusts_standard = False
        return self._trusts_standard and video.is_closed(stream, self._packets[entry - self._first_packet])

    def _drop_packets_before(self, entry: int) -> None:
        del self._packets[: entry - self._first_packet]
        self._first_packet = entry

    def _close_group(self) -> video.EncodedVideo | None:
        """Returns the groups before it, if they make a piece."""
        group = self._open
        if group is None:
            return None
        group.is_proven = self._decodes_rightly(group)
        if self._groups and not group.is_proven:  # its keyframe is no entry point
            self._groups[-1].absorb(group)
            return None
        self._prove_last_group()
        self._groups.append(group)
        first = self._groups[0]
        if first is group or (group.step - first.step < _PIECE_STEPS and group.byte - first.byte < PIECE_BYTES):
            return None
        piece, self._groups = self._piece(self._groups[:-1], group.hasher), [group]
        self._drop_packets_before(group.entry)
        return piece

    def _prove_last_group(self) -> None:
        """A group that has absorbed others is proven once it has stopped growing, which keeps the work linear."""
        while self._groups and not self._groups[-1].is_proven:
            last = self._groups[-1]
            if self._decodes_rightly(last):
                last.is_proven = True
            elif len(self._groups) > 1:
                self._groups[-2].absorb(self._groups.pop())
            else:
                raise CannotKeepError("their packets alone do not give the same frames")

    def _decodes_rightly(self, group: _Group) -> bool:
        if not self._first_packet <= group.entry <= min(group.shown):
            return False
        if group.is_closed and self._trials_left:
            start = replace(group, shown=group.shown[:_TRIED_STEPS], digests=group.digests[:_TRIED_STEPS])
            if self._gives_its_frames(start):
                self._trials_left -= 1
            else:
                group.is_closed = self._trusts_standard = False
        return group.is_closed or self._gives_its_frames(group)

    def _gives_its_frames(self, group: _Group) -> bool:
        try:
            digests = [xxhash.xxh3_64_intdigest(np.ascontiguousarray(frame).data) for frame in self._clip([group])]
        except DataError:
            return False
        return digests == group.digests

    def _piece(self, groups: list[_Group], hasher: xxhash.xxh3_64) -> video.EncodedVideo:
        known = video.KnownHash(groups[0].hasher.intdigest(), hasher.copy()) if self._hashes_frames else None
        return video.EncodedVideo([self._clip(groups)], known)

    def _clip(self, groups: list[_Group]) -> video.Clip:
        assert self._stream is not None
        shown = np.concatenate([group.shown for group in groups])
        entries = np.repeat([group.entry for group in groups], [len(group.shown) for group in groups])
        first, stop = int(entries.min()), int(shown.max()) + 1
        packets = self._packets[first - self._first_packet : stop - self._first_packet]
        clip = video.clip_of(replace(self._stream, reusable=self._is_reusable), packets, shown - first, entries - first)
        self._is_reusable = clip.stream.reusable  # later packets may rely on the parameters that these have set
        return clip
