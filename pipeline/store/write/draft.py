"""One writer's share of a change: where its shards wait, and how it ends, as a commit or as a part."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipeline.base.errors import DataError, OutageError, UsageError, some
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.format import history
from pipeline.store.write import commit, parts
from pipeline.store.write.change import APPEND, OVERWRITE, WRITERS, Change, private_job
from pipeline.store.write.part import Part, PartNumber, part_file


@dataclass(frozen=True)
class Draft:
    """Without a `part`, the writer is alone. `scratch` is a folder of its own."""

    change: Change
    part: PartNumber | None
    scratch: Local

    @property
    def shard_folder(self) -> Location:
        """A disk keeps shards apart until they are published, so that giving up frees the space. A bucket cannot."""
        return self.scratch if isinstance(self.change.directory, Local) else self.change.directory

    @contextlib.contextmanager
    def blaming_rivals(self) -> Iterator[None]:
        """A rival that publishes sweeps this writer's files away, which shows as errors of many kinds."""
        try:
            yield
        except (UsageError, DataError, OSError) as error:
            if isinstance(error, OutageError) or (self.scratch.exists() and self.change.is_open()):
                raise
            commit.tidy(self.change.directory)
            raise self.change.overtaken() from None

    def publish(self, written: Part) -> None:
        change, base = self.change, self.change.base
        if not base or written.manifest.shards or written.manifest.attributes != base.attributes:
            _check_no_other_parts(change)  # this writer can still be told, and theirs cannot
            commit.publish(change, parts.merge(change, [written]))

    def finish_part(self, written: Part) -> bool:
        """False if the part is another writer's."""
        assert self.part
        change, file = self.change, part_file(self.change.folder, self.part)
        if isinstance(change.folder, Local):
            for shard in written.manifest.shards:
                os.makedirs(change.folder.path, exist_ok=True)
                (change.folder / shard.name).take((self.scratch / shard.name).path)
        try:
            is_own = change.create(file, written.to_bytes())
        except FileNotFoundError:  # it may be joined and swept already
            if change.is_open():
                raise
            is_own = False
        if change.is_open():
            return is_own
        if written.manifest.checksum in commit.joined_parts(change.directory, change.generation):
            commit.tidy(change.directory)
            return True
        if is_own:
            file.remove()  # this writer is told, so `join_parts` need not be
        raise change.overtaken()


@contextlib.contextmanager
def for_writer(directory: Location, mode: str, part: PartNumber | None) -> Iterator[Draft]:
    """Begins a change, alone or with the writers of its other parts."""
    change = replace(Change.of(directory, mode), job=WRITERS if part else private_job())
    change.check_target("{}=True")
    if mode == APPEND and not change.has_dataset and (splits := history.splits_in(directory)):
        raise UsageError(f"{directory} holds one dataset per split ({some(splits)}). Append to one of those.")
    if part:
        _check_part(change, part)
    else:
        _check_no_other_parts(change)
    with contextlib.ExitStack() as held:
        held.enter_context(change.hold(shared=part is not None))
        if part:
            held.enter_context(change.locked(change.work / f"lock-{part[0]}"))
        yield held.enter_context(within(change, part))


@contextlib.contextmanager
def within(change: Change, part: PartNumber | None) -> Iterator[Draft]:
    """For a change that has been begun."""
    if isinstance(change.work, Local):
        scratch = change.work / private_job() if part else change.folder
        assert isinstance(scratch, Local)
        scratch.within(lambda: None)
    else:
        scratch = Local(tempfile.mkdtemp(prefix="episodes-"))
    try:
        yield Draft(change, part, scratch)
    finally:
        scratch.remove()


def _check_part(change: Change, part: PartNumber) -> None:
    finished = change.finished_parts()
    if counts := {count for _, count in finished} - {part[1]}:
        raise _unfinished(change, f"finished parts of a dataset in {min(counts)} parts", change.folder)
    if part in finished and change.mode == APPEND:  # even with equal episodes, since they are to be added twice
        raise finished_already(change, part)
    if not finished:
        _check_no_other_parts(change)


def _check_no_other_parts(change: Change) -> None:
    if change.mode != OVERWRITE and (jobs := change.jobs_with_parts()):
        raise _unfinished(change, "finished parts of another run", change.work / jobs[0])


def _unfinished(change: Change, found: str, folder: Location) -> UsageError:
    return UsageError(
        f"{change.directory} holds {found}. Finish that run, give it up by removing {folder}, or choose another "
        "directory."
    )


def finished_already(change: Change, part: PartNumber) -> UsageError:
    return UsageError(
        f"Part {part[0]} of {change.directory} is finished already. Call pipeline.join_parts before you add to it, or "
        f"remove {part_file(change.folder, part)} to write it anew."
    )
