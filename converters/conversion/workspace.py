"""A conversion's course in its output directory: checking it, running the tasks, publishing and clearing up."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from converters.conversion import appending, checks, ids, runs
from converters.conversion.job import Job, all_tasks
from converters.conversion.runs import ConversionRun
from converters.conversion.signature import Signature, digest
from converters.model.findings import Tally
from converters.model.options import Options
from converters.model.request import ConvertCall
from pipeline.base.errors import DataError, OutageError, UsageError
from pipeline.files.location import Location
from pipeline.store import toolkit
from pipeline.store.toolkit import APPEND, OVERWRITE, FinishedParts

Tasks = Sequence[tuple[int, int]]  # (job, task) pairs


@contextlib.contextmanager
def carry_out(
    out: Location,
    jobs: Sequence[Job],
    signature: Signature,
    request: ConvertCall,
    options: Options,
    is_in_place: bool,
    run_tasks: Callable[[Sequence[Job], Tasks], None],
) -> Iterator[bool]:
    """Begins the conversion, or carries on with it. Gives False if other tasks are still to finish.

    The conversion ends with the block. After an interruption in there, the same command still does nothing twice.
    """
    earlier, appends = runs.read_all(out), request.mode == APPEND
    described = {"options": options.to_json(), "transform": request.transform is not None, "signature": signature}
    described |= {"ids": ids.RULES, **({"reader": True} if request.reader else {})}
    done = runs.published_before(out, {job.split: job.change for job in jobs}, signature, request, is_in_place)
    if done and not request.is_resumable:
        if appends or is_in_place:
            _complete_and_refuse(out, jobs, done, earlier, described)
        jobs, done = [_replacing(job) if job.split in done else job for job in jobs], set()

    name = digest([signature, appends]) if request.is_resumable else toolkit.private_job()
    jobs = [replace(job, change=replace(job.change, job=name)) for job in jobs]
    rest = sorted((job for job in jobs if job.split not in done), key=lambda job: job.split)  # rivals meet at the first
    generations = {job.split: job.change.generation - (job.split in done) for job in jobs}
    run = ConversionRun(signature, appends, is_in_place, bool(request.task), name, generations)
    obsolete = checks.obsolete_datasets(out, jobs, request.mode, earlier)
    if rest:
        runs.check_not_half_rewritten(out, run, earlier)
        checks.check_rivals(out, run, earlier, [*(job.change for job in rest), *obsolete.values()], request)
        checks.check_targets(out, rest, request.mode, signature["inputs"])
    if rest and request.space_check:
        checks.check_space(out, jobs, _pending(jobs, done))
    if request.task:  # it cannot know that their writers are gone
        obsolete = {}

    with contextlib.ExitStack() as held:
        changes = [job.change for job in rest] + [old for old in obsolete.values() if not old.is_after_removal]
        for change in sorted(changes, key=lambda change: not change.work.exists()):  # a refusal leaves nothing behind
            held.enter_context(change.hold(shared=bool(request.task), rival="conversion" if earlier else "writer"))
        for job in rest:
            job.change.remove_work_of_the_dead(with_parts=True)
        if rest and not run.continues(earlier):
            _claim(out, run, rest, request)
        if rest and run not in earlier:
            run.write(out)
        _run_own_tasks(out, run, jobs, _pending(jobs, done), request, run_tasks)
        if _pending(jobs, done):
            if swept := [job.out for job in rest if job.change.is_open() and job.change.was_swept()]:
                raise _overtaken(swept[0])
            yield False
            return
        checks.check_unchanged(rest)
        for job in rest:
            _publish(out, run, job, described)
        for change in obsolete.values():
            toolkit.remove_dataset(change)
    for job in jobs:
        toolkit.tidy(job.out)
    for change in obsolete.values():
        change.directory.remove_if_empty()
    yield True
    runs.end(out, generations | {split: change.generation for split, change in obsolete.items()})


def _replacing(job: Job) -> Job:
    """The job, allowed to replace what its own interrupted run has published, but nothing that was added since."""
    is_untouched = job.change.parent and not job.change.parent.appends
    return replace(job, change=replace(job.change, mode=OVERWRITE)) if is_untouched else job


def _pending(jobs: Sequence[Job], done: set[str]) -> Tasks:
    pairs = []
    for number, job in enumerate(jobs):
        finished = set(job.change.finished_parts())
        if job.split not in done and job.change.is_open():  # after the listing, since publishing removes the parts
            pairs += [(number, task) for task in range(len(job.tasks)) if job.part(task) not in finished]
    return pairs


def _claim(out: Location, run: ConversionRun, jobs: Sequence[Job], request: ConvertCall) -> None:
    """Of two job arrays that start at once, only one gets past this. A run without tasks takes over."""
    for change in [job.change for job in jobs] if request.is_resumable else ():
        with contextlib.suppress(FileNotFoundError):  # the other tasks have finished, and swept
            if not change.create(change.work / "job", run.job.encode()) and request.task:
                raise checks.unfinished_other(out, run, runs.read_all(out))


def _run_own_tasks(
    out: Location,
    run: ConversionRun,
    jobs: Sequence[Job],
    pending: Tasks,
    request: ConvertCall,
    run_tasks: Callable[[Sequence[Job], Tasks], None],
) -> None:
    share, shares = request.task or (0, 1)
    try:
        run_tasks(jobs, sorted(set(pending) & set(all_tasks(jobs)[share::shares])))
    except BaseException as error:
        is_hopeless = isinstance(error, appending.RepeatError) and not request.task
        if (is_hopeless or not request.is_resumable) and not isinstance(error, OutageError):
            for job in jobs:
                job.change.folder.remove()
                (job.change.work / "job").remove()
        if is_hopeless:
            _forget(out, run)
        raise


def _forget(out: Location, run: ConversionRun) -> None:
    run.file(out).remove()
    (out / runs.FOLDER).remove_if_empty()


def _publish(out: Location, run: ConversionRun, job: Job, described: Mapping[str, Any]) -> None:
    """Another task may publish the same parts first, and sweep them away."""
    change = job.change
    try:
        if change.is_open():
            _join(job, described)
            return
    except (DataError, UsageError, OSError) as error:
        if isinstance(error, OutageError) or (change.is_open() and not change.was_swept()):
            raise
    if toolkit.is_private(run.job) or not run.is_commit(change.directory, change.generation):
        toolkit.tidy(change.directory)
        if job.split == min(run.generations):  # nothing of this run is published
            _forget(out, run)
        raise _overtaken(job.out)


def _overtaken(dataset: Location) -> UsageError:
    return UsageError(f"Another writer has changed {dataset} meanwhile. Run the conversion again.")


def _join(job: Job, described: Mapping[str, Any]) -> None:
    parts = FinishedParts(job.change)
    if parts.skipped and not job.recipe.options.skips_errors:
        first = parts.skipped[0]
        raise DataError(f"{first['where']}: {first['why']} An earlier run skipped it. Pass --on-error skip.")
    conversion = {"split": job.split, **described}
    if job.change.mode == APPEND:
        conversion["inputs"] = appending.listing(job.recipe.description.inputs)
    if job.recipe.description.lacks_parents:
        conversion["lacks_parents"] = True
    if findings := Tally(parts.findings).to_json():
        conversion["findings"] = findings
    parts.join(conversion)


def _complete_and_refuse(
    out: Location, jobs: Sequence[Job], done: set[str], earlier: Sequence[ConversionRun], described: Mapping[str, Any]
) -> NoReturn:
    """For a transform without a version, whose earlier run has published what cannot be taken back.

    All its parts were written by then, so they complete it. Its record stays, or a retry would transform twice.
    """
    for job in (job for job in jobs if job.split not in done):
        run = next(run for run in earlier if run.signature == described["signature"] and run.published(out))
        _publish(out, run, replace(job, change=replace(job.change, job=run.job)), described)
    for job in jobs:
        toolkit.tidy(job.out)
    raise UsageError(
        f"An earlier conversion into {out} was interrupted at its very end, and is now complete. Without "
        "transform_version, nothing shows whether this transform is the same. If it is, remove "
        f"{out / runs.FOLDER} and do not run it again. To apply another one, pass transform_version."
    )
