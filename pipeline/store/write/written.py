"""What a writer has stored so far: its shards, and what the index and the manifest will say of them."""

import array
import functools
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.store.format import index, manifest
from pipeline.store.format.layout import Layout
from pipeline.store.write.claim import Claim
from pipeline.store.write.encoder import Encoded
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.shard import ShardWriter


class Written:
    def __init__(self, claim: Claim, shard_size: int) -> None:
        self._claim, self._shard_size = claim, shard_size
        self._shard: ShardWriter | None = None
        self._shards: list[manifest.Shard] = []
        self._table = bytearray()
        self._columns: dict[str, bytearray] = {}
        self._stored: Counter[str] = Counter()
        self._rates = array.array("d")
        self._video: dict[str, Counter[str]] = {}

    def __len__(self) -> int:
        return len(self._table) // index.ROW.itemsize

    @property
    def last_id(self) -> np.uint64:
        return np.uint64(np.frombuffer(self._table[-index.ROW.itemsize :], index.ROW)["id"][0])

    def add(self, episode: Encoded, id: int, rate: float) -> None:
        shard = self._shard_with_room(sum(sum(run.sizes) for run in episode.runs))
        self._table += np.array((episode.length, id, episode.seal, shard.offset), index.ROW).tobytes()
        shard.add(episode)
        for name, entry in episode.columns.items():
            self._columns.setdefault(name, bytearray()).extend(entry)
        self._stored.update(episode.stored_bytes)
        for name, tallies in episode.video.items():
            self._video.setdefault(name, Counter()).update(tallies)
        self._rates.append(rate)

    def _shard_with_room(self, size: int) -> ShardWriter:
        if self._shard and self._shard.offset + size > self._shard_size:
            self._publish_shard()
        if self._shard is None:
            target = self._claim.change.shard_file(self._claim.part[0], len(self._shards))
            self._shard = ShardWriter(self._claim.scratch / "shard", target)
        return self._shard

    def _publish_shard(self) -> None:
        if self._shard:
            place = functools.partial(self._claim.place_shard, len(self._shards))
            self._shards.append(self._shard.publish(self._claim.check, place))
            self._shard = None

    def finish(self, layout: Layout, attributes: dict[str, Any], conversion: dict[str, Any], lossy: Lossy) -> None:
        """Publishes the last shard, and then the part's index and manifest."""
        self._publish_shard()
        self._claim.check()
        columns = {name: bytes(self._columns.get(name, b"")) for name in layout.columns}
        if not np.isnan(self._rates).all():
            columns[manifest.FPS] = self._rates.tobytes()
        sections = index.sections(bytes(self._table), columns)
        video = {name: dict(tallies) for name, tallies in self._video.items()}
        part = manifest.Manifest(
            layout, self._shards, *sections, dict(self._stored), attributes, conversion, video=video
        )
        if video:
            part = replace(part, encoding=lossy.encoding())
        self._claim.finish(b"".join([self._table, *columns.values()]), part.to_bytes())

    def discard(self) -> None:
        """Drops the shard that is still open."""
        shard, self._shard = self._shard, None
        if shard:
            shard.discard()
