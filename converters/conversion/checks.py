"""What a conversion checks of its output directory before it touches anything."""

import contextlib
import errno
import os
import shutil
from collections.abc import Sequence

from converters.conversion import appending, runs
from converters.conversion.job import Job
from converters.conversion.runs import ConversionRun
from converters.conversion.signature import differences
from converters.conversion.terminal import size_text
from converters.model.request import ConvertCall
from converters.readers.dataset import is_stored
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.toolkit import APPEND, OVERWRITE, Change, additions_of, folders_in, splits_in


def is_same_place(first: Location, second: Location) -> bool:
    """Whether two locations are one, perhaps through a symbolic link."""
    return os.path.realpath(first.path) == os.path.realpath(second.path)


def check_targets(out: Location, jobs: Sequence[Job], mode: str, inputs_digest: str) -> None:
    if splits := [job.split for job in jobs if job.split]:
        root = Change.of(out, mode)
        if mode == APPEND and root.has_dataset:
            raise UsageError(f"The inputs have splits ({some(splits)}), but {out} has none. Pass --merge-splits.")
        root.check_target("--{}")
    elif mode == APPEND and not jobs[0].change.has_dataset and (names := splits_in(out)):
        raise UsageError(f"{out} holds one dataset per split ({some(names)}). Pass one of them as --out.")
    for job in jobs:
        job.change.check_target("--{}")
        if job.change.base:
            appending.check_new(job.recipe.description.inputs, inputs_digest, job.out, additions_of(job.change.base))


def check_rivals(
    out: Location, run: ConversionRun, earlier: Sequence[ConversionRun], changes: Sequence[Change], request: ConvertCall
) -> None:
    """Refuses to overtake the finished parts of another run."""
    if request.mode == OVERWRITE or run.continues(earlier):
        return
    # An append has no --overwrite to start afresh with, so it drops an unfinished one. A job array may be running.
    dropped = {other.job for other in earlier if other.appends and run.appends and not run.is_array}
    dropped -= {other.job for other in earlier if other.is_array}
    if rivals := {job for change in changes for job in change.jobs_with_parts()} - dropped:
        raise unfinished_other(out, run, [other for other in earlier if other.job in rivals])


def unfinished_other(out: Location, run: ConversionRun, others: Sequence[ConversionRun]) -> UsageError:
    causes = differences(others[0].signature, run.signature) if others else ["origin"]
    if others and others[0].appends != run.appends:
        causes.append("use of --append")
    afresh = "pass --overwrite to start afresh"
    if any(each.appends for each in (run, *others)):
        afresh = f"give it up by removing the folders {runs.FOLDER} and .unfinished there"
    return UsageError(
        f"{out} holds an unfinished conversion whose {' and '.join(causes)} differed from this one's. Run the "
        f"original command to finish it, or {afresh}."
    )


def obsolete_datasets(
    out: Location, jobs: Sequence[Job], mode: str, earlier: Sequence[ConversionRun]
) -> dict[str, Change]:
    """What earlier conversions left beside the new datasets, by split. Its episodes could overlap theirs."""
    read = [file.location for job in jobs if is_stored(job.recipe.format) for file in job.recipe.description.inputs]
    spared = [*read, *(job.out for job in jobs)]
    begun = {"", *(split for run in earlier for split in run.generations)}
    obsolete = {}
    for split in sorted({*begun, *(folders_in(out) if mode == OVERWRITE else ())}):
        place = runs.place_of(out, split)
        if any(is_same_place(place, other) for other in spared):
            continue
        with contextlib.suppress(DataError):  # a damaged one is not known to be ours
            change = Change.of(place, APPEND)
            is_abandoned = not change.has_dataset and split in begun and change.work.exists()
            if is_abandoned or (mode == OVERWRITE and (_is_replaced(change, split) or change.is_only_begun())):
                obsolete[split] = change
    return obsolete


def _is_replaced(change: Change, split: str) -> bool:
    """The dataset in the output directory itself, a split that a conversion wrote, or what is left of either."""
    head = change.parent
    return head is not None and (not split or head.is_removed or head.conversion.get("split") == split)


def check_unchanged(jobs: Sequence[Job]) -> None:
    for own in (own for job in jobs for own in job.recipe.description.inputs):
        if own.has_changed():
            raise UsageError(f"{own} changed while it was being converted. Wait until it is complete, and run again.")


def check_space(out: Location, jobs: Sequence[Job], tasks: Sequence[tuple[int, int]]) -> None:
    needed = sum(jobs[job].estimate(task) for job, task in tasks)
    if not isinstance(out, Local) or needed <= _free_bytes(out):
        return
    for job in jobs:
        job.change.remove_work_of_the_dead(with_parts=True)
    if needed > (free := _free_bytes(out)):
        beside = " beside the old dataset, which goes last" if any(job.change.has_dataset for job in jobs) else ""
        others = [job.change.work / name for job in jobs for name in job.change.other_jobs()]
        spare = f" Other unfinished work lies in {some(others)}." if others else ""
        raise OSError(
            errno.ENOSPC,
            f"{out} needs about {size_text(needed)}{beside}, but only {size_text(free)} of space is free.{spare} Make "
            "room, choose another --out, or shrink the data with --codec, --resize or --drop. If the estimate is "
            "wrong, pass --no-space-check.",
        )


def _free_bytes(place: Location) -> int:
    return shutil.disk_usage(place.path).free if place.exists() else _free_bytes(place.parent)
