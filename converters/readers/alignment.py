"""`--align`: gives one length to fields that are a step shorter or longer than the rest."""

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from converters.model.episode import Episode, concatenated
from converters.model.findings import Findings
from converters.readers import timeline, wording
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import EncodedImages, video


def common_length(lengths: Mapping[str, int], how: str | None, findings: Findings, file: object) -> int:
    """The length that all are brought to. They must be within a step of the usual one."""
    length = (max if how == "pad" else min)(lengths.values())
    if changed := [repr(name) for name, own in lengths.items() if own != length]:
        done = "filled up at the end, with zeros or the last image" if how == "pad" else "cut at the end"
        findings.add(f"--align {how}: {some(changed, 20)} are {done}", file, is_loss=True)
    return length


def fitted(values: Any, length: int) -> Any:
    """The values, cut or filled up to this many steps."""
    missing = length - len(values)
    if missing <= 0:
        return values[:length] if missing else values
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OUS":
        return np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)])
    if not len(values):
        raise DataError("a field without any step cannot be filled up. Pass --align trim.")
    if isinstance(values, EncodedImages | video.EncodedVideo):
        return concatenated([values, *[values[-1:]] * missing])
    return [*values, *[_blank_like(values[-1])] * missing]


def _blank_like(value: Any) -> Any:
    if isinstance(value, bytes):
        return value  # it may be an image file
    return "" if isinstance(value, str) else np.zeros_like(value)


def aligned(episode: Episode, how: str | None, findings: Findings, file: object) -> Episode:
    """The episode with one length for all its steps, or else a refusal."""
    lengths = {name: len(values) for name, values in episode.steps.items()}
    if len(set(lengths.values())) < 2:
        return episode
    usual = usual_length(episode)
    if not how or any(abs(own - usual) > 1 for own in lengths.values()):
        raise disagreement(lengths, usual, may_align=not how)
    length = common_length(lengths, how, findings, file)
    steps = {name: fitted(values, length) for name, values in episode.steps.items()}
    return Episode(steps, episode.metadata, fps=episode.fps)


def usual_length(episode: Episode) -> int:
    lengths = sorted(map(len, episode.steps.values()), reverse=True)
    if lengths[0] - lengths[-1] <= 1:  # all follow the steps, so none is a side array
        return statistics.mode(lengths)
    columns = {
        name: timeline.Column((len(values),), len(getattr(values, "shape", ())) > 3)
        for name, values in episode.steps.items()
    }
    return timeline.ranked_lengths(columns)[0]


def disagreement(lengths: Mapping[str, int], usual: int, may_align: bool) -> DataError:
    odd = max(lengths, key=lambda name: abs(lengths[name] - usual))
    witness = next(name for name, length in lengths.items() if length == usual)
    advice = wording.advice_for_odd(odd, may_align and abs(lengths[odd] - usual) == 1)
    return DataError(f"{odd!r} has {lengths[odd]:,} steps, but {witness!r} has {usual:,}. {advice}")
