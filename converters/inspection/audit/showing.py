"""An audit's findings as text and as a contact sheet."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw

from converters.conversion.terminal import counted, table
from converters.inspection import drawing, preview
from converters.inspection.audit.anomalies import Audited
from converters.inspection.audit.survey import is_camera
from pipeline.base.errors import some
from pipeline.files.location import Location

_ROWS, _ROWS_OF_A_KIND = 50, 10
_SHEET_ROWS, _SHEET_STEPS = 16, 6
_PLOT = (320, 128)


def _shown(found: Sequence[Audited], most: int) -> list[Audited]:
    """So many of each kind and field, so that one that is everywhere hides no other."""
    counts = Counter[tuple[str, str | None]]()
    return [own for own in found if counts.update([own[2:4]]) or counts[own[2:4]] <= most]


def lines(found: Sequence[Audited]) -> Iterator[str]:
    shown = [own.anomaly() for own in _shown(found, _ROWS_OF_A_KIND)[:_ROWS]]
    has_splits = len({own.dataset for own in shown}) > 1
    rows = [["episode", "kind", "field", "steps", "found", "origin"]]
    for own in shown:
        episode = f"{own.dataset.rpartition('/')[2]} " * has_splits + str(own.episode)
        text = "see below" if own.kind == "damaged" else own.text  # an error's message is too long for a column
        rows.append([episode, own.kind, own.field or "", _spans(own.steps), text, own.origin])
    yield from table(rows)
    yield from (own.text for own in shown if own.kind == "damaged")
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(own.kind for own in found).items())
    more = " --json lists all." * (len(shown) < len(found))
    yield f"{counted(len(found), 'finding')} in {counted(len({own[:2] for own in found}), 'episode')}: {kinds}.{more}"


def _spans(steps: Sequence[int]) -> str:
    runs = ([step for _, step in run] for _, run in itertools.groupby(enumerate(steps), lambda pair: pair[1] - pair[0]))
    return some((f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs), 3)


def draw(found: Sequence[Audited], out: Location) -> None:
    """A line for each of the worst: the field's curves if it has numbers, and a camera around the steps."""
    damaged = {own[:2] for own in found if own.kind == "damaged"}
    readable = [own for own in found if own[:2] not in damaged and own.source.lengths[own.episode]]
    drawing.save_lines([_line(own) for own in _shown(readable, 4)[:_SHEET_ROWS]], out)


def _line(found: Audited) -> Image.Image:
    source, episode, kind, name, steps, text = found[:6]
    length, fields = int(source.lengths[episode]), source.fields
    first, last = (max(steps[0] - 1, 0), min(steps[-1] + 1, length - 1)) if steps else (0, length - 1)
    cameras = [own for own in (name, *fields) if own and is_camera(fields[own])]
    moments = np.unique(np.linspace(first, last, _SHEET_STEPS).round().astype(int)).tolist()
    pictures = [preview.tile(source, episode, step, cameras[:1]) for step in moments if cameras]
    if name and name not in cameras and fields[name].per_step and fields[name].is_fixed:
        pictures.insert(0, drawing.tile([_plot(source.read(episode, fields=name)[name], steps)], name))
    label = f"episode {source.table.stored(episode)[1]}: {kind}, {name or 'all fields'}: {text}"
    return drawing.tile(pictures or [Image.new("RGB", (2 * _PLOT[0], 1), "white")], label)


def _plot(values: np.ndarray, steps: Sequence[int]) -> Image.Image:
    curves = np.nan_to_num(values.reshape(len(values), -1)[:, :16].astype(np.float64), posinf=0, neginf=0)
    image, (width, height) = Image.new("RGB", _PLOT, "whitesmoke"), _PLOT
    pen, across = ImageDraw.Draw(image), np.linspace(2, width - 3, len(curves))
    for step in steps[:width]:
        pen.line([(across[step], 0), (across[step], height)], "salmon", 2)
    heights = (height - 3) - (curves - curves.min()) * (height - 5) / (np.ptp(curves) or 1)
    for number, curve in enumerate(heights.T):
        pen.line(list(zip(across.tolist(), curve.tolist(), strict=True)), f"hsl({number * 67 % 360}, 60%, 35%)")
    pen.text((3, 1), f"{curves.max():.3g}", "black")
    pen.text((3, height - 12), f"{curves.min():.3g}", "black")
    return image
