"""Draws windows.svg from the batches of real loaders: python docs/windows.py"""

import tempfile
from pathlib import Path

import numpy as np

import pipeline
from pipeline import Loader, Window

LENGTHS = {"A": 8, "B": 5, "C": 3}
COLOURS = {"A": "#a6cee3", "B": "#fdbf6f", "C": "#b2df8a"}
CELL, LINE, LEFT, WIDTH = 34, 38, 130, 760


class Picture:
    """Lines of text and of cells, from the top down."""

    def __init__(self):
        self.shapes, self.top = [], 0

    def text(self, x, y, words, style=""):
        self.shapes.append(f'<text x="{x}" y="{y}" {style}>{words}</text>')

    def heading(self, title, call):
        self.top += 48
        self.text(16, self.top - 14, title, 'font-weight="bold"')
        self.text(LEFT, self.top - 14, call, 'font-family="monospace" font-size="13"')

    def cells(self, label, codes, real=True, first=False, note="", gap_every=99):
        """A cell for each step. Padding is white and dashed, and a bar marks `_is_first`."""
        self.text(LEFT - 12, self.top + 20, label, 'text-anchor="end"')
        for place, (code, is_real, is_first) in enumerate(np.broadcast(codes, real, first)):
            x = LEFT + place * CELL + place // gap_every * CELL // 2
            name = f"{chr(code // 100)}{code % 100}" if code else "0"
            paint = f'fill="{COLOURS[name[0]]}"' if is_real else 'fill="white" stroke-dasharray="3 3"'
            self.shapes.append(f'<rect x="{x}" y="{self.top}" width="{CELL - 4}" height="30" stroke="#555" {paint}/>')
            if is_first:
                self.shapes.append(f'<rect x="{x - 1}" y="{self.top - 2}" width="4" height="34" fill="#c00"/>')
            self.text(x + CELL // 2 - 1, self.top + 20, name, 'text-anchor="middle" font-size="13"')
        if note:
            self.text(x + CELL + 12, self.top + 20, note, 'fill="#555"')
        self.top += LINE

    def svg(self):
        size = f'width="{WIDTH}" height="{self.top + 10}"'
        opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
        return "\n".join([opening, f'<rect {size} fill="white"/>', *self.shapes, "</svg>\n"])


def row_at(source, window, episode, start):
    """The row that a loader gives for the window with this start."""
    only = source.select([episode]).select_starts([[(start, start + 1)]])
    return {name: rows[0] for name, rows in Loader(only, window, 1, sampling="window").batch_at(0).items()}


def draw(source):
    picture = Picture()
    picture.heading("Episodes", "A3 is step 3 of episode A")
    for episode, name in enumerate(LENGTHS):
        picture.cells(name, source[episode]["video"])

    picture.heading("Window", "Window(4) and Window(4, stride=2), starting at A1")
    picture.cells("video", row_at(source, Window(4), 0, 1)["video"])
    picture.cells("video", row_at(source, Window(4, stride=2), 0, 1)["video"])

    picture.heading("Offsets", 'Window(1, offsets={"video": [-1, 0], "action": range(4)}), starting at A3')
    row = row_at(source, Window(1, offsets={"video": [-1, 0], "action": range(4)}), 0, 3)
    picture.cells("video", row["video"], note="a history")
    picture.cells("action", row["action"], note="a chunk of actions")

    picture.heading("Padding", 'Window(4, pad=..., starts="all"), starting at B3')
    for pad in ("edge", "zero"):
        row = row_at(source, Window(4, pad=pad, starts="all"), 1, 3)
        picture.cells(f'pad="{pad}"', row["video"], row["_mask"], note="dashed: _mask is false" * (pad == "edge"))

    picture.heading("Stream", 'Loader(source, 4, 2, sampling="stream", shuffle=False), batches 0 and 1')
    loader = Loader(source, 4, 2, sampling="stream", shuffle=False)
    steps, first = (np.hstack([loader.batch_at(step)[key] for step in (0, 1)]) for key in ("video", "_is_first"))
    for row, note in enumerate(["a row goes on in the next batch", "red bar: _is_first is true"]):
        picture.cells(f"row {row}", steps[row], first=first[row], note=note, gap_every=4)
    return picture.svg()


def make():
    with tempfile.TemporaryDirectory() as folder:
        with pipeline.EpisodeWriter(folder) as writer:
            for name, length in LENGTHS.items():
                codes = 100 * ord(name) + np.arange(length)  # so that each value tells its episode and step
                writer.write({"video": codes, "action": codes})
        return draw(pipeline.EpisodeSource(folder))


if __name__ == "__main__":
    Path(__file__).with_suffix(".svg").write_text(make())
