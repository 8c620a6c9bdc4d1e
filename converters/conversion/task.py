"""One task: reads some units of the input and writes them as one part of the dataset."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from converters.conversion.job import Job
from converters.conversion.settle import asked_codecs
from converters.model.episode import Episode
from pipeline.base.errors import DataError, UsageError
from pipeline.store.write.writer import EpisodeWriter


def run_task(job: Job, number: int, advance: Callable[[int], None] = lambda size: None) -> None:
    """`advance` hears of the input's bytes as they are done. What was left out goes into the part's attributes."""
    reader, options, units = job.reader, job.reader.options, job.tasks[number]
    skipped: list[dict[str, str]] = []
    dropped = told = reader.consumed = 0
    size = job.input_bytes(number)
    with EpisodeWriter(
        job.out,
        fields=job.fields,
        codecs=asked_codecs(job.rewriter, job.fields),
        compress_together=job.compress_together,
        part=(number, len(job.tasks)),
        shard_size=options.shard_size * 9 // 8,  # room for framing, so that a full task is one shard
        jpeg_quality=options.jpeg_quality,
    ) as writer:
        for entry in reader.entries(job.units, units.start, units.stop):
            try:
                dropped += not _write(writer, job.rewriter.pieces(entry))
            except DataError as error:
                if not options.skips_errors:
                    raise job.rewriter.refusal(entry, error) from error
                skipped.append(dict(zip(("where", "why"), job.rewriter.explain(entry, error), strict=True)))
            done = min(reader.consumed, size)
            if done - told >= 1 << 20:
                advance(done - told)
                told = done
        _check_unchanged(job, number)
        lossy = {name: [error, writer.lossy.values[name]] for name, error in writer.lossy.squared_error.items()}
        writer.attributes = {"skipped": skipped, "dropped": dropped, "lossy": lossy}
    advance(size - told)


def _write(writer: EpisodeWriter, pieces: Iterator[Episode]) -> bool:
    ahead = list(itertools.islice(pieces, 2))
    if len(ahead) == 1:
        writer.write(ahead[0].steps, ahead[0].metadata)
    elif ahead:

        def steps() -> Iterator[dict[str, Any]]:
            while ahead:
                yield ahead.pop(0).steps
            yield from (piece.steps for piece in pieces)

        writer.write_pieces(steps(), ahead[0].metadata)
        return True
    return bool(ahead)


def _check_unchanged(job: Job, number: int) -> None:
    for file in {job.reader.files[job.units[unit].file] for unit in job.tasks[number]}:
        stat = file.location.stat()
        if stat is None or stat.size != file.size or (stat.stamp != file.stamp and "://" not in str(file)):
            raise UsageError(f"{file} changed while it was being converted. Wait until it is complete, and run again.")
