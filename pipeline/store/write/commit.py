"""Publishes a change by one swap of the manifest, and clears away what is no longer needed.

A kill between any two file operations here leaves a manifest whose shards and index sections are all in place.
"""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace

from pipeline.base.errors import DataError
from pipeline.files.location import Location
from pipeline.store.format import index, manifest
from pipeline.store.format.manifest import Manifest
from pipeline.store.write import locks
from pipeline.store.write.change import APPEND, Change

SKIPPED = "skipped.jsonl"
_HALF_WRITTEN = re.compile(rf"\.({manifest.NAME}|{manifest.INDEX}|{SKIPPED})\.[0-9a-f]+\.tmp")


def publish(change: Change, new: Manifest, table: bytes, columns: Mapping[str, bytes], skipped: bytes) -> None:
    """`new` gets its sections here. `skipped` is the change's lines for the list of bad episodes."""
    directory, file = change.directory, change.directory / manifest.INDEX
    change.check_open()
    if change.mode == APPEND:
        _publish_skipped(directory, manifest.read_dataset(directory))
        skipped = skipped and _read_if_there(directory / SKIPPED) + skipped
    # The index has one name, so for a moment it serves both manifests. The gap leaves room for `_compact_index`.
    old = _read_if_there(file) if change.basis else b""
    size = len(table) + sum(map(len, columns.values()))
    table_section, column_sections = index.write(file, table, columns, before=old and old.ljust(size, b"\0"))
    new = replace(new, table=table_section, columns=column_sections)
    if skipped or (change.mode != APPEND and (directory / SKIPPED).exists()):
        _staged_skipped(directory, new).write(skipped)
    (directory / manifest.NAME).write(new.to_bytes())


def clean(directory: Location) -> None:
    """Completes the last change that was published, and drops any other. The caller must have the directory alone."""
    with contextlib.suppress(FileNotFoundError, DataError):  # without a sound manifest, no shard is known to be spare
        current = Manifest.read(directory / manifest.NAME)
        _remove_work(directory, keep=_staged_skipped(directory, current).name)
        _remove_shards(directory, keep={shard.name for shard in current.shards})
        _publish_skipped(directory, current)
        _compact_index(directory, current)
    _remove_work(directory)


def finish(directory: Location) -> None:
    """Cleans, and gives up the locks. It raises no OSError: the caller would repeat a change that has been made."""
    with contextlib.suppress(OSError):
        clean(directory)
        (directory / manifest.WORK).remove()


def remove_dataset(directory: Location) -> None:
    """Removes the dataset's own files and no others. The manifest goes first, so what is left never opens."""
    _remove_work(directory)
    for name in (manifest.NAME, manifest.INDEX, SKIPPED):
        (directory / name).remove()
    _remove_shards(directory, keep=set())


def _remove_shards(directory: Location, keep: set[str]) -> None:
    for name in directory.children().keys() - keep:
        if manifest.SHARD_NAME.fullmatch(name) or _HALF_WRITTEN.fullmatch(name):
            (directory / name).remove()


def _remove_work(directory: Location, keep: str = "") -> None:
    work = directory / manifest.WORK
    for name in work.children():
        if name != keep and not name.endswith(locks.SUFFIX):
            (work / name).remove()


def _compact_index(directory: Location, current: Manifest) -> None:
    """Moves the sections to the start of the index, and cuts off the rest."""
    file, sections = directory / manifest.INDEX, [current.table, *current.columns.values()]
    size, start, stat = sum(section.size for section in sections), current.table.offset, file.stat()
    if stat is None or (start, stat.size) == (0, size) or 0 < start < size:
        return
    data = file.read()
    # Without locks, a host that joins the same parts may have moved them already.
    shift = start if len(data) == size else 0
    table, *values = (index.checked(file, data[s.offset - shift : s.offset - shift + s.size], s) for s in sections)
    columns = dict(zip(current.columns, values, strict=True))
    table_section, column_sections = index.sections(table, columns)
    compact = replace(current, table=table_section, columns=column_sections)
    if compact != current:
        index.write(file, table, columns, after=data[size:])
        (directory / manifest.NAME).write(compact.to_bytes())
    index.write(file, table, columns)


def _staged_skipped(directory: Location, owner: Manifest) -> Location:
    """The list of bad episodes waits here until the manifest that it belongs to is published."""
    return directory / manifest.WORK / f"{owner.content_checksum}-{SKIPPED}"


def _publish_skipped(directory: Location, current: Manifest) -> None:
    staged = _staged_skipped(directory, current)
    if not staged.exists():
        return
    if lines := staged.read():
        (directory / SKIPPED).write(lines)
    else:
        (directory / SKIPPED).remove()
    staged.remove()


def _read_if_there(file: Location) -> bytes:
    return file.read() if file.exists() else b""
