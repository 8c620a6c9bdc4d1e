"""The life of a dataset's directory: parts are written one by one, then joined, or the whole is removed."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, locate
from pipeline.store.format import index, manifest
from pipeline.store.format.container import SUFFIX
from pipeline.store.format.layout import Layout
from pipeline.store.format.manifest import Manifest, Section, Shard

SKIPPED = "skipped.jsonl"
_HALF_WRITTEN = re.compile(rf"\.({manifest.NAME}|{manifest.INDEX}|{SKIPPED})\.[0-9a-f]+\.tmp")
_PART = re.compile(r"part-(\d+)-of-(\d+)\.json")


def part_file(directory: Location, part: tuple[int, int], suffix: str) -> Location:
    return directory / manifest.WORK / f"part-{part[0]:05d}-of-{part[1]:05d}.{suffix}"


def finished_parts(directory: Location) -> set[tuple[int, int]]:
    matches = map(_PART.fullmatch, (directory / manifest.WORK).children())
    return {(int(match[1]), int(match[2])) for match in matches if match}


def check_free(directory: Location, overwrite: str) -> None:
    """Refuses a directory that holds a dataset, or files that would be taken for a part of the new one."""
    stat, names = directory.stat(), directory.children()
    if stat and not stat.is_dir:
        raise UsageError(f"{directory} is a file. Choose a directory to write to.")
    if manifest.NAME in names:
        raise UsageError(f"{directory} already holds a dataset. Choose another directory, or pass {overwrite}.")
    ours = list(filter(_is_shard_or_index, names))
    if ours and manifest.WORK not in names:
        raise UsageError(f"{directory} holds files of a dataset ({some(ours)}). Choose another, or pass {overwrite}.")
    if foreign := [name for name in names if name.endswith(SUFFIX) and name not in ours]:
        raise UsageError(f"{directory} holds other ArrayRecord files ({some(foreign)}). Choose another directory.")


def _is_shard_or_index(name: str) -> bool:
    return name == manifest.INDEX or bool(manifest.SHARD_NAME.fullmatch(name))


def remove_dataset(directory: Location, keep_work: bool = False) -> None:
    """Removes the dataset's own files and no others. The manifest goes first, so what is left never opens."""
    names = directory.children()
    if manifest.NAME in names and manifest.INDEX not in names and not any(map(manifest.SHARD_NAME.fullmatch, names)):
        raise UsageError(f"{directory / manifest.NAME} does not belong to a dataset. Choose another directory.")
    for name in (manifest.NAME, manifest.INDEX, SKIPPED, *filter(manifest.SHARD_NAME.fullmatch, names)):
        if name in names:
            (directory / name).remove()
    for part in finished_parts(directory):
        part_file(directory, part, "json").remove()
    if not keep_work:
        (directory / manifest.WORK).remove()


def join_parts(path: PathLike | Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Makes one dataset of the parts that `EpisodeWriter(path, part=(i, n))` wrote, in order. No shard is rewritten.

    Call it when all parts are finished. Calling it again, or from several hosts, does no harm.
    """
    directory = locate(path, storage_options)
    if not (directory / manifest.NAME).exists():
        if not (directory / manifest.WORK).exists():
            manifest.read_dataset(directory)  # says what is there, unless another host has just joined
            return
        with (directory / manifest.WORK / "join.lock").lock(wait=True):
            if not (directory / manifest.NAME).exists():
                join(directory, read_parts(directory), {})
    (directory / manifest.WORK).remove()


def read_parts(directory: Location) -> list[Manifest]:
    finished = finished_parts(directory)
    counts = sorted({count for _, count in finished})
    if len(counts) != 1:
        found = f"parts from runs of {some(counts)} parts" if counts else "no finished part"
        raise DataError(f"{directory} holds {found}. Write all parts with one count, into a new directory.")
    if missing := [i for i in range(counts[0]) if (i, counts[0]) not in finished]:
        raise DataError(f"{directory} is unfinished: part {some(missing)} of {counts[0]} must be written (again).")
    return [Manifest.read(part_file(directory, part, "json")) for part in sorted(finished)]


def join(directory: Location, parts: list[Manifest], conversion: dict[str, Any]) -> None:
    filled = {number: part for number, part in enumerate(parts) if part.shards}
    layout = next(iter(filled.values()), parts[0]).layout
    for number, part in filled.items():
        _check_agreement(directory, layout, part.layout, number)
    attributes = _merged_attributes(directory, parts)
    shards = [shard for part in parts for shard in part.shards]
    strays = _check_shards(directory, shards)

    indexes = {part_file(directory, (number, len(parts)), "index"): part for number, part in filled.items()}
    sections = _join_indexes(directory / manifest.INDEX, indexes, layout.columns)
    stored: Counter[str] = Counter()
    for part in parts:
        stored.update(part.stored_bytes)
    for name in strays:
        (directory / name).remove()
    whole = Manifest(layout, shards, *sections, dict(stored), attributes, conversion)
    (directory / manifest.NAME).write(whole.to_bytes())


def _merged_attributes(directory: Location, parts: list[Manifest]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for number, part in enumerate(parts):
        for key, value in part.attributes.items():
            if attributes.setdefault(key, value) != value:
                raise DataError(
                    f"{directory}: part {number} gives the attribute {key!r} another value. Write it again."
                )
    return attributes


def _check_shards(directory: Location, shards: list[Shard]) -> list[str]:
    """Checks that the shards are there, and returns what a run that was killed left beside them."""
    present = directory.children()
    for shard in shards:
        if (stat := present.get(shard.name)) is None or stat.size != shard.size:
            raise DataError(f"{directory / shard.name} is missing or has changed. Write its part again.")
    others = present.keys() - {shard.name for shard in shards}
    return [name for name in others if manifest.SHARD_NAME.fullmatch(name) or _HALF_WRITTEN.fullmatch(name)]


def _join_indexes(
    target: Location, indexes: Mapping[Location, Manifest], column_names: list[str]
) -> tuple[Section, dict[str, Section]]:
    table = b"".join(index.read_section(file, part.table) for file, part in indexes.items())
    columns = {
        name: b"".join(index.read_section(file, part.columns[name]) for file, part in indexes.items())
        for name in column_names
    }
    return index.write(target, table, columns)


def _check_agreement(directory: Location, first: Layout, other: Layout, number: int) -> None:
    for name in {**first.fields, **other.fields}:
        if first.fields.get(name) != other.fields.get(name):
            raise DataError(
                f"{directory}: {name!r} is {other.fields.get(name, 'missing')} in part {number}, but "
                f"{first.fields.get(name, 'missing')} before it. Give every writer the same `fields`."
            )
    if first.groups != other.groups:
        raise DataError(f"{directory}: part {number} was written by another release. Write it again.")
