"""Folders of numbered images. Files like left_0.png and right_0.png, or folders left/ and right/, make a field each."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from converters.model.episode import PIECE_BYTES, Entry, Episode, LocatedError, concatenated
from converters.model.inputs import FileKind, InputFile, Members, has_gaps, natural_key
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from converters.readers.media import folders, stills
from converters.readers.units import folder_units
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.base.types import Array
from pipeline.store.toolkit import EncodedImages, sniff_image

_Frames = list[tuple[Decimal, InputFile]]  # each with its number


def _is_numbered(name: str) -> bool:
    return bool(re.search(r"[0-9]", name.rpartition(".")[0]))


def _has_magic(start: bytes) -> bool:
    return bool(sniff_image(start)) or stills.is_tiff(start)


IMAGE = FileKind(
    "image",
    _has_magic,
    # There can be millions, too many to open twice.
    suffixes=(".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif", ".tif", ".tiff"),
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
        by_folder: dict[str, list[InputFile]] = {}
        for file in sorted(self.files, key=lambda file: natural_key(file.location.parent.path)):
            by_folder.setdefault(file.location.parent.path, []).append(file)
        steps = {folder: len(files) for folder, files in by_folder.items()}
        episodes, doubt = folders.separate(steps) if options.episode_per_file else folders.group(steps)
        self._episodes = [(path, episodes[path]) for path in sorted(episodes, key=natural_key)]
        self._frames = by_folder
        self.files = [file for _, streams in self._episodes for file in self._files_of(streams)]
        self._root = os.path.commonpath([os.path.dirname(path).split("://")[-1] for path in episodes])
        path, streams = self._episodes[0]
        try:
            self.bind([*self._fields_of(streams), "file_name"])
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
        if gapped := [folder for folder, files in by_folder.items() if _has_gaps(files)]:
            self.notes.append(f"Frame numbers are missing in {some(gapped)}; the frames around each gap are joined.")
        if "" not in streams:
            self.layout = "folders of numbered images, a field each (--episode-per-file makes each an episode)"
        self.notes += filter(None, [doubt])

    def _files_of(self, streams: folders.Streams) -> list[InputFile]:
        return [file for folder in streams.values() for file in self._frames[folder]]

    def _fields_of(self, streams: folders.Streams) -> dict[str, _Frames]:
        fields = {}
        for stream, folder in streams.items():
            series = _series(self._frames[folder])
            for name, frames in series.items():
                fields[stream if stream and len(series) == 1 else f"{stream}/{name}".lstrip("/")] = frames
        return fields

    def units(self, size: int) -> list[Unit]:
        return folder_units(self._files_of(streams) for _, streams in self._episodes)

    def read(self, unit: Unit) -> Iterator[Entry]:
        path, streams = self._episodes[unit.record]
        self.consumed += unit.size
        fields = self._fields_of(streams)
        yield Entry(path, functools.partial(self._pieces, path, fields), len(next(iter(fields.values()))), path)

    def _pieces(self, path: str, fields: dict[str, _Frames]) -> Iterator[Episode]:
        series = {name: frames for name, frames in fields.items() if self.options.reads(name)}
        metadata = {"file_name": os.path.relpath(path.split("://")[-1], self._root)}
        remark = functools.partial(self.findings.add, file=path, is_loss=False)
        length, size = _length(series), 0
        held: dict[str, list[Any]] = {name: [] for name in series}
        for step in range(length):
            for name, frames in series.items():
                held[name].append(image := _image(frames[step][1], remark))
                size += len(image.files[0]) if isinstance(image, EncodedImages) else image.nbytes
            if size >= PIECE_BYTES or step == length - 1:
                yield Episode({name: concatenated(images) for name, images in held.items()}, metadata)
                held, size = {name: [] for name in series}, 0


def _series(files: list[InputFile]) -> dict[str, _Frames]:
    """Sorts a folder's frames by the text in their names, and each such series by number."""
    alike: dict[tuple[str, ...], list[tuple[list[str], InputFile]]] = {}
    for file in files:
        parts = re.split(r"([0-9]+)", file.location.name.rpartition(".")[0])
        texts, numbers = tuple(parts[::2]), parts[1::2]
        alike.setdefault(texts, []).append((numbers, file))
    series: dict[str, _Frames] = {}
    for texts, frames in alike.items():
        name = "_".join(filter(None, (text.strip("_-. ") for text in texts))) or "video"
        series.setdefault(name, []).extend(_numbered(texts, frames))
    ordered = {name: sorted(frames, key=lambda frame: frame[0]) for name, frames in series.items()}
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
    return has_gaps(numbers)


def _image(file: InputFile, remark: Callable[[str], None]) -> EncodedImages | Array:
    try:
        limits.check("The file's size in bytes", file.size, limits.VALUE_BYTES)
        return stills.load(file.location.read(), remark)
    except DataError as error:
        raise LocatedError(str(file)) from error
