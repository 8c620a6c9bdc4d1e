"""Compares a dataset with the inputs that it was made from, value by value."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from converters.conversion.rewrite import Rewriter
from converters.inspection.damage import stretches
from converters.model.episode import Episode
from pipeline.base.errors import DataError, some
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Digest, conform_all, decoded


def differences(source: EpisodeSource, rewriter: Rewriter, conversion: Mapping[str, Any]) -> Iterator[str]:
    """`conversion` is what the manifest says of how the dataset was made."""
    units, episode = rewriter.reader.units(1 << 62), 0
    for entry in rewriter.reader.entries(units, 0, len(units)):
        try:
            difference = _difference(source, episode, rewriter.pieces(entry), conversion["psnr"])
        except DataError as error:
            where, problem = rewriter.explain(entry, error)
            yield f"{where}: {problem} It could not be compared."
            episode += not conversion["skipped"]
            continue
        if difference:
            yield f"{source.path}, episode {episode}, differs from {entry.where}: {difference}."
        episode += difference is not None
    if episode < len(source):
        yield f"{source.path} has {len(source):,} episodes, but the inputs only {episode:,}."


def losses(rewriter: Rewriter, conversion: Mapping[str, Any]) -> list[str]:
    """What the inputs hold and the dataset does not."""
    reader, lossy = rewriter.reader, conversion["psnr"]
    asked_for = {
        f"it lacks {some(reader.dropped_names)}": reader.dropped_names,
        f"it holds {some(lossy)} as lossy JPEG": lossy,
        "its images are resized": reader.options.resize,
        "its frames are resampled": reader.options.fps,
        "a transform rewrote it": rewriter.transform,
    }
    return [*(text for text, applies in asked_for.items() if applies), *reader.losses]


def _difference(source: EpisodeSource, episode: int, pieces: Iterable[Episode], lossy: Mapping[str, Any]) -> str | None:
    """Says how an episode differs from its input; "" if it does not, None if the input is dropped."""
    fields, digest = source.fields, Digest(source.fields)
    length = int(source.lengths[episode]) if episode < len(source) else -1
    at, seen, differing = 0, False, set()
    for piece in pieces:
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
    for begin, end in stretches(steps, {name: source.fields[name]}):
        yield from source.read(episode, start + begin, start + end, name)[name]


def _same(stored: Any, expected: Any) -> bool:
    a, b = (np.asarray(value, object if isinstance(value, str | bytes) else None) for value in (stored, expected))
    return a.shape == b.shape and (a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())
