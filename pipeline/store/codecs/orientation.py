"""EXIF orientations. A record whose file is to be turned has the orientation as one byte before that file.

The file's own tag does not decide when it is read, since earlier releases stored tagged files and ignored it.
"""

from typing import NamedTuple

from pipeline.base.types import Array, Bytes

AS_STORED = 1


class Turn(NamedTuple):
    """In this order."""

    transposes: bool = False
    flips_rows: bool = False
    flips_columns: bool = False

    def size(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.transposes else (height, width)

    def view(self, pixels: Array) -> Array:
        pixels = pixels.swapaxes(0, 1) if self.transposes else pixels
        return pixels[:: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]


TURNS = {
    AS_STORED: Turn(),
    2: Turn(flips_columns=True),
    3: Turn(flips_rows=True, flips_columns=True),
    4: Turn(flips_rows=True),
    5: Turn(transposes=True),
    6: Turn(transposes=True, flips_columns=True),
    7: Turn(transposes=True, flips_rows=True, flips_columns=True),
    8: Turn(transposes=True, flips_rows=True),
}


def record(orientation: int, file: bytes) -> bytes:
    return file if orientation == AS_STORED else bytes([orientation]) + file


def split(record: Bytes) -> tuple[int, Bytes]:
    """No image format begins with one of these bytes."""
    return (record[0], record[1:]) if len(record) and record[0] in TURNS else (AS_STORED, record)
