"""A writer's hold on one part of a change: its locks, its temporary files, and the proof that it is still its own."""

import contextlib
import os
import tempfile
import uuid

from pipeline.base.errors import UsageError, some
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.format import manifest
from pipeline.store.write import commit, locks
from pipeline.store.write.change import APPEND, OVERWRITE, Change, check_target

OWNER = "owner"  # the suffix of the file that names a part's writer


class Claim:
    """Holds a part of a change that someone else has begun, and will publish."""

    def __init__(self, change: Change, part: tuple[int, int]) -> None:
        self.change, self.part = change, part
        self._held = contextlib.ExitStack()

    def take(self, wait: bool, trusts_locks: bool = True) -> None:
        """Locks the part, and makes `scratch`, a folder for temporary files."""
        change, part = self.change, self.part
        try:
            has_locks = self._held.enter_context(change.part_file(part, "lock").lock(wait=wait))
        except BlockingIOError:
            raise UsageError(
                f"Another writer is at work on part {part[0]} of {change.directory}. Wait, or stop it."
            ) from None
        if not isinstance(change.directory, Local):
            change.part_file(part, "lock").write(b"")  # marks the dataset as unfinished
            self.scratch = Local(tempfile.mkdtemp(prefix="episodes-"))
        else:
            # Without a lock, an earlier attempt may still be running.
            is_alone = has_locks and trusts_locks
            self.scratch = Local(change.part_file(part, "tmp" if is_alone else f"{uuid.uuid4().hex}.tmp").path)
            self.scratch.remove()
            os.makedirs(self.scratch.path)
        self._held.callback(self.scratch.remove)

    def check(self) -> None:
        """Called before each file is given its name, since not every file system has locks."""
        self.change.check_open()

    def place_shard(self, number: int, checksum: str) -> Location:
        """Where the part's shard of this number goes."""
        return self.change.shard_file(self.part[0], number)

    def finish(self, index: bytes, description: bytes) -> None:
        """Writes the part's index, then its manifest, which says that it is finished."""
        self.change.part_file(self.part, "index").write(index)
        self.change.part_file(self.part, "json").write(description)

    def release(self) -> None:
        self._held.close()


class WriterClaim(Claim):
    """Begins a change, alone or with the writers of its other parts."""

    def __init__(self, directory: Location, mode: str, part: tuple[int, int] | None) -> None:
        super().__init__(Change(directory), part or (0, 1))
        self._alone, self._token = part is None, uuid.uuid4().hex.encode()
        check_target(directory, mode, "{}=True")
        if mode == APPEND and not (directory / manifest.NAME).exists() and (splits := manifest.splits_in(directory)):
            raise UsageError(f"{directory} holds one dataset per split ({some(splits)}). Append to one of those.")
        try:
            with locks.turn(directory):
                self._held.enter_context(locks.enter(directory, locks.ALONE if self._alone else locks.PARTS))
                self._begin(directory, mode)
        except BaseException:
            self._held.close()
            raise

    def _begin(self, directory: Location, mode: str) -> None:
        check_target(directory, mode, "{}=True")  # another writer may have finished since the first look
        counts = {count for _, count in Change.of(directory, mode).finished_parts()} - {self.part[1]}
        if counts and mode != OVERWRITE:
            raise UsageError(
                f"{directory} holds finished parts of a dataset in {min(counts)} parts. Finish that run, give it up "
                f"by removing {directory / manifest.WORK}, or choose another directory."
            )
        if self._alone:
            commit.clean(directory)
        self.change = Change.of(directory, mode)
        self.take(wait=False)
        self.change.conversion_mark.remove()
        self.change.part_file(self.part, "json").remove()
        self.change.part_file(self.part, OWNER).write(self._token)

    def _is_own(self) -> bool:
        try:
            return self.change.part_file(self.part, OWNER).read() == self._token
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if not self._is_own():
            raise UsageError(
                f"Another writer has taken over {self.change.directory}, or removed this one's work. Run one at a "
                "time, and write these episodes again."
            )
        super().check()

    def release(self) -> None:
        """A writer alone also clears up, if there is a dataset: the old one or its own."""
        directory = self.change.directory
        with self._held, contextlib.suppress(OSError):
            if not self._is_own():
                return
            self.change.part_file(self.part, OWNER).remove()
            if self._alone and (directory / manifest.NAME).exists():
                commit.finish(directory)
