"""A change to a directory that is not published yet: what it builds on, and where its files go."""

import re
from dataclasses import dataclass

import xxhash

from pipeline.base.errors import UsageError, some
from pipeline.files.location import Location
from pipeline.store.format import manifest
from pipeline.store.format.container import SUFFIX

CREATE, APPEND, OVERWRITE = "create", "append", "overwrite"
_PART = re.compile(r"part-(\d+)-of-(\d+)\.json")


@dataclass(frozen=True)
class Change:
    """All of it follows from the manifest, so hosts agree on it without a word, and so does a later run."""

    directory: Location
    mode: str = CREATE
    basis: str | None = None  # a digest of the manifest that it builds on
    first_part: int = 0  # in the names of its shards, past all that the manifest lists

    @classmethod
    def of(cls, directory: Location, mode: str) -> "Change":
        """Where there is no dataset, appending and overwriting both create one."""
        if mode == CREATE or (text := _manifest_text(directory)) is None:
            return cls(directory)
        # Not parsed, since a damaged manifest, or a newer release's, may be overwritten too.
        parts = manifest.SHARD_NAME.findall(text.decode(errors="replace").replace("\0", ""))
        return cls(directory, mode, xxhash.xxh3_64_hexdigest(text), max(map(int, parts), default=-1) + 1)

    def is_open(self) -> bool:
        """False once this change, or any other, is published."""
        text = _manifest_text(self.directory)
        return self.basis == (None if text is None else xxhash.xxh3_64_hexdigest(text))

    def check_open(self) -> None:
        if not self.is_open():
            raise UsageError(f"Another writer has changed {self.directory} meanwhile. Write these episodes again.")

    @property
    def folder(self) -> Location:
        """Named for the basis, so that parts which were published can never be taken up again."""
        work = self.directory / manifest.WORK
        return work if self.mode == CREATE else work / f"{self.mode}-{self.basis}"

    @property
    def conversion_mark(self) -> Location:
        """Exists if the parts are a conversion's, and names it."""
        return self.folder / "started"

    @property
    def votes(self) -> Location:
        """Where hosts without locks settle whose files count."""
        return self.folder / "votes"

    def part_file(self, part: tuple[int, int], suffix: str) -> Location:
        return self.folder / f"part-{part[0]:05d}-of-{part[1]:05d}.{suffix}"

    def shard_file(self, part: int, number: int, checksum: str = "") -> Location:
        """With its `checksum`, the name is one that no other bytes can have."""
        digits = f"{int(checksum, 16):020d}" if checksum else ""
        return self.directory / f"shard-{self.first_part + part:05d}-{number:05d}{digits}{SUFFIX}"

    def has_finished(self, part: tuple[int, int]) -> bool:
        # In this order, since a part's files are removed once the change is published.
        return self.part_file(part, "json").exists() or not self.is_open()

    def finished_parts(self) -> set[tuple[int, int]]:
        matches = map(_PART.fullmatch, self.folder.children())
        return {(int(match[1]), int(match[2])) for match in matches if match}


def _manifest_text(directory: Location) -> bytes | None:
    try:
        return (directory / manifest.NAME).read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def check_target(directory: Location, mode: str, flag: str) -> None:
    """Refuses a directory in which the change would harm, or be mixed with, other files.

    `flag` is how the caller's user asks for a mode, as in "--{}".
    """
    stat, names = directory.stat(), directory.children()
    if stat and not stat.is_dir:
        raise UsageError(f"{directory} is a file. Choose a directory to write to.")
    ours = [name for name in names if name == manifest.INDEX or manifest.SHARD_NAME.fullmatch(name)]
    if manifest.NAME in names:
        if mode == CREATE:
            raise UsageError(
                f"{directory} already holds a dataset. Choose another directory, or pass {flag.format(OVERWRITE)} to "
                f"replace it or {flag.format(APPEND)} to add to it."
            )
        if not ours:
            raise UsageError(f"{directory / manifest.NAME} does not belong to a dataset. Choose another directory.")
    elif ours and manifest.WORK not in names and mode != OVERWRITE:
        raise UsageError(
            f"{directory} holds files of a dataset ({some(ours)}). Choose another, or pass {flag.format(OVERWRITE)}."
        )
    if foreign := [name for name in names if name.endswith(SUFFIX) and name not in ours]:
        raise UsageError(f"{directory} holds other ArrayRecord files ({some(foreign)}). Choose another directory.")
