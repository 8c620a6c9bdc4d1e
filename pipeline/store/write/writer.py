"""`EpisodeWriter`."""

import contextlib
import json
import numbers
import os
import tempfile
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import IO, Any, NoReturn, Self

import numpy as np

from pipeline.base import arguments, limits
from pipeline.base.errors import DataError, UsageError
from pipeline.files import redaction
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, locate
from pipeline.store.codecs.registry import CODECS
from pipeline.store.format import origins
from pipeline.store.format.fields import Field
from pipeline.store.format.layout import Layout
from pipeline.store.format.manifest import FPS, PADDED, PARENTS
from pipeline.store.read.store import open_dataset_with_clip
from pipeline.store.write import appending, commit, draft, values
from pipeline.store.write.change import APPEND, CREATE, OVERWRITE
from pipeline.store.write.draft import Draft
from pipeline.store.write.encoder import Encoded, Encoder
from pipeline.store.write.linking import Linker
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.part import Part, PartNumber
from pipeline.store.write.written import Written

SHARD_SIZE = 512 << 20
_FORK_MARK = "forked"
_ONE_PROCESS = (
    "A writer works only in the process that made it. Have the workers return their episodes and write them there, or "
    "give each worker an EpisodeWriter(path, part=(i, n)) and call join_parts."
)


class EpisodeWriter:
    """Writes a dataset, one episode at a time.

        with pipeline.EpisodeWriter("data/new", codecs={"video": "zstd"}) as writer:
            writer.write({"video": frames, "action": actions}, {"level": 7}, fps=30)

    Readers see no change until the writer closes without an error, and then all of it. An episode that is refused
    leaves the writer as it was. `len(writer)` counts the episodes that it has taken. Threads may share a writer;
    processes each take a `part`.

    Args:
        path: The dataset's directory or URL.
        fields: A `Field` by name. Fields that are not declared take their dtype and shape from the first episode.
        codecs: A codec by field: "raw", "lz4", "zstd", "png", "jpeg", "h264" or "av1"; the last three are lossy. The
            default is raw, and JPEG or PNG files keep their bytes and are read upright.
        compress_together: By field, the least number of steps in one lz4 or zstd record. More steps shrink rendered
            frames, and slow short windows.
        part: `(i, n)` writes part `i` of `n`, from 0. `join_parts` then makes a dataset of all the parts.
        shard_size: The bytes after which a new shard begins. An episode is never split between shards.
        jpeg_quality: From 1 to 100, for frames that the "jpeg" codec encodes. The default is 95.
        keyframes: For "h264" and "av1", the steps from one keyframe to the next. The default is 8.
        video_quality: Their CRF, where lower is better and larger. The default is 24 for "h264" and 32 for "av1".
        attributes: Plain JSON values about the whole dataset, which come back as `source.attributes`. They can be
            changed in `writer.attributes` until the writer closes.
        overwrite: Replaces the dataset at `path`. Without this or `append`, an existing dataset is an error.
        append: Adds to the dataset at `path`, or makes one if there is none. It keeps the dataset's fields and
            codecs, and its `jpeg_quality`, `keyframes` and `video_quality` unless others are given.
        storage_options: The object store's settings, such as an endpoint or keys.
    """

    _linker: Linker | None = None  # only conversions link

    def __init__(
        self,
        path: PathLike | Location,
        *,
        fields: Mapping[str, Field] | None = None,
        codecs: Mapping[str, str] | None = None,
        compress_together: Mapping[str, int] | None = None,
        part: tuple[int, int] | None = None,
        shard_size: int = SHARD_SIZE,
        jpeg_quality: int | None = None,
        keyframes: int | None = None,
        video_quality: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        append: bool = False,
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
        part = _checked_part(part)
        shard_size = arguments.integer("shard_size", shard_size, 1)
        lossy = jpeg_quality, keyframes, video_quality, frozenset(self._codecs)
        Lossy.checked(*lossy)  # before a file is touched
        self.attributes = _plain_json(attributes or {})
        self._layout: Layout | None = None
        self._state, self._process, self._turns = "open", os.getpid(), threading.RLock()
        with contextlib.ExitStack() as held:
            self._draft = held.enter_context(self._begin(_mode(overwrite, append, part is None), part))
            self._written = Written(self._draft, shard_size, self._linker)
            self._lossy = Lossy.checked(*lossy, base := self._draft.change.base)
            if base:
                appending.check_joint_order(base.layout, base.attributes, self.attributes)
                self.attributes = {**base.attributes, **self.attributes}
            if base and base.layout.fields:
                self._layout = appending.with_stated_kinds(base.layout, self._declared)
                appending.check_settings(self._layout, self._declared, self._codecs)
            self._held = held.pop_all()

    def _begin(self, mode: str, part: PartNumber | None) -> contextlib.AbstractContextManager[Draft]:
        return draft.for_writer(self._directory, mode, part)

    def write(
        self,
        steps: Mapping[str, Any],
        metadata: Mapping[str, Any] | None = None,
        *,
        id: int | None = None,
        fps: float | None = None,
        parent: int | None = None,
        padded: Mapping[str, int] | None = None,
        origin: str = "",
    ) -> None:
        """Adds an episode.

            writer.write({"video": frames, "reward": rewards}, {"task": "stack the cups"}, fps=30)

        Args:
            steps: The per-step fields by name: arrays or lists, all with one value per step.
            metadata: The per-episode fields by name.
            id: A 64-bit integer in place of the content's digest. `join` matches episodes by it.
            fps: The episode's steps per second, which comes back in `source.fps`.
            parent: For a clip of episode `i` of a source, or anything else made from it, `source.parents[i]`. It then
                falls into that episode's split. The default is its own id.
            padded: By field, how many of its last steps only fill it up. Statistics leave them out.
            origin: Where it came from, such as a file and a place in it. Errors and `source.origins` show it.
        """
        with self._turn():
            _check_clip_has_parent(id, parent)
            self._store(*self._encode([steps], metadata or {}, None, id is None), id, fps, parent, padded, origin)

    def write_pieces(
        self,
        pieces: Iterable[Mapping[str, Any]],
        metadata: Mapping[str, Any] | None = None,
        *,
        id: int | None = None,
        fps: float | None = None,
        parent: int | None = None,
        padded: Mapping[str, int] | None = None,
        origin: str = "",
    ) -> None:
        """Adds one episode that is too long for memory. The dataset is the same as from `write`.

            writer.write_pieces({"video": frames} for frames in camera.chunks())

        Args:
            pieces: Consecutive runs of steps, each like the `steps` of `write`. Only one is in memory at a time.
            metadata: The per-episode fields by name.
            id: A 64-bit integer in place of the content's digest.
            fps: The episode's steps per second.
            parent: The id that decides its split.
            padded: By field, how many of its last steps only fill it up. It is looked at after the last piece.
            origin: Where it came from.
        """
        with self._turn(), self._spill_file() as spill:
            _check_clip_has_parent(id, parent)
            self._store(*self._encode(pieces, metadata or {}, spill, id is None), id, fps, parent, padded, origin)

    def _spill_file(self) -> IO[bytes]:
        self._check_open()
        with self._draft.blaming_rivals():
            return tempfile.TemporaryFile(dir=self._draft.scratch.path)

    def _encode(
        self, pieces: Iterable[Mapping[str, Any]], metadata: Mapping[str, Any], spill: IO[bytes] | None, digests: bool
    ) -> tuple[Layout, Encoded]:
        self._check_open()
        arguments.mapping("metadata", metadata)
        layout, encoder = self._layout, None
        for steps in pieces:
            if not isinstance(steps, Mapping) or not steps:
                raise UsageError(f"An episode's steps must be a dict of at least one field, but found {steps!r:.80}.")
            if self._layout and not self._written:  # the first episode of an append
                appending.check_dtypes(self._layout, self._declared, {**steps, **metadata})
            layout = layout or Layout.for_fields(self._resolve(steps, metadata), self._together)
            layout = layout if encoder else self._with_room_for(steps, layout)
            encoder = encoder or Encoder(
                layout, self._lossy, spill, digests, self._linker.key if self._linker else None
            )
            encoder.append(steps)
        if layout is None or encoder is None:
            raise UsageError("An episode needs at least one piece. For an empty episode, write arrays of length 0.")
        return layout, encoder.finish(metadata)

    def _store(
        self,
        layout: Layout,
        episode: Encoded,
        id: int | None,
        fps: float | None,
        parent: int | None,
        padded: Mapping[str, int] | None,
        origin: str,
    ) -> None:
        if not isinstance(origin, str | os.PathLike):
            raise UsageError(f"An episode's origin must be text or a path, but is {origin!r:.80}.")
        place = origins.encoded(redaction.split(str(origin))[0] if "://" in str(origin) else str(origin))
        limits.check("The size in bytes of an origin", len(place), origins.MOST_BYTES)
        id = _checked_id("id", episode.id if id is None else id)
        assert id is not None
        stated = {FPS: _checked_rate(fps), PARENTS: _checked_id("parent", parent)}
        stated |= _checked_padding(padded, layout, episode.length)
        if stated[PARENTS] == id:
            del stated[PARENTS]
        self._layout = layout
        self._state = "failed"  # a shard with half an episode in it must never be published
        with self._draft.blaming_rivals():
            self._written.add(episode, id, {name: value for name, value in stated.items() if value is not None}, place)
        self._state = "open"

    def _resolve(self, steps: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Field]:
        if both := steps.keys() & metadata.keys():
            raise DataError(f"{min(both)!r} is both a per-step and a per-episode field. Rename one.")
        fields = {}
        for name, value in {**steps, **metadata}.items():
            declared = self._declared.get(name)
            if declared and not declared.per_step and name in steps:
                raise DataError(f"{name!r} is declared per episode, but came among the steps. Pass it as metadata.")
            if declared:
                fields[name] = values.keeping_files(name, value, replace(declared, per_step=name in steps))
            else:
                fields[name] = values.infer(name, value, name in steps)
        fields = {**self._declared, **fields}
        arguments.names(self._together, fields)
        for name in arguments.names(self._codecs, fields):
            fields[name] = replace(fields[name], codec=self._codecs[name])
        return fields

    def _with_room_for(self, steps: Mapping[str, Any], layout: Layout) -> Layout:
        return layout

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """Refuses a forked child before it waits for the lock, which a thread of its parent may have held."""
        if os.getpid() != self._process:
            with contextlib.suppress(OSError), open((self._draft.scratch / _FORK_MARK).path, "wb"):
                pass  # the error below may never reach the parent
            raise UsageError(f"The writer of {self._directory} was used in a forked process. {_ONE_PROCESS}")
        return self._turns

    def _check_open(self) -> None:
        if self._state != "open":
            raise UsageError(f"The writer of {self._directory} has {self._state}. Make a new one.")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"The writer of {self._directory} cannot be pickled. {_ONE_PROCESS}")

    def __len__(self) -> int:
        return len(self._written)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Publishes the dataset, or finishes the part. Leaving a `with` block does this; a second call does nothing.

        writer = pipeline.EpisodeWriter("data/new")
        writer.write({"reward": [0.0, 1.0]})
        writer.close()
        """
        with self._turn():
            if self._state == "closed":
                return
            try:
                self._check_open()
                refused = f"What forked processes gave to the writer of {self._directory} was refused."
                was_forked = (self._draft.scratch / _FORK_MARK).exists()
                if was_forked and (not self._written or self._draft.change.mode == OVERWRITE):
                    raise UsageError(f"{refused} {_ONE_PROCESS}")
                layout = self._layout or Layout.for_fields(self._declared, self._together)
                attributes = _plain_json(self.attributes)
                with self._draft.blaming_rivals():
                    self._finish(self._written.finish(layout, attributes, self._conversion(), self._lossy))
            finally:
                self.abort()
            if not self._draft.part:
                commit.tidy(self._directory)
            if was_forked:  # only now, since this process's episodes may exist nowhere else
                raise UsageError(f"{refused} Only the {len(self):,} episodes of its own are written. {_ONE_PROCESS}")

    def _finish(self, written: Part) -> None:
        if not self._draft.part:
            self._draft.publish(written)
        elif not self._draft.finish_part(written):
            raise draft.finished_already(self._draft.change, self._draft.part)

    def _conversion(self) -> dict[str, Any]:
        """What the part's manifest says of the conversion that wrote it."""
        return {}

    def abort(self) -> None:
        """Stops without finishing, as an exception in a `with` block does.

            writer.abort()

        A dataset that was there stays as it was; a new one says that it is unfinished.
        """
        if os.getpid() != self._process:  # the files are the parent's
            return
        with self._turns:
            if self._state == "closed":
                return
            self._state = "closed"
            try:
                self._written.discard()
            finally:
                self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


def _mode(overwrite: bool, append: bool, alone: bool) -> str:
    if overwrite and append:
        raise UsageError("overwrite=True replaces the dataset, and append=True adds to it. Pass only one.")
    if overwrite and not alone:
        raise UsageError("overwrite=True would remove the other hosts' parts. Remove the old dataset first.")
    return OVERWRITE if overwrite else APPEND if append else CREATE


def _check_clip_has_parent(id: int | None, parent: int | None) -> None:
    id = _checked_id("id", id) or 0
    # Small ids are users' own numbers, which unrelated datasets share.
    if parent is None and id >= 2**32 and (clips := open_dataset_with_clip(id)):
        raise UsageError(
            f"The id {id} is that of a clip in {clips}. Pass parent=source.parents[episode] too, or clips of one "
            "recording will fall into different splits."
        )


def _checked_id(what: str, id: int | None) -> int | None:
    if id is not None and not -(2**63) <= (id := arguments.integer(what, id)) < 2**64:
        raise UsageError(f"An episode's {what} must fit in 64 bits, but is {id}.")
    return None if id is None else id % 2**64


def _checked_padding(padded: Mapping[str, int] | None, layout: Layout, length: int) -> dict[str, int]:
    """By the names of the index's sections."""
    given = {} if padded is None else arguments.mapping("padded", padded)
    counts = {}
    for name in arguments.names(given, layout.fields):
        if not layout.fields[name].per_step:
            raise UsageError(f"{name!r} has a value per episode, so none of its steps can be padded. Leave it out.")
        if (count := arguments.integer(f"padded[{name!r}]", given[name], 0)) > length:
            raise UsageError(f"padded[{name!r}] is {count:,}, but the episode has only {length:,} steps.")
        if count:
            counts[PADDED + name] = count
    return counts


def _checked_rate(fps: float | None) -> float | None:
    """NaN, as in `source.fps`, also stands for a rate that is unknown."""
    is_unknown = fps is None or (isinstance(fps, numbers.Real) and np.isnan(float(fps)))
    return None if is_unknown else arguments.positive("fps", fps)


def _checked_part(part: tuple[int, int] | None) -> tuple[int, int] | None:
    if part is None:
        return None
    if np.shape(part) != (2,) or not 0 <= arguments.integer("part", part[0]) < arguments.integer("part", part[1]):
        raise UsageError(f"part must be (i, n) with 0 <= i < n, but is {part!r}.")
    return int(part[0]), arguments.at_most("The number of parts", int(part[1]), limits.PARTS, "Write fewer parts.")


def _plain_json(attributes: Mapping[str, Any]) -> dict[str, Any]:
    try:
        plain = dict(json.loads(json.dumps(dict(attributes), default=lambda value: value.tolist())))
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UsageError(f"attributes must be plain JSON values: {error}") from error
    # How deep a JSON parser can go depends on the stack of the program that opens the dataset.
    level: list[Any] = [plain]
    for _ in range(limits.ATTRIBUTE_NESTING):
        inner = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise UsageError(f"attributes are nested more than {limits.ATTRIBUTE_NESTING} deep. Flatten them.")
    return plain
