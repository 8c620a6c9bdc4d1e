"""The output directory during a conversion: who may write to it, what is finished, and joining the parts."""

import contextlib
import errno
import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from converters.conversion.job import Job
from converters.conversion.terminal import size_text
from pipeline.base.errors import DataError, UsageError
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.format import manifest
from pipeline.store.format.manifest import Manifest
from pipeline.store.write import parts
from pipeline.store.write.encoder import Lossy

_FOLDER = ".converting"  # outlives the splits' own folders of unfinished work


class Workspace:
    def __init__(self, out: Location, jobs: Sequence[Job], signature: dict[str, str], check_space: bool) -> None:
        self._out, self._jobs, self._signature, self._checks_space = out, jobs, signature, check_space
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
        if earlier == self._signature or ((shared or interrupted) and all(map(self._is_ours, self._jobs))):
            return
        directories = list(dict.fromkeys([self._out, *(job.out for job in self._jobs)]))
        for directory in (self._out / split for split in manifest.splits_in(self._out)):
            # A split of the conversion being replaced could overlap the new ones.
            unfinished = earlier is not None and (directory / manifest.WORK).exists()
            if directory not in directories and (unfinished or (overwrite and _is_split(directory))):
                directories.append(directory)
        started = any(parts.finished_parts(directory) for directory in directories)
        if not overwrite and (started or (shared and earlier is not None)):
            changed = [name for name in self._signature if earlier and earlier.get(name) != self._signature[name]]
            what = " and ".join(changed[:-1] if len(changed) > 1 and changed[-1] == "plan" else changed) or "origin"
            raise UsageError(
                f"{self._out} holds an unfinished conversion whose {what} differed from this one's. Run the original "
                "command to finish it, or pass --overwrite to start afresh."
            )
        for directory in directories if not overwrite else ():
            parts.check_free(directory, "--overwrite")
        self.check_space([(j, t) for j, job in enumerate(self._jobs) for t in range(len(job.tasks))], directories)
        for directory in directories:
            parts.remove_dataset(directory)
            parts.check_free(directory, "--overwrite")
        for job in self._jobs:
            (job.out / manifest.WORK / "started").write(b"")
        self._marker.write(json.dumps(self._signature).encode())

    def _is_ours(self, job: Job) -> bool:
        file = job.out / manifest.NAME
        return file.exists() and Manifest.read(file).conversion.get("signature") == self._signature

    def pending(self) -> list[tuple[int, int]]:
        """The (job, task) pairs that are still to do."""
        pairs = []
        for number, job in enumerate(self._jobs):
            finished = parts.finished_parts(job.out)
            if not (job.out / manifest.NAME).exists():
                pairs += [(number, task) for task in range(len(job.tasks)) if (task, len(job.tasks)) not in finished]
        return pairs

    def check_space(self, tasks: Sequence[tuple[int, int]], replaced: Sequence[Location] = ()) -> None:
        if not isinstance(self._out, Local) or not self._checks_space:
            return
        needed = sum(self._jobs[job].estimate(task) for job, task in tasks)
        old = [stat for d in replaced for name, stat in d.children().items() if manifest.SHARD_NAME.fullmatch(name)]
        free = shutil.disk_usage(self._out.path).free + sum(stat.size for stat in old if stat)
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
                if not (job.out / manifest.NAME).exists():
                    conversion = {"split": job.split, "options": options, "transform": has_transform}
                    _join(job, {**conversion, "signature": self._signature})
                (job.out / manifest.WORK).remove()
            (self._out / _FOLDER).remove()
        return all((job.out / manifest.NAME).exists() for job in self._jobs)


def _is_split(directory: Location) -> bool:
    try:
        return bool(manifest.read_dataset(directory).conversion.get("split") == directory.name)
    except (DataError, UsageError):
        return False


def _join(job: Job, conversion: dict[str, Any]) -> None:
    finished = parts.read_parts(job.out)
    skipped = [record for part in finished for record in part.attributes["skipped"]]
    if skipped and not job.reader.options.skips_errors:
        raise DataError(f"{skipped[0]['where']}: {skipped[0]['why']} An earlier run skipped it. Pass --on-error skip.")
    if skipped:
        (job.out / parts.SKIPPED).write("".join(json.dumps(record) + "\n" for record in skipped).encode())
    lossy = Lossy()
    for part in finished:
        for name, (error, count) in part.attributes["lossy"].items():
            lossy.squared_error += Counter({name: error})
            lossy.values += Counter({name: count})
    psnr = {name: min(value, 999.0) for name, value in lossy.psnr().items()}  # JSON has no infinity
    totals = {"skipped": len(skipped), "dropped": sum(part.attributes["dropped"] for part in finished), "psnr": psnr}
    parts.join(job.out, [replace(part, attributes={}) for part in finished], {**conversion, **totals})
