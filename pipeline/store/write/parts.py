"""Joins the parts of a change, and the dataset that they are appended to, into one manifest and index."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.base.errors import DataError, OutageError, UsageError, some
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, locate
from pipeline.store.format import facts, history, index, manifest, names, origins
from pipeline.store.format.fields import can_vary_later, with_any_size
from pipeline.store.format.layout import Layout
from pipeline.store.format.manifest import Append, Manifest
from pipeline.store.write import appending, commit
from pipeline.store.write.change import APPEND, Change
from pipeline.store.write.part import Part, part_file


def join_parts(path: PathLike | Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Makes one dataset of the parts that `EpisodeWriter(path, part=(i, n))` wrote, in order. No shard is rewritten.

    Call it when all parts are finished. Calling it again, or from several hosts, does no harm. If another writer has
    changed the dataset since a part was finished, it raises `DataError` and names that part.

        pipeline.join_parts("data/robot")

    Args:
        path: The directory or URL that the writers were given.
        storage_options: The object store's settings, such as an endpoint or keys.
    """
    directory = locate(path, storage_options)
    change = Change.of(directory, APPEND)
    change.check_no_older_work()
    try:
        if change.finished_parts():
            parts = read_parts(change)
            whole = merge(change, parts)
            checksums = tuple(part.manifest.checksum for part in parts)
            commit.publish(change, replace(whole, manifest=replace(whole.manifest, parts=checksums)))
    except OutageError:
        raise
    except (DataError, UsageError, OSError) as error:
        if change.is_open():  # or else another host has joined them, or they are among the overtaken ones
            _report_overtaken(directory, change.generation - 1, str(error))
            raise
    commit.tidy(directory)
    if head := history.read_head(directory):
        _report_overtaken(directory, head.generation, "All other parts are joined.")
    if not head or head.is_removed:
        history.read_dataset(directory)  # says what is there instead


def _report_overtaken(directory: Location, head: int, remark: str) -> None:
    """Raises, once, for the parts that were finished and can no longer be joined."""
    work = directory / names.WORK
    published = [int(name) for name in work.children() if name.isdecimal() and int(name) <= head]
    if lost := [part for generation in published for part in commit.overtaken_parts(directory, generation)]:
        problem = f"Another writer changed {directory} before these parts were joined, so it lacks their episodes"
        for folder in {part.file.parent for part in lost}:
            (folder / commit.REPORTED).write(b"")  # last, so that a kill before it leaves them to be reported
        raise DataError(f"{problem}: {'; '.join(map(_described, lost))}. Write them again. {remark}")


def _described(part: Part) -> str:
    ids = np.frombuffer(part.section(part.manifest.table), index.ROW)["id"]
    return f"{part} (episodes: {len(ids):,}, with the ids {some(ids, 3) or 'none'})"


def read_parts(change: Change) -> list[Part]:
    directory, finished = change.directory, change.finished_parts()
    counts = sorted({count for _, count in finished})
    if len(counts) != 1:
        found = f"parts from runs of {some(counts)} parts" if counts else "no finished part"
        raise DataError(f"{directory} holds {found}. Remove {change.folder}, and write all parts with one count.")
    if missing := sorted(set(range(counts[0])) - {number for number, _ in finished}):
        raise DataError(f"{directory} is unfinished: part {some(missing)} of {counts[0]} must be written (again).")
    return [Part.read(part_file(change.folder, number)) for number in finished]


def merge(change: Change, parts: list[Part], conversion: dict[str, Any] | None = None, skipped: bytes = b"") -> Part:
    """The dataset as the change leaves it. `skipped` is the change's lines for the list of bad episodes."""
    base, conversion = change.base, conversion or {}
    filled = [part for part in (*_as_parts(change), *parts) if part.manifest.shards]
    layout = (filled or parts)[0].manifest.layout
    for part in filled:
        layout = _agreed(layout, part)
    if base:
        skipped = commit.skipped_lines(change.directory, base) + skipped
    table = b"".join(part.section(part.manifest.table) for part in filled)
    columns = _columns(filled, layout) | ({manifest.SKIPPED: skipped} if skipped else {})
    manifests = [part.manifest for part in filled]
    newest = next((part.manifest for part in parts if part.manifest.shards), base or parts[0].manifest)
    whole = Manifest(
        layout,
        [shard for each in manifests for shard in each.shards],
        *index.sections(table, columns),
        _summed(each.stored_bytes for each in manifests),
        _merged_attributes(parts),
        base.conversion if base else conversion,
        appends=(*base.appends, Append(base.episodes, conversion)) if base else (),
        video={name: _summed(each.video.get(name, {}) for each in manifests) for name in newest.video},
        encoding=newest.encoding,
    )
    return Part(whole, b"".join([table, *columns.values()]), change.directory)


def _as_parts(change: Change) -> list[Part]:
    """The dataset that is appended to, if any."""
    if not change.base:
        return []
    file = change.directory / change.base.index
    return [Part(change.base, index.read_bytes(file), file)]


def _columns(parts: list[Part], layout: Layout) -> dict[str, bytes]:
    columns = {name: b"".join(part.section(part.manifest.columns[name]) for part in parts) for name in layout.columns}
    stated = sorted({name for part in parts for name in facts.names_in(part.manifest)})
    stated += [manifest.ORIGINS] * any(manifest.ORIGINS in part.manifest.columns for part in parts)
    columns |= {name: b"".join(_fact(part, name) for part in parts) for name in stated}
    linked = b"".join(part.section(own) for part in parts if (own := part.manifest.columns.get(manifest.LINKS)))
    return columns | ({manifest.LINKS: linked} if linked else {})


def _fact(part: Part, name: str) -> bytes:
    if section := part.manifest.columns.get(name):
        return part.section(section)
    if name == manifest.ORIGINS:
        return origins.UNKNOWN * part.manifest.episodes
    table = np.frombuffer(part.section(part.manifest.table), index.ROW)
    return facts.without_section(name, table, part.manifest).tobytes()


def _summed(tallies: Iterable[Mapping[str, int]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for tally in tallies:
        sums.update(tally)
    return dict(sums)


def _merged_attributes(parts: list[Part]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for part in parts:
        for key, value in part.manifest.attributes.items():
            if _differ(attributes.setdefault(key, value), value):
                raise _misfit(part, f"The attribute {key!r} has another value in {part} than before it", "attributes")
    return attributes


def _differ(first: Any, second: Any) -> bool:
    """By their text as well, since NaN does not equal itself."""
    return bool(first != second) and json.dumps(first) != json.dumps(second)


def _agreed(layout: Layout, part: Part) -> Layout:
    """The layout with the kinds that only this part states, and the sizes that only it lets vary."""
    own = part.manifest.layout
    layout, own = appending.with_stated_kinds(layout, own.fields), appending.with_stated_kinds(own, layout.fields)
    layout, own = _with_sizes_of(layout, own), _with_sizes_of(own, layout)
    for name in {**layout.fields, **own.fields}:
        if (expected := layout.fields.get(name, "missing")) != (found := own.fields.get(name, "missing")):
            raise _misfit(part, f"{name!r} is {found} in {part}, but {expected} before it", "fields")
    if layout.groups != own.groups:
        raise _misfit(part, f"The records in {part} hold other steps than those before it", "compress_together")
    return layout


def _with_sizes_of(layout: Layout, other: Layout) -> Layout:
    fixed = {name: field for name, field in layout.fields.items() if field.is_fixed and can_vary_later(field)}
    return layout.with_any_size(
        [name for name, field in fixed.items() if other.fields.get(name) == with_any_size(field)]
    )


def _misfit(part: Part, problem: str, setting: str) -> DataError:
    return DataError(f"{problem}. Remove {part.file}, and write it again with the other parts' `{setting}`.")
