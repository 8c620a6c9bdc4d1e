"""Compares a dataset with the inputs that it was made from, value by value."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from converters.conversion import ids, reading
from converters.conversion.stages import Output, Recipe, Tell
from converters.model.episode import stretches
from converters.model.refusals import BadInput
from pipeline.base.errors import some
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Addition, Lossy, conform_all, decoded

_PSNR_TOLERANCE = 0.05  # dB


def differences(source: EpisodeSource, recipe: Recipe, addition: Addition, tell: Tell) -> Iterator[str]:
    """Compares the episodes that one conversion added."""
    (episodes, conversion), episode = addition, addition.episodes.start
    source, errors = source.select(range(episodes.stop)), Lossy()

    def compare(output: Output) -> str:
        return _difference(source, episode, output, conversion, errors)

    yield from (f"{problem.where}: {problem.problem}" for problem in recipe.description.problems)
    with reading.entries(recipe, recipe.all_units(), tell) as entries:
        for entry in entries:
            for result in reading.results(recipe, entry, compare, tell):
                if isinstance(result, BadInput):
                    yield f"{result.where}: {result.problem} It could not be compared."
                    episode += not conversion["skipped"]
                    continue
                if result:
                    yield f"{source.path}, episode {episode}, differs from {entry.where}: {result}."
                episode += 1
    if episode < episodes.stop:
        which = f" from number {episodes.start:,} on" if episodes.start else ""
        yield f"{source.path} has {len(episodes):,} episodes{which}, but the inputs only {episode - episodes.start:,}."
    for name, psnr in errors.psnr().items():
        if psnr < (recorded := conversion["psnr"][name]) - _PSNR_TOLERANCE and math.isfinite(psnr):
            yield f"{source.path}: {name!r} has a PSNR of {psnr:.1f} dB against these inputs, not {recorded:.1f} dB."


def chosen_losses(source: EpisodeSource, recipe: Recipe, conversion: Mapping[str, Any]) -> list[str]:
    """What the inputs hold and the dataset does not, because the conversion's options said so."""
    videos = [name for name in conversion["psnr"] if source.fields[name].coder.holds_video]
    images = [name for name in conversion["psnr"] if name not in videos]
    asked_for = {
        f"it lacks {some(recipe.description.dropped)}": recipe.description.dropped,
        f"it holds {some(images)} as lossy JPEG": images,
        f"it holds {some(videos)} as lossy video": videos,
        "its images are resized": recipe.options.resize,
        "its frames are resampled": recipe.options.fps and recipe.format.holds_only_frames,
        "a transform rewrote it": recipe.transform,
    }
    return [text for text, applies in asked_for.items() if applies]


def _difference(
    source: EpisodeSource, episode: int, output: Output, conversion: Mapping[str, Any], errors: Lossy
) -> str:
    """Says how an episode differs from its input; "" if it does not. Lossy fields only add to the `errors`."""
    fields = source.fields
    length = int(source.lengths[episode]) if episode < len(source) else -1
    at, seen, differing = 0, False, set()
    for piece in output.pieces:
        given = conform_all(piece.steps, fields, per_step=True)
        if not seen:
            given |= conform_all(piece.metadata, fields, per_step=False)
        for name, expected in given.items() if at + len(piece) <= length else ():
            pairs = zip(_stored(source, episode, name, at, len(piece)), decoded(expected, fields[name]), strict=True)
            for stored, value in pairs:
                if name in conversion["psnr"] and stored.shape == value.shape:
                    errors.count(name, value, stored)
                elif not _same(stored, value):
                    differing.add(name)
                    break
        at, seen = at + len(piece), True
    if at != length:
        return f"it has {length:,} steps in place of {at:,}" if length >= 0 else "the dataset ends before it"
    if differing:
        return f"in {some(map(repr, sorted(differing)))}"
    # The id shows even the least change in the input of a lossy field.
    is_telling = conversion["psnr"] and conversion.get("ids") == ids.RULES
    return "in content" if is_telling and output.facts.id != source.ids[episode] else ""


def _stored(source: EpisodeSource, episode: int, name: str, start: int, steps: int) -> Iterator[Any]:
    if not source.fields[name].per_step:
        yield source.read(episode, 0, 0, name)[name]
        return
    for begin, end in stretches(steps, {name: source.fields[name]}):
        yield from source.read(episode, start + begin, start + end, name)[name]


def _same(stored: Any, expected: Any) -> bool:
    a, b = (np.asarray(value, object if isinstance(value, str | bytes) else None) for value in (stored, expected))
    return a.shape == b.shape and (a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())
