"""`convert`."""

import os
from collections.abc import Sequence

from converters.conversion import beam, report
from converters.conversion import workers as processes
from converters.conversion.job import Job, all_tasks, plan
from converters.conversion.report import Converted
from converters.conversion.signature import signature
from converters.conversion.task import run_task
from converters.conversion.terminal import progress_bar
from converters.conversion.workspace import Workspace
from converters.discovery import datasets, search
from converters.model.declaration import with_arguments_of
from converters.model.request import Request
from pipeline.base.cores import available_cores
from pipeline.base.errors import UsageError
from pipeline.files.paths import locate, locate_all


@with_arguments_of(Request)
def convert(request: Request) -> list[Converted]:
    """Converts files, globs or directories, and returns a report for each dataset that they become.

    The keywords are the flags of `episodes convert`. `transform` gets each `Episode` and returns the one to write,
    or None to drop it. After a crash, the same call carries on from the finished work.
    """
    options, transform = request.options(), request.transform
    target = locate(request.out, request.storage_options)
    sources = locate_all(request.inputs, request.storage_options)
    if any(os.path.realpath(source.path) == os.path.realpath(target.path) for source in sources):
        raise UsageError(f"{target} is an input. Pass another directory as --out.")
    members, side_files = datasets.sort(search.find(sources, target), options)
    jobs = [plan(split, own, target / split if split else target, options, transform) for split, own in members.items()]
    finished = False
    if not request.dry_run:
        workspace = Workspace(target, jobs, signature(members, options, transform, jobs), request.space_check)
        with workspace.claim(request.overwrite, shared=request.task is not None):
            _run_pending(workspace, jobs, request)
            finished = workspace.finish(options.to_json(), transform is not None)
        if not finished and request.task is None:
            raise OSError(f"Some tasks left no output in {target}. All workers must be able to write there.")
    return [report.describe(job, side_files, finished) for job in jobs]


def _run_pending(workspace: Workspace, jobs: Sequence[Job], request: Request) -> None:
    pending = workspace.pending()
    if request.task is not None:
        own_share = all_tasks(jobs)[request.task[0] :: request.task[1]]
        pending = sorted(set(pending) & set(own_share))
    workspace.check_space(pending)
    if request.runner and pending:
        beam.run(jobs, pending, request.runner, request.beam_options)
    else:
        _run_here(jobs, pending, request.workers, request.progress)


def _run_here(
    jobs: Sequence[Job], tasks: Sequence[tuple[int, int]], workers: int | None, progress: bool | None
) -> None:
    with progress_bar("Converting", sum(jobs[job].input_bytes(task) for job, task in tasks), progress) as advance:
        if (workers or min(available_cores(), len(tasks))) > 1:
            processes.run(jobs, tasks, workers or available_cores(), advance)
            return
        for job, task in tasks:
            run_task(jobs[job], task, advance)
