"""Runs the same tasks on Apache Beam. The workers need this package, and access to the inputs and the output."""

import json
import pickle
from collections.abc import Sequence
from typing import Any

from converters.conversion import workers
from converters.conversion.appending import RepeatError
from converters.conversion.job import Job
from converters.conversion.task import run_task
from converters.model.options import PATTERNS
from converters.model.refusals import BadInput, Fix, Pattern, Question, Refusal
from pipeline.base.errors import DataError, UsageError, import_extra
from pipeline.files.location import Location
from pipeline.store.toolkit import tidy

_FAILURES = {kind.__name__: kind for kind in (Question, BadInput, RepeatError, UsageError, DataError)}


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
            raise _error(**file.read_json())


def _error(
    kind: str, text: str, where: str = "", fixes: Sequence[Any] = (), remedy: str = "", file: str = ""
) -> Exception:
    if not issubclass(error_type := _FAILURES[kind], Refusal):
        return error_type(text)
    # Their names were escaped when they were made.
    restored = (Fix(purpose, is_open, **_with_patterns(options)) for purpose, is_open, options in fixes)
    return error_type(text, where, restored, remedy, file)


def _with_patterns(options: dict[str, Any]) -> dict[str, Any]:
    return {keyword: list(map(Pattern, value)) if keyword in PATTERNS else value for keyword, value in options.items()}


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
        told: dict[str, Any] = {"kind": kind, "text": str(error)}
        if isinstance(error, Refusal):
            fixes = [(fix.purpose, fix.has_placeholder, fix.options) for fix in error.fixes]
            told |= {
                "text": error.problem,
                "where": error.where,
                "fixes": fixes,
                "remedy": error.remedy,
                "file": error.file,
            }
        _failure_file(job, task).write(json.dumps(told).encode())
    if not job.change.is_open():  # a spare attempt that outlived the job: nobody else will remove its files
        tidy(job.out)
