"""Arrays of bytes that are really files: an image in each zero-padded row, or one whole video."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.findings import Findings
from converters.model.options import Options
from converters.readers.media import embedded
from converters.readers.tables.table import Table, column
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.store.toolkit import EncodedImages, probe_image, sniff_image

_ROW_SIZES = "compress_len"  # ALOHA's list of each camera's JPEG sizes
_SMALLEST_FILE = 32


class _ImageRows:
    holds_frames = True
    dtype = np.dtype(object)

    def __init__(self, rows: Any) -> None:
        self._rows, self.shape, self.step_bytes = rows, rows.shape[:1], rows.shape[1]

    def __getitem__(self, steps: Any) -> EncodedImages:
        return EncodedImages(map(_unpadded, self._rows[steps]))


def _unpadded(row: Any) -> bytes:
    return bytes(row.tobytes().rstrip(b"\0"))  # neither a JPEG nor a PNG ends in a zero


class Video:
    holds_frames = True

    def __init__(self, loaded: embedded.Embedded, size: int, decodes: bool) -> None:
        self._frames, self._decodes, self.fps = loaded.frames, decodes, loaded.fps
        self.shape, self.dtype = loaded.frames.shape, loaded.frames.dtype
        # Each cut between pieces repeats the packets from the keyframe before it, so pieces of packets are long.
        self.step_bytes = 0 if decodes else size // len(loaded.frames) + 1

    def __getitem__(self, steps: Any) -> Any:
        is_whole = steps in ((), slice(0, len(self._frames)))
        frames = self._frames if is_whole else self._frames[steps]
        return np.asarray(frames) if self._decodes else frames


def unpacked(table: Table, options: Options, findings: Findings) -> Table:
    arrays = dict(table.arrays)
    for name, array in table.arrays.items():
        declared = options.declared(name)
        if options.is_per_episode(name) or (declared and len(declared.shape) < 3):
            continue
        if _holds_image_rows(array):
            arrays[name] = _ImageRows(array)
        elif data := _video_file(name, array):
            arrays[name] = _video(name, data, options, findings, table.file)
    has_rows = any(isinstance(array, _ImageRows) for array in arrays.values())
    if has_rows and _ROW_SIZES in arrays and not options.is_per_episode(_ROW_SIZES):
        del arrays[_ROW_SIZES]
        findings.add(f"{_ROW_SIZES!r} is left out, since it only gives the images' sizes", table.file, is_loss=False)
    return replace(table, arrays=arrays)


def _video(name: str, data: bytes, options: Options, findings: Findings, file: str) -> Video:
    try:
        loaded = embedded.load(data)
    except DataError as error:
        raise DataError(f"{name!r}: {error}") from error
    for loss in loaded.losses:
        findings.add(f"in {name!r}, {loss}", file, is_loss=True)
    return Video(loaded, len(data), options.recodes(name))


def _holds_image_rows(array: Any) -> bool:
    if array.dtype != np.uint8 or len(array.shape) != 2 or not array.shape[0]:
        return False
    if not _SMALLEST_FILE <= array.shape[1] <= limits.VALUE_BYTES:
        return False
    if sniff_image(array[0:1, 0:16].tobytes()) in ("jpeg", "png"):
        with contextlib.suppress(DataError):  # numbers may begin like an image
            return bool(probe_image(_unpadded(array[0:1][0])))
    return False


def _video_file(name: str, array: Any) -> bytes | None:
    """The file, if the array is a list of its bytes or a single string of them."""
    if array.dtype.name in ("uint8", "int8") and len(array.shape) == 1 and array.shape[0] >= _SMALLEST_FILE:
        is_video = embedded.is_video(array[0 : embedded.MAGIC_BYTES].tobytes())
        return column(name, array).tobytes() if is_video else None
    if array.shape not in ((), (1,)) or array.dtype.kind not in "OSV" or array.dtype.itemsize > limits.VALUE_BYTES:
        return None
    try:
        value = array[()]
    except DataError:  # reported when its turn comes
        return None
    if array.dtype.kind == "O":
        value = value[0] if array.shape else value
        data = value.tobytes() if isinstance(value, np.ndarray) else value
    else:
        data = np.asarray(value, array.dtype).tobytes()  # with the zeros at its end, which NumPy's strings drop
    return data if isinstance(data, bytes) and embedded.is_video(data[: embedded.MAGIC_BYTES]) else None
