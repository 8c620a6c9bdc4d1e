"""`episodes preview`: an episode or a batch as a GIF or a contact sheet."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.sampling.order import MODES, Order
from pipeline.sampling.window import Window
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Field

_TILE_HEIGHT = 128
_SHEET_WIDTH = 1400
_LABEL = 14
_GAP = 2
_SHEET_FRAMES, _GIF_FRAMES = 32, 300


class Clip(NamedTuple):
    episode: int
    steps: Array


def episode_clip(source: EpisodeSource, episode: int, out: Location) -> list[Clip]:
    """Evenly spaced steps, so that a long episode makes a picture of bounded size."""
    source.read(episode, 0, 0, [])
    length = int(source.lengths[episode])
    if not length:
        raise UsageError(f"Episode {episode} is empty. Pick another with --episode.")
    count = min(length, _GIF_FRAMES if _format(out) == "gif" else _SHEET_FRAMES)
    return [Clip(episode % len(source), np.linspace(0, length - 1, count).round().astype(np.int64))]


def batch_clips(
    source: EpisodeSource, step: int, seed: int, window: Window, batch_size: int, sampling: str
) -> list[Clip]:
    """The windows that a Loader with these settings gives at this training step."""
    arguments.choice("sampling mode", sampling, MODES)
    order = Order(source.lengths, window, sampling, True, seed, "")
    if not order.epoch_size:
        raise UsageError(f"No episode has the {window.span} steps that the window needs. Pass a shorter --window.")
    size = arguments.integer("--batch-size", batch_size, 1)
    episodes, starts = order.locate(arguments.integer("--step", step, 0) * size + np.arange(size))
    return [Clip(int(episode), start + window.steps()) for episode, start in zip(episodes, starts, strict=True)]


def write(source: EpisodeSource, clips: Sequence[Clip], fields: Sequence[str], out: Location, fps: float) -> None:
    """Several fields appear side by side. By default these are all the images."""
    kind, names = _format(out), _shown(source.fields, fields)
    tiles = [_tiles(source, clip, names) for clip in clips]
    frame_ms = 1000 / arguments.positive("--fps", fps)
    data = io.BytesIO()
    if kind == "gif":
        first, *rest = _animation(tiles)
        first.save(data, kind, save_all=True, append_images=rest, loop=0, duration=frame_ms)
    else:
        _contact_sheet(tiles).save(data, kind)
    out.write(data.getvalue())


def _shown(known: dict[str, Field], asked: Sequence[str]) -> Sequence[str]:
    pictures = [name for name, field in known.items() if field.per_step and _is_picture(field)]
    names = arguments.names(asked, known) or pictures
    if not names or not set(names) <= set(pictures):
        raise UsageError(f"There is no per-step image to show in {list(names or known)}.")
    return names


def _animation(clips: list[list[Image.Image]]) -> list[Image.Image]:
    columns = math.ceil(math.sqrt(len(clips)))
    return [_grid(moment, columns) for moment in zip(*clips, strict=True)]


def _contact_sheet(clips: list[list[Image.Image]]) -> Image.Image:
    """A row per clip. A single clip is wrapped."""
    columns = len(clips[0])
    if len(clips) == 1:
        columns = max(1, min(columns, _SHEET_WIDTH // clips[0][0].width))
    return _grid([tile for clip in clips for tile in clip], columns)


def _format(out: Location) -> str:
    kind = out.name.lower().rpartition(".")[2]
    if kind not in ("gif", "png"):
        raise UsageError(f"--out must end in .gif or .png, but is {out.name}.")
    return kind


def _is_picture(field: Field) -> bool:
    """Also takes grey frames without a channel axis, channels-first frames and depth maps."""
    sides = [side or 16 for side in field.shape]
    plausible = len(sides) in (2, 3) and sorted(sides)[-2] >= 16 and (len(sides) == 2 or min(sides[0], sides[2]) <= 12)
    return field.is_image or (field.is_numeric and field.dtype.kind != "c" and 0 not in field.shape and plausible)


def _tiles(source: EpisodeSource, clip: Clip, names: Sequence[str]) -> list[Image.Image]:
    tiles = []
    for step in clip.steps.tolist():
        values = source.read(clip.episode, step, step + 1, names)
        strip = _grid([_picture(values[name][0], source.fields[name]) for name in names], len(names))
        tile = Image.new("RGB", (strip.width, strip.height + _LABEL), "white")
        tile.paste(strip, (0, _LABEL))
        ImageDraw.Draw(tile).text((2, 1), f"episode {clip.episode}, step {step}", "black")
        tiles.append(tile)
    return tiles


def _picture(frame: Array, field: Field) -> Image.Image:
    frame = np.atleast_3d(frame)
    if not field.is_image and frame.shape[0] < frame.shape[2]:
        frame = np.moveaxis(frame, 0, 2)
    frame = frame[..., :3] if frame.shape[2] >= 3 else frame[..., :1].repeat(3, axis=2)
    if frame.dtype != np.uint8:  # stretched over its own range
        levels = np.nan_to_num(frame.astype(np.float64), posinf=0, neginf=0)
        frame = ((levels - levels.min()) * 255 / (np.ptp(levels) or 1)).astype(np.uint8)
    width = max(1, round(frame.shape[1] * _TILE_HEIGHT / frame.shape[0]))
    method = Image.Resampling.NEAREST if frame.shape[0] < _TILE_HEIGHT else Image.Resampling.BILINEAR
    return Image.fromarray(frame).resize((width, _TILE_HEIGHT), method)


def _grid(tiles: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = max(tile.width for tile in tiles) + _GAP, max(tile.height for tile in tiles) + _GAP
    sheet = Image.new("RGB", (columns * width - _GAP, math.ceil(len(tiles) / columns) * height - _GAP), "white")
    for place, tile in enumerate(tiles):
        sheet.paste(tile, (place % columns * width, place // columns * height))
    return sheet
