"""One task: reads some units of the input and writes them as one part of the dataset."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from converters.conversion import reading
from converters.conversion.appending import Repeats
from converters.conversion.job import Job
from converters.conversion.schema import asked_codecs
from converters.conversion.stages import Output
from converters.model.findings import Tally
from converters.model.refusals import BadInput
from pipeline.store.toolkit import CODECS, PartWriter, video


def run_task(job: Job, number: int, advance: Callable[[int], None] = lambda size: None) -> None:
    """`advance` hears of the input's bytes as they are done."""
    try:
        with _writer(job, number) as writer:
            _fill(writer, job, number, advance)
    except Exception:
        if not job.change.has_finished(job.part(number)):  # else another attempt did, and this one is spare
            raise


def _writer(job: Job, number: int) -> PartWriter:
    recipe, options, asked = job.recipe, job.recipe.options, asked_codecs(job.recipe)
    # Frames that keep their bytes keep their settings too, for later appends.
    is_recoded = any(CODECS[codec].is_lossy for codec in asked.values())
    kept = {} if job.change.base or is_recoded else recipe.description.encoding or {}
    return PartWriter(
        job.change,
        job.link_root,
        recipe.may_vary,
        attributes=job.attributes,
        fields=recipe.fields,
        codecs=asked,
        compress_together=job.compress_together,
        part=job.part(number),
        shard_size=options.shard_size * 9 // 8,  # room for framing, so that a full task is one shard
        jpeg_quality=kept.get("jpeg_quality", options.jpeg_quality),
        keyframes=kept.get("keyframes", options.keyframes),
        video_quality=kept.get("quality", options.video_quality),
    )


def _fill(writer: PartWriter, job: Job, number: int, advance: Callable[[int], None]) -> None:
    recipe, tally, repeats = job.recipe, Tally(), Repeats(job.out, job.recipe.format.has_duplicates)
    left, untold = job.input_bytes(number), 0

    def skip(problem: BadInput) -> None:
        reading.raise_unless_skipped(recipe, problem)
        writer.count_skipped(problem.where, str(BadInput(problem.problem, "", problem.fixes, problem.remedy)))

    for problem in recipe.description.problems if number == 0 else ():
        skip(problem)
    with reading.entries(recipe, job.tasks[number], tally.add) as entries:
        for entry in entries:
            is_dropped = True
            for result in reading.results(recipe, entry, functools.partial(_write, writer), tally.add):
                is_dropped = False
                if isinstance(result, BadInput):
                    skip(result)
                else:
                    repeats.count(entry.file, result)
            if is_dropped:
                writer.count_dropped()
            if (untold := min(untold + entry.size, left)) >= 1 << 20:
                advance(untold)
                left, untold = left - untold, 0
    repeats.end_file()
    writer.findings = tally.to_json()
    advance(left)


def _write(writer: PartWriter, output: Output) -> int | None:
    ahead = list(itertools.islice(output.pieces, 2))

    def steps() -> Iterator[dict[str, Any]]:
        while ahead:
            yield ahead.pop(0).steps  # popped, so that a piece is freed once it is written
        yield from (piece.steps for piece in output.pieces)

    # A piece of packets may be decoded into far more than memory holds.
    spills = len(ahead) > 1 or any(isinstance(value, video.EncodedVideo) for value in ahead[0].steps.values())
    return writer.add(steps(), ahead[0].metadata, ahead[0].fps, output.identify, spills)
