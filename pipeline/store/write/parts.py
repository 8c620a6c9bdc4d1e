"""Joins the parts of a change, and the dataset that they are appended to, into one manifest and index."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, locate
from pipeline.store.format import index, manifest
from pipeline.store.format.layout import Layout
from pipeline.store.format.manifest import Append, Manifest, Shard
from pipeline.store.write import commit, locks
from pipeline.store.write.change import APPEND, OVERWRITE, Change


def join_parts(path: PathLike | Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Makes one dataset of the parts that `EpisodeWriter(path, part=(i, n))` wrote, in order. No shard is rewritten.

    Call it when all parts are finished. Calling it again, or from several hosts, does no harm.

        pipeline.join_parts("data/robot")

    Args:
        path: The directory or URL that the writers were given.
        storage_options: The object store's settings, such as an endpoint or keys.
    """
    directory = locate(path, storage_options)
    if not (directory / manifest.WORK).exists():
        manifest.read_dataset(directory)  # says what is there, unless another host has just joined
        return
    with locks.turn(directory) as has_locks:
        change = Change.of(directory, APPEND)
        is_others = Change.of(directory, OVERWRITE).conversion_mark.exists() or change.conversion_mark.exists()
        if locks.rival(directory, locks.PARTS) or (change.basis and is_others):
            if change.basis:
                return
            raise UsageError(f"Another writer is at work on {directory}. Wait for it, or stop it.")
        if change.folder.exists():
            with unless_overtaken(change):
                join(change, read_parts(change), {})
            if change.is_open():  # the parts added nothing
                change.folder.remove()
        (commit.finish if has_locks else commit.finish_among_others)(directory)


@contextlib.contextmanager
def unless_overtaken(change: Change) -> Iterator[None]:
    """Where there are no locks, another host may join the same parts first, and remove them."""
    try:
        yield
    except (DataError, UsageError, OSError):
        if change.is_open():
            raise


def read_parts(change: Change) -> list[Manifest]:
    directory, finished = change.directory, change.finished_parts()
    counts = sorted({count for _, count in finished})
    if len(counts) != 1:
        found = f"parts from runs of {some(counts)} parts" if counts else "no finished part"
        raise DataError(f"{directory} holds {found}. Write all parts with one count, into a new directory.")
    if missing := [i for i in range(counts[0]) if (i, counts[0]) not in finished]:
        raise DataError(f"{directory} is unfinished: part {some(missing)} of {counts[0]} must be written (again).")
    return [Manifest.read(change.part_file(part, "json")) for part in sorted(finished)]


def join(change: Change, parts: list[Manifest], conversion: dict[str, Any], skipped: bytes = b"") -> None:
    """Publishes the change. `skipped` is its lines for the list of bad episodes."""
    directory = change.directory
    old = manifest.read_dataset(directory) if change.mode == APPEND else None
    filled = {directory / manifest.INDEX: old} if old and old.shards else {}  # by index file
    layout = next((each.layout for each in (old, *parts) if each and each.shards), parts[0].layout)
    for number, part in enumerate(parts):
        if part.shards:
            _check_agreement(directory, layout, part.layout, number)
            filled[change.part_file((number, len(parts)), "index")] = part
    _check_shards(directory, [shard for part in parts for shard in part.shards])

    whole = replace(
        _with_contents(parts[0], filled.values()),
        layout=layout,
        encoding=next((each.encoding for each in (*parts, old) if each and each.video), {}),  # an empty part has none
        attributes=_merged_attributes(directory, parts),
        conversion=conversion,
    )
    if old:
        if not conversion and (whole.shards, whole.attributes) == (old.shards, old.attributes):
            return
        whole = replace(whole, conversion=old.conversion, appends=(*old.appends, Append(old.episodes, conversion)))
    commit.publish(change, whole, *_join_indexes(filled, layout.columns), skipped)


def _with_contents(first: Manifest, parts: Collection[Manifest]) -> Manifest:
    """With the shards of all these parts, and the sums of their tallies."""
    stored: Counter[str] = Counter()
    for part in parts:
        stored.update(part.stored_bytes)
    shards = [shard for part in parts for shard in part.shards]
    return replace(first, shards=shards, stored_bytes=dict(stored), video=_summed_video(parts))


def _summed_video(parts: Iterable[Manifest]) -> dict[str, dict[str, int]]:
    sums: dict[str, Counter[str]] = {}
    for part in parts:
        for name, tallies in part.video.items():
            sums.setdefault(name, Counter()).update(tallies)
    return {name: dict(tallies) for name, tallies in sums.items()}


def _merged_attributes(directory: Location, parts: list[Manifest]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for number, part in enumerate(parts):
        for key, value in part.attributes.items():
            if _differ(attributes.setdefault(key, value), value):
                raise DataError(
                    f"{directory}: part {number} gives the attribute {key!r} another value. Write it again."
                )
    return attributes


def _differ(first: Any, second: Any) -> bool:
    """By their text as well, since NaN does not equal itself."""
    return bool(first != second) and json.dumps(first) != json.dumps(second)


def _check_shards(directory: Location, shards: list[Shard]) -> None:
    present = directory.children()
    for shard in shards:
        if (stat := present.get(shard.name)) is None or stat.size != shard.size:
            raise DataError(f"{directory / shard.name} is missing or has changed. Write its part again.")


def _join_indexes(indexes: Mapping[Location, Manifest], column_names: list[str]) -> tuple[bytes, dict[str, bytes]]:
    table = b"".join(index.read_section(file, part.table) for file, part in indexes.items())
    columns = {
        name: b"".join(index.read_section(file, part.columns[name]) for file, part in indexes.items())
        for name in column_names
    }
    if any(manifest.FPS in part.columns for part in indexes.values()):
        columns[manifest.FPS] = b"".join(_frame_rates(file, part) for file, part in indexes.items())
    return table, columns


def _frame_rates(file: Location, part: Manifest) -> bytes:
    section = part.columns.get(manifest.FPS)
    return index.read_section(file, section) if section else np.full(part.episodes, np.nan).tobytes()


def _check_agreement(directory: Location, first: Layout, other: Layout, number: int) -> None:
    for name in {**first.fields, **other.fields}:
        if first.fields.get(name) != other.fields.get(name):
            raise DataError(
                f"{directory}: {name!r} is {other.fields.get(name, 'missing')} in part {number}, but "
                f"{first.fields.get(name, 'missing')} before it. Give every writer the same `fields`."
            )
    if first.groups != other.groups:
        raise DataError(f"{directory}: part {number} was written by another release. Write it again.")
