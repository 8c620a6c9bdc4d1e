"""`convert`."""

import functools
from collections.abc import Sequence

from converters.conversion import advice, beam, report, trial
from converters.conversion import workers as processes
from converters.conversion.appending import RepeatError
from converters.conversion.job import Job, all_tasks, plan
from converters.conversion.report import Converted
from converters.conversion.signature import Signature
from converters.conversion.task import run_task
from converters.conversion.terminal import progress_bar
from converters.conversion.workspace import Workspace, is_same_place, was_rewritten
from converters.discovery import datasets, search
from converters.model.declaration import with_arguments_of
from converters.model.inputs import Members
from converters.model.options import Options
from converters.model.request import Request
from pipeline.base.cores import available_cores
from pipeline.base.errors import UsageError
from pipeline.files.location import Location
from pipeline.files.paths import locate, locate_all
from pipeline.store.toolkit import Destination


@with_arguments_of(Request)
def convert(request: Request) -> list[Converted]:
    """Converts files, globs, directories or datasets, and returns a report for each dataset that they become.

    The keywords are the flags of `episodes convert`. `transform` gets each `Episode` and returns the one to write, a
    list of several, or None to drop it. After a crash, the same call carries on from the finished work; change
    `transform_version` when the transform changes in a way that its code does not show.
    """
    options, target = request.options(), locate(request.out, request.storage_options)
    sources = locate_all(request.inputs, request.storage_options)
    found = search.find(sources, target)
    run_trial = functools.partial(trial.run, found, request.transform, target if request.append else None)
    with advice.tried(options, run_trial):
        return _convert(request, options, found, sources, target)


def _convert(
    request: Request, options: Options, found: search.Found, sources: Sequence[Location], target: Location
) -> list[Converted]:
    members, side_files = datasets.sort(found, options)
    reads_files = not all(own.kind.is_directory for own in members.values())
    if reads_files and any(is_same_place(source, target) for source in sources):
        raise UsageError(f"{target} is an input. Pass another directory as --out.")
    destinations = {split: Destination.at(target / split if split else target, request.mode) for split in members}
    signature = Signature(members, options, request, _rewritten(members, destinations, request))
    jobs = []
    for split, destination in destinations.items():
        if was_rewritten(target, destination, signature):  # only the report needs a plan
            jobs.append(plan(split, members[split], destination, Options(), None))
        else:
            jobs.append(plan(split, members[split], destination, options, request.transform))
    signature.add_plan(jobs)
    finished = not request.dry_run and _carry_out(Workspace(target, jobs, signature, request), jobs, request, options)
    if not finished and not request.dry_run and request.task is None:
        raise OSError(f"Some tasks left no output in {target}. All workers must be able to write there.")
    return [report.describe(job, side_files, finished) for job in jobs]


def _rewritten(members: dict[str, Members], destinations: dict[str, Destination], request: Request) -> list[Location]:
    """The input datasets that the output replaces."""
    read = [file.location for own in members.values() if own.kind.is_directory for file in own.files]
    both = [one for one in read if any(is_same_place(one, other.directory) for other in destinations.values())]
    if both and not request.overwrite:
        raise UsageError(f"{both[0]} is an input. Pass another directory as --out, or --overwrite to rewrite it.")
    return both


def _carry_out(workspace: Workspace, jobs: Sequence[Job], request: Request, options: Options) -> bool:
    with workspace.claim():
        try:
            _run_pending(workspace, jobs, request)
        except RepeatError:
            if request.task is None:
                workspace.give_up()
            raise
        return workspace.finish(options.to_json(), request.transform is not None)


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
