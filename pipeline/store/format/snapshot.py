"""A dataset as it was when it was opened. Appending leaves that as the start of the new one."""

from dataclasses import dataclass, replace
from typing import Any

import xxhash

from pipeline.store.format.manifest import Manifest, Section


@dataclass(frozen=True)
class Snapshot:
    """Small enough to be pickled often, however many shards there are."""

    shard_count: int
    digest: str  # of the layout and those shards
    table: Section
    columns: dict[str, Section]
    attributes: dict[str, Any]
    implied_padding: dict[str, tuple[range, ...]]

    @classmethod
    def of(cls, manifest: Manifest) -> "Snapshot":
        count = len(manifest.shards)
        return cls(
            count,
            _digest(manifest, count),
            manifest.table,
            manifest.columns,
            manifest.attributes,
            manifest.implied_padding,
        )

    def within(self, current: Manifest) -> Manifest | None:
        """A manifest of this snapshot's episodes in the `current` index, or None if they were replaced."""
        if _digest(current, self.shard_count) != self.digest or self.columns.keys() - current.columns.keys():
            return None
        moved = [(self.table, current.table), *((old, current.columns[name]) for name, old in self.columns.items())]
        has_grown = len(current.shards) > self.shard_count
        if not has_grown and any(old.checksum != new.checksum for old, new in moved):
            return None
        table, *columns = (replace(old, offset=new.offset) for old, new in moved)
        return replace(
            current,
            shards=current.shards[: self.shard_count],
            table=table,
            columns=dict(zip(self.columns, columns, strict=True)),
            attributes=self.attributes,
            implied_padding=self.implied_padding,
        )


def _digest(manifest: Manifest, shard_count: int) -> str:
    checksums = [shard.checksum for shard in manifest.shards[:shard_count]]
    layout = manifest.layout.with_kinds(dict.fromkeys(manifest.layout.fields))  # since an append may state one
    return xxhash.xxh3_64_hexdigest(ascii((layout.to_json(), checksums)).encode())
