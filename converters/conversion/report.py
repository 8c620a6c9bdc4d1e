"""What a conversion did, or would do."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from converters.conversion.job import Job
from converters.conversion.terminal import field_table, size_text
from converters.model.options import flag
from converters.readers.records.reader import RecordReader
from pipeline.base.errors import some
from pipeline.store.format import manifest
from pipeline.store.format.fields import Field
from pipeline.store.read.store import Store
from pipeline.store.write import parts


@dataclass(frozen=True)
class Converted:
    """One dataset of a conversion. Until it is `finished`, `size` is an estimate and the counts are 0."""

    path: str
    split: str
    layout: str
    fields: dict[str, Field]
    input_files: int
    input_size: int
    size: int
    notes: list[str]
    finished: bool = False
    episodes: int = 0
    steps: int = 0
    skipped: int = 0  # bad episodes, listed in skipped.jsonl
    dropped: int = 0  # by `transform`
    psnr: dict[str, float] = field(default_factory=dict)
    side_files: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield f"{self.path}: {self.layout}, from {self.input_files:,} files of {size_text(self.input_size)}"
        yield from field_table(self.fields)
        if self.finished:
            yield f"  {self.episodes:,} episodes, {self.steps:,} steps, {size_text(self.size)}"
        else:
            yield f"  Estimated size: {size_text(self.size)}"
        yield from (f"  {name} is lossy: PSNR {value:.1f} dB" for name, value in self.psnr.items())
        if self.skipped:
            yield f"  Skipped {self.skipped:,} bad records; {self.path}/{parts.SKIPPED} says which and why."
        if self.dropped:
            yield f"  The transform dropped {self.dropped:,} episodes."
        yield from (f"  {note}" for note in self.notes)


def describe(job: Job, side_files: list[str], finished: bool) -> Converted:
    reader, tasks = job.reader, range(len(job.tasks))
    notes = [*reader.losses, *reader.notes]
    notes += [
        f"--drop {name} matches no field of the first episodes." for name in reader.options.unmatched(reader.names)
    ]
    if dropped := [name for name in reader.names if not reader.options.keeps(name)]:
        notes.append(f"Dropped as asked: {some(dropped, 50)}.")
    known = (job.out.path, job.split, reader.layout, job.fields, len(reader.files), sum(f.size for f in reader.files))
    if not finished:
        return Converted(*known, sum(map(job.estimate, tasks)), notes, side_files=side_files)
    store = Store(job.out)
    if reader.options.cut and len(store.table) <= (1 if isinstance(reader, RecordReader) else len(reader.files)):
        notes.append(f"{flag(reader.options.cut)} found no place to cut. Check its key and value.")
    size, made = (
        sum(shard.size for shard in store.manifest.shards) + _size(job, manifest.INDEX),
        store.manifest.conversion,
    )
    counts = (len(store.table), int(store.table["length"].sum()), made["skipped"], made["dropped"])
    return Converted(*known, size, notes, True, *counts, made["psnr"], side_files)


def _size(job: Job, name: str) -> int:
    stat = (job.out / name).stat()
    return stat.size if stat else 0
