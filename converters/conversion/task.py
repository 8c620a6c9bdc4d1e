"""One task: reads some units of the input and writes them as one part of the dataset."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from converters.conversion.appending import Repeats
from converters.conversion.job import Job
from converters.conversion.rewrite import Output
from converters.conversion.settle import asked_codecs
from converters.model.episode import Entry
from converters.model.findings import Findings
from converters.readers.base import closing
from pipeline.base.errors import DataError, UsageError
from pipeline.store.toolkit import CODECS, PartWriter, video


def run_task(job: Job, number: int, advance: Callable[[int], None] = lambda size: None) -> None:
    """`advance` hears of the input's bytes as they are done."""
    try:
        _write_part(job, number, advance)
    except Exception:
        if not job.change.has_finished(job.part(number)):  # else another attempt did, and this one is spare
            raise


def _write_part(job: Job, number: int, advance: Callable[[int], None]) -> None:
    reader, options, units = job.reader, job.reader.options, job.tasks[number]
    told = reader.consumed = 0
    reader.findings = Findings()
    size, repeats = job.input_bytes(number), Repeats(job.out)
    asked = asked_codecs(job.rewriter, job.fields)
    # Frames that keep their bytes keep their settings too, for later appends.
    kept = {} if job.change.base or any(CODECS[codec].is_lossy for codec in asked.values()) else reader.encoding
    with PartWriter(
        job.change,
        attributes=job.attributes,
        fields=job.fields,
        codecs=asked,
        compress_together=job.compress_together,
        part=job.part(number),
        shard_size=options.shard_size * 9 // 8,  # room for framing, so that a full task is one shard
        jpeg_quality=kept.get("jpeg_quality", options.jpeg_quality),
        keyframes=kept.get("keyframes", options.keyframes),
        video_quality=kept.get("quality", options.video_quality),
    ) as writer:
        writer.leave_out_of_ids(job.rewriter.outside_id)
        with closing(reader.entries(job.units, units.start, units.stop)) as entries:
            for entry in entries:
                _write_entry(job, writer, entry, repeats)
                done = min(reader.consumed, size)
                if done - told >= 1 << 20:
                    advance(done - told)
                    told = done
        repeats.end_file()
        writer.findings = reader.findings.to_json()
        _check_unchanged(job, number)
    advance(size - told)


def _skip(job: Job, writer: PartWriter, entry: Entry, error: DataError) -> None:
    if not job.reader.options.skips_errors:
        raise job.rewriter.refusal(entry, error) from error
    writer.count_skipped(*job.rewriter.explain(entry, error))


def _write_entry(job: Job, writer: PartWriter, entry: Entry, repeats: Repeats) -> None:
    try:
        outputs = job.rewriter.outputs(entry)
    except DataError as error:
        _skip(job, writer, entry, error)
        return
    if not outputs:
        writer.count_dropped()
    for number, output in enumerate(outputs):
        place = entry._replace(where=f"{entry.where}, result {number}") if len(outputs) > 1 else entry
        try:
            _write(writer, output)
        except DataError as error:
            _skip(job, writer, place, error)
        else:
            repeats.count(entry.file, writer.last_was_repeat())


def _write(writer: PartWriter, output: Output) -> None:
    pieces = output.pieces
    ahead = list(itertools.islice(pieces, 2))

    def steps() -> Iterator[dict[str, Any]]:
        while ahead:
            yield ahead.pop(0).steps  # popped, so that a piece is freed once it is written
        yield from (piece.steps for piece in pieces)

    metadata, fps = ahead[0].metadata, ahead[0].fps
    # A piece of packets may be decoded into far more than memory holds.
    if len(ahead) == 1 and not any(isinstance(value, video.EncodedVideo) for value in ahead[0].steps.values()):
        writer.write(ahead[0].steps, metadata, id=output.id, fps=fps)
    else:
        writer.write_pieces(steps(), metadata, id=output.id, fps=fps)


def _check_unchanged(job: Job, number: int) -> None:
    for file in {job.reader.files[job.units[unit].file] for unit in job.tasks[number]}:
        if job.reader.has_changed(file):
            raise UsageError(f"{file} changed while it was being converted. Wait until it is complete, and run again.")
