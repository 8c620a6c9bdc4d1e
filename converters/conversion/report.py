"""What a conversion did, or would do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from converters.conversion import keyframes, linked
from converters.conversion.job import Job
from converters.conversion.signature import Signature
from converters.conversion.terminal import counted, field_table, size_text
from converters.discovery.datasets import Sorted
from converters.model.findings import Tally
from converters.model.inputs import Input
from converters.model.options import flag, matches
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
        notes: What was left out, or is worth knowing.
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


def describe(jobs: Sequence[Job], signature: Signature, inputs: Sorted, finished: bool) -> list[Converted]:
    reports = [_planned(job, inputs, finished) for job in jobs]
    if not finished:
        return reports
    sources = {job.split: EpisodeSource(job.out) for job in jobs}
    return [_as_finished(report, job, signature, sources) for report, job in zip(reports, jobs, strict=True)]


def _planned(job: Job, inputs: Sorted, finished: bool) -> Converted:
    recipe, description = job.recipe, job.recipe.description
    notes = Tally().add(*description.findings, *([] if finished else job.sampled)).lines()
    unconverted = [file for file in inputs.unconverted if not matches(file.location.name, recipe.options.drop)]
    if sidecars := [file for file in unconverted if file in inputs.unused_sidecars]:
        notes.append(f"Not converted, though they may hold recorded data: {some(sidecars)}. --sidecars adds them.")
    if unconverted := [file for file in unconverted if file not in inputs.unused_sidecars]:
        notes.append(
            f"Not converted, though they may hold recorded data: {some(unconverted)}. A --reader can add them."
        )
    lost = [name for finding in (*description.findings, *job.sampled) for name in finding.lost]
    for name in recipe.options.unmatched(
        [*description.names, *lost, *(own.location.name for own in inputs.side_files)]
    ):
        notes.append(f"--drop {name} matches no field of the first episodes.")
    if description.dropped:
        notes.append(f"Dropped as asked: {some(description.dropped, 50)}.")
    for name in sorted(recipe.like_labels):
        notes.append(f"{name!r} has few values, like ids, so it stays exact unless --resize or --codec names it.")
    old = job.change.base.attributes if job.change.base else {}
    for key, value in description.attributes.items():
        if old.get(key, value) != value:
            notes.append(f"The attribute {key!r} stays {old[key]!r}, though the inputs have {value!r}.")
    sizes = [size for own in description.inputs for size in ([own.size] if recipe.format.owns else _file_sizes(own))]
    return Converted(
        path=job.out.path,
        split=job.split,
        layout=description.layout,
        fields=dict(recipe.fields),
        input_files=len(sizes),
        input_size=sum(sizes),
        size=sum(map(job.estimate, range(len(job.tasks)))),
        notes=notes,
        side_files=list(map(str, inputs.side_files)),
    )


def _shared(split: str, sources: Mapping[str, EpisodeSource]) -> Iterator[str]:
    for other, source in sources.items():
        if other != split and len(shared := np.isin(sources[split].parents, source.parents).nonzero()[0]):
            yield f"The split {other!r} has {len(shared):,} of these episodes too: {some(shared.tolist())}."


def _as_finished(planned: Converted, job: Job, signature: Signature, sources: Mapping[str, EpisodeSource]) -> Converted:
    contents, lengths = Contents(job.out), sources[job.split].lengths
    additions = contents.additions
    if not _own(additions, signature) and (commit := read_commit(job.out, job.change.generation)):
        additions = additions_of(commit)  # another writer has replaced it already
    added, conversion = own = _own(additions, signature) or additions[-1]
    notes = [*_shared(job.split, sources), *planned.notes, *Tally([conversion.get("findings", {})]).lines()]
    notes += [
        line for name, tally in contents.video.items() for line in keyframes.lines(name, keyframes.describe(tally))
    ]
    links = linked.describe(contents, sources[job.split])
    notes += linked.lines(links) + (linked.copied(links, sources[job.split]) if job.recipe.options.link else [])
    fields = sources[job.split].fields
    notes += [
        f"The frames of {name!r} differ in size, and keep it. Batch them with size_buckets, or with Resize and its fit."
        for name in sorted(job.recipe.may_vary)
        if name in fields and not fields[name].is_fixed
    ]
    if (cut := job.recipe.options.cut) and len(added) <= 1:
        notes.insert(0, f"{flag(cut)} found no place to cut. Check its key and value.")
    return replace(
        planned,
        fields={
            name: fields[name] if name in job.recipe.may_vary and name in fields else own
            for name, own in planned.fields.items()
        },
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


def _file_sizes(given: Input) -> list[int]:
    """A file's companions count if they are of its kind, and so no mere description."""
    suffix = "" if given.is_folder else given.location.name.rpartition(".")[2]
    sizes = [stat.size for path, stat in given.companions.items() if path.endswith(suffix)]
    return sizes if given.is_folder and sizes else [given.size, *sizes]
