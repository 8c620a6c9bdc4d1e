"""Finds a dataset's newest generation, or says what a directory holds in place of a dataset."""

import shlex

from pipeline.base.errors import DataError, NotFoundError, UsageError, some
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.format import names
from pipeline.store.format.manifest import Manifest


def read_dataset(directory: Location) -> Manifest:
    head = read_head(directory)
    if head is None or head.is_removed:
        raise _no_dataset(directory)
    return head


def read_head(directory: Location) -> Manifest | None:
    """The newest commit. `manifest.json` is a copy of some commit, and the search goes on from there."""
    head = _read_if_there(directory / names.MANIFEST)
    if head is None and (newest := newest_generation(directory)):
        head = read_commit(directory, newest)
    while head and (following := _read_following(directory, head)):
        head = following
    return head


def _read_following(directory: Location, parent: Manifest) -> Manifest | None:
    file = directory / names.commit(parent.generation + 1)
    try:
        commit = _read_if_there(file)
    except PermissionError:
        if isinstance(directory, Local):
            raise
        return None  # how S3 says that a file is absent to a reader who may not list
    if commit and (commit.generation != parent.generation + 1 or commit.parent not in (parent.checksum, None)):
        raise DataError(
            f"{file} belongs to another dataset than {names.MANIFEST}, as when one is copied over another. Copy the "
            "dataset again, into an empty directory."
        )
    return commit


def read_commit(directory: Location, generation: int) -> Manifest | None:
    """Generation 0 is `manifest.json` itself, until generation 1 puts a copy of it among the commits."""
    if not generation and (first := _read_if_there(directory / names.MANIFEST)) and not first.generation:
        return first
    return _read_if_there(directory / names.commit(generation))


def newest_generation(directory: Location) -> int:
    """By a listing, for when `manifest.json` is absent or damaged."""
    matches = map(names.COMMIT.fullmatch, (directory / names.COMMITS).children())
    return max((int(match[1]) for match in matches if match), default=0)


def _read_if_there(file: Location) -> Manifest | None:
    try:
        return Manifest.read(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def folders_in(directory: Location) -> list[str]:
    return sorted(name for name, stat in directory.children().items() if stat and stat.is_dir)


def splits_in(directory: Location) -> list[str]:
    """The names of the datasets, finished or not, that lie directly in a directory."""
    signs = (names.MANIFEST, names.WORK)
    return [name for name in folders_in(directory) if any((directory / name / sign).exists() for sign in signs)]


def _no_dataset(directory: Location) -> Exception:
    stat, children = directory.stat(), directory.children()
    if stat is None:
        return NotFoundError(f"{directory} does not exist. Pass the directory that `episodes convert` wrote.")
    if splits := splits_in(directory):
        return UsageError(f"{directory} holds one dataset per split ({some(splits)}). Open {directory / splits[0]}.")
    if names.WORK in children:
        return DataError(
            f"{directory} is unfinished. Run the command that was writing it again; if it is written in parts, "
            "finish them all and call pipeline.join_parts."
        )
    if newest_generation(directory):
        return NotFoundError(f"{directory} was removed by a conversion that wrote other splits. Open one of those.")
    if any(map(names.SHARD.fullmatch, children)):
        return DataError(
            f"{directory / names.MANIFEST} is missing: the dataset is unfinished or was copied in part. Restore it."
        )
    if names.SHARD.fullmatch(directory.name):
        return UsageError(f"{directory} is one shard. Pass its directory, {directory.parent}.")
    return UsageError(
        f"{directory} is no converted dataset (it has no {names.MANIFEST}). Run: {convert_command([directory])}"
    )


def convert_command(inputs: list[Location]) -> str:
    """A command, ready to paste, that converts these inputs into a directory beside them."""
    stat = inputs[0].stat()
    out = f"{inputs[0]}-converted" if stat and stat.is_dir else str(inputs[0].parent / "converted")
    return shlex.join(["episodes", "convert", *map(str, inputs), "--out", out])
