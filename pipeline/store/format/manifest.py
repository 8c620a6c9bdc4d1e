"""The JSON document that describes one generation of a dataset."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from pipeline.base import arguments, jsonfile, limits
from pipeline.base.dtypes import DTYPE_NAMES
from pipeline.base.errors import DataError
from pipeline.base.kinds import KINDS
from pipeline.base.lazy import cached_property
from pipeline.files.location import Location
from pipeline.store.codecs.registry import CODECS
from pipeline.store.format import earlier, names
from pipeline.store.format.layout import Layout

FORMAT = "episode-pipeline"
VERSION = 3
# These lie in the index like columns, under names that no field can have.
FPS, PARENTS, ORIGINS, SKIPPED, LINKS, PADDED = "_fps", "_parents", "_origins", "_skipped", "_links", "_padded/"
_NO_FIELDS = {"fps": FPS, "parents": PARENTS, "origins": ORIGINS, "skipped": SKIPPED, "links": LINKS}
SIZES = "_sizes/"
_BY_FIELD = {"padded": PADDED, "sizes": SIZES}  # a field's name follows these
VIDEO_TALLIES = ("steps", "keyframes", "decoded", "delivered")
_LATER_TALLIES = ("decoded_in_one", "delivered_in_one", "linked_steps", "linked_bytes")
_CHECKSUMS = {"records": "crc32c-chained", "files": "xxh3-64"}


@dataclass(frozen=True)
class Shard:
    name: str
    episodes: int
    size: int
    checksum: str


@dataclass(frozen=True)
class Section:
    """A stretch of the index file."""

    offset: int
    size: int
    checksum: str


@dataclass(frozen=True)
class Append:
    """Episodes that were added later, from number `first` on."""

    first: int
    conversion: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    layout: Layout
    shards: list[Shard]
    table: Section
    columns: dict[str, Section]
    stored_bytes: dict[str, int]
    attributes: dict[str, Any]
    conversion: dict[str, Any]
    appends: tuple[Append, ...] = ()
    video: dict[str, dict[str, int]] = field(default_factory=dict)  # by field: what its keyframes cost
    encoding: dict[str, int] = field(default_factory=dict)  # the lossy codecs' settings, but for the defaults
    index: str = names.OLD_INDEX  # the name of the file with the sections
    generation: int = 0
    parent: str | None = None  # the checksum of the generation before, unless that was damaged
    parts: tuple[str, ...] = ()  # the checksums of the parts that this generation has joined
    is_removed: bool = False
    implied_padding: dict[str, tuple[range, ...]] = field(default_factory=dict)  # of formats 1 and 2; never written

    @property
    def episodes(self) -> int:
        return sum(shard.episodes for shard in self.shards)

    @property
    def linked_bytes(self) -> dict[str, int]:
        """Of the packets that lie in other files, for each field that has any."""
        return {name: tally["linked_bytes"] for name, tally in self.video.items() if "linked_bytes" in tally}

    @property
    def additions(self) -> list[tuple[range, dict[str, Any]]]:
        """The episodes that it began with, and those of each append, with their `conversion`."""
        starts = [Append(0, self.conversion), *self.appends]
        stops = [*(append.first for append in self.appends), self.episodes]
        return [(range(start.first, stop), start.conversion) for start, stop in zip(starts, stops, strict=True)]

    @cached_property
    def checksum(self) -> str:
        return _checksum(self._document())

    @cached_property
    def text(self) -> bytes:
        return json.dumps({**self._document(), "checksum": self.checksum}, indent=1).encode() + b"\n"

    def _document(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "generation": self.generation,
            "parent": self.parent,
            "algorithms": _CHECKSUMS,
            **self.layout.to_json(),
            "shards": [vars(shard) for shard in self.shards],
            "index": self._index(),
            "stored_bytes": self.stored_bytes,
            "attributes": self.attributes,
            "conversion": self.conversion,
            **({"appends": [vars(append) for append in self.appends]} if self.appends else {}),
            **({"video": self.video} if self.video else {}),
            **({"encoding": self.encoding} if self.encoding else {}),
            **({"parts": self.parts} if self.parts else {}),
            **({"removed": True} if self.is_removed else {}),
        }

    def _index(self) -> dict[str, Any]:
        columns = {name: asdict(section) for name, section in self.columns.items()}
        others = {key: columns.pop(name) for key, name in _NO_FIELDS.items() if name in columns}
        for key, prefix in _BY_FIELD.items():
            if own := [name for name in columns if name.startswith(prefix)]:
                others[key] = {name.removeprefix(prefix): columns.pop(name) for name in own}
        return {"name": self.index, "table": asdict(self.table), "columns": columns, **others}

    @classmethod
    def read(cls, file: Location) -> "Manifest":
        return cls.parse(file.read(0, limits.JSON_BYTES + 1), file)

    @classmethod
    def parse(cls, text: bytes, file: object) -> "Manifest":
        """The result keeps the `text` and the `checksum` that it came with, whichever release wrote it."""
        document = jsonfile.parse_object(text, file)
        version = document.get("version")
        if document.get("format") != FORMAT:
            raise DataError(f"{file} is damaged, or is not an {FORMAT} manifest. Restore it, or convert the data.")
        if isinstance(version, int) and version > VERSION:
            raise DataError(
                f"{file} has format version {version}, but this release reads up to {VERSION}. Upgrade {FORMAT}."
            )
        if (checksum := document.pop("checksum", None)) != _checksum(document):
            raise DataError(f"{file} fails its checksum: it was damaged or edited. Restore it from a copy.")
        try:
            if (novelty := _novelty(document)) is None:
                manifest = cls._parse(document)
                vars(manifest).update(text=text, checksum=checksum)
                return manifest
        except jsonfile.MALFORMED as error:
            raise DataError(f"{file} is malformed: {jsonfile.explain(error)}. Restore it from a copy.") from error
        raise DataError(f"{file} uses {novelty}, which this release does not know. Upgrade {FORMAT}.")

    @classmethod
    def _parse(cls, document: dict[str, Any]) -> "Manifest":
        if document["version"] not in range(1, VERSION + 1):
            raise ValueError("its version is unknown")
        index = document["index"]
        columns = {**index["columns"], **{name: index[key] for key, name in _NO_FIELDS.items() if key in index}}
        columns |= {start + name: own for key, start in _BY_FIELD.items() for name, own in index.get(key, {}).items()}
        manifest = cls(
            Layout.from_json(document),
            [Shard(**shard) for shard in document["shards"]],
            Section(**index["table"]),
            {name: Section(**section) for name, section in columns.items()},
            {name: _count(size) for name, size in document["stored_bytes"].items()},
            dict(document["attributes"].items()),
            dict(document["conversion"].items()),
            tuple(Append(_count(a["first"]), dict(a["conversion"].items())) for a in document.get("appends", ())),
            {
                name: {key: _count(tally[key]) for key in (*VIDEO_TALLIES, *filter(tally.__contains__, _LATER_TALLIES))}
                for name, tally in document.get("video", {}).items()
            },
            {name: _count(value) for name, value in _encoding(document).items()},
            index.get("name", names.OLD_INDEX),
            _count(document.get("generation", 0)),
            document.get("parent"),
            tuple(document.get("parts", ())),
            bool(document.get("removed")),
        )
        if not names.INDEX.fullmatch(manifest.index):  # so that no name leads out of the directory
            raise ValueError(f"{manifest.index!r} is not the name of an index")
        for shard in manifest.shards:
            if not names.SHARD.fullmatch(shard.name):
                raise ValueError(f"{shard.name!r} is not the name of a shard")
            _check_counts(shard.episodes, shard.size)
        for section in (manifest.table, *manifest.columns.values()):
            _check_counts(section.offset, section.size)
        if (
            set(index["columns"]) != set(manifest.layout.columns)
            or index.get("padded", {}).keys() - manifest.layout.fields.keys()
        ):
            raise ValueError("its columns do not match its fields")
        if document["version"] < 3:
            made = manifest.layout.fields, manifest.additions
            layout = manifest.layout.with_kinds(earlier.kinds(*made))
            return replace(manifest, layout=layout, implied_padding=earlier.padded(*made))
        return manifest


def _encoding(document: dict[str, Any]) -> dict[str, Any]:
    """Before version 3, the JPEG quality stood only among the options of a conversion."""
    made_by = [document, *document.get("appends", ())] if document["version"] < 3 else []
    asked = (each["conversion"].get("options", {}).get("jpeg_quality") for each in reversed(made_by))
    quality = next(filter(None, asked), None)
    return {**({"jpeg_quality": quality} if quality else {}), **document.get("encoding", {})}


def _novelty(document: dict[str, Any]) -> str | None:
    """What an intact manifest names that only a newer release can have written."""
    if document["algorithms"] != _CHECKSUMS:
        return f"the checksums {document['algorithms']}"
    codecs = [name for name, codec in CODECS.items() if document["version"] > 1 or not codec.holds_video]
    for spec in document["fields"]:
        for what, known in (("codec", codecs), ("dtype", DTYPE_NAMES), ("kind", KINDS)):
            if isinstance(spec.get(what), str) and spec[what] not in known:
                return f"the {what} {spec[what]!r} for {spec['name']!r}"
    return None


def _count(value: Any) -> int:
    number = arguments.integer("A size", value, 0)
    limits.check("A size", number, 2**56)
    return number


def _check_counts(*values: Any) -> None:
    for value in values:
        _count(value)


def _checksum(document: dict[str, Any]) -> str:
    # Of the content, not the bytes, so that changed line endings or indentation do no harm.
    return xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())
