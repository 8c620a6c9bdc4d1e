"""Turns one episode's frames or packets of a video field into records."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.codecs.video.codec import Video
from pipeline.store.codecs.video.linked import LinkedPackets, Numbering
from pipeline.store.codecs.video.value import EncodedVideo
from pipeline.store.format import clips
from pipeline.store.format.fields import Field
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.values import Values, decoded

TYPICAL_WINDOW = 16
_CLIP_BYTES, _CLIP_STEPS = 32 << 20, 256


class VideoTrack:
    """Frames are encoded in clips of a length that their size decides, so the cuts between pieces change no byte.

    Packets that know their place stay there if there is a `numbering` of files. Otherwise they are copied.
    """

    def __init__(self, name: str, field: Field, lossy: Lossy, numbering: Numbering | None) -> None:
        assert isinstance(field.coder, Video)
        self._name, self._field, self._codec, self._lossy = name, field, field.coder, lossy
        self._numbering, self._linked = numbering, Counter[str]()
        self.files: list[int] = []  # the keys of those that it links to
        self._waiting: list[Array] = []
        self._records = self._packets = self._steps = 0
        self._by_step = [np.zeros((3, 0), np.int64)]  # each step's directory, entry point and packet

    def add(self, values: Values) -> Iterator[Bytes]:
        if not self.keeps(values):
            yield from self._add_frames(decoded(values, self._field))
            return
        assert isinstance(values, EncodedVideo)
        yield from self.flush()
        for clip in values.clips:
            yield from self._add_clip(clip)

    def keeps(self, values: Values) -> bool:
        """A lossy field keeps only the packets that such a field has given, and only if no one asks for its codec."""
        if not isinstance(values, EncodedVideo):
            return False
        return not self._codec.is_lossy or (values.codec == self._field.codec and self._name not in self._lossy.fields)

    def _add_frames(self, frames: Iterable[Array]) -> Iterator[Bytes]:
        for frame in frames:
            if self._waiting and frame.shape != self._waiting[0].shape:
                yield from self.flush()
            self._waiting.append(np.array(frame))
            if len(self._waiting) >= self._clip_length(frame):
                yield from self.flush()

    def _clip_length(self, frame: Array) -> int:
        """Whole groups from one keyframe to the next, and at least one."""
        keyframes = self._lossy.video.keyframes
        most = min(_CLIP_STEPS, _CLIP_BYTES // max(frame.nbytes, 1))
        return max(1, most // keyframes) * keyframes

    def flush(self) -> Iterator[Bytes]:
        if not self._waiting:
            return
        frames, self._waiting = np.stack(self._waiting), []
        try:
            clip = self._codec.encode(frames, self._lossy.video)
        except UsageError as error:
            raise UsageError(f"{self._name!r}: {error}") from error
        if self._codec.is_lossy:
            for given, stored in zip(frames, clip, strict=True):
                self._lossy.count(self._name, given, stored)
        yield from self._add_clip(clip)

    def _add_clip(self, clip: Clip) -> Iterator[Bytes]:
        if self._numbering and isinstance(clip.packets, LinkedPackets):
            self.files.append(self._numbering(clip.packets.file))
            self._linked.update(linked_steps=len(clip), linked_bytes=int(clip.packets.places["size"].sum()))
            payloads, directories = clips.linked_records(clip, self._steps, self.files[-1])
        else:
            payloads, directories = clips.records(clip, self._steps)
        self._by_step.append(
            np.array([directories + self._records, clip.entries + self._packets, clip.shown + self._packets])
        )
        self._records += len(payloads)
        self._packets += len(clip.packets)
        self._steps += len(clip)
        yield from payloads

    @property
    def directories(self) -> Array:
        """The number among the records of each step's directory."""
        return np.concatenate([part[0] for part in self._by_step])

    def tallies(self) -> Counter[str]:
        """How many steps and entry points there are, and what typical windows decode and deliver: all, and one."""
        _, entries, shown = np.concatenate(self._by_step, axis=1)
        width = min(TYPICAL_WINDOW, self._steps)
        windows = self._steps - width + 1 if self._steps else 0
        decoded = (abs(shown[self._steps - windows :] - entries[:windows]) + 1).sum()
        costs = {"keyframes": len(np.unique(entries)), "decoded": int(decoded), "delivered": windows * width}
        if windows:  # a loader's default draws each episode as often, however long it is
            costs |= {"decoded_in_one": round(decoded / windows), "delivered_in_one": width}
        return Counter(steps=self._steps, **costs, **self._linked)
