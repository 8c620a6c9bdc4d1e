"""The output directory during a conversion: who may write to it, what is finished, and joining the parts."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from converters.conversion import appending, checks
from converters.conversion.job import Job, all_tasks
from converters.conversion.marker import FOLDER, Marker, Record
from converters.conversion.signature import Signature, difference
from converters.model.findings import Findings
from converters.model.request import Request
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location
from pipeline.store.toolkit import APPEND, CREATE, OVERWRITE, Contents, Destination

_STARTS = 10  # a start is tried again only after another task has published a dataset, or removed an empty folder


def is_same_place(first: Location, second: Location) -> bool:
    """Whether two locations are one, perhaps through a symbolic link."""
    return os.path.realpath(first.path) == os.path.realpath(second.path)


def was_rewritten(out: Location, destination: Destination, signature: Signature) -> bool:
    """Whether a run in place was killed after it published this dataset, which must not be transformed twice."""
    marker = Marker(out, signature, OVERWRITE)
    if not signature.is_in_place or not marker.folder.exists():
        return False
    earlier = marker.read()
    return not (earlier and difference(earlier, signature)) and _is_done(destination, signature)


class Workspace:
    """A run without `--task` takes the directory over, and drops unfinished work that is not its own.

    A task relies on no lock, and removes nothing that another may own until all is published.
    """

    def __init__(self, out: Location, jobs: Sequence[Job], signature: Signature, request: Request) -> None:
        self._out, self._jobs, self._signature = out, jobs, signature
        self._mode, self._checks_space = request.mode, request.space_check
        self._is_task = request.task is not None
        self._has_runner = bool(request.runner)
        self._is_alone = False  # for certain, which takes a lock
        self._marker = Marker(out, signature, request.mode)
        self._held = contextlib.ExitStack()
        self._done: list[Job] = []  # published by an earlier run
        self._obsolete: list[str] = []  # datasets that go once the new ones are there; "" is `out` itself

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Begins the conversion, or carries on with it, and keeps others out where there are locks."""
        if (stat := self._out.stat()) and not stat.is_dir:
            raise UsageError(f"{self._out} is a file. Pass a directory as --out.")
        interrupted = self._marker.folder.exists()  # perhaps while it was clearing up
        with self._held:
            try:
                has_locks = self._held.enter_context(self._marker.lock(shared=self._is_task))
            except BlockingIOError:
                raise UsageError(f"Another conversion is writing to {self._out}. Wait for it, or stop it.") from None
            self._is_alone = has_locks and not self._is_task
            try:
                with self._marker.turn():
                    if self._is_task:
                        self._start_among_tasks()
                    else:
                        self._start_alone(interrupted)
                yield
            finally:
                self._marker.remove_if_unused()

    def _look(self) -> tuple[Record | None, bool]:
        """Bases the jobs on their datasets as they are now. Gives the earlier run's record, and if it is this one's."""
        earlier = self._marker.read()
        is_same = earlier is not None and not self._marker.differences(earlier)
        if earlier and is_same and self._mode == CREATE:  # an overwrite may be finished without the flag
            self._mode = earlier.get("mode", CREATE)
        self._rebase()
        return earlier, is_same

    def _rebase(self) -> None:
        is_shared = self._has_runner or not self._is_alone
        for job in self._jobs:
            job.destination = Destination.at(job.out, self._mode, is_shared)

    def _progress(self) -> tuple[list[Job], list[Job]]:
        """The jobs that are done, and the others."""
        done = [job for job in self._jobs if _is_done(job.destination, self._signature)]
        return done, [job for job in self._jobs if job not in done]

    def _carry_on(self, done: list[Job], earlier: Record) -> None:
        self._done, self._obsolete = done, earlier.get("obsolete", [])
        self._hold([*(job.destination for job in self._jobs), *map(self._other, self._obsolete)])

    def _begin(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if not job.destination.begin(self._marker.name):
                raise self._unfinished_other(self._marker.read())
        self._marker.write(self._mode, self._obsolete)

    def _start_among_tasks(self) -> None:
        """The others go on meanwhile, so a refusal counts only if what it rests on still holds."""
        for tries_left in reversed(range(_STARTS)):
            earlier, is_same = self._look()
            done, rest = self._progress()
            try:
                if not rest or (is_same and all(job.destination.is_begun() for job in rest)):
                    self._carry_on(done, earlier if earlier and is_same else {})
                else:
                    self._done = done
                    self._begin_with_tasks(rest, None if is_same else earlier)
                return
            except (UsageError, DataError, OSError) as error:
                is_outdated = isinstance(error, FileNotFoundError) or any(j.destination.is_published() for j in rest)
                if not is_outdated or not tries_left:
                    raise

    def _begin_with_tasks(self, jobs: Sequence[Job], earlier: Record | None) -> None:
        """Any number of tasks may do this at any time: all write the same files."""
        for destination in (*(job.destination for job in jobs), *map(self._other, self._other_names(earlier))):
            has_parts = bool(destination.finished_parts())  # first, since a conversion is named before it has any
            names = destination.begun_by()
            if names - {self._marker.name} or (has_parts and not names):
                raise self._unfinished_other(earlier)
        checks.check_targets(self._out, jobs, self._mode, self._signature.stored["inputs"])
        self.check_space(self.pending())
        self._hold([job.destination for job in self._jobs])
        self._begin(jobs)

    def _start_alone(self, interrupted: bool) -> None:
        earlier, is_same = self._look()
        done, rest = self._progress()
        is_late = not earlier and interrupted and not rest
        if is_late or (is_same and all(job.destination.is_begun() for job in rest)):
            self._carry_on(done, earlier or {})
            return
        if earlier and not is_same:
            self._check_not_half_rewritten(earlier)
        must_not_repeat = self._mode == APPEND or (is_same and self._signature.is_in_place)
        self._done = done if rest and must_not_repeat else []
        self._start_afresh(earlier)

    def _check_not_half_rewritten(self, earlier: Record) -> None:
        """Starting afresh would transform some splits twice."""
        if not earlier.get("in_place"):
            return
        stored = {name: earlier[name] for name in ("inputs", "options", "transform")}
        places = [job.destination for job in self._jobs]
        done = [place.directory for place in places if not place.is_begun() and _holds(place.directory, stored)]
        if 0 < len(done) < len(places):
            raise UsageError(
                f"An earlier conversion in place was interrupted after it had rewritten {some(done)}. Run the original "
                "command to finish it, or convert the other splits one by one."
            )

    def _other(self, name: str) -> Destination:
        return Destination.at(self._out / name if name else self._out, self._mode)

    def _hold(self, destinations: Sequence[Destination]) -> None:
        # Those that may be refused come first, so that a refusal leaves nothing behind.
        for destination in sorted(destinations, key=lambda destination: not destination.has_work()):
            self._held.enter_context(destination.hold(forced=self._mode == OVERWRITE))

    def _start_afresh(self, earlier: Record | None) -> None:
        jobs = [job for job in self._jobs if job not in self._done]
        others = {name: self._other(name) for name in self._other_names(earlier)}
        touched = [*(job.destination for job in jobs), *others.values()]
        self._check_unused(touched, earlier)
        checks.check_targets(self._out, jobs, self._mode, self._signature.stored["inputs"])
        self.check_space([pair for pair in all_tasks(self._jobs) if self._jobs[pair[0]] in jobs], touched)
        self._hold([*touched, *(job.destination for job in self._done)])
        for destination in touched:
            destination.discard_work()
        for name, other in others.items():
            if self._mode == OVERWRITE and other.has_dataset():
                self._obsolete.append(name)
            else:
                other.clear_up()
        self._rebase()
        self._begin(jobs)

    def _other_names(self, earlier: Record | None) -> list[str]:
        """What earlier conversions left beside the new datasets. Its episodes could overlap theirs."""
        own = [location for job in self._jobs for location in (job.out, *_directories_read(job))]
        names = []
        for name in ("", *self._other("").splits()):
            other = self._other(name)
            is_unfinished = other.has_work() and (earlier is not None or not name)
            if name:
                is_replaced = name in (earlier or {}).get("obsolete", ()) or _is_split(other.directory)
            else:
                is_replaced = other.has_dataset() or other.spare_bytes() > 0
            is_wanted = is_unfinished or (self._mode == OVERWRITE and is_replaced)
            if is_wanted and not any(is_same_place(other.directory, location) for location in own):
                names.append(name)
        return names

    def _check_unused(self, touched: Sequence[Destination], earlier: Record | None) -> None:
        was_append = earlier is not None and earlier.get("mode") == APPEND
        # An append has no --overwrite to start afresh with, so it drops an unfinished one.
        if self._mode == OVERWRITE or (self._mode == APPEND and was_append):
            return
        if any(destination.finished_parts() for destination in touched):
            raise self._unfinished_other(earlier)

    def _unfinished_other(self, earlier: Record | None) -> UsageError:
        causes = " and ".join(self._marker.differences(earlier) if earlier else ()) or "origin"
        afresh = "pass --overwrite to start afresh"
        if APPEND in (self._mode, (earlier or {}).get("mode")):
            afresh = f"give it up by removing the folders {FOLDER} and .unfinished there"
        return UsageError(
            f"{self._out} holds an unfinished conversion whose {causes} differed from this one's. Run the original "
            f"command to finish it, or {afresh}."
        )

    def pending(self) -> list[tuple[int, int]]:
        """The (job, task) pairs that are still to do."""
        pairs = []
        for number, job in enumerate(self._jobs):
            finished = job.destination.finished_parts()
            if job not in self._done and not job.destination.is_published():
                pairs += [(number, task) for task in range(len(job.tasks)) if job.part(task) not in finished]
        return pairs

    def check_space(self, tasks: Sequence[tuple[int, int]], cleared: Sequence[Destination] = ()) -> None:
        """Raises if the output of `tasks` would not fit, counting what the `cleared` destinations will free."""
        if self._checks_space:
            needed = sum(self._jobs[job].estimate(task) for job, task in tasks)
            checks.check_space(self._out, needed, self._mode, cleared)

    def give_up(self) -> None:
        """Drops the work of a conversion that can never finish."""
        with self._marker.turn():
            for job in self._jobs:
                job.destination.discard_work()
                job.destination.clear_up()
            self._marker.remove()

    def finish(self, options: dict[str, Any], has_transform: bool) -> bool:
        """Publishes each dataset and clears up, if all tasks are done."""
        if self.pending():
            return False
        with self._marker.turn():
            for job in self._jobs:
                if job not in self._done and not job.destination.is_published():
                    conversion = {"split": job.split, "options": options, "transform": has_transform}
                    inputs = {"inputs": appending.listing(job.reader.files)} if self._mode == APPEND else {}
                    with job.destination.unless_overtaken():
                        _join(job, {**conversion, "signature": self._signature.stored, **inputs})
                if not _holds(job.out, self._signature.stored):
                    raise UsageError(f"Another writer has changed {job.out} meanwhile. Run the conversion again.")
            self._clear_up()
        return True

    def _clear_up(self) -> None:
        earlier = self._marker.read()
        # Another task may have cleared up already, and the next run begun.
        is_followed = earlier and self._marker.differences(earlier)
        if not is_followed:
            for name in self._obsolete:
                self._other(name).remove()
        for job in self._jobs:
            job.destination.tidy(self._is_alone)
        if not is_followed:
            self._marker.remove()


def _directories_read(job: Job) -> set[Location]:
    """Where the inputs are, if they are datasets."""
    return {file.location for file in job.reader.files if file.kind and file.kind.is_directory}


def _holds(directory: Location, signature: dict[str, str]) -> bool:
    """Whether the dataset's latest episodes are from a conversion with this signature."""
    try:
        return bool(Contents(directory).additions[-1].conversion.get("signature") == signature)
    except (DataError, UsageError):
        return False


def _is_done(destination: Destination, signature: Signature) -> bool:
    return destination.has_dataset() and not destination.is_begun() and _holds(destination.directory, signature.stored)


def _is_split(directory: Location) -> bool:
    try:
        return bool(Contents(directory).additions[0].conversion.get("split") == directory.name)
    except (DataError, UsageError):
        return False


def _join(job: Job, conversion: dict[str, Any]) -> None:
    parts = job.destination.read_parts()
    if parts.skipped and not job.reader.options.skips_errors:
        first = parts.skipped[0]
        raise DataError(f"{first['where']}: {first['why']} An earlier run skipped it. Pass --on-error skip.")
    findings = Findings(parts.findings).to_json()
    parts.join({**conversion, "findings": findings} if findings else conversion)
