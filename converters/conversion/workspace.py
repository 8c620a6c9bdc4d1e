"""The output directory during a conversion: who may write to it, what is finished, and joining the parts."""

import contextlib
import errno
import json
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

from converters.conversion.job import Job, all_tasks
from converters.conversion.signature import difference
from converters.conversion.terminal import size_text
from pipeline.base.errors import DataError, UsageError
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.toolkit import Contents, Destination

_FOLDER = ".converting"  # outlives the splits' own folders of unfinished work


class Workspace:
    def __init__(self, out: Location, jobs: Sequence[Job], signature: dict[str, str], check_space: bool) -> None:
        self._out, self._jobs, self._signature, self._checks_space = out, jobs, signature, check_space
        self._destinations = [job.destination for job in jobs]
        self._marker = out / _FOLDER / "signature.json"

    @contextlib.contextmanager
    def claim(self, overwrite: bool, shared: bool) -> Iterator[None]:
        """With `shared`, other tasks of a job array work here too."""
        if (stat := self._out.stat()) and not stat.is_dir:
            raise UsageError(f"{self._out} is a file. Pass a directory as --out.")
        interrupted = (self._out / _FOLDER).exists()  # perhaps while it was clearing up
        with contextlib.ExitStack() as held:
            try:
                held.enter_context((self._out / _FOLDER / "lock").lock(shared=shared))
            except BlockingIOError:
                raise UsageError(f"Another conversion is writing to {self._out}. Wait for it, or stop it.") from None
            try:
                with (self._out / _FOLDER / "turn").lock(wait=True):
                    self._prepare(overwrite, shared, interrupted)
                yield
            finally:
                if not self._marker.exists():
                    (self._out / _FOLDER).remove()

    def _prepare(self, overwrite: bool, shared: bool, interrupted: bool) -> None:
        earlier = self._marker.read_json() if self._marker.exists() else None
        if earlier == self._signature:
            return
        if (shared or interrupted) and all(map(self._is_ours, self._destinations)):
            return
        replaced = self._replaced(overwrite, has_earlier=earlier is not None)
        if not overwrite:
            self._check_unused(replaced, earlier, shared)
        self.check_space(all_tasks(self._jobs), replaced)
        self._start_afresh(replaced)

    def _replaced(self, overwrite: bool, has_earlier: bool) -> list[Destination]:
        """Where the new datasets go, and the splits of an earlier conversion, which could overlap the new ones."""
        root = Destination(self._out)
        replaced = list(dict.fromkeys([root, *self._destinations]))
        for split in root.splits():
            unfinished = has_earlier and split.is_begun()
            if split not in replaced and (unfinished or (overwrite and _is_split(split.directory))):
                replaced.append(split)
        return replaced

    def _check_unused(self, replaced: Sequence[Destination], earlier: dict[str, Any] | None, shared: bool) -> None:
        has_parts = any(destination.finished_parts() for destination in replaced)
        if has_parts or (shared and earlier is not None):
            raise UsageError(
                f"{self._out} holds an unfinished conversion whose {difference(earlier, self._signature)} differed "
                "from this one's. Run the original command to finish it, or pass --overwrite to start afresh."
            )
        for destination in replaced:
            destination.check_free("--overwrite")

    def _start_afresh(self, replaced: Sequence[Destination]) -> None:
        for destination in replaced:
            destination.remove()
            destination.check_free("--overwrite")
        for destination in self._destinations:
            destination.begin()
        self._marker.write(json.dumps(self._signature).encode())

    def _is_ours(self, destination: Destination) -> bool:
        return (
            destination.is_finished() and Contents(destination.directory).conversion.get("signature") == self._signature
        )

    def pending(self) -> list[tuple[int, int]]:
        """The (job, task) pairs that are still to do."""
        pairs = []
        for number, job in enumerate(self._jobs):
            finished = job.destination.finished_parts()
            if not job.destination.is_finished():
                pairs += [(number, task) for task in range(len(job.tasks)) if job.part(task) not in finished]
        return pairs

    def check_space(self, tasks: Sequence[tuple[int, int]], replaced: Sequence[Destination] = ()) -> None:
        if not isinstance(self._out, Local) or not self._checks_space:
            return
        needed = sum(self._jobs[job].estimate(task) for job, task in tasks)
        free = shutil.disk_usage(self._out.path).free + sum(destination.shard_bytes() for destination in replaced)
        if needed > free:
            raise OSError(
                errno.ENOSPC,
                f"{self._out} needs about {size_text(needed)}, but only {size_text(free)} of space is free. Make "
                "room, choose another --out, or shrink the data with --codec, --resize or --drop. If the estimate is "
                "wrong, pass --no-space-check.",
            )

    def finish(self, options: dict[str, Any], has_transform: bool) -> bool:
        """Joins the parts and clears up, if all tasks are done."""
        if self.pending():
            return False
        with contextlib.suppress(FileNotFoundError), (self._out / _FOLDER / "turn").lock(wait=True):
            for job in self._jobs:
                if not job.destination.is_finished():
                    conversion = {"split": job.split, "options": options, "transform": has_transform}
                    _join(job, {**conversion, "signature": self._signature})
                job.destination.clear_up()
            (self._out / _FOLDER).remove()
        return all(job.destination.is_finished() for job in self._jobs)


def _is_split(directory: Location) -> bool:
    try:
        return bool(Contents(directory).conversion.get("split") == directory.name)
    except (DataError, UsageError):
        return False


def _join(job: Job, conversion: dict[str, Any]) -> None:
    parts = job.destination.read_parts()
    if parts.skipped and not job.reader.options.skips_errors:
        first = parts.skipped[0]
        raise DataError(f"{first['where']}: {first['why']} An earlier run skipped it. Pass --on-error skip.")
    parts.join(conversion)
