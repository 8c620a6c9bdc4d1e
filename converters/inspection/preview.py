"""`episodes preview`: an episode or a batch as a GIF or a contact sheet."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from converters.inspection import drawing
from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.sampling.order import MODES, Order
from pipeline.sampling.window import Window
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Field

_SHEET_FRAMES, _GIF_FRAMES, _FRAMES_IN_A_LINE = 32, 300, 8


class Shown(NamedTuple):
    episode: int
    steps: Array


def episode_clip(source: EpisodeSource, episode: int, out: Location) -> list[Shown]:
    """Evenly spaced steps, so that a long episode makes a picture of bounded size."""
    source.read(episode, 0, 0, [])  # refuses an episode that does not exist
    length = int(source.lengths[episode])
    if not length:
        raise UsageError(f"Episode {episode} is empty. Pick another with --episode.")
    count = min(length, _GIF_FRAMES if drawing.file_format(out) == "gif" else _SHEET_FRAMES)
    return [Shown(episode % len(source), np.linspace(0, length - 1, count).round().astype(np.int64))]


def first_clips(source: EpisodeSource, rows: int) -> list[Shown]:
    """As many evenly spaced steps of each of the first episodes that have any."""
    episodes = source.lengths.nonzero()[0][:rows]
    if not len(episodes):
        raise UsageError(f"{source.path} gives no step to draw. Check its filter or split.")
    count = min(int(source.lengths[episodes].max()), _FRAMES_IN_A_LINE)
    spaced = np.linspace(0, source.lengths[episodes] - 1, count, axis=1).round().astype(np.int64)
    return [Shown(*own) for own in zip(episodes.tolist(), spaced, strict=True)]


def batch_clips(
    source: EpisodeSource, step: int, seed: int, window: Window, batch_size: int, sampling: str
) -> list[Shown]:
    """The windows that a Loader with these settings gives at this training step."""
    arguments.choice("sampling mode", sampling, MODES)
    order = Order(source.lengths, window, sampling, True, seed, "")
    if not order.epoch_size:
        raise UsageError(f"No episode has the {window.span} steps that the window needs. Pass a shorter --window.")
    size = arguments.batch_size("--batch-size", batch_size)
    episodes, starts = order.locate(arguments.integer("--step", step, 0) * size + np.arange(size))
    return [Shown(int(episode), start + window.steps()) for episode, start in zip(episodes, starts, strict=True)]


def write(source: EpisodeSource, clips: Sequence[Shown], fields: Sequence[str], out: Location, fps: float) -> None:
    """Several fields appear side by side. By default these are all the images."""
    drawing.file_format(out)
    names = _shown(source.fields, fields)
    drawing.save(
        [[tile(source, clip.episode, step, names) for step in clip.steps.tolist()] for clip in clips], out, fps
    )


def _shown(known: dict[str, Field], asked: Sequence[str]) -> Sequence[str]:
    pictures = [name for name, field in known.items() if field.per_step and _is_picture(field)]
    names = arguments.names(asked, known) or pictures
    if not names or not set(names) <= set(pictures):
        raise UsageError(f"There is no per-step image to show in {list(names or known)}.")
    return names


def _is_picture(field: Field) -> bool:
    return field.is_image or (field.is_numeric and field.dtype.kind != "c" and drawing.could_be_picture(field.shape))


def tile(source: EpisodeSource, episode: int, step: int, names: Sequence[str]) -> Image.Image:
    values, pictures = source.read(episode, step, step + 1, names), []
    for name in names:
        frame = values[name][0]
        is_first = frame.ndim == 3 and not source.fields[name].is_image and frame.shape[0] < frame.shape[2]
        pictures.append(drawing.picture(frame, is_first))
    return drawing.tile(pictures, f"episode {source.table.stored(episode)[1]}, step {step}")
