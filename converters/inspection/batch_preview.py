"""`converters.preview`: a batch as the model gets it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from converters.inspection import drawing
from converters.inspection import preview as episode_preview
from pipeline.base import arguments, axes
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.files.paths import PathLike, locate
from pipeline.sources.source import EpisodeSource

_USUAL_LEVELS = ((0, 1), (-0.5, 0.5), (-1, 1))


def preview(
    batches: Any,
    out: PathLike,
    *,
    step: int = 0,
    fields: str | Iterable[str] | None = None,
    rows: int = 8,
    fps: float = 10,
) -> None:
    """Draws a batch after its transforms, to show what a model sees.

        converters.preview(loader, "batch.png", step=100)

    Floats are drawn over (0, 1), (-0.5, 0.5) or (-1, 1) if they fit, and otherwise from their least to their most.

    Args:
        batches: A `Loader`, or one batch as a dict of arrays with the rows first. Of an `EpisodeSource`, it draws
            evenly spaced steps of the first episodes.
        out: A path or URL that ends in .png, for a sheet with a line for each row, or in .gif.
        step: The training step of the loader's batch.
        fields: The images to show side by side. The default is all that look like images.
        rows: The most rows to show.
        fps: The speed of a GIF.
    """
    file, rows = locate(out), arguments.integer("rows", rows, 1)
    drawing.file_format(file)
    if isinstance(batches, EpisodeSource):
        if step:
            raise UsageError("A source has no training steps. Pass a Loader, or choose episodes with source.select.")
        clips = episode_preview.first_clips(batches, rows)
        return episode_preview.write(batches, clips, () if fields is None else arguments.names(fields), file, fps)
    if not isinstance(batches, Mapping) and not hasattr(batches, "chain"):
        raise UsageError(
            f"preview takes a Loader, one of its batches or an EpisodeSource, not a {type(batches).__name__}. Open a "
            "path with EpisodeSource(path), give a Mixture to a Loader, and take an iterator's batch with next."
        )
    batch = batches if isinstance(batches, Mapping) else batches.chain.batch_at(step)
    names = list(batch) if fields is None else arguments.names(fields, batch)
    found = {name: _Shown.of(batch, name, rows, is_named=fields is not None) for name in names}
    shown = [field for field in found.values() if field]
    if not shown or (fields is not None and len(shown) < len(found)):
        raise UsageError(f"There is no image to show in {[name for name, field in found.items() if not field]}.")
    steps = range(max(field.clips.shape[1] for field in shown))
    labels = _labels(batches, batch, len(shown[0].clips))
    tiles = [[_tile(shown, row, label, place) for place in steps] for row, label in enumerate(labels)]
    drawing.save(tiles, file, fps)


class _Shown(NamedTuple):
    clips: Array  # rows, steps, and a frame's axes unless its size varies
    channels_first: bool
    levels: tuple[float, float] | None

    @classmethod
    def of(cls, batch: Mapping[str, Any], name: str, rows: int, is_named: bool) -> "_Shown | None":
        values, spec = np.asarray(batch[name]), batch.spec.of(name) if hasattr(batch, "spec") else None
        values = values.swapaxes(0, 1) if spec and spec.time_major else values
        has_steps = spec.per_step if spec and spec.per_step is not None else _seems_to_have_steps(values)
        if values.ndim <= has_steps or not values.size:
            return None
        clips = values[:rows] if has_steps else values[:rows, None]
        frame = np.asarray(max(clips.flat, key=np.size) if clips.dtype == object else clips[0, 0])
        is_picture = drawing.could_be_picture(frame.shape) or (frame.ndim == 3 and is_named)
        if not is_picture or frame.dtype.kind in "cOSU" or (frame.ndim == 2 and not is_named):
            return None
        is_first = spec.channels_first if spec else None
        if is_first is None:
            is_first = frame.ndim == 3 and axes.looks_channels_first(frame.shape)
        return cls(clips, is_first, None if clips.dtype == object else _levels(clips))

    def picture(self, row: int, place: int) -> Image.Image:
        """A field with fewer steps than another, such as a goal, keeps showing its last."""
        return drawing.picture(self.clips[row, min(place, self.clips.shape[1] - 1)], self.channels_first, self.levels)


def _seems_to_have_steps(values: Array) -> bool:
    if values.dtype == object:
        return values.ndim == 2
    return values.ndim == 5 or (values.ndim == 4 and values.shape[3] > 4 and values.shape[1] not in (1, 3))


def _levels(clips: Array) -> tuple[float, float]:
    """One scale for all frames, or a change of brightness would not show."""
    values = np.nan_to_num(clips.astype(np.float32), posinf=0, neginf=0)
    least, most = float(values.min()), float(values.max())
    return next(((low, high) for low, high in _USUAL_LEVELS if low <= least and most <= high), (least, most))


def _labels(loader: Any, batch: Any, count: int) -> list[str]:
    """With the rows' numbers and episodes as `explain` has them. A bare batch knows only their places in its source."""
    if isinstance(loader, Mapping):
        places = np.asarray(batch.get("_episode", ()))
        return [
            f"row {row}" + (f" (source[{places[row]}])" if places.ndim == 1 and len(places) else "")
            for row in range(count)
        ]
    labels = []
    for number, row in zip(loader.rows, loader.explain(samples=batch.samples[:count]), strict=False):
        episodes = "+".join(str(own.episode) for own in row.pieces or [row])
        labels.append(f"row {number} ({'filler' if row.id is None else f'{row.source} episode {episodes}'.lstrip()})")
    return labels


def _tile(shown: list[_Shown], row: int, label: str, place: int) -> Image.Image:
    return drawing.tile([field.picture(row, place) for field in shown], f"{label}, frame {place}")
