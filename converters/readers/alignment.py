"""`--align`: gives one length to fields that are a step shorter or longer than the rest."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode, concatenated
from converters.model.findings import Finding
from converters.model.format import Facts, Item
from converters.model.options import Options
from converters.model.refusals import ALIGN, BadInput, per_episode_or_drop
from converters.readers import timeline
from pipeline.base.errors import some
from pipeline.store.toolkit import EncodedImages, video


def common_length(lengths: Mapping[str, int], how: str | None) -> tuple[int, list[Item]]:
    """The length that all are brought to, and what the episode tells of that. They must be within a step of it."""
    length = (max if how == "pad" else min)(lengths.values())
    if not (changed := {name: length - own for name, own in lengths.items() if own != length}):
        return length, []
    done = "filled up at the end, with zeros or the last image" if how == "pad" else "cut at the end"
    finding = Finding(f"--align {how}: {some(map(repr, changed), 20)} are {done}")
    return length, [finding, Facts(padded=changed)] if how == "pad" else [finding]


def fitted(values: Any, length: int) -> Any:
    """The values, cut or filled up to this many steps."""
    missing = length - len(values)
    if missing <= 0:
        return values[:length] if missing else values
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OUS":
        return np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)])
    if not len(values):
        raise BadInput("a field without any step cannot be filled up.")
    if isinstance(values, EncodedImages | video.EncodedVideo):
        return concatenated([values, *[values[-1:]] * missing])
    return [*values, *[_blank_like(values[-1])] * missing]


def _blank_like(value: Any) -> Any:
    if isinstance(value, bytes):
        return value  # it may be an image file
    return "" if isinstance(value, str) else np.zeros_like(value)


def aligned(episode: Episode, options: Options) -> list[Item]:
    """A whole episode with one length for all its steps, or else a refusal. Dropped fields have no say."""
    lengths = {name: len(values) for name, values in episode.steps.items() if options.keeps(name)}
    if len(set(map(len, episode.steps.values()))) < 2 or not lengths:
        return [episode]
    usual, slack = _usual_length({name: episode.steps[name] for name in lengths}), bool(options.align)
    if odd := [name for name, own in lengths.items() if abs(own - usual) > slack]:
        raise disagreement(lengths, odd, usual, options)
    length, told = common_length(lengths, options.align)
    fitting = {name: own for name, own in episode.steps.items() if name in lengths or abs(len(own) - length) <= slack}
    return [*told, replace(episode, steps={name: fitted(own, length) for name, own in fitting.items()})]


def _usual_length(steps: Mapping[str, Any]) -> int:
    lengths = sorted(map(len, steps.values()), reverse=True)
    if lengths[0] - lengths[-1] <= 1:  # all follow the steps, so none is a side array
        return statistics.mode(lengths)
    columns = {name: timeline.ArrayInfo((len(own),), len(getattr(own, "shape", ())) > 3) for name, own in steps.items()}
    return timeline.ranked_lengths(columns)[0]


def disagreement(lengths: Mapping[str, int], odd: list[str], usual: int, options: Options) -> BadInput:
    witness = next(name for name, length in lengths.items() if length == usual)
    may_align = not options.align and any(abs(lengths[name] - usual) == 1 for name in odd)
    problem = f"{odd[0]!r} has {lengths[odd[0]]:,} steps, but {witness!r} has {usual:,}."
    return BadInput(problem, fixes=[*ALIGN * may_align, *per_episode_or_drop(odd)])
