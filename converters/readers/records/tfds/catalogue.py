"""A TFDS directory's dataset_info.json: which shards make up which split, and how many records each holds."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from converters.model.inputs import Folder, Input
from converters.model.options import Options
from converters.model.refusals import BadInput
from pipeline.base import jsonfile
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location

SCHEMA, _INFO = "features.json", "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


@dataclass(frozen=True, kw_only=True)
class TfdsShard(Input):
    """A file of a TFDS directory. Where the directory lists it, with its split and its number of records.

    `missing` are listed shards that are not there. Each is named by one shard only, of its own split if there is any.
    """

    directory: Location
    split: str = ""
    count: int | None = None
    missing: tuple[str, ...] = ()


def shards(folder: Folder, names: Collection[str]) -> list[Input]:
    """These files of records, and in a TFDS directory also the listed ones that are empty or damaged."""
    if not (directory := _directory_of(folder, bool(names))):
        return [folder.file(name) for name in names]
    is_here = directory == folder.location and not folder.has_named_files
    listed = _listed(directory) if (_INFO in folder.files if is_here else (directory / _INFO).exists()) else {}
    given = {str(folder.location / name): name for name in folder.files}
    if not listed.keys() & given.keys():  # renamed shards, of which the list says nothing
        listed = {}
    own = [name for name in (SCHEMA, _INFO) if name in folder.files]
    found = {}
    for path, name in given.items():
        if name in names or (path in listed and not folder.starts.get(name, b"").startswith(jsonfile.LFS_POINTER)):
            split, count = listed.get(path, ("", None))
            file = vars(folder.file(name, companions=own))
            found[path] = TfdsShard(**file, directory=directory, split=split, count=count)
    first_of = {shard.split: path for path, shard in reversed(found.items())}
    for path, (split, _) in listed.items() if found and not folder.has_named_files else ():
        parent = replace(directory, path=path).parent
        if path not in given and (parent == folder.location or not parent.exists()):
            first = first_of.get(split, next(iter(found)))
            found[first] = replace(found[first], missing=(*found[first].missing, path))
    return list(found.values())


def _directory_of(folder: Folder, has_records: bool) -> Location | None:
    """The TFDS directory that the files lie in, or one folder below, if there is one."""
    here, above = folder.location, folder.location.parent
    if SCHEMA in folder.files or (has_records and folder.has_named_files and (here / SCHEMA).exists()):
        return here if has_records or _INFO in folder.files else None
    return above if has_records and (above / SCHEMA).exists() and (above / _INFO).exists() else None


def directory_of(inputs: Sequence[Input]) -> Location | None:
    found = {file.directory for file in inputs if isinstance(file, TfdsShard)}
    if len(found) > 1:
        raise UsageError(f"The inputs hold several TFDS datasets ({some(sorted(map(str, found)))}). Pass one.")
    return next(iter(found), None)


def splits(inputs: Sequence[Input], options: Options) -> Mapping[str, Sequence[Input]]:
    directory_of(inputs)
    groups: dict[str, list[Input]] = {}
    for file in inputs:
        groups.setdefault(file.split if isinstance(file, TfdsShard) else "", []).append(file)
    if set(groups) == {""}:
        return {}
    if "" in groups:
        raise UsageError(f"{groups[''][0]} is in no split of {_INFO}. Move it away, or pass the shards by a glob.")
    is_picked = len(groups) == 1 and all(file.named for file in inputs)
    return {"": inputs} if is_picked else dict(sorted(groups.items()))


def problems(inputs: Sequence[Input]) -> list[BadInput]:
    remedy = "Fetch it, or pass the shards that you have as files or a glob."
    paths = [path for file in inputs if isinstance(file, TfdsShard) for path in file.missing]
    count = f" {len(paths):,} shards are missing in all." * (len(paths) > 1)
    return [BadInput(f"{_INFO} lists this shard, but it is missing.{count}", path, remedy=remedy) for path in paths]


def _listed(directory: Location) -> dict[str, tuple[str, int]]:
    """Each shard's split and number of records, by its path."""
    file = directory / _INFO
    info = file.read_json()
    if info.get("fileFormat", "tfrecord") not in ("tfrecord", "array_record"):
        raise UsageError(f"{file} names the format {info['fileFormat']!r}. Only tfrecord and array_record work.")
    try:
        return {str(directory / name): (split, count) for name, split, count in _entries(info)}
    except jsonfile.MALFORMED as error:
        raise DataError(f"{file} is malformed: {jsonfile.explain(error)}. Restore it, or move it away.") from error


def _entries(info: dict[str, Any]) -> Iterator[tuple[str, str, int]]:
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
            yield shard, name, count
