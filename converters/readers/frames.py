"""Folders of numbered images, an episode each. Files like left_0.png and right_0.png make a field per prefix."""

import functools
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal

from converters.datasets import Members
from converters.episode import PIECE_BYTES, Entry, Episode, LocatedError, concatenated
from converters.inputs import InputFile, natural_key
from converters.options import CUTS, Options
from converters.readers.base import Reader, Unit
from pipeline import limits
from pipeline.errors import DataError
from pipeline.store.images import EncodedImages

_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?(?=[^0-9]*$)")


class FramesReader(Reader):
    layout = "folders of numbered images"
    compressed = True

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        options.refuse("folders of images", "fps", "group", "schema", "steps_from", "per_episode", *CUTS)
        self.files = sorted(self.files, key=lambda file: natural_key(file.location.parent.path))
        self.bind([*_series(self.files[: self.units(0)[0].stop]), "file_name"])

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
        yield Entry(files[0].location.parent.path, functools.partial(self._pieces, files), steps)

    def _pieces(self, files: list[InputFile]) -> Iterator[Episode]:
        series = {name: frames for name, frames in _series(files).items() if self.options.reads(name)}
        numbers = {name: [number for number, _ in frames] for name, frames in series.items()}
        every = sorted(set().union(*numbers.values()))
        for name, own in numbers.items():
            if own != every:
                twice = [str(b) for (m, _), (n, b) in itertools.pairwise(series[name]) if m == n]
                problem = (
                    f"{twice[0]} repeats a number" if twice else f"{name!r} lacks frame {min(set(every) - set(own)):g}"
                )
                raise DataError(f"{problem}. A folder must hold one episode, with each frame once.")
        at_once = max(1, PIECE_BYTES * len(every) // max(sum(file.size for file in files), 1))
        for at in range(0, len(every), at_once):
            steps = {
                name: concatenated([_image(f) for _, f in frames[at : at + at_once]]) for name, frames in series.items()
            }
            yield Episode(steps, {"file_name": files[0].location.parent.name})


def _series(files: list[InputFile]) -> dict[str, list[tuple[Decimal, InputFile]]]:
    series: dict[str, list[tuple[Decimal, InputFile]]] = {}
    for file in files:
        stem = file.location.name.rpartition(".")[0]
        number = Decimal(_NUMBER.findall(stem)[0])
        series.setdefault(_NUMBER.sub("", stem, 1).strip("_-. "), []).append((number, file))
    ordered = {name or "video": sorted(frames, key=lambda frame: frame[0]) for name, frames in series.items()}
    return ordered if len(ordered) > 1 else {"video": ordered.popitem()[1]}


def _image(file: InputFile) -> EncodedImages:
    try:
        limits.check("The file's size in bytes", file.size, limits.VALUE_BYTES)
        return EncodedImages([file.location.read()])
    except DataError as error:
        raise LocatedError(str(file)) from error
