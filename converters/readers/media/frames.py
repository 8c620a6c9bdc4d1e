"""Folders of numbered images, an episode each. Files like left_0.png and right_0.png make a field per prefix."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from decimal import Decimal

from converters.model.episode import PIECE_BYTES, Entry, Episode, LocatedError, concatenated
from converters.model.inputs import FileKind, InputFile, Members, natural_key
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import EncodedImages, sniff_image

_Frames = list[tuple[Decimal, InputFile]]  # each with its number


def _is_numbered(name: str) -> bool:
    return bool(re.search(r"[0-9]", name.rpartition(".")[0]))


IMAGE = FileKind(
    "image",
    sniff_image,
    suffixes=(".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif"),  # there can be millions, too many to open twice
    weak_magic=True,
    is_frame=_is_numbered,
)


class FramesReader(Reader):
    kinds = (IMAGE,)
    subject = "folders of images"
    accepts = ("episode_per_file",)
    layout = "folders of numbered images"
    compressed = True

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self.files = sorted(self.files, key=lambda file: natural_key(file.location.parent.path))
        folders = [self.files[unit.start : unit.stop] for unit in self.units(0)]
        self._root = os.path.commonpath([files[0].location.parent.parent.path.split("://")[-1] for files in folders])
        try:
            self.bind([*_series(folders[0]), "file_name"])
        except DataError as error:
            raise DataError(f"{folders[0][0].location.parent}: {error}") from error
        if gapped := [files[0].location.parent for files in folders if _has_gaps(files)]:
            self.notes.append(f"Frame numbers are missing in {some(gapped)}; the frames around each gap are joined.")

    def units(self, size: int) -> list[Unit]:
        units, at = [], 0
        for _, folder in itertools.groupby(self.files, lambda file: file.location.parent):
            sizes = [file.size for file in folder]
            units.append(Unit(at, sum(sizes), at, at := at + len(sizes)))
        return units

    def read(self, unit: Unit) -> Iterator[Entry]:
        files = self.files[unit.start : unit.stop]
        self.consumed += unit.size
        steps = len(next(iter(_series(files).values())))
        folder = files[0].location.parent.path
        yield Entry(folder, functools.partial(self._pieces, files), steps, folder)

    def _pieces(self, files: list[InputFile]) -> Iterator[Episode]:
        series = {name: frames for name, frames in _series(files).items() if self.options.reads(name)}
        length = _length(series)
        at_once = max(1, PIECE_BYTES * length // max(sum(file.size for file in files), 1))
        for at in range(0, length, at_once):
            steps = {
                name: concatenated([_image(f) for _, f in frames[at : at + at_once]]) for name, frames in series.items()
            }
            yield Episode(
                steps, {"file_name": os.path.relpath(files[0].location.parent.path.split("://")[-1], self._root)}
            )


def _series(files: list[InputFile]) -> dict[str, _Frames]:
    """Sorts a folder's frames by the text in their names, and each such series by number."""
    alike: dict[tuple[str, ...], list[tuple[list[str], InputFile]]] = {}
    for file in files:
        parts = re.split(r"([0-9]+)", file.location.name.rpartition(".")[0])
        texts, numbers = tuple(parts[::2]), parts[1::2]
        alike.setdefault(texts, []).append((numbers, file))
    series: dict[str, _Frames] = {}
    for texts, frames in alike.items():
        name = "_".join(filter(None, (text.strip("_-. ") for text in texts)))
        series.setdefault(name, []).extend(_numbered(texts, frames))
    ordered = {name or "video": sorted(frames, key=lambda frame: frame[0]) for name, frames in series.items()}
    return ordered if len(ordered) > 1 else {"video": ordered.popitem()[1]}


def _numbered(texts: tuple[str, ...], frames: list[tuple[list[str], InputFile]]) -> _Frames:
    """Numbers files whose names have the same texts by the one number that varies between those."""
    columns = list(zip(*(numbers for numbers, _ in frames), strict=True))
    varying = [place for place, column in enumerate(columns) if len(set(column)) > 1] or [len(columns) - 1]
    first, last = varying[0], varying[-1]
    is_decimal = last == first + 1 and texts[last] == "."  # a time in seconds is one number
    if last > first and not is_decimal:
        raise DataError(
            f"several numbers vary in names like {frames[0][1].location.name}, so the order of frames is unclear. "
            "Give each episode a folder, and name cameras in letters."
        )
    return [(Decimal(".".join(numbers[first : last + 1])), file) for numbers, file in frames]


def _length(series: dict[str, _Frames]) -> int:
    """The number of steps. Every series must have each of them once."""
    every = sorted({number for frames in series.values() for number, _ in frames})
    for name, frames in series.items():
        own = [number for number, _ in frames]
        if own == every:
            continue
        repeats = [file for (before, _), (number, file) in itertools.pairwise(frames) if number == before]
        problem = (
            f"{repeats[0]} repeats a number" if repeats else f"{name!r} lacks frame {min(set(every) - set(own)):g}"
        )
        raise DataError(f"{problem}. A folder must hold one episode, with each frame once.")
    return len(every)


def _has_gaps(files: list[InputFile]) -> bool:
    try:
        numbers = [number for number, _ in next(iter(_series(files).values()))]
    except DataError:  # reported when the folder is read
        return False
    rises = [after - before for before, after in itertools.pairwise(numbers)]
    return len(set(rises)) > 1 and 2 * rises.count(min(rises)) > len(rises)


def _image(file: InputFile) -> EncodedImages:
    try:
        limits.check("The file's size in bytes", file.size, limits.VALUE_BYTES)
        return EncodedImages([file.location.read()])
    except DataError as error:
        raise LocatedError(str(file)) from error
