"""`EpisodeWriter`."""

import contextlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import DataError, UsageError
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, locate
from pipeline.store.codecs.registry import CODECS
from pipeline.store.format import index, manifest
from pipeline.store.format.container import SUFFIX
from pipeline.store.format.fields import Field
from pipeline.store.format.layout import Layout
from pipeline.store.write import parts, values
from pipeline.store.write.encoder import Encoded, Encoder, Lossy
from pipeline.store.write.shard import ShardWriter

SHARD_SIZE = 512 << 20


class EpisodeWriter:
    """Writes a dataset, or with `part=(i, n)` one of the parts that `join_parts` makes a dataset of.

    Fields that `fields` does not declare take their dtype and shape from the first episode. `codecs` names a codec
    by field; the default is raw, and JPEG or PNG files keep their bytes. `compress_together` gives a field's least
    number of steps per lz4 or zstd record. An episode that is refused leaves the writer as it was. Nothing opens as a
    dataset until the writer closes without an error.
    """

    def __init__(
        self,
        path: PathLike | Location,
        *,
        fields: Mapping[str, Field] | None = None,
        codecs: Mapping[str, str] | None = None,
        compress_together: Mapping[str, int] | None = None,
        part: tuple[int, int] | None = None,
        shard_size: int = SHARD_SIZE,
        jpeg_quality: int = 95,
        attributes: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._directory = locate(path, storage_options)
        self._declared, self._codecs = dict(fields or {}), dict(codecs or {})
        for name, field in self._declared.items():
            if not isinstance(field, Field):
                raise UsageError(f"fields[{name!r}] must be a pipeline.Field, but is {field!r}.")
        for codec in self._codecs.values():
            arguments.choice("codec", codec, CODECS)
        self._together = {n: arguments.integer("compress_together", k, 1) for n, k in (compress_together or {}).items()}
        self._alone, self._part = part is None, _checked_part(part)
        self._shard_size = arguments.integer("shard_size", shard_size, 1)
        arguments.real("jpeg_quality", jpeg_quality, 1, 100)
        self._lossy = Lossy(arguments.integer("jpeg_quality", jpeg_quality), frozenset(self._codecs))
        self.attributes = _plain_json(attributes or {})
        self._layout: Layout | None = None
        self._shard: ShardWriter | None = None
        self._shards: list[manifest.Shard] = []
        self._table = bytearray()
        self._columns: dict[str, bytearray] = {}
        self._stored: Counter[str] = Counter()
        self._state, self._replacing = "open", overwrite
        if overwrite and not self._alone:
            raise UsageError("overwrite=True would remove the other hosts' parts. Remove the old dataset first.")
        with contextlib.ExitStack() as resources:
            self._scratch = self._claim(resources, overwrite)
            self._resources = resources.pop_all()

    def _claim(self, resources: contextlib.ExitStack, overwrite: bool) -> Local:
        """Locks the part, clears what an earlier attempt at it left, and returns a folder for temporary files."""
        directory, part = self._directory, self._part
        if not overwrite:
            parts.check_free(directory, "overwrite=True")
            if counts := {count for _, count in parts.finished_parts(directory)} - {part[1]}:
                raise UsageError(
                    f"{directory} holds finished parts of a dataset in {min(counts)} parts. Choose another."
                )
        try:
            resources.enter_context(parts.part_file(directory, part, "lock").lock())
        except BlockingIOError:
            raise UsageError(f"Another writer is at work on part {part[0]} of {directory}. Wait, or stop it.") from None
        parts.part_file(directory, part, "json").remove()
        if not isinstance(directory, Local):
            parts.part_file(directory, part, "lock").write(b"")  # marks the dataset as unfinished
            return Local(resources.enter_context(tempfile.TemporaryDirectory(prefix="episodes-")))
        scratch = Local(parts.part_file(directory, part, "tmp").path)
        scratch.remove()
        os.makedirs(scratch.path)
        resources.callback(scratch.remove)
        return scratch

    def write(
        self, steps: Mapping[str, Any], metadata: Mapping[str, Any] | None = None, *, id: int | None = None
    ) -> None:
        """Adds an episode. `steps` has a time axis in every value; `metadata` holds the per-episode fields.

        `id` replaces the content digest, so that a derived dataset splits as its parent does.
        """
        self._write([steps], metadata or {}, id, None)

    def write_pieces(
        self, pieces: Iterable[Mapping[str, Any]], metadata: Mapping[str, Any] | None = None, *, id: int | None = None
    ) -> None:
        """Adds one episode from consecutive runs of steps. Only one piece is in memory at a time."""
        self._check_open()
        with tempfile.TemporaryFile(dir=self._scratch.path) as spill:
            self._write(pieces, metadata or {}, id, spill)

    def _write(
        self, pieces: Iterable[Mapping[str, Any]], metadata: Mapping[str, Any], id: int | None, spill: Any
    ) -> None:
        self._check_open()
        arguments.mapping("metadata", metadata)
        if id is not None and not -(2**63) <= (id := arguments.integer("id", id)) < 2**64:
            raise UsageError(f"An episode's id must fit in 64 bits, but is {id}.")
        layout, encoder = self._layout, None
        for steps in pieces:
            if not isinstance(steps, Mapping) or not steps:
                raise UsageError(f"An episode's steps must be a dict of at least one field, but found {steps!r:.80}.")
            layout = layout or Layout.for_fields(self._resolve(steps, metadata), self._together)
            encoder = encoder or Encoder(layout, self._lossy, spill)
            encoder.append(steps)
        if layout is None or encoder is None:
            raise UsageError("An episode needs at least one piece. For an empty episode, write arrays of length 0.")
        episode = encoder.finish(metadata)
        self._layout = layout
        self._state = "failed"  # a shard with half an episode in it must never be published
        self._store(episode, episode.id if id is None else id % 2**64)
        self._state = "open"

    def _resolve(self, steps: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Field]:
        if both := steps.keys() & metadata.keys():
            raise DataError(f"{min(both)!r} is both a per-step and a per-episode field. Rename one.")
        fields = {}
        for name, value in {**steps, **metadata}.items():
            declared = self._declared.get(name)
            if declared and not declared.per_step and name in steps:
                raise DataError(f"{name!r} is declared per episode, but came among the steps. Pass it as metadata.")
            fields[name] = (
                replace(declared, per_step=name in steps) if declared else values.infer(name, value, name in steps)
            )
        fields = {**self._declared, **fields}
        arguments.names(self._together, fields)
        for name in arguments.names(self._codecs, fields):
            fields[name] = replace(fields[name], codec=self._codecs[name])
        return fields

    def _make_way(self) -> None:
        """The old dataset goes only when there is something to put in its place."""
        if self._replacing:
            parts.remove_dataset(self._directory, keep_work=True)
            parts.check_free(self._directory, "overwrite=True")
            self._replacing = False

    def _store(self, episode: Encoded, id: int) -> None:
        self._make_way()
        size = sum(sum(run.sizes) for run in episode.runs)
        if self._shard and self._shard.offset + size > self._shard_size:
            self._publish_shard()
        if self._shard is None:
            name = f"shard-{self._part[0]:05d}-{len(self._shards):05d}{SUFFIX}"
            self._shard = ShardWriter(self._scratch / "shard", self._directory / name)
        self._table += np.array((episode.length, id, episode.seal, self._shard.offset), index.ROW).tobytes()
        self._shard.add(episode)
        for name, entry in episode.columns.items():
            self._columns.setdefault(name, bytearray()).extend(entry)
        self._stored.update(episode.stored_bytes)

    def _publish_shard(self) -> None:
        if self._shard:
            self._shards.append(self._shard.publish())
            self._shard = None

    def _check_open(self) -> None:
        if self._state != "open":
            raise UsageError(f"The writer of {self._directory} has {self._state}. Make a new one.")

    def __len__(self) -> int:
        return len(self._table) // index.ROW.itemsize

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        if self._state == "closed":
            return
        try:
            self._check_open()
            self._make_way()
            self._publish_shard()
            layout = self._layout or Layout.for_fields(self._declared, self._together)
            columns = {name: bytes(self._columns.get(name, b"")) for name in layout.columns}
            sections = index.write(parts.part_file(self._directory, self._part, "index"), bytes(self._table), columns)
            attributes = _plain_json(self.attributes)
            finished = manifest.Manifest(
                layout, self._shards, *sections, dict(self._stored), attributes, self._conversion()
            )
            parts.part_file(self._directory, self._part, "json").write(finished.to_bytes())
        finally:
            self.abort()
        if self._alone:
            parts.join_parts(self._directory)

    def _conversion(self) -> dict[str, Any]:
        """What the part's manifest says of the conversion that wrote it."""
        return {}

    def abort(self) -> None:
        """Stops without finishing. The directory then says that it is unfinished."""
        self._state = "closed"
        if self._shard:
            self._shard.discard()
            self._shard = None
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


def _checked_part(part: tuple[int, int] | None) -> tuple[int, int]:
    if part is None:
        return 0, 1
    if np.shape(part) != (2,) or not 0 <= arguments.integer("part", part[0]) < arguments.integer("part", part[1]):
        raise UsageError(f"part must be (i, n) with 0 <= i < n, but is {part!r}.")
    return int(part[0]), int(part[1])


def _plain_json(attributes: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(attributes), default=lambda value: value.tolist())))
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"attributes must be plain JSON values: {error}") from error
