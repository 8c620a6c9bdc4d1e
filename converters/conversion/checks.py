"""What a conversion checks of its output directory before it touches anything."""

import errno
import shutil
from collections.abc import Sequence

from converters.conversion import appending
from converters.conversion.job import Job
from converters.conversion.terminal import size_text
from pipeline.base.errors import UsageError, some
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.toolkit import APPEND, OVERWRITE, Destination


def check_targets(out: Location, jobs: Sequence[Job], mode: str, inputs_digest: str) -> None:
    root = Destination.at(out, mode)
    if mode == APPEND:
        _check_splits(root, [job.split for job in jobs if job.split])
    root.check_target(mode)
    for job in jobs:
        job.destination.check_target(mode)
        if job.destination.change.mode == APPEND:
            appending.check_new(job.reader.files, inputs_digest, job.out)


def _check_splits(root: Destination, splits: list[str]) -> None:
    if splits and root.has_dataset():
        raise UsageError(
            f"The inputs have splits ({some(splits)}), but {root.directory} has none. Pass --merge-splits."
        )
    if not splits and not root.has_dataset() and (names := root.splits()):
        raise UsageError(f"{root.directory} holds one dataset per split ({some(names)}). Pass one of them as --out.")


def check_space(out: Location, needed: int, mode: str, cleared: Sequence[Destination]) -> None:
    if not isinstance(out, Local):
        return
    free = shutil.disk_usage(out.path).free + sum(destination.spare_bytes() for destination in cleared)
    if needed > free:
        beside = " beside the old dataset, which goes last" if mode == OVERWRITE else ""
        raise OSError(
            errno.ENOSPC,
            f"{out} needs about {size_text(needed)}{beside}, but only {size_text(free)} of space is free. Make room, "
            "choose another --out, or shrink the data with --codec, --resize or --drop. If the estimate is wrong, pass "
            "--no-space-check.",
        )
