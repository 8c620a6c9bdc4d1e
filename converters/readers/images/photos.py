"""Photos. Each is an episode of one step, with the fields that a video file gives."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from converters.model.episode import Episode
from converters.model.findings import Finding
from converters.model.format import Description, Entry, Facts, Format, Item, Unit
from converters.model.inputs import Input, natural_key
from converters.model.options import Options
from converters.readers.images.format import IMAGES
from converters.readers.media import cameras, stills
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.files.location import Location
from pipeline.files.remote import Remote
from pipeline.store.toolkit import EncodedImages, check_image

_MOST_IN_A_UNIT = 1024
_FETCHED_AHEAD = 16
_RGB = np.dtype(np.uint8), 3
_DEEP = Finding("a photo of 16 bits is read as one of 8, like the others", lost=("low_bits",))


@dataclass(frozen=True, kw_only=True)
class _Photos(Description):
    root: str  # of the file names
    pixels: tuple[np.dtype[Any], int]  # the dtype and the channels

    def __getstate__(self) -> dict[str, Any]:
        """A worker learns of its photos from its units, and not of a million others."""
        return {**vars(self), "inputs": [replace(own, companions={}) for own in self.inputs]}


def _probe(inputs: Sequence[Input], options: Options) -> _Photos:
    names = ["video", "file_name"]
    options = options.bound(names)
    declared = options.declared("video")
    is_stated = declared and declared.is_image and declared.shape[2]
    return _Photos(
        inputs=inputs,
        options=options,
        layout="photos",
        names=names,
        has_ids=True,
        compressed=True,
        root=os.path.commonpath([_path(own.location) for own in inputs]),
        pixels=(declared.dtype, declared.known_shape[2]) if declared and is_stated else _pixels(inputs),
    )


def _path(place: Location) -> str:
    return place.path.split("://")[-1]


def _pixels(inputs: Sequence[Input]) -> tuple[np.dtype[Any], int]:
    """RGB, since a colour photo may follow any number of grey ones. Only depth maps and the like keep their bits."""
    found = []
    files = [own.root / name for own in cameras.spread(inputs) for name in cameras.spread(list(own.companions))]
    for file in cameras.spread(files):
        with contextlib.suppress(DataError):  # it is refused when it is loaded
            if (image := stills.load(_bytes(file))[0]).dtype == np.uint8:
                return _RGB
            found.append((image.dtype, image.shape[3] or 0))
    return max(found, key=lambda own: own[1], default=_RGB)


def _units(description: _Photos, size: int) -> list[Unit]:
    units = []
    for number, folder in enumerate(description.inputs):
        names, start, held = sorted(folder.companions, key=natural_key), 0, 0
        for stop, name in enumerate(names, 1):
            held += folder.companions[name].size
            if held >= size // 8 or stop - start == _MOST_IN_A_UNIT or stop == len(names):
                units.append(Unit(number, held, start, stop, files=names[start:stop]))
                start, held = stop, 0
    return units


def _read(description: _Photos, unit: Unit) -> Iterator[Entry]:
    files = [description.inputs[unit.input].root / name for name in unit.files]
    folder = os.path.relpath(_path(files[0].parent), description.root)
    for file, fetch in zip(files, _fetches(files), strict=True):
        load = functools.partial(_load, description, fetch, file.name if folder == "." else f"{folder}/{file.name}")
        yield Entry(file.path, load, unit.size // len(files), 1, file.path, media={"": file})


def _fetches(files: Sequence[Location]) -> Iterator[Callable[[], bytes]]:
    if not isinstance(files[0], Remote):
        yield from (functools.partial(_bytes, file) for file in files)
        return
    with ThreadPoolExecutor(_FETCHED_AHEAD) as pool:
        begun = collections.deque(pool.submit(_bytes, file) for file in files[:_FETCHED_AHEAD])
        for file in files[_FETCHED_AHEAD:]:
            yield begun.popleft().result
            begun.append(pool.submit(_bytes, file))
        yield from (own.result for own in begun)


def _bytes(file: Location) -> bytes:
    data = file.read(0, limits.VALUE_BYTES + 1)
    limits.check("The file's size in bytes", len(data), limits.VALUE_BYTES)
    return data


def _load(description: _Photos, fetch: Callable[[], bytes], file_name: str) -> Iterator[Item]:
    data, (dtype, channels) = fetch(), description.pixels
    image, findings = stills.load(data)
    yield from findings
    if isinstance(image, EncodedImages):
        if image.channels in (2, 4) and channels % 2:
            yield from [stills.ALPHA] * stills.is_transparent(image[0])
        else:
            check_image(image.files[0])  # or else training would be the first to find the damage
        if dtype == np.uint8 != image.dtype:
            yield _DEEP
        if dtype.kind == "u" and (image.dtype, image.channels) != (dtype, channels):
            image = EncodedImages(image.files, dtype, channels, image.orientations)
    yield Facts(id=cameras.episode_id([xxhash.xxh3_64_intdigest(data)]))
    yield Episode({"video": image}, {"file_name": file_name})


# Discovery gives it the folders that IMAGES has claimed.
PHOTOS = Format(
    "photos",
    IMAGES.recognise,
    _probe,
    _read,
    accepts=("episode_per_image", "sidecars"),
    units=_units,
    sizes_may_differ=True,
    has_duplicates=True,
)
