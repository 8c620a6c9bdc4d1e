"""A change that is not published yet: the generation that it is to become, and the folder where its work waits."""

import contextlib
import os
import re
import socket
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

import xxhash

from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.format import history, names
from pipeline.store.format.container import SUFFIX
from pipeline.store.format.manifest import Manifest
from pipeline.store.write import exclusive
from pipeline.store.write.part import PartNumber, part_file, parts_in

CREATE, APPEND, OVERWRITE = "create", "append", "overwrite"
WRITERS = "parts"  # the job of all `EpisodeWriter`s that are given a part
_OLD_PART = re.compile(r"part-\d+-of-\d+\.json")
_PRIVATE = re.compile(r"private-(\w+)-(\d+)-\w+")


@dataclass(frozen=True)
class Change:
    """It follows from the newest commit, so hosts agree on it without a word. Those with the same `job` share parts."""

    directory: Location
    mode: str
    generation: int
    parent: Manifest | None  # None if there is no commit yet, or the newest is damaged
    job: str = WRITERS
    _probed: dict[int, bool] = field(default_factory=dict, compare=False)  # a sweep can spoil a generation's probe

    @classmethod
    def of(cls, directory: Location, mode: str) -> "Change":
        try:
            head = history.read_head(directory)
        except DataError:
            if mode == APPEND:
                raise
            return cls(directory, mode, history.newest_generation(directory) + 1, None)
        return cls(directory, mode, head.generation + 1 if head else 0, head)

    @property
    def has_dataset(self) -> bool:
        return self.generation > 0 and not self.is_after_removal

    @property
    def is_after_removal(self) -> bool:
        return self.parent is not None and self.parent.is_removed

    @property
    def base(self) -> Manifest | None:
        """The dataset that is appended to."""
        return self.parent if self.mode == APPEND and self.has_dataset else None

    @property
    def commit_file(self) -> Location:
        return self.directory / (names.commit(self.generation) if self.generation else names.MANIFEST)

    def is_open(self) -> bool:
        """False once this change, or a rival, is published."""
        if not self.generation and (self.directory / names.commit(1)).exists():  # a removal deletes manifest.json
            return False
        return not self.commit_file.exists()

    def check_open(self) -> None:
        if not self.is_open():
            raise self.overtaken()

    def was_swept(self) -> bool:
        """After `hold`, on a disk: whether a removal has come and gone, which leaves the generation looking open."""
        return isinstance(self.directory, Local) and not (self.work / "lock").exists()

    def check_parent(self) -> None:
        """`check_open`, which also notices a directory that was emptied and written anew."""
        now = Change.of(self.directory, OVERWRITE)
        if (now.generation, now.parent and now.parent.checksum) != (
            self.generation,
            self.parent and self.parent.checksum,
        ):
            raise self.overtaken()

    def overtaken(self) -> UsageError:
        return UsageError(f"Another writer has changed {self.directory} meanwhile. Write these episodes again.")

    @property
    def work(self) -> Location:
        """Holds a folder for each job that would become this generation."""
        return self.directory / names.WORK / str(self.generation)

    @property
    def folder(self) -> Location:
        return self.work / self.job

    def finished_parts(self) -> list[PartNumber]:
        return parts_in(self.folder)

    def has_finished(self, part: PartNumber) -> bool:
        # In this order, since a part is removed once the change is published.
        return part_file(self.folder, part).exists() or not self.is_open()

    def other_jobs(self) -> list[str]:
        return [job for job in history.folders_in(self.work) if job != self.job]

    def jobs_with_parts(self) -> list[str]:
        """The other jobs that have finished parts, and can be carried on with."""
        return [job for job in self.other_jobs() if not is_private(job) and parts_in(self.work / job)]

    def is_only_begun(self) -> bool:
        """Whether the directory holds nothing but unfinished work, none of which is an `EpisodeWriter`'s."""
        jobs = history.folders_in(self.work)
        return self.directory.children().keys() == {names.WORK} and not any(j == WRITERS or is_private(j) for j in jobs)

    def remove_work_of_the_dead(self, *, with_parts: bool = False) -> None:
        """A killed writer's files could fill the disk before the next sweep. Parts may yet complete a conversion."""
        for job in filter(_has_died, self.other_jobs()):
            if with_parts or not parts_in(self.work / job):
                (self.work / job).remove()

    def has_conditional_writes(self) -> bool:
        if self.generation not in self._probed:
            self._probed[self.generation] = exclusive.has_conditional_writes(self.work)
        return self._probed[self.generation]

    def create(self, file: Location, data: bytes) -> bool:
        """Writes a file unless it exists, and tells whether it holds `data`. It settles every race."""
        if self.has_conditional_writes():
            return file.create(data)
        topic = xxhash.xxh3_64_hexdigest(os.fsencode(file.path.removeprefix(self.directory.path)))
        return exclusive.create_by_vote(file, data, self.work / f"votes-{topic}")

    @contextlib.contextmanager
    def hold(self, *, shared: bool, rival: str = "writer") -> Iterator[None]:
        """Begins the change. Where there are locks it refuses a second writer early; nothing else relies on them."""
        lock = self.work / "lock"
        if not isinstance(lock, Local):
            self.has_conditional_writes()  # a store that cannot be written says so now
            if not self.has_dataset:
                lock.write(b"")  # here as on a disk, it says that the dataset is unfinished
            yield
            return
        with contextlib.ExitStack() as held:
            held.callback(self.work.parent.remove_if_empty)
            held.callback(self.work.remove_if_empty)
            held.enter_context(self.locked(lock, shared=shared, rival=rival))
            if self.has_dataset and not shared:
                held.callback(lock.remove)
            self.remove_work_of_the_dead()
            yield

    @contextlib.contextmanager
    def locked(self, file: Location, *, shared: bool = False, rival: str = "writer") -> Iterator[None]:
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(file.lock(shared=shared))
            except BlockingIOError:
                raise UsageError(f"Another {rival} is at work on {self.directory}. Wait for it, or stop it.") from None
            yield

    def check_target(self, flag: str) -> None:
        """Refuses a directory in which the change would harm, or be mixed with, other files.

        `flag` is how the caller's user asks for a mode, as in "--{}".
        """
        directory = self.directory
        stat, children = directory.stat(), directory.children()
        if stat and not stat.is_dir:
            raise UsageError(f"{directory} is a file. Choose a directory to write to.")
        ours = [name for name in children if names.SHARD.fullmatch(name) or names.INDEX.fullmatch(name)]
        if self.has_dataset and self.mode == CREATE:
            raise UsageError(
                f"{directory} already holds a dataset. Choose another directory, or pass {flag.format(OVERWRITE)} to "
                f"replace it or {flag.format(APPEND)} to add to it."
            )
        if self.has_dataset and not self.parent and not ours:
            raise UsageError(f"{directory / names.MANIFEST} does not belong to a dataset. Choose another directory.")
        if foreign := [name for name in children if name.endswith(SUFFIX) and name not in ours]:
            raise UsageError(f"{directory} holds other ArrayRecord files ({some(foreign)}). Choose another directory.")
        if self.mode == OVERWRITE:
            return
        if ours and not self.generation and not {names.MANIFEST, names.WORK} & children.keys():
            raise UsageError(
                f"{directory} holds files of a dataset ({some(ours)}). Choose another, or pass "
                f"{flag.format(OVERWRITE)}."
            )
        self.check_no_older_work()

    def check_no_older_work(self) -> None:
        """Parts in format 1 or 2 cannot be joined, and the next commit would sweep them away."""
        work = self.work.parent
        folders = [work, *(work / name for name in work.children() if name.startswith("append-"))]
        if any(_OLD_PART.fullmatch(name) for folder in folders for name in folder.children()):
            raise UsageError(f"{work} holds work of an earlier release. Finish it with that release, or remove {work}.")


def private_job() -> str:
    """A name for work that only this process can finish."""
    return f"private-{_host()}-{os.getpid()}-{uuid.uuid4().hex}"


def is_private(job: str) -> bool:
    return bool(_PRIVATE.fullmatch(job))


def _host() -> str:
    """Equal for processes that see the same process ids, which containers with one host name need not."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return xxhash.xxh3_64_hexdigest(os.fsencode(f"{socket.gethostname()} {namespace}"))


def _has_died(job: str) -> bool:
    """Whether a private job's process is known to be gone."""
    if (match := _PRIVATE.fullmatch(job)) and match[1] == _host():
        try:
            os.kill(int(match[2]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
