"""Publishes a change by one swap of the manifest, and clears away what is no longer needed.

A kill between any two file operations here leaves a manifest whose shards and index sections are all in place.
"""

import contextlib
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from pipeline.base.errors import DataError
from pipeline.files.location import Location
from pipeline.store.format import index, manifest
from pipeline.store.format.manifest import Manifest
from pipeline.store.write import locks, sharing
from pipeline.store.write.change import APPEND, OVERWRITE, Change

SKIPPED = "skipped.jsonl"
_HALF_WRITTEN = re.compile(rf"\.({manifest.NAME}|{manifest.INDEX}|{SKIPPED})\.[0-9a-f]+\.tmp")


def publish(change: Change, new: Manifest, table: bytes, columns: Mapping[str, bytes], skipped: bytes) -> None:
    """`new` gets its sections here. `skipped` is the change's lines for the list of bad episodes.

    Hosts that publish the same parts at once write the same bytes, so it does not matter which of them is last.
    """
    directory = change.directory
    if change.mode == APPEND:
        skipped = _skipped_of(directory, manifest.read_dataset(directory)) + skipped
    is_listed = skipped == _read_if_there(directory / SKIPPED)
    # The index has one name, so for a moment it serves both manifests. The gap leaves room for `_compact_index`.
    old = _index_in_use(directory) if change.basis else b""
    before = old and old.ljust(len(table) + sum(map(len, columns.values())), b"\0")
    table_section, column_sections = index.sections(table, columns, len(before))
    new = replace(new, table=table_section, columns=column_sections)
    with _announced(directory, new) if before else contextlib.nullcontext():
        change.check_open()  # after all reading, which thus saw the old dataset and no other host's result
        index.write(directory / manifest.INDEX, table, columns, before=before)
        if not is_listed:
            _staged_skipped(directory, new).write(skipped)
        (directory / manifest.NAME).write(new.to_bytes())


def _index_in_use(directory: Location) -> bytes:
    """The index without what an earlier attempt to publish has put behind the manifest's sections."""
    data = _read_if_there(directory / manifest.INDEX)
    try:
        current = Manifest.read(directory / manifest.NAME)
    except DataError:  # a damaged dataset may be overwritten
        return data
    return data[: max(section.offset + section.size for section in (current.table, *current.columns.values()))]


@contextlib.contextmanager
def _announced(directory: Location, new: Manifest) -> Iterator[None]:
    """Tells other hosts that this one may yet write the index and the manifest, so that they move no section."""
    notice = directory / manifest.WORK / f"{_notice_prefix(new)}{uuid.uuid4().hex}"
    notice.write(b"")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            notice.remove()


def _notice_prefix(new: Manifest) -> str:
    return f"publishing-{new.table.checksum}-"


def clean(directory: Location) -> None:
    """Completes the last change that was published, and drops any other. The caller must have the directory alone."""
    try:
        current = Manifest.read(directory / manifest.NAME)
    except (FileNotFoundError, DataError):  # without a sound manifest, no shard is known to be spare
        _remove_work(directory)
        return
    _remove_work(directory, keep=_staged_skipped(directory, current).name)
    _remove_shards(directory, directory.children().keys() - {shard.name for shard in current.shards})
    _publish_skipped(directory, current)
    _compact_index(directory, current)


def finish(directory: Location) -> None:
    """Cleans, and gives up the locks. It raises no OSError: the caller would repeat a change that has been made."""
    with contextlib.suppress(OSError):
        clean(directory)
        (directory / manifest.WORK).remove()


def finish_among_others(directory: Location) -> None:
    """`finish`, where other hosts may still be at work on the published change, or have begun the next.

    It removes only what was there before it read the manifest. Whoever is last finds the rest.
    """
    work = directory / manifest.WORK
    with contextlib.suppress(OSError):
        files, leftovers = directory.children().keys(), work.children().keys()
        if any(Change.of(directory, mode).folder.name in leftovers for mode in (APPEND, OVERWRITE)):
            return
        current = Manifest.read(directory / manifest.NAME)
        notices = {name for name in leftovers if name.startswith(_notice_prefix(current))}
        _remove_shards(directory, files - {shard.name for shard in current.shards})
        _publish_skipped(directory, current)
        for name in leftovers - notices:
            (work / name).remove()
        sharing.remove_if_empty(work)
        if not notices:
            _compact_index(directory, current)


def remove_dataset(directory: Location) -> None:
    """Removes the dataset's own files and no others. The manifest goes first, so what is left never opens."""
    _remove_work(directory)
    for name in (manifest.NAME, manifest.INDEX, SKIPPED):
        (directory / name).remove()
    _remove_shards(directory, directory.children())


def _remove_shards(directory: Location, among: Iterable[str]) -> None:
    for name in among:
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
    try:
        table, *values = (index.checked(file, data[s.offset - shift :][: s.size], s) for s in sections)
    except DataError:  # readers will say so, and an overwrite can still replace it
        return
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


def _skipped_of(directory: Location, current: Manifest) -> bytes:
    try:
        return _staged_skipped(directory, current).read()
    except FileNotFoundError:
        return _read_if_there(directory / SKIPPED)


def _publish_skipped(directory: Location, current: Manifest) -> None:
    staged = _staged_skipped(directory, current)
    try:
        lines = staged.read()
    except FileNotFoundError:
        return
    if lines:
        (directory / SKIPPED).write(lines)
    else:
        (directory / SKIPPED).remove()
    staged.remove()


def _read_if_there(file: Location) -> bytes:
    try:
        return file.read()
    except FileNotFoundError:
        return b""
