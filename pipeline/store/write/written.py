"""What a writer has stored so far: its shards, and what the index and the manifest will say of them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.files.location import Location
from pipeline.store.format import facts, index, links, manifest, names, origins
from pipeline.store.format.layout import Layout
from pipeline.store.write.draft import Draft
from pipeline.store.write.encoder import Encoded
from pipeline.store.write.linking import Linker
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.part import Part
from pipeline.store.write.shard import ShardWriter


class Written:
    def __init__(self, draft: Draft, shard_size: int, linker: Linker | None) -> None:
        self._draft, self._shard_size, self._linker = draft, shard_size, linker
        self._shard: ShardWriter | None = None
        self._shards: list[manifest.Shard] = []
        self._table = bytearray()
        self._columns: dict[str, bytearray] = {}
        self._stored: Counter[str] = Counter()
        self._facts: dict[str, bytearray] = {}  # each up to the last episode that stated it
        self._origins, self._last_origin = bytearray(), b""
        self._video: dict[str, Counter[str]] = {}

    def __len__(self) -> int:
        return len(self._table) // index.ROW.itemsize

    def add(self, episode: Encoded, id: int, stated: Mapping[str, float], origin: bytes) -> None:
        shard = self._shard_with_room(sum(sum(run.sizes) for run in episode.runs))
        self._table += np.array((episode.length, id, episode.seal, shard.offset), index.ROW).tobytes()
        shard.add(episode)
        for name, entry in episode.columns.items():
            self._columns.setdefault(name, bytearray()).extend(entry)
        self._stored.update(episode.stored_bytes)
        for name, tallies in episode.video.items():
            self._video.setdefault(name, Counter()).update(tallies)
        self._origins += origins.entry(origin, self._last_origin)
        self._last_origin = origin
        if self._linker:
            self._linker.keep(episode.linked_files)
        sizes = {manifest.SIZES + name: size for name, size in episode.frame_sizes.items()}
        for name, value in {**stated, **sizes}.items():
            self._fact(name, len(self) - 1).extend(np.array(value, facts.field_of(name).dtype).tobytes())

    def state_frame_size(self, name: str, size: tuple[int, ...]) -> None:
        """Of all episodes so far, in a field whose size varies from here on."""
        fact = manifest.SIZES + name
        self._facts.setdefault(fact, bytearray(np.array(size, facts.field_of(fact).dtype).tobytes() * len(self)))

    def _fact(self, name: str, episodes: int) -> bytearray:
        """Its section, filled up to this many episodes."""
        section = self._facts.setdefault(name, bytearray())
        first, row = len(section) // facts.field_of(name).nbytes, index.ROW.itemsize
        section += facts.default(name, np.frombuffer(self._table[first * row : episodes * row], index.ROW)).tobytes()
        return section

    def _shard_with_room(self, size: int) -> ShardWriter:
        if self._shard and self._shard.offset + size > self._shard_size:
            self._finish_shard()
        if self._shard is None:
            self._shard = ShardWriter(self._draft.scratch / "shard", self._draft.change.directory)
        return self._shard

    def _finish_shard(self) -> None:
        if self._shard:
            self._draft.change.check_open()  # so that a writer who has lost stops soon
            self._shards.append(self._shard.finish(self._place))
            self._shard = None

    def _place(self, checksum: str) -> Location:
        part, _ = self._draft.part or (0, 1)
        return self._draft.shard_folder / names.shard(self._draft.change.generation, part, len(self._shards), checksum)

    def finish(self, layout: Layout, attributes: dict[str, Any], conversion: dict[str, Any], lossy: Lossy) -> Part:
        self._finish_shard()
        columns = {name: bytes(self._columns.get(name, b"")) for name in layout.columns}
        columns |= {name: bytes(self._fact(name, len(self))) for name in sorted(self._facts)}
        if any(self._origins):
            columns[manifest.ORIGINS] = bytes(self._origins)
        if self._linker and self._linker.listed:
            columns[manifest.LINKS] = links.to_section(self._linker.listed)
        sections = index.sections(bytes(self._table), columns)
        video = {name: dict(tallies) for name, tallies in self._video.items()}
        described = manifest.Manifest(
            layout,
            self._shards,
            *sections,
            dict(self._stored),
            attributes,
            conversion,
            video=video,
            encoding=lossy.encoding(),
        )
        manifest.Manifest.parse(described.text, f"The new manifest of {self._draft.change.directory}")
        return Part(described, b"".join([self._table, *columns.values()]), self._draft.scratch)

    def discard(self) -> None:
        """Drops the shard that is still open."""
        shard, self._shard = self._shard, None
        if shard:
            shard.discard()
