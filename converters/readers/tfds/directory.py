"""A TFDS directory's dataset_info.json: which shards make up which split, and how many records each holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from converters.model.inputs import InputFile
from pipeline.base import jsonfile
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


@dataclass
class TfdsDirectory:
    schema: dict[str, Any]
    schema_file: str
    split_of: dict[str, str] = field(default_factory=dict)
    record_counts: dict[str, int] = field(default_factory=dict)

    def split(self, file: InputFile) -> str:
        if str(file) not in self.split_of:
            raise UsageError(f"{file} is in no split of dataset_info.json. Move it away, or pass the shards by a glob.")
        return self.split_of[str(file)]


def find(files: Sequence[InputFile]) -> TfdsDirectory | None:
    """The TFDS directory that the files lie in, or one folder below, if there is one."""
    folders = {file.location.parent for file in files if file.kind != "image"}
    described = {folder for folder in folders | {f.parent for f in folders} if (folder / "features.json").exists()}
    described = described & folders or {folder for folder in described if (folder / "dataset_info.json").exists()}
    if not described:
        return None
    if len(described) > 1:
        raise UsageError(f"The inputs hold several TFDS datasets ({some(sorted(map(str, described)))}). Pass one.")
    directory = described.pop()
    found = TfdsDirectory((directory / "features.json").read_json(), str(directory / "features.json"))
    info = directory / "dataset_info.json"
    if info.exists():
        document = info.read_json()
        if document.get("fileFormat", "tfrecord") not in ("tfrecord", "array_record"):
            raise UsageError(
                f"{info} names the format {document['fileFormat']!r}. Only tfrecord and array_record work."
            )
        try:
            _list_shards(document, directory, found)
        except jsonfile.MALFORMED as error:
            raise DataError(f"{info} is malformed: {jsonfile.explain(error)}. Restore it, or move it away.") from error
        given = {str(file) for file in files}
        if not given & found.split_of.keys():  # renamed shards, of which the list says nothing
            return TfdsDirectory(found.schema, found.schema_file)
        missing = [name for name in found.split_of if name not in given]
        if missing and not all(file.named for file in files):
            raise DataError(
                f"{info} lists shards that are missing: {some(missing, 3)}. Fetch them, or pass the shards that you "
                "have as files or a glob."
            )
    return found


def _list_shards(info: dict[str, Any], directory: Location, found: TfdsDirectory) -> None:
    for split in info.get("splits", []):
        name, counts = split["name"], [int(count) for count in split.get("shardLengths", [])]
        if not re.fullmatch(r"\w[\w.+=-]{0,199}", name):  # it becomes the name of a directory
            raise ValueError(f"{name!r} cannot name a split")
        for number, count in enumerate(counts):
            words = {
                "DATASET": info["name"],
                "SPLIT": name,
                "FILEFORMAT": info.get("fileFormat", "tfrecord"),
                "SHARD_X_OF_Y": f"{number:05d}-of-{len(counts):05d}",
                "SHARD_INDEX": f"{number:05d}",
                "NUM_SHARDS": f"{len(counts):05d}",
            }
            shard = split.get("filepathTemplate") or _TEMPLATE
            for word, text in words.items():
                shard = shard.replace(f"{{{word}}}", text)
            found.split_of[str(directory / shard)], found.record_counts[str(directory / shard)] = name, count
