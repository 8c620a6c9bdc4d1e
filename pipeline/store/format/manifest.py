"""The JSON file that describes a dataset, and whose presence says that it is finished."""

import json
import re
import shlex
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import xxhash

from pipeline.base import arguments, jsonfile, limits
from pipeline.base.dtypes import DTYPE_NAMES
from pipeline.base.errors import DataError, NotFoundError, UsageError, some
from pipeline.files.location import Location
from pipeline.store.codecs.registry import CODECS
from pipeline.store.format.container import SUFFIX
from pipeline.store.format.layout import Layout

NAME = "manifest.json"
INDEX = "index.bin"
WORK = ".unfinished"  # holds all that a writer needs only until the manifest exists
FORMAT = "episode-pipeline"
VERSION = 2
FPS = "_fps"  # the frame rates lie in the index like a column, under a name that no field can have
SHARD_NAME = re.compile(rf"shard-(\d+)-\d+{re.escape(SUFFIX)}")
VIDEO_TALLIES = ("steps", "keyframes", "decoded", "delivered")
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
    encoding: dict[str, int] = field(default_factory=dict)  # the writer's settings for video, if it had any

    @property
    def version(self) -> int:
        """The lowest that can hold it, so that older releases open what they can."""
        return max((_version_of(spec.codec) for spec in self.layout.fields.values()), default=1)

    @property
    def episodes(self) -> int:
        return sum(shard.episodes for shard in self.shards)

    @cached_property
    def content_checksum(self) -> str:
        """Stays the same when the sections move within the index."""
        sections = [section.checksum for section in (self.table, *self.columns.values())]
        return _checksum({**self._document(), "index": sections})

    @cached_property
    def checksum(self) -> str:
        return _checksum(self._document())

    def _document(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": self.version,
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
        }

    def _index(self) -> dict[str, Any]:
        columns = {name: asdict(section) for name, section in self.columns.items()}
        fps = {"fps": columns.pop(FPS)} if FPS in columns else {}  # apart, where version 1's readers pass over it
        return {"table": asdict(self.table), "columns": columns, **fps}

    def to_bytes(self) -> bytes:
        return json.dumps({**self._document(), "checksum": self.checksum}, indent=1).encode() + b"\n"

    @classmethod
    def read(cls, file: Location) -> "Manifest":
        document = file.read_json()
        version = document.get("version")
        if document.get("format") != FORMAT:
            raise DataError(f"{file} is damaged, or is not an {FORMAT} manifest. Restore it, or convert the data.")
        if isinstance(version, int) and version > VERSION:
            raise DataError(
                f"{file} has format version {version}, but this release reads up to {VERSION}. Upgrade {FORMAT}."
            )
        if document.pop("checksum", None) != _checksum(document):
            raise DataError(f"{file} fails its checksum: it was damaged or edited. Restore it from a copy.")
        try:
            if (novelty := _novelty(document)) is None:
                return cls._parse(document)
        except jsonfile.MALFORMED as error:
            raise DataError(f"{file} is malformed: {jsonfile.explain(error)}. Restore it from a copy.") from error
        raise DataError(f"{file} uses {novelty}, which this release does not know. Upgrade {FORMAT}.")

    @classmethod
    def _parse(cls, document: dict[str, Any]) -> "Manifest":
        if document["version"] not in range(1, VERSION + 1):
            raise ValueError("its version is unknown")
        index = document["index"]
        columns = {**index["columns"], **({FPS: index["fps"]} if "fps" in index else {})}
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
                name: {key: _count(tally[key]) for key in VIDEO_TALLIES}
                for name, tally in document.get("video", {}).items()
            },
            {name: _count(value) for name, value in document.get("encoding", {}).items()},
        )
        for shard in manifest.shards:
            if not SHARD_NAME.fullmatch(shard.name):  # so that no name leads out of the directory
                raise ValueError(f"{shard.name!r} is not the name of a shard")
            _check_counts(shard.episodes, shard.size)
        for section in (manifest.table, *manifest.columns.values()):
            _check_counts(section.offset, section.size)
        if set(index["columns"]) != set(manifest.layout.columns):
            raise ValueError("its columns do not match its fields")
        return manifest


def _version_of(codec: str) -> int:
    return 2 if CODECS[codec].holds_video else 1


def _novelty(document: dict[str, Any]) -> str | None:
    """What an intact manifest names that only a newer release can have written."""
    if document["algorithms"] != _CHECKSUMS:
        return f"the checksums {document['algorithms']}"
    codecs = [name for name in CODECS if _version_of(name) <= max(document["version"], 1)]
    for spec in document["fields"]:
        for what, known in (("codec", codecs), ("dtype", DTYPE_NAMES)):
            if isinstance(spec[what], str) and spec[what] not in known:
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


def splits_in(directory: Location) -> list[str]:
    """The names of the datasets, finished or not, that lie directly in a directory."""
    folders = sorted(name for name, stat in directory.children().items() if stat and stat.is_dir)
    return [name for name in folders if (directory / name / NAME).exists() or (directory / name / WORK).exists()]


def read_dataset(directory: Location) -> Manifest:
    """Reads a dataset's manifest, or says what the directory holds in its place."""
    try:
        return Manifest.read(directory / NAME)
    except (FileNotFoundError, NotADirectoryError):
        pass
    stat, names = directory.stat(), directory.children()
    if stat is None:
        raise NotFoundError(f"{directory} does not exist. Pass the directory that `episodes convert` wrote.")
    if splits := splits_in(directory):
        raise UsageError(f"{directory} holds one dataset per split ({some(splits)}). Open {directory / splits[0]}.")
    if WORK in names:
        raise DataError(
            f"{directory} is unfinished. Run the command that was writing it again; if it is written in parts, "
            "finish them all and call pipeline.join_parts."
        )
    if any(SHARD_NAME.fullmatch(name) for name in names):
        raise DataError(f"{directory / NAME} is missing: the dataset is unfinished or was copied in part. Restore it.")
    if SHARD_NAME.fullmatch(directory.name):
        raise UsageError(f"{directory} is one shard. Pass its directory, {directory.parent}.")
    raise UsageError(f"{directory} is no converted dataset (it has no {NAME}). Run: {convert_command([directory])}")


def convert_command(inputs: list[Location]) -> str:
    """A command, ready to paste, that converts these inputs into a directory beside them."""
    stat = inputs[0].stat()
    out = f"{inputs[0]}-converted" if stat and stat.is_dir else str(inputs[0].parent / "converted")
    return shlex.join(["episodes", "convert", *map(str, inputs), "--out", out])
