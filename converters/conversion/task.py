"""One task: reads some units of the input and writes them as one part of the dataset."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from converters.conversion.job import Job
from converters.conversion.settle import asked_codecs
from converters.model.episode import Episode
from pipeline.base.errors import DataError, UsageError
from pipeline.store.toolkit import PartWriter


def run_task(job: Job, number: int, advance: Callable[[int], None] = lambda size: None) -> None:
    """`advance` hears of the input's bytes as they are done."""
    reader, options, units = job.reader, job.reader.options, job.tasks[number]
    told = reader.consumed = 0
    size = job.input_bytes(number)
    with PartWriter(
        job.out,
        fields=job.fields,
        codecs=asked_codecs(job.rewriter, job.fields),
        compress_together=job.compress_together,
        part=job.part(number),
        shard_size=options.shard_size * 9 // 8,  # room for framing, so that a full task is one shard
        jpeg_quality=options.jpeg_quality,
    ) as writer:
        for entry in reader.entries(job.units, units.start, units.stop):
            try:
                _write(writer, job.rewriter.pieces(entry))
            except DataError as error:
                if not options.skips_errors:
                    raise job.rewriter.refusal(entry, error) from error
                writer.count_skipped(*job.rewriter.explain(entry, error))
            done = min(reader.consumed, size)
            if done - told >= 1 << 20:
                advance(done - told)
                told = done
        _check_unchanged(job, number)
    advance(size - told)


def _write(writer: PartWriter, pieces: Iterator[Episode]) -> None:
    ahead = list(itertools.islice(pieces, 2))

    def steps() -> Iterator[dict[str, Any]]:
        while ahead:
            yield ahead.pop(0).steps  # popped, so that a piece is freed once it is written
        yield from (piece.steps for piece in pieces)

    if not ahead:
        writer.count_dropped()
    elif len(ahead) == 1:
        writer.write(ahead[0].steps, ahead[0].metadata)
    else:
        writer.write_pieces(steps(), ahead[0].metadata)


def _check_unchanged(job: Job, number: int) -> None:
    for file in {job.reader.files[job.units[unit].file] for unit in job.tasks[number]}:
        stat = file.location.stat()
        if stat is None or stat.size != file.size or (stat.stamp != file.stamp and "://" not in str(file)):
            raise UsageError(f"{file} changed while it was being converted. Wait until it is complete, and run again.")
