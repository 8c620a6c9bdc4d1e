"""A TFDS directory's dataset_info.json: which shards make up which split, and how many records each holds."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from converters.model.inputs import Catalogue, InputFile
from pipeline.base import jsonfile
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location

_SCHEMA, _INFO = "features.json", "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def find(files: Sequence[InputFile]) -> Catalogue | None:
    directory = _directory_of(files)
    if directory is None:
        return None
    unlisted = Catalogue((directory / _SCHEMA).read_json(), str(directory / _SCHEMA), _INFO)
    if not (directory / _INFO).exists():
        return unlisted
    listed = _with_shards(unlisted, directory)
    given = {str(file) for file in files}
    if not given & listed.split_of.keys():  # renamed shards, of which the list says nothing
        return unlisted
    missing = [name for name in listed.split_of if name not in given]
    if missing and not all(file.named for file in files):
        raise DataError(
            f"{directory / _INFO} lists shards that are missing: {some(missing, 3)}. Fetch them, or pass the shards "
            "that you have as files or a glob."
        )
    return listed


def _directory_of(files: Sequence[InputFile]) -> Location | None:
    """The TFDS directory that the files lie in, or one folder below, if there is one."""
    folders = {file.location.parent for file in files if not file.may_be_frame}
    nearby = folders | {folder.parent for folder in folders}
    with_schema = {folder for folder in nearby if (folder / _SCHEMA).exists()}
    described = with_schema & folders or {folder for folder in with_schema if (folder / _INFO).exists()}
    if len(described) > 1:
        raise UsageError(f"The inputs hold several TFDS datasets ({some(sorted(map(str, described)))}). Pass one.")
    return next(iter(described), None)


def _with_shards(unlisted: Catalogue, directory: Location) -> Catalogue:
    file = directory / _INFO
    info = file.read_json()
    if info.get("fileFormat", "tfrecord") not in ("tfrecord", "array_record"):
        raise UsageError(f"{file} names the format {info['fileFormat']!r}. Only tfrecord and array_record work.")
    listed = replace(unlisted, split_of={}, record_counts={})
    try:
        _list_shards(info, directory, listed)
    except jsonfile.MALFORMED as error:
        raise DataError(f"{file} is malformed: {jsonfile.explain(error)}. Restore it, or move it away.") from error
    return listed


def _list_shards(info: dict[str, Any], directory: Location, found: Catalogue) -> None:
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
