"""`verify`: checks every byte of a dataset and, on request, compares it with the inputs it was made from."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from converters.conversion.rewrite import Rewriter
from converters.conversion.terminal import progress_bar
from converters.discovery import datasets
from converters.discovery import search as inputs
from converters.inspection.info import datasets_in
from converters.model.episode import PIECE_BYTES, Episode, Transform
from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers.registry import reader_for
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, Paths, locate, locate_all
from pipeline.sources.source import EpisodeSource
from pipeline.store.format import manifest
from pipeline.store.format.fields import Field
from pipeline.store.write import values
from pipeline.store.write.encoder import Digest
from pipeline.store.write.shard import file_checksum
from pipeline.store.write.values import conform_all

_DESCRIPTIONS = re.compile(r"(/\.[^/]*|/features\.json|/dataset_info\.json|\.spec)$")
_VARIABLE_STEP = 1 << 18  # a guess at a step whose size varies, to size the reads


@dataclass
class Verdict:
    """`problems` is empty if all is well. `cautions` say what the dataset leaves out of its inputs on request."""

    episodes: int = 0
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    path: PathLike,
    against: Paths | None = None,
    *,
    transform: Transform | None = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Verdict:
    """Checks a dataset, or each split in a directory. `transform` is the function that the conversion had, if any."""
    root, verdict = locate(path, storage_options), Verdict()
    found = None if against is None else inputs.find(locate_all(against, storage_options), root)
    unmatched: dict[str, Members] | None = None
    side_files: list[str] = []
    for directory in datasets_in(root):
        try:
            described, source = manifest.read_dataset(directory), EpisodeSource(directory)
        except DataError as error:
            verdict.problems.append(str(error))
            continue
        verdict.episodes += len(source)
        with source, progress_bar("Verifying", sum(shard.size for shard in described.shards), progress) as advance:
            verdict.problems += _damage(directory, described, source, advance)
            if found is not None:
                options = _options(directory, described, transform)
                members, side_files = datasets.sort(found, options)
                unmatched = dict(members) if unmatched is None else unmatched
                split = (
                    next(iter(members)) if set(members) == {""} and directory == root else described.conversion["split"]
                )
                if split not in members:
                    verdict.problems.append(f"{directory}: the inputs hold no such split, only {list(members)}.")
                    continue
                unmatched.pop(split, None)
                _compare(source, members[split], options, transform, described, verdict)
    if unread := [file for file in side_files if not _DESCRIPTIONS.search(file)]:
        verdict.cautions.append(f"Side files were not converted: {some(unread, 10)}")
    for split, left in (unmatched or {}).items():
        verdict.problems.append(f"{root} does not hold the inputs' split {split!r} ({some(left.files, 2)}).")
    return verdict


def _damage(
    directory: Location, described: manifest.Manifest, source: EpisodeSource, advance: Callable[[int], None]
) -> Iterator[str]:
    for name in described.columns:
        try:
            source.column(name)
        except DataError as error:
            yield f"Field {name!r}: {error}"
    in_shards = [name for name in source.fields if name not in described.columns]
    first = 0
    for shard in described.shards:
        file, episodes = directory / shard.name, range(first, first + shard.episodes)
        first += shard.episodes
        if not file.exists():
            yield f"{file} is missing, and with it episode {some(episodes, 50)}."
            continue
        with file.open() as stream:
            if file_checksum(stream) != shard.checksum:
                yield f"{file} has changed since it was written."
        for episode in episodes:
            try:
                for start, stop in _stretches(int(source.lengths[episode]), source.fields):
                    source.read(episode, start, stop, in_shards)
            except DataError as error:
                yield str(error)
        advance(shard.size)


def _stretches(length: int, fields: Mapping[str, Field]) -> Iterator[tuple[int, int]]:
    step_bytes = sum(field.nbytes if field.is_fixed else _VARIABLE_STEP for field in fields.values() if field.per_step)
    at_once = max(1, PIECE_BYTES // max(step_bytes, 1))
    return ((start, min(start + at_once, length)) for start in range(0, max(length, 1), at_once))


def _options(directory: Location, described: manifest.Manifest, transform: Transform | None) -> Options:
    if not described.conversion:
        raise UsageError(f"{directory} was not made by a conversion, so there are no inputs to compare it with.")
    if described.conversion["transform"] and transform is None:
        raise UsageError(f"{directory} was made with a transform. Pass the same one: converters.verify(transform=...).")
    return Options(**described.conversion["options"])


def _compare(
    source: EpisodeSource,
    members: Members,
    options: Options,
    transform: Transform | None,
    described: manifest.Manifest,
    verdict: Verdict,
) -> None:
    reader = reader_for(members, options)
    rewriter, units, lossy = Rewriter(reader, transform), reader.units(1 << 62), described.conversion["psnr"]
    episode = 0
    for entry in reader.entries(units, 0, len(units)):
        try:
            difference = _difference(source, episode, rewriter.pieces(entry), lossy)
        except DataError as error:
            verdict.problems.append("{}: {} It could not be compared.".format(*rewriter.explain(entry, error)))
            episode += not described.conversion["skipped"]
            continue
        if difference:
            verdict.problems.append(f"{source.path}, episode {episode}, differs from {entry.where}: {difference}.")
        episode += difference is not None
    if episode < len(source):
        verdict.problems.append(f"{source.path} has {len(source):,} episodes, but the inputs only {episode:,}.")
    dropped = [name for name in reader.names if not reader.options.keeps(name)]
    losses = {
        f"it lacks {some(dropped)}": dropped,
        f"it holds {some(lossy)} as lossy JPEG": lossy,
        "its images are resized": options.resize,
        "its frames are resampled": options.fps,
        "a transform rewrote it": transform,
    }
    verdict.cautions += [
        f"{source.path}: {text}" for text in (*(t for t, applies in losses.items() if applies), *reader.losses)
    ]


def _difference(source: EpisodeSource, episode: int, pieces: Iterable[Episode], lossy: Mapping[str, Any]) -> str | None:
    """Says how an episode differs from its input; "" if it does not, None if the input is dropped."""
    fields, digest = source.fields, Digest(source.fields)
    length = int(source.lengths[episode]) if episode < len(source) else -1
    at, seen, differing = 0, False, set()
    for piece in pieces:
        given = conform_all(piece.steps, fields, per_step=True)
        given |= {} if seen else conform_all(piece.metadata, fields, per_step=False)
        for name, expected in given.items():
            digest.update(name, expected)
            if name not in lossy and at + len(piece) <= length:
                stored = _stored(source, episode, name, at, len(piece))
                if not all(map(_same, stored, values.decoded(expected, fields[name]))):
                    differing.add(name)
        at, seen = at + len(piece), True
    if not seen:
        return None
    if at != length:
        return f"it has {length:,} steps in place of {at:,}" if length >= 0 else "the dataset ends before it"
    if differing:
        return f"in {some(map(repr, sorted(differing)))}"
    # A lossy field cannot be compared, but the id is a digest of what it was before encoding.
    return "" if digest.finish(at) == source.ids[episode] else "in content"


def _stored(source: EpisodeSource, episode: int, name: str, start: int, steps: int) -> Iterator[Any]:
    if not source.fields[name].per_step:
        yield source.read(episode, 0, 0, name)[name]
        return
    for begin, end in _stretches(steps, {name: source.fields[name]}):
        yield from source.read(episode, start + begin, start + end, name)[name]


def _same(stored: Any, expected: Any) -> bool:
    a, b = (np.asarray(value, object if isinstance(value, str | bytes) else None) for value in (stored, expected))
    return a.shape == b.shape and (a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())
