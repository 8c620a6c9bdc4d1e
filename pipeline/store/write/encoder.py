"""Turns one episode, whole or in pieces, into record payloads. No shard is touched until it is complete."""

import array
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import xxhash
from crc32c import crc32c

from pipeline.base import limits
from pipeline.base.errors import UsageError
from pipeline.base.kinds import LABELS
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs import imagefiles
from pipeline.store.codecs.encoded import EncodedImages, records_of
from pipeline.store.codecs.registry import record_codec
from pipeline.store.codecs.video.linked import Numbering
from pipeline.store.codecs.video.value import EncodedVideo
from pipeline.store.format import container, index
from pipeline.store.format.fields import Field
from pipeline.store.format.layout import OFFSETS, Group, Layout
from pipeline.store.write.digest import Digest
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.values import Values, conform_all, decoded, flat_bytes
from pipeline.store.write.video import VideoTrack


class Run:
    """The payloads of one group, in memory or in a spill file, with the running CRC32C after each."""

    def __init__(self, spill: IO[bytes] | None) -> None:
        self.sizes, self.crcs = array.array("q"), array.array("I", [0])
        self.rest = b""  # steps that do not fill a record yet
        self._spill, self._places = spill, array.array("q")
        self._held: list[Bytes] = []

    def add(self, payloads: Iterable[Bytes]) -> None:
        sizes, crcs, crc = self.sizes, self.crcs, self.crcs[-1]
        for payload in payloads:
            sizes.append(len(payload))
            crcs.append(crc := crc32c(payload, crc))
            if self._spill is None:
                self._held.append(payload)
            else:
                self._places.append(self._spill.tell())
                self._spill.write(payload)

    def payloads(self) -> Iterator[Bytes]:
        yield from self._held
        if self._spill is not None:
            self._spill.flush()
            for size, place in zip(self.sizes, self._places, strict=True):
                yield os.pread(self._spill.fileno(), size, place)


@dataclass
class Encoded:
    length: int
    id: int | None  # the digest, if it was asked for
    seal: int
    runs: list[Run]
    columns: dict[str, bytes]
    stored_bytes: Counter[str]
    video: dict[str, Counter[str]]
    frame_sizes: dict[str, list[int | None]]  # of the first frame, where they vary
    linked_files: list[int]


class Encoder:
    """Without a spill file it keeps views of the arrays, which must then stay unchanged until they are written."""

    def __init__(
        self,
        layout: Layout,
        lossy: Lossy,
        spill: IO[bytes] | None = None,
        digests: bool = False,
        numbering: Numbering | None = None,
    ) -> None:
        self._layout, self._lossy = layout, lossy
        self._runs = {group: Run(spill) for group in layout.groups}
        self._tracks = {
            name: VideoTrack(name, f, lossy, numbering) for name, f in layout.fields.items() if f.coder.holds_video
        }
        self._digest = Digest(layout.fields) if digests else None
        self._frame_sizes: dict[str, list[int | None]] = {}
        self.length = 0

    def append(self, steps: Mapping[str, Any]) -> None:
        values = conform_all(steps, self._layout.fields, per_step=True)
        self.length += len(next(iter(values.values())))
        limits.check("The number of steps in an episode", self.length, limits.STEPS)
        self._add(values, per_step=True)

    def finish(self, metadata: Mapping[str, Any]) -> Encoded:
        layout = self._layout
        values = conform_all(metadata, layout.fields, per_step=False)
        self._add(values, per_step=False)
        for group, run in self._runs.items():
            if run.rest:
                run.add([self._payload(group, run.rest)])
        for name, track in self._tracks.items():
            self._runs[layout.group_of[name]].add(track.flush())
        self._list_records()
        columns = {
            name: index.column_entry(np.asarray(values[name][0]), layout.fields[name]) for name in layout.columns
        }
        stored = Counter({name: len(entry) for name, entry in columns.items()})
        for name, group in layout.group_of.items():
            shared = len(group.fields) > 1
            stored[name] = self.length * layout.fields[name].nbytes if shared else sum(self._runs[group].sizes)
        runs = list(self._runs.values())
        seal = xxhash.xxh3_64_intdigest(b"".join(run.crcs.tobytes() for run in runs))
        video = {name: track.tallies() for name, track in self._tracks.items()}
        id = self._digest.finish(self.length) if self._digest else None
        files = [key for track in self._tracks.values() for key in track.files]
        return Encoded(self.length, id, seal, runs, columns, stored, video, self._frame_sizes, files)

    def _add(self, values: Mapping[str, Values], per_step: bool) -> None:
        if self._digest:
            for name, value in values.items():
                self._digest.update(name, value)
        for name, axes in self._layout.varying_frames.items():
            if name not in self._frame_sizes and len(values.get(name, ())):
                first = values[name][:1]
                shape = first[0].shape if isinstance(first, list) else first.shape[1:]
                self._frame_sizes[name] = [shape[axis] for axis in axes]
        for group in self._layout.groups:
            if group.per_step == per_step and group.codec != OFFSETS:
                self._encode(group, values)

    def _encode(self, group: Group, values: Mapping[str, Values]) -> None:
        name, run = group.fields[0], self._runs[group]
        spec, first = self._layout.fields[name], values[name]
        if spec.kind == LABELS and spec.coder.is_lossy and self._is_coded_anew(name, first):
            raise UsageError(f"{name!r} holds labels, which {spec.codec} would change. Give it png or zstd.")
        if spec.coder.holds_video:
            run.add(self._tracks[name].add(first))
        elif spec.coder.holds_images:
            run.add(self._image_files(name, spec, first))
        elif not spec.is_fixed:
            run.add(
                record_codec(spec.codec).encode(spec, value[None], self._lossy.quality)
                for value in decoded(first, spec)
            )
        elif isinstance(first, EncodedImages | EncodedVideo):
            for frame in decoded(first, spec):
                self._cut(group, run, flat_bytes(frame))
        elif len(group.fields) == 1:
            self._cut(group, run, flat_bytes(first))
        elif len(first):
            step_by_step = [flat_bytes(values[member]).reshape(len(first), -1) for member in group.fields]
            self._cut(group, run, np.hstack(step_by_step).ravel())

    def _is_coded_anew(self, name: str, values: Values) -> bool:
        if name in self._tracks:
            return not self._tracks[name].keeps(values)
        return name in self._lossy.fields or not isinstance(values, EncodedImages)

    def _image_files(self, name: str, spec: Field, values: Values) -> Iterator[Bytes]:
        if not isinstance(values, EncodedImages):
            yield from (self._image_file(name, spec, frame) for frame in decoded(values, spec))
            return
        for file, header in zip(records_of(values), values.headers, strict=True):
            if name in self._lossy.fields and not spec.coder.writes(header.format):
                yield self._image_file(name, spec, imagefiles.decode(file, spec.dtype, spec.known_shape[2]))
            else:
                yield file

    def _image_file(self, name: str, spec: Field, frame: Array) -> Bytes:
        try:
            file = record_codec(spec.codec).encode(spec, frame[None], self._lossy.quality)
        except UsageError as error:
            raise UsageError(f"{name!r}: {error}") from error
        if spec.coder.is_lossy:
            self._lossy.count(name, frame, imagefiles.decode(file, spec.dtype, frame.shape[2]))
        return file

    def _cut(self, group: Group, run: Run, data: Array) -> None:
        """Adds the records that these steps' bytes fill, and keeps the rest for later."""
        size = group.steps_per_record * group.step_bytes
        view = memoryview(run.rest + data.data) if run.rest else data.data
        whole = len(view) - len(view) % size
        plain = [view[at : at + size] for at in range(0, whole, size)]
        run.add((self._payload(group, steps) for steps in plain) if group.is_indexed else plain)
        run.rest = bytes(view[whole:])

    def _payload(self, group: Group, steps: Bytes) -> Bytes:
        if not group.is_indexed:
            return steps
        spec = self._layout.fields[group.fields[0]]
        values = np.frombuffer(steps, spec.dtype).reshape(-1, *spec.known_shape)
        return record_codec(spec.codec).encode(spec, values, self._lossy.quality)

    def _list_records(self) -> None:
        """Fills the offsets groups: for each step, where the record that holds it lies."""
        groups = self._layout.groups
        if not groups or not groups[-1].is_indexed:
            return
        at = sum(int(group.extent(np.array(self.length))) for group in groups if not group.is_indexed)
        entries = {}
        for group in filter(lambda group: group.is_indexed, groups):
            sizes = np.array(self._runs[group].sizes, np.int64)
            ends = at + container.chunk_size(sizes).cumsum()
            pairs = np.stack([ends - container.CHECK - sizes, sizes], axis=1)
            entries[group.fields[0]] = pairs[self._record_of_each_step(group)]
            at = int(ends[-1]) if len(ends) else at
        for group in groups:
            if group.codec == OFFSETS:
                run = self._runs[group]
                self._cut(group, run, flat_bytes(np.hstack([entries[name] for name in group.fields])))
                if run.rest:
                    run.add([run.rest])

    def _record_of_each_step(self, group: Group) -> Array:
        if track := self._tracks.get(group.fields[0]):
            return track.directories
        return np.arange(self.length if group.per_step else 1) // group.steps_per_record
