"""Lays clips of frames out as a GIF or a contact sheet."""

import io
import itertools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from pipeline.base import arguments
from pipeline.base.dtypes import Shape
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.files.location import Location

_TILE_HEIGHT = 128
_SHEET_WIDTH = 1400
_LABEL = 14
_GAP = 2


def file_format(out: Location) -> str:
    kind = out.name.lower().rpartition(".")[2]
    if kind not in ("gif", "png"):
        raise UsageError(f"A preview's name must end in .gif or .png, but is {out.name}.")
    return kind


def could_be_picture(shape: Shape) -> bool:
    """Also takes grey frames without a channel axis, channels-first frames and depth maps."""
    sides = [16 if side is None else side for side in shape]
    if len(sides) not in (2, 3) or 0 in sides:
        return False
    return sorted(sides)[-2] >= 16 and (len(sides) == 2 or min(sides[0], sides[2]) <= 12)


def picture(frame: Array, channels_first: bool, levels: tuple[float, float] | None = None) -> Image.Image:
    """`levels` are black and white for a frame that is not uint8; by default its least and its most."""
    frame = np.moveaxis(frame, 0, 2) if channels_first else np.atleast_3d(frame)
    frame = frame[..., :3] if frame.shape[2] >= 3 else frame[..., :1].repeat(3, axis=2)
    if not frame.size:  # padding, in a field whose size varies
        return Image.new("RGB", (_TILE_HEIGHT, _TILE_HEIGHT))
    if frame.dtype != np.uint8:
        values = np.nan_to_num(frame.astype(np.float64), posinf=0, neginf=0)
        black, white = levels or (values.min(), values.max())
        frame = np.rint((values - black) * 255 / (white - black or 1)).clip(0, 255).astype(np.uint8)
    width = max(1, round(frame.shape[1] * _TILE_HEIGHT / frame.shape[0]))
    method = Image.Resampling.NEAREST if frame.shape[0] < _TILE_HEIGHT else Image.Resampling.BILINEAR
    return Image.fromarray(frame).resize((width, _TILE_HEIGHT), method)


def tile(pictures: Sequence[Image.Image], label: str) -> Image.Image:
    """One step's pictures side by side."""
    lefts = [0, *itertools.accumulate(own.width + _GAP for own in pictures)]
    labelled = Image.new("RGB", (lefts[-1] - _GAP, max(own.height for own in pictures) + _LABEL), "white")
    for left, own in zip(lefts, pictures, strict=False):
        labelled.paste(own, (left, _LABEL))
    ImageDraw.Draw(labelled).text((2, 1), label, "black")
    return labelled


def save(clips: list[list[Image.Image]], out: Location, fps: float) -> None:
    kind, frame_ms = file_format(out), 1000 / arguments.positive("fps", fps)
    data = io.BytesIO()
    if kind == "gif":
        first, *rest = _animation(clips)
        first.save(data, kind, save_all=True, append_images=rest, loop=0, duration=frame_ms)
    else:
        _contact_sheet(clips).save(data, kind)
    out.write(data.getvalue())


def save_lines(lines: Sequence[Image.Image], out: Location) -> None:
    """One below the other."""
    data = io.BytesIO()
    _grid(lines or [Image.new("RGB", (_TILE_HEIGHT, _LABEL), "white")], 1).save(data, file_format(out))
    out.write(data.getvalue())


def _animation(clips: list[list[Image.Image]]) -> list[Image.Image]:
    columns = math.ceil(math.sqrt(len(clips)))
    return [_grid(moment, columns) for moment in zip(*clips, strict=True)]


def _contact_sheet(clips: list[list[Image.Image]]) -> Image.Image:
    """A row per clip. A single clip is wrapped."""
    columns = len(clips[0])
    if len(clips) == 1:
        columns = max(1, min(columns, _SHEET_WIDTH // clips[0][0].width))
    return _grid([tile for clip in clips for tile in clip], columns)


def _grid(tiles: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = max(tile.width for tile in tiles) + _GAP, max(tile.height for tile in tiles) + _GAP
    sheet = Image.new("RGB", (columns * width - _GAP, math.ceil(len(tiles) / columns) * height - _GAP), "white")
    for place, tile in enumerate(tiles):
        sheet.paste(tile, (place % columns * width, place // columns * height))
    return sheet
