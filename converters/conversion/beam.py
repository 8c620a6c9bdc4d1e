"""Runs the same tasks on Apache Beam. The workers need this package, and access to the inputs and the output."""

import pickle
from collections.abc import Sequence

from converters.conversion import workers
from converters.conversion.appending import RepeatError
from converters.conversion.job import Job
from converters.conversion.task import run_task
from pipeline.base.errors import DataError, UsageError, import_extra
from pipeline.files.location import Location
from pipeline.store.toolkit import tidy

_FAILURES: dict[str, type[Exception]] = {"repeat": RepeatError, "usage": UsageError, "data": DataError}


def run(jobs: Sequence[Job], tasks: Sequence[tuple[int, int]], runner: str, options: Sequence[str]) -> None:
    """Runs `tasks`, which are (job, task) pairs, on the Beam `runner` of that name, with Beam's own `options`."""
    beam = import_extra("apache_beam", "beam", "--runner")
    try:
        pipeline = beam.Pipeline(runner, beam.options.pipeline_options.PipelineOptions(list(options)))
    except ValueError as error:
        raise UsageError(f"Beam refuses --runner {runner} or its options: {error}") from error
    for job, task in tasks:
        _failure_file(jobs[job], task).remove()
    with pipeline:
        pipeline | beam.Create(tasks) | beam.Reshuffle() | beam.Map(run_one, workers.pickled(jobs))
    for job, task in tasks:
        file = _failure_file(jobs[job], task)
        if file.exists() and not jobs[job].change.has_finished(jobs[job].part(task)):
            kind, _, message = file.read().decode(errors="replace").partition("\n")
            raise _FAILURES.get(kind, DataError)(message)


def _failure_file(job: Job, task: int) -> Location:
    return job.change.folder / f"failure-{task}"


def run_one(pair: tuple[int, int], payload: bytes) -> None:
    """What a Beam worker does for a (job, task) `pair`, perhaps more than once. `payload` is the pickled jobs."""
    job, task = pickle.loads(payload)[pair[0]], pair[1]
    try:
        run_task(job, task)
    except (DataError, UsageError) as error:
        # Beam would retry in vain, then bury the message in its own.
        kind = next(name for name, error_type in _FAILURES.items() if isinstance(error, error_type))
        _failure_file(job, task).write(f"{kind}\n{error}".encode(errors="replace"))
    if not job.change.is_open():  # a spare attempt that outlived the job: nobody else will remove its files
        tidy(job.out)
