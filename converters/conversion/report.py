"""What a conversion did, or would do."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from converters.conversion import keyframes
from converters.conversion.job import Job
from converters.conversion.signature import Signature
from converters.conversion.terminal import counted, field_table, size_text
from converters.model.findings import Findings
from converters.model.options import flag
from converters.readers.base import Reader
from pipeline.base.errors import some
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import SKIPPED, Addition, Contents, Field, additions_of, read_commit


@dataclass(frozen=True)
class Converted:
    """What a conversion did for one dataset, or would do.

        (report,) = converters.convert("recordings", "data/videos")
        print(report.episodes, report.notes)

    Args:
        path: Where the dataset lies.
        split: Its split's name, if the input has splits.
        layout: The kind of input that was found.
        fields: A `Field` by name.
        input_files: The number of input files.
        input_size: Their size in bytes.
        size: The dataset's size in bytes. Until it is `finished`, an estimate.
        notes: What was left out or is doubtful.
        finished: False after a dry run, or while other tasks are still to be done. The counts are then 0.
        episodes: The number of episodes. After an append this, `steps` and `size` are the whole dataset's.
        steps: The number of steps.
        skipped: The number of bad episodes, which `skipped.jsonl` lists.
        dropped: The number that `transform` dropped.
        psnr: By field, the quality in dB of what a lossy codec made.
        side_files: Files among the inputs that were passed over.
        appended: The number of episodes that an append added.
    """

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
    skipped: int = 0
    dropped: int = 0
    psnr: dict[str, float] = field(default_factory=dict)
    side_files: list[str] = field(default_factory=list)
    appended: int = 0

    def lines(self) -> Iterator[str]:
        """The report as text.

            print("; ".join(report.lines()))

        These are the lines that `episodes convert` prints.
        """
        inputs = f"{self.input_files:,} files of " if self.input_files > 1 else ""  # one may be a whole directory
        yield f"{self.path}: {self.layout}, from {inputs}{size_text(self.input_size)}"
        yield from field_table(self.fields)
        if self.finished:
            yield f"  {counted(self.episodes, 'episode')}, {counted(self.steps, 'step')}, {size_text(self.size)}"
        else:
            yield f"  Estimated size: {size_text(self.size)}"
        if self.appended:
            yield f"  Appended {self.appended:,} of these episodes."
        yield from (f"  {name} is lossy: PSNR {value:.1f} dB" for name, value in self.psnr.items())
        if self.skipped:
            listing = f"{self.path}/{SKIPPED}"
            yield f"  Skipped {counted(self.skipped, 'bad record')}; {listing} says which and why."
        if self.dropped:
            yield f"  The transform dropped {counted(self.dropped, 'episode')}."
        yield from (f"  {note}" for note in self.notes)


def describe(job: Job, signature: Signature, side_files: list[str], finished: bool) -> Converted:
    reader = job.reader
    planned = Converted(
        path=job.out.path,
        split=job.split,
        layout=reader.layout,
        fields=job.fields,
        input_files=len(reader.files),
        input_size=sum(file.size for file in reader.files),
        size=sum(map(job.estimate, range(len(job.tasks)))),
        notes=_notes(reader) + ([] if finished else reader.findings.lines()),
        side_files=side_files,
    )
    return _as_finished(planned, job, signature) if finished else planned


def _notes(reader: Reader) -> list[str]:
    unmatched = reader.options.unmatched(reader.names)
    notes = [*reader.losses, *reader.notes]
    notes += [f"--drop {name} matches no field of the first episodes." for name in unmatched]
    if reader.dropped_names:
        notes.append(f"Dropped as asked: {some(reader.dropped_names, 50)}.")
    return notes


def _as_finished(planned: Converted, job: Job, signature: Signature) -> Converted:
    contents, lengths = Contents(job.out), EpisodeSource(job.out).lengths
    additions = contents.additions
    if not _own(additions, signature) and (commit := read_commit(job.out, job.change.generation)):
        additions = additions_of(commit)  # another writer has replaced it already
    added, conversion = own = _own(additions, signature) or additions[-1]
    reader, notes = job.reader, list(planned.notes)
    notes += Findings([conversion.get("findings", {})]).lines()
    notes += [
        line for name, tally in contents.video.items() for line in keyframes.lines(name, keyframes.describe(tally))
    ]
    episodes_if_uncut = 1 if reader.cuts_across_files else len(reader.files)
    if reader.options.cut and len(added) <= episodes_if_uncut:
        notes.insert(0, f"{flag(reader.options.cut)} found no place to cut. Check its key and value.")
    return replace(
        planned,
        size=contents.shard_bytes + contents.index_bytes(),
        notes=notes,
        finished=True,
        episodes=len(lengths),
        steps=int(lengths.sum()),
        skipped=conversion.get("skipped", 0),
        dropped=conversion.get("dropped", 0),
        psnr=conversion.get("psnr", {}),
        appended=0 if own is additions[0] else len(added),
    )


def _own(additions: list[Addition], signature: Signature) -> Addition | None:
    return next((added for added in reversed(additions) if added.conversion.get("signature") == signature), None)
