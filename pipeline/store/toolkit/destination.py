"""A dataset that a conversion writes in parts, and what each part tells of the episodes that it left out."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.files.location import Location
from pipeline.store.format import manifest
from pipeline.store.format.manifest import Manifest
from pipeline.store.read.store import Store
from pipeline.store.write import commit, locks, parts, sharing
from pipeline.store.write.attempt import Attempt, SharedAttempt
from pipeline.store.write.change import APPEND, CREATE, OVERWRITE, Change, check_target
from pipeline.store.write.claim import OWNER, Claim
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.writer import EpisodeWriter

_HIGHEST_PSNR = 999.0  # JSON has no infinity


class PartWriter(EpisodeWriter):
    """Writes one part. Its tallies go into the part's own manifest, so they are finished exactly when it is.

        with PartWriter(destination, part=(0, 4), fields=fields) as writer:
            writer.write(steps)

    Args:
        destination: A dataset whose change has been begun.
        settings: The keywords of `EpisodeWriter`.
    """

    def __init__(self, destination: "Destination", **settings: Any) -> None:
        self._destination = destination
        super().__init__(destination.directory, **settings)
        self._skipped: list[dict[str, str]] = []
        self._dropped = 0
        self.findings: dict[str, Any] = {}  # the reader's, as plain JSON
        is_append = destination.change.mode == APPEND
        self._old_ids = np.sort(Store(self._directory).table["id"]) if is_append else np.zeros(0, np.uint64)

    def _make_claim(self, mode: str, part: tuple[int, int] | None) -> Claim:
        attempt = SharedAttempt if self._destination.is_shared else Attempt
        return attempt(self._destination.change, part or (0, 1))

    def last_was_repeat(self) -> bool:
        """Whether the dataset that is appended to already has the id of the episode that was just written."""
        if not len(self._old_ids):
            return False
        last = self._written.last_id
        place = self._old_ids.searchsorted(last)
        return bool(place < len(self._old_ids) and self._old_ids[place] == last)

    def count_skipped(self, where: str, why: str) -> None:
        """Lists a bad episode by its place and its fault: `writer.count_skipped("a.npz", "It is cut short.")`."""
        self._skipped.append({"where": where, "why": why})

    def leave_out_of_ids(self, names: frozenset[str]) -> None:
        """Makes the episodes' ids what they would be without the fields of these `names`."""
        self._outside_id = names

    def count_dropped(self) -> None:
        """Counts an episode that the transform left out."""
        self._dropped += 1

    def _conversion(self) -> dict[str, Any]:
        lossy = {name: [error, self._lossy.values[name]] for name, error in self._lossy.squared_error.items()}
        return {"skipped": self._skipped, "dropped": self._dropped, "lossy": lossy, "findings": self.findings}


@dataclass(frozen=True)
class Destination:
    """The directory of one dataset, in whatever state it is, and the change that a conversion makes to it.

        destination = Destination.at(locate("data/robot"), APPEND)
        with destination.hold(forced=False):
            destination.begin(name)
            ...  # a PartWriter for each part
            destination.read_parts().join({"split": ""})
            destination.clear_up()

    Args:
        change: What it builds on, and where its files go. `at` finds that out.
        is_shared: Whether others may attempt the same parts at once, with no lock between them.
    """

    SKIPPED: ClassVar[str] = commit.SKIPPED  # the file that lists the bad episodes
    change: Change
    is_shared: bool = False

    @classmethod
    def at(cls, directory: Location, mode: str = CREATE, is_shared: bool = False) -> "Destination":
        """Plans a change to `directory` as it is now. `mode` is CREATE, APPEND or OVERWRITE."""
        return cls(Change.of(directory, mode), is_shared)

    @property
    def directory(self) -> Location:
        return self.change.directory

    def has_dataset(self) -> bool:
        """Whether there is a finished dataset: the old one or the new one."""
        return (self.directory / manifest.NAME).exists()

    def has_work(self) -> bool:
        """Whether any writer or conversion, live or dead, has unfinished files here."""
        return (self.directory / manifest.WORK).exists()

    def is_published(self) -> bool:
        """Whether this change, or another in its place, has been made."""
        return not self.change.is_open()

    def is_begun(self) -> bool:
        """Whether a conversion has begun this change, and not yet published it."""
        return self.change.conversion_mark.exists() and self.change.is_open()

    def splits(self) -> list[str]:
        """The datasets, finished or not, that lie directly in this directory."""
        return manifest.splits_in(self.directory)

    def spare_bytes(self) -> int:
        """What `discard_work` frees."""
        children = {} if self.has_dataset() else self.directory.children()
        return sum(stat.size for name, stat in children.items() if stat and manifest.SHARD_NAME.fullmatch(name))

    def check_target(self, mode: str) -> None:
        """Raises `UsageError` if a change in this `mode` would harm, or be mixed with, the files that are here."""
        check_target(self.directory, mode, "--{}")

    @contextlib.contextmanager
    def hold(self, forced: bool) -> Iterator[None]:
        """Keeps writers out. Without locks a live one looks like a dead one, and only `forced` passes over it."""
        with contextlib.ExitStack() as held:
            with locks.turn(self.directory) as has_locks:
                held.enter_context(locks.enter(self.directory, locks.CONVERSION))
                if not has_locks and not forced and self._has_owner():
                    raise UsageError(
                        f"Another writer is at work on {self.directory}, or was killed there. Wait for it or, if it "
                        f"is gone, remove {self.directory / manifest.WORK}."
                    )
            yield

    def _has_owner(self) -> bool:
        work = self.directory / manifest.WORK
        folders = [work, *(work / name for name, stat in work.children().items() if stat and stat.is_dir)]
        return any(name.endswith(f".{OWNER}") for folder in folders for name in folder.children())

    def discard_work(self) -> None:
        """Drops all that is unfinished, and leaves a finished dataset as it is."""
        if self.has_dataset():
            commit.clean(self.directory)
        else:
            commit.remove_dataset(self.directory)

    def begin(self, name: str) -> bool:
        """Starts the change as the conversion `name`. False if another, on another host, was first.

        From here on, a directory without a dataset says that it is unfinished.
        """
        if self.is_shared and sharing.agree(self.change.votes, "conversion", name) != name:
            return False
        self.change.conversion_mark.write(name.encode())
        return True

    def begun_by(self) -> set[str]:
        """The names of the conversions, in any mode, that are begun on the dataset as it is now."""
        names = set()
        for change in {Change.of(self.directory, mode) for mode in (APPEND, OVERWRITE)}:
            with contextlib.suppress(FileNotFoundError):
                names.add(change.conversion_mark.read().decode(errors="replace"))
        return names

    def remove(self) -> None:
        """Removes the dataset and all unfinished work, and leaves other files alone."""
        commit.remove_dataset(self.directory)
        self.clear_up()

    def finished_parts(self) -> set[tuple[int, int]]:
        """Each finished part of this change as (number, count), such as `{(0, 4), (3, 4)}`."""
        return self.change.finished_parts()

    def has_finished(self, part: tuple[int, int]) -> bool:
        """Whether nothing is left to do for a `part`, as in `destination.has_finished((0, 4))`."""
        return self.change.has_finished(part)

    def failure_file(self, part: tuple[int, int]) -> Location:
        """Where a worker may say why it did not finish a `part`."""
        return self.change.part_file(part, "failure")

    def read_parts(self) -> "FinishedParts":
        """All the parts, ready to be joined. Raises `DataError` if one is unfinished."""
        return FinishedParts(self.change, [_upgraded(part) for part in parts.read_parts(self.change)])

    def unless_overtaken(self) -> contextlib.AbstractContextManager[None]:
        """Suppresses the errors that come of another host's publishing the change first: wrap a join in it."""
        return parts.unless_overtaken(self.change)

    def clear_up(self) -> None:
        """Removes all that the dataset does not need. The caller must have the directory alone."""
        commit.finish(self.directory)

    def tidy(self, is_alone: bool) -> None:
        """Clears up after the change is published. What cannot be cleared now is left to the next writer.

        Unless `is_alone`, it spares all that other tasks may still need.
        """
        with contextlib.suppress(UsageError, OSError), self.hold(forced=False):
            (commit.finish if is_alone else commit.finish_among_others)(self.directory)


class FinishedParts:
    """What `Destination.read_parts` gives: the parts' `manifests`, what they `skipped`, and their `findings`."""

    def __init__(self, change: Change, manifests: list[Manifest]) -> None:
        self._change, self._manifests = change, manifests
        self.skipped: list[dict[str, str]] = [record for part in manifests for record in part.conversion["skipped"]]
        self.findings: list[dict[str, Any]] = [part.conversion.get("findings", {}) for part in manifests]

    def join(self, conversion: dict[str, Any]) -> None:
        """Publishes the change. The manifest gets `conversion`, with the totals of the parts' tallies."""
        lines = "".join(json.dumps(record) + "\n" for record in self.skipped).encode()
        dropped = sum(part.conversion["dropped"] for part in self._manifests)
        totals = {"skipped": len(self.skipped), "dropped": dropped, "psnr": self._psnr()}
        parts.join(self._change, self._manifests, {**conversion, **totals}, lines)

    def _psnr(self) -> dict[str, float]:
        lossy = Lossy()
        for part in self._manifests:
            for name, (error, count) in part.conversion["lossy"].items():
                lossy.squared_error += Counter({name: error})
                lossy.values += Counter({name: count})
        return {name: min(value, _HIGHEST_PSNR) for name, value in lossy.psnr().items()}


def _upgraded(part: Manifest) -> Manifest:
    """A part that release 0.1 finished has its tallies as its attributes."""
    return part if part.conversion else replace(part, conversion=part.attributes, attributes={})
