"""The output directory during a conversion: who may write to it, what is finished, and joining the parts."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from converters.conversion import appending, checks
from converters.conversion.job import Job, all_tasks
from converters.conversion.signature import Signature, difference
from converters.model.findings import Findings
from converters.model.request import Request
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location
from pipeline.store.toolkit import APPEND, CREATE, OVERWRITE, Contents, Destination

_FOLDER = ".converting"  # outlives the splits' own folders of unfinished work
_MARKER = "signature.json"


def is_same_place(first: Location, second: Location) -> bool:
    return os.path.realpath(first.path) == os.path.realpath(second.path)


def was_rewritten(out: Location, destination: Destination, signature: Signature) -> bool:
    """Whether a run in place was killed after it published this dataset, which must not be transformed twice."""
    marker = out / _FOLDER / _MARKER
    if not signature.is_in_place or not (out / _FOLDER).exists():
        return False
    return not (marker.exists() and difference(marker.read_json(), signature)) and _is_done(destination, signature)


class Workspace:
    def __init__(self, out: Location, jobs: Sequence[Job], signature: Signature, request: Request) -> None:
        self._out, self._jobs, self._signature = out, jobs, signature
        self._mode, self._checks_space = request.mode, request.space_check
        self._shared = request.task is not None  # other tasks of a job array work here too
        self._marker = out / _FOLDER / _MARKER
        self._held = contextlib.ExitStack()
        self._done: list[Job] = []  # published by an earlier run
        self._obsolete: list[str] = []  # datasets that go once the new ones are there; "" is `out` itself

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        if (stat := self._out.stat()) and not stat.is_dir:
            raise UsageError(f"{self._out} is a file. Pass a directory as --out.")
        interrupted = (self._out / _FOLDER).exists()  # perhaps while it was clearing up
        with self._held:
            try:
                self._held.enter_context((self._out / _FOLDER / "lock").lock(shared=self._shared))
            except BlockingIOError:
                raise UsageError(f"Another conversion is writing to {self._out}. Wait for it, or stop it.") from None
            try:
                with self._turn():
                    self._prepare(interrupted)
                yield
            finally:
                if not self._marker.exists():
                    (self._out / _FOLDER).remove()

    def _turn(self) -> contextlib.AbstractContextManager[bool]:
        return (self._out / _FOLDER / "turn").lock(wait=True)

    def _earlier(self) -> dict[str, Any] | None:
        return self._marker.read_json() if self._marker.exists() else None

    def _differences(self, earlier: dict[str, Any]) -> list[str]:
        same_kind = (earlier.get("mode") == APPEND) == (self._mode == APPEND)
        return difference(earlier, self._signature) + ([] if same_kind else ["use of --append"])

    def _prepare(self, interrupted: bool) -> None:
        earlier = self._earlier()
        is_same = earlier is not None and not self._differences(earlier)
        if earlier and is_same and self._mode == CREATE:  # an overwrite may be finished without the flag
            self._mode = earlier.get("mode", CREATE)
        self._look()
        done, rest = self._progress()
        is_late = not earlier and (self._shared or interrupted) and not rest
        if is_late or (is_same and all(destination.is_begun() for destination in rest)):
            self._carry_on(done, earlier or {})
            return
        if earlier and not is_same:
            self._check_not_half_rewritten(earlier)
        must_not_repeat = self._mode == APPEND or (is_same and self._signature.is_in_place)
        self._done = done if rest and must_not_repeat else []
        self._start_afresh(earlier)

    def _progress(self) -> tuple[list[Job], list[Destination]]:
        """The jobs that are done, and where the others go."""
        done = [job for job in self._jobs if _is_done(job.destination, self._signature)]
        return done, [job.destination for job in self._jobs if job not in done]

    def _carry_on(self, done: list[Job], earlier: dict[str, Any]) -> None:
        self._done, self._obsolete = done, earlier.get("obsolete", [])
        self._hold([*(job.destination for job in self._jobs), *map(self._other, self._obsolete)])

    def _check_not_half_rewritten(self, earlier: dict[str, Any]) -> None:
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

    def _look(self) -> None:
        """Bases each job on its dataset as it is now."""
        for job in self._jobs:
            job.destination = Destination.at(job.out, self._mode)

    def _other(self, name: str) -> Destination:
        return Destination.at(self._out / name if name else self._out, self._mode)

    def _hold(self, destinations: Sequence[Destination]) -> None:
        # Those that may be refused come first, so that a refusal leaves nothing behind.
        for destination in sorted(destinations, key=lambda destination: not destination.has_work()):
            self._held.enter_context(destination.hold(forced=self._mode == OVERWRITE))

    def _start_afresh(self, earlier: dict[str, Any] | None) -> None:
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
        self._look()
        for job in jobs:
            job.destination.begin()
        state = {
            "code": self._signature.code,
            "mode": self._mode,
            "obsolete": self._obsolete,
            "in_place": self._signature.is_in_place,
        }
        self._marker.write(json.dumps({**self._signature.stored, **state}).encode())

    def _other_names(self, earlier: dict[str, Any] | None) -> list[str]:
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

    def _check_unused(self, touched: Sequence[Destination], earlier: dict[str, Any] | None) -> None:
        was_append = earlier is not None and earlier.get("mode") == APPEND
        # An append has no --overwrite to start afresh with, so it drops an unfinished one.
        if self._mode == OVERWRITE or (self._mode == APPEND and was_append and not self._shared):
            return
        if any(destination.finished_parts() for destination in touched) or (self._shared and earlier is not None):
            causes = " and ".join(self._differences(earlier) if earlier else ()) or "origin"
            afresh = "pass --overwrite to start afresh"
            if self._mode == APPEND or was_append:
                afresh = f"give it up by removing the folders {_FOLDER} and .unfinished there"
            raise UsageError(
                f"{self._out} holds an unfinished conversion whose {causes} differed from this one's. Run the "
                f"original command to finish it, or {afresh}."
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
        if self._checks_space:
            needed = sum(self._jobs[job].estimate(task) for job, task in tasks)
            checks.check_space(self._out, needed, self._mode, cleared)

    def give_up(self) -> None:
        """Drops the work of a conversion that can never finish."""
        with self._turn():
            for job in self._jobs:
                job.destination.discard_work()
                job.destination.clear_up()
            self._marker.remove()

    def finish(self, options: dict[str, Any], has_transform: bool) -> bool:
        """Publishes each dataset and clears up, if all tasks are done."""
        if self.pending():
            return False
        with self._turn():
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
        if (earlier := self._earlier()) and self._differences(earlier):  # another task did, and the next run has begun
            return
        for name in self._obsolete:
            self._other(name).remove()
        for job in self._jobs:
            # The change is made, so what cannot be cleared now is left to the next writer.
            with contextlib.suppress(UsageError, OSError), job.destination.hold(forced=False):
                job.destination.clear_up()
        (self._out / _FOLDER).remove()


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
