"""`convert`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from converters.conversion import beam, report
from converters.conversion import workers as processes
from converters.conversion.job import Job, plan
from converters.conversion.report import Converted
from converters.conversion.rewrite import Transform
from converters.conversion.signature import signature
from converters.conversion.task import run_task
from converters.conversion.terminal import progress_bar
from converters.conversion.workspace import Workspace
from converters.discovery import datasets
from converters.discovery import search as discovery
from converters.model.options import Options, by_name, parse_size
from pipeline.base import arguments
from pipeline.base.cores import available_cores
from pipeline.base.errors import NotFoundError, UsageError
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, Paths, locate, locate_all
from pipeline.store.format.fields import Field
from pipeline.store.write.writer import SHARD_SIZE


def convert(
    inputs: Paths,
    out: PathLike,
    *,
    fields: Mapping[str, str | Field] | None = None,
    codecs: Mapping[str, str] | str | None = None,
    resize: Mapping[str, Any] | tuple[int, int] | str | None = None,
    keep: str | Iterable[str] = (),
    drop: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    transform: Transform | None = None,
    per_episode: str | Iterable[str] = (),
    steps_from: str | None = None,
    episode_start: str | None = None,
    episode_end: str | None = None,
    episode_id: str | None = None,
    episode_counter: str | None = None,
    episode_per_file: bool = False,
    group: str | None = None,
    schema: PathLike | None = None,
    fps: float | None = None,
    merge_splits: bool = False,
    jpeg_quality: int = 95,
    shard_size: int = SHARD_SIZE,
    on_error: str = "fail",
    overwrite: bool = False,
    space_check: bool = True,
    dry_run: bool = False,
    workers: int | None = None,
    task: tuple[int, int] | None = None,
    runner: str | None = None,
    beam_options: Sequence[str] = (),
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Converted]:
    """Converts files, globs or directories, and returns a report for each dataset that they become.

    The keywords are the flags of `episodes convert`. `transform` gets each `Episode` and returns the one to write,
    or None to drop it. After a crash, the same call carries on from the finished work.
    """
    options = Options(
        fields={
            name: spec.type_name if isinstance(spec, Field) else str(spec) for name, spec in (fields or {}).items()
        },
        codecs=dict(by_name(codecs)),
        resize={name: parse_size(size) for name, size in by_name(resize).items()},
        keep=list(arguments.names(keep)),
        drop=list(arguments.names(drop)),
        rename=dict(rename or {}),
        per_episode=list(arguments.names(per_episode)),
        steps_from=steps_from,
        episode_start=episode_start,
        episode_end=episode_end,
        episode_id=episode_id,
        episode_counter=episode_counter,
        episode_per_file=bool(episode_per_file),
        group=group,
        schema=None if schema is None else _read_schema(locate(schema, storage_options)),
        fps=None if fps is None else arguments.positive("--fps", fps),
        merge_splits=bool(merge_splits),
        jpeg_quality=arguments.integer("--jpeg-quality", jpeg_quality),
        shard_size=arguments.integer("--shard-size", shard_size, 1),
        on_error=on_error,
    )
    workers = None if workers is None else arguments.integer("--workers", workers, 1)
    _check_runner(task, runner, beam_options, overwrite)
    target, sources = locate(out, storage_options), locate_all(inputs, storage_options)
    if any(os.path.realpath(source.path) == os.path.realpath(target.path) for source in sources):
        raise UsageError(f"{target} is an input. Pass another directory as --out.")
    members, side_files = datasets.sort(discovery.find(sources, target), options)
    jobs = [plan(split, own, target / split if split else target, options, transform) for split, own in members.items()]
    finished = False
    if not dry_run:
        workspace = Workspace(target, jobs, signature(members, options, transform, jobs), space_check)
        with workspace.claim(overwrite, shared=task is not None):
            pending = workspace.pending()
            if task is not None:
                everything = [(j, t) for j, job in enumerate(jobs) for t in range(len(job.tasks))]
                pending = sorted(set(pending) & set(everything[task[0] :: task[1]]))
            workspace.check_space(pending)
            if runner and pending:
                beam.run(jobs, pending, runner, beam_options)
            else:
                _run_here(jobs, pending, workers, progress)
            finished = workspace.finish(options.to_json(), transform is not None)
            if not finished and task is None:
                raise OSError(f"Some tasks left no output in {target}. All workers must be able to write there.")
    return [report.describe(job, side_files, finished) for job in jobs]


def _read_schema(file: Location) -> dict[str, Any]:
    stat = file.stat()
    if stat is None:
        raise NotFoundError(f"--schema {file} does not exist. Pass the dataset's features.json.")
    return _read_schema(file / "features.json") if stat.is_dir else file.read_json()


def _check_runner(task: tuple[int, int] | None, runner: str | None, options: Sequence[str], overwrite: bool) -> None:
    if options and not runner:
        raise UsageError(f"No such option: {options[0]}. See `episodes convert --help`; Beam's options need --runner.")
    if task is None:
        return
    if not 0 <= arguments.integer("--task", task[0]) < arguments.integer("--task", task[1]):
        raise UsageError(f"--task I/N needs 0 <= I < N, but is {task[0]}/{task[1]}.")
    if runner or overwrite:
        raise UsageError("--task goes with neither --runner nor --overwrite, which would undo the other tasks' work.")


def _run_here(
    jobs: Sequence[Job], tasks: Sequence[tuple[int, int]], workers: int | None, progress: bool | None
) -> None:
    with progress_bar("Converting", sum(jobs[job].input_bytes(task) for job, task in tasks), progress) as advance:
        if (workers or min(available_cores(), len(tasks))) > 1:
            processes.run(jobs, tasks, workers or available_cores(), advance)
            return
        for job, task in tasks:
            run_task(jobs[job], task, advance)
