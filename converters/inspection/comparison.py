"""Compares a dataset with the inputs that it was made from, value by value."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from converters.conversion.rewrite import Output, Rewriter
from converters.model.episode import Entry, Episode, stretches
from converters.readers.base import closing
from pipeline.base.errors import DataError, some
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Addition, Digest, conform_all, decoded


def differences(source: EpisodeSource, rewriter: Rewriter, addition: Addition) -> Iterator[str]:
    """Compares the episodes that one conversion added."""
    (episodes, conversion), episode = addition, addition.episodes.start
    rewriter.settled = dict(source.fields)
    source, units = source.select(range(episodes.stop)), rewriter.reader.units(1 << 62)
    with closing(rewriter.reader.entries(units, 0, len(units))) as entries:
        for entry in entries:
            for output in _outputs(rewriter, entry):
                try:
                    difference = _difference(source, episode, output, conversion["psnr"], rewriter.outside_id)
                except DataError as error:
                    where, problem = rewriter.explain(entry, error)
                    yield f"{where}: {problem} It could not be compared."
                    episode += not conversion["skipped"]
                    continue
                if difference:
                    yield f"{source.path}, episode {episode}, differs from {entry.where}: {difference}."
                episode += 1
    if episode < episodes.stop:
        which = f" from number {episodes.start:,} on" if episodes.start else ""
        yield f"{source.path} has {len(episodes):,} episodes{which}, but the inputs only {episode - episodes.start:,}."


def _outputs(rewriter: Rewriter, entry: Entry) -> list[Output]:
    """An input that cannot be loaded counts as one output that cannot."""
    try:
        return rewriter.outputs(entry)
    except DataError as error:
        return [Output(_raising(error), None)]


def _raising(error: DataError) -> Iterator[Episode]:
    yield from ()
    raise error


def losses(source: EpisodeSource, rewriter: Rewriter, conversion: Mapping[str, Any]) -> list[str]:
    """What the inputs hold and the dataset does not, and what may have been misread."""
    reader, videos = rewriter.reader, [name for name in conversion["psnr"] if source.fields[name].coder.holds_video]
    images = [name for name in conversion["psnr"] if name not in videos]
    asked_for = {
        f"it lacks {some(reader.dropped_names)}": reader.dropped_names,
        f"it holds {some(images)} as lossy JPEG": images,
        f"it holds {some(videos)} as lossy video": videos,
        "its images are resized": reader.options.resize,
        "its frames are resampled": reader.options.fps,
        "a transform rewrote it": rewriter.transform,
    }
    return [
        *(text for text, applies in asked_for.items() if applies),
        *reader.losses,
        *reader.notes,
        *reader.findings.lines(only_losses=True),
    ]


def _difference(
    source: EpisodeSource, episode: int, output: Output, lossy: Mapping[str, Any], outside_id: frozenset[str]
) -> str:
    """Says how an episode differs from its input; "" if it does not."""
    fields, digest = source.fields, Digest(source.fields)
    length = int(source.lengths[episode]) if episode < len(source) else -1
    at, seen, differing = 0, False, set()
    for piece in output.pieces:
        given = conform_all(piece.steps, fields, per_step=True)
        if not seen:
            given |= conform_all(piece.metadata, fields, per_step=False)
        for name, expected in given.items():
            digest.update(name, expected)
            if name not in lossy and at + len(piece) <= length:
                stored = _stored(source, episode, name, at, len(piece))
                if not all(map(_same, stored, decoded(expected, fields[name]))):
                    differing.add(name)
        at, seen = at + len(piece), True
    if at != length:
        return f"it has {length:,} steps in place of {at:,}" if length >= 0 else "the dataset ends before it"
    if differing:
        return f"in {some(map(repr, sorted(differing)))}"
    if output.id is not None:
        return "" if output.id == source.ids[episode] else "in its id"
    # A lossy field cannot be compared, but the id is a digest of what it was before encoding.
    return "" if digest.finish(at, outside_id) == source.ids[episode] else "in content"


def _stored(source: EpisodeSource, episode: int, name: str, start: int, steps: int) -> Iterator[Any]:
    if not source.fields[name].per_step:
        yield source.read(episode, 0, 0, name)[name]
        return
    for begin, end in stretches(steps, {name: source.fields[name]}):
        yield from source.read(episode, start + begin, start + end, name)[name]


def _same(stored: Any, expected: Any) -> bool:
    a, b = (np.asarray(value, object if isinstance(value, str | bytes) else None) for value in (stored, expected))
    return a.shape == b.shape and (a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())
