"""Publishes a change by creating its commit, and sweeps away what the dataset no longer needs.

docs/format.md says why no request here can do harm, however late or often it lands.
"""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import xxhash

from pipeline.base.errors import DataError, OutageError, UsageError
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.format import history, index, manifest, names
from pipeline.store.format.layout import Layout
from pipeline.store.format.manifest import Manifest
from pipeline.store.write.change import WRITERS, Change
from pipeline.store.write.part import Part, part_file, parts_in

_UNCERTAIN = "The change may be published all the same: look before you repeat it."
REPORTED = "reported"  # among overtaken parts, it lets them be swept


def publish(change: Change, whole: Part) -> None:
    """Makes `whole` the dataset, or raises if a rival has taken the change's generation. The caller then tidies."""
    directory, parent = change.directory, change.parent
    commit = replace(
        whole.manifest,
        index=names.index(change.generation, xxhash.xxh3_64_hexdigest(whole.index)),
        generation=change.generation,
        parent=parent.checksum if parent and not whole.manifest.is_removed else None,
    )
    Manifest.parse(commit.text, f"The new manifest of {directory}")  # what no reader could open is never published
    shards = [shard for shard in commit.shards if names.generation_of(shard.name) == change.generation]
    new = {shard.name: shard.size for shard in shards}
    change.check_parent()
    for name in new if isinstance(directory, Local) else ():  # there they have waited in the job's folder until now
        with contextlib.suppress(FileNotFoundError):  # another joiner has moved it
            (directory / name).take((change.folder / name).path)
    _check_present(change, new)

    # A removal on a disk deletes the commits too, so there a late write must stop itself.
    def check(files: Mapping[str, int] = new) -> None:
        change.check_parent()
        _check_present(change, files)

    (directory / commit.index).guarded(check).write(whole.index)
    if parent and not parent.generation:  # its own file is about to be replaced
        (directory / names.commit(0)).guarded(check).write(parent.text)
    _create_commit(change, change.commit_file.guarded(lambda: check({**new, commit.index: len(whole.index)})), commit)
    if not change.generation and _read_if_there(directory / names.commit(0)) not in (b"", commit.text):
        change.commit_file.remove()  # a removal had freed its name
        raise change.overtaken()
    if change.generation and not parent:  # no reader gets past the damaged manifest
        (directory / names.MANIFEST).write(commit.text)


def _check_present(change: Change, sizes: Mapping[str, int]) -> None:
    present = change.directory.children()
    for name, size in sizes.items():
        if (stat := present.get(name)) is None or stat.size != size:
            raise DataError(
                f"{change.directory / name} is missing or has changed. Remove {change.folder}, and write again."
            )


def _create_commit(change: Change, file: Location, commit: Manifest) -> None:
    """A refusal or an error may follow an attempt that succeeded, so what the commit holds decides."""
    try:
        if change.create(file, commit.text):
            return
        failure: Exception = change.overtaken()
    except (UsageError, DataError) as error:
        failure = error
    except OutageError as error:
        raise OutageError(f"{error} {_UNCERTAIN}") from None
    except OSError as error:  # a vote cannot be taken back, and the next writer may complete it
        failure = error if change.has_conditional_writes() else OSError(error.errno, f"{error}. {_UNCERTAIN}")
    found = history.read_commit(change.directory, change.generation)
    if not found or found.checksum != commit.checksum:
        raise failure


def tidy(directory: Location) -> None:
    """Renews the copies of the newest commit, and sweeps. Anyone may do so at any time.

    It raises nothing, or the caller would repeat a change that has been made. The next change does what is left.
    """
    with contextlib.suppress(OSError, DataError):
        found = directory.children()  # first, so that it has no file of a dataset that is written after a removal
        if head := history.read_head(directory):
            check = functools.partial(_check_is_head, directory, head)
            if not head.is_removed:
                _renew((directory / names.MANIFEST).guarded(check), head.text)
            _renew((directory / names.SKIPPED).guarded(check), skipped_lines(directory, head))
            _sweep(directory, head, found)


def _check_is_head(directory: Location, commit: Manifest) -> None:
    if not (head := history.read_head(directory)) or head.checksum != commit.checksum:
        raise DataError(f"{directory} has changed again.")


def skipped_lines(directory: Location, commit: Manifest) -> bytes:
    if commit.index == names.OLD_INDEX:  # before format 3, the list had no other home
        return _read_if_there(directory / names.SKIPPED)
    section = commit.columns.get(manifest.SKIPPED)
    return index.read_section(directory / commit.index, section) if section else b""


def _renew(copy: Location, data: bytes) -> None:
    if _read_if_there(copy) != data:
        if data:
            copy.write(data)
        else:
            copy.remove()


def _read_if_there(file: Location) -> bytes:
    try:
        return file.read()
    except FileNotFoundError:
        return b""


def _sweep(directory: Location, head: Manifest, found: Iterable[str]) -> None:
    """No later commit can list a file that is named for a generation up to the `head`'s, unless the head does."""
    listed = set() if head.is_removed else {head.index, *(shard.name for shard in head.shards)}
    _remove_up_to(head.generation, directory, set(found) - listed)
    if isinstance(directory, Local):
        _remove_up_to(head.generation, directory / names.COMMITS, (directory / names.COMMITS).children())
    work = directory / names.WORK
    for name in work.children():
        if not name.isdecimal():  # of an earlier release
            (work / name).remove()
        elif int(name) <= head.generation:
            kept = {WRITERS} if overtaken_parts(directory, int(name)) else set()
            for job in (work / name).children().keys() - kept:
                (work / name / job).remove()
            (work / name).remove_if_empty()
    work.remove_if_empty()


def _remove_up_to(generation: int, folder: Location, among: Iterable[str]) -> None:
    for name in among:
        if (own := names.generation_of(name)) is not None and own <= generation:
            (folder / name).remove()


def overtaken_parts(directory: Location, generation: int) -> list[Part]:
    """The writers' parts for a generation that has been published without them, unless they have been reported."""
    folder, parts = directory / names.WORK / str(generation) / WRITERS, []
    for number in [] if REPORTED in folder.children() else parts_in(folder):
        with contextlib.suppress(FileNotFoundError):  # another host has swept it
            parts.append(Part.read(part_file(folder, number)))
    joined = joined_parts(directory, generation) if parts else ()
    return [part for part in parts if part.manifest.checksum not in joined]


def joined_parts(directory: Location, generation: int) -> Iterable[str]:
    commit = history.read_commit(directory, generation)
    return set(commit.parts if commit else ())


def remove_dataset(change: Change) -> None:
    """Removes a dataset, finished or not, and no other files. A commit says so first, which keeps rivals out."""
    directory = change.directory
    # Generation 0 is manifest.json, which is about to go.
    while change.has_dataset or change.generation < 2 or change.work.exists():
        removal = Manifest(Layout({}, ()), [], *index.sections(b"", {}), {}, {}, {}, is_removed=True)
        publish(change, Part(removal, b"", directory))
        published = history.read_commit(directory, change.generation)
        change = replace(change, generation=change.generation + 1, parent=published)
    (directory / names.MANIFEST).remove()
    tidy(directory)
    # In a bucket the commits stay, since a late request may still come. Overtaken parts need them too.
    if isinstance(directory, Local) and not (directory / names.WORK).exists():
        for generation in range(change.generation):
            (directory / names.commit(generation)).remove()
        (directory / names.COMMITS).remove_if_empty()
