"""Arrays of bytes that are really files: an image in each zero-padded row, or one whole video."""

import contextlib
from typing import Any

import numpy as np

from converters.model.findings import Finding
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix
from converters.readers.media import embedded
from converters.readers.tables.table import DerivedArray, Table, column
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.store.toolkit import AS_STORED, EncodedImages, probe_image, sniff_image

_ROW_SIZES = "compress_len"  # ALOHA's list of each camera's JPEG sizes
_SMALLEST_FILE = 32
_SEARCHED_ROWS = 32  # a camera may give nothing at first


def _image_rows(name: str, rows: Any) -> DerivedArray:
    def read(steps: slice) -> EncodedImages:
        files = list(map(_unpadded, rows[steps]))
        if b"" in files:
            raise no_image(name, steps.start + files.index(b""))
        return EncodedImages(files, orientations=AS_STORED)

    return DerivedArray(rows.shape[:1], np.dtype(object), read, rows.shape[1], holds_frames=True)


def _unpadded(row: Any) -> bytes:
    return bytes(row.tobytes().rstrip(b"\0"))  # neither a JPEG nor a PNG ends in a zero


def no_image(name: str, step: int) -> BadInput:
    return BadInput(
        f"{name!r} holds image files, but none at step {step:,}.", fixes=[Fix("to do without", drop=[name])]
    )


def _video(loaded: embedded.Embedded, size: int) -> DerivedArray:
    frames: Any = loaded.frames
    # Each cut between pieces repeats the packets from the keyframe before it, so pieces of packets are long.
    step_bytes = 0 if isinstance(frames, np.ndarray) else size // len(frames) + 1
    return DerivedArray(
        frames.shape,
        frames.dtype,
        lambda at: frames if at == slice(0, len(frames)) else frames[at],
        step_bytes,
        True,
        loaded.fps,
    )


def recognised(table: Table, options: Options) -> Table:
    arrays, findings, has_rows = dict(table.arrays), [], False
    for name, array in table.arrays.items():
        declared = options.declared(name)
        if options.is_per_episode(name) or (declared and len(declared.shape) < 3):
            continue
        try:
            if _holds_image_rows(array):
                arrays[name], has_rows = _image_rows(name, array), True
            elif data := _video_file(name, array):
                arrays[name] = _video(loaded := embedded.load(data), len(data))
                findings += [
                    own._replace(text=f"in {name!r}, {own.text}") for own in loaded.findings if options.keeps(name)
                ]
        except DataError as error:
            if options.needs(name):
                raise BadInput(f"{name!r}: {error}", fixes=[Fix("to do without", drop=[name])]) from error
            del arrays[name]
    if has_rows and _ROW_SIZES in arrays and not options.is_per_episode(_ROW_SIZES):
        del arrays[_ROW_SIZES]
        findings.append(Finding(f"{_ROW_SIZES!r} is left out, since it only gives the images' sizes", is_harmless=True))
    return table.noting(*findings, arrays=arrays)


def _holds_image_rows(array: Any) -> bool:
    if array.dtype != np.uint8 or len(array.shape) != 2 or not _SMALLEST_FILE <= array.shape[1] <= limits.VALUE_BYTES:
        return False
    starts = array[0:_SEARCHED_ROWS, 0:16]
    for row in starts.any(axis=1).nonzero()[0][:1].tolist():
        if sniff_image(starts[row].tobytes()) in ("jpeg", "png"):
            with contextlib.suppress(DataError):  # numbers may begin like an image
                return bool(probe_image(_unpadded(array[row : row + 1][0])))
    return False


def _video_file(name: str, array: Any) -> bytes | None:
    """The file, if the array is a list of its bytes or a single string of them."""
    if array.dtype.name in ("uint8", "int8") and len(array.shape) == 1 and array.shape[0] >= _SMALLEST_FILE:
        is_video = embedded.is_video(array[0 : embedded.MAGIC_BYTES].tobytes())
        return column(name, array).tobytes() if is_video else None
    if array.shape not in ((), (1,)) or array.dtype.kind not in "OSV" or array.dtype.itemsize > limits.VALUE_BYTES:
        return None
    value = array[()]
    if array.dtype.kind == "O":
        value = value[0] if array.shape else value
        data = value.tobytes() if isinstance(value, np.ndarray) else value
    else:
        data = np.asarray(value, array.dtype).tobytes()  # with the zeros at its end, which NumPy's strings drop
    return data if isinstance(data, bytes) and embedded.is_video(data[: embedded.MAGIC_BYTES]) else None
