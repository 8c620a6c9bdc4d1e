"""Folders of numbered images. Files like left_0.png and right_0.png, or folders left/ and right/, make a field each."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

import xxhash

from converters.model.episode import PIECE_BYTES, Episode, concatenated
from converters.model.format import Entry, Facts, Format, Gap, Item, Unit, failed
from converters.model.inputs import Folder, Input
from converters.model.options import Options
from converters.model.refusals import PER_IMAGE, BadInput, Fix, bad_input, unknown_layout
from converters.readers import timeline
from converters.readers.media import cameras, stills
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.store.toolkit import EncodedImages, sniff_image

_FEWEST_FRAMES = 3  # for images beside other data to be more than previews


class Series(NamedTuple):
    folder: Input
    numbers: list[Decimal]
    names: list[str]


def _recognise(folder: Folder) -> Iterator[Input]:
    """Those without a number too, since all may turn out to be photos."""
    numbered = {name: stat for name, stat in folder.files.items() if stills.is_numbered(name)}
    unknown = stills.without_images(replace(folder, files=numbered))
    others = unknown.files.keys() - set(unknown.with_magic(sniff_image))
    frames = numbered.keys() - others
    if images := {name: stat for name, stat in folder.files.items() if name in frames or stills.is_named_so(name)}:
        yield folder.whole(images, is_weak=len(frames) < _FEWEST_FRAMES)


def _probe(inputs: Sequence[Input], options: Options) -> cameras.Grouped:
    episodes = cameras.group(inputs, lambda folder: sum(map(stills.is_numbered, folder.companions)), options)
    found: list[str] = []
    errors = []
    for _, own in cameras.spread(episodes):
        try:
            found += _fields_of(inputs, own)
        except BadInput as error:
            errors.append(error)
    if not found:
        raise unknown_layout(errors[0].problem, errors[0].where, [PER_IMAGE])
    names = list(dict.fromkeys([*found, "file_name"]))
    return cameras.Grouped(
        inputs=inputs,
        options=options.bound(names),
        layout="folders of numbered images" + cameras.LAYOUT * ("" not in episodes[0][1]),
        names=names,
        has_ids=True,
        compressed=True,
        episodes=episodes,
    )


def _fields_of(inputs: Sequence[Input], own: cameras.Cameras) -> dict[str, Series]:
    fields = {}
    for camera, number in own.items():
        found = _series(inputs[number])
        for name, series in found.items():
            fields[camera if camera and len(found) == 1 else f"{camera}/{name}".lstrip("/")] = series
    return fields


def _series(folder: Input) -> dict[str, Series]:
    """Sorts a folder's frames by the text in their names, and each such series by the one number that varies."""
    alike: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for name in filter(stills.is_numbered, folder.companions):
        parts = re.split(r"([0-9]+)", name.rpartition(".")[0])
        alike.setdefault(tuple(parts[::2]), {})[name] = parts[1::2]
    found: dict[str, list[tuple[Decimal, str]]] = {}
    for texts, files in alike.items():
        columns = list(zip(*files.values(), strict=True))
        varying = [place for place, column in enumerate(columns) if len(set(column)) > 1] or [len(columns) - 1]
        first, last = varying[0], varying[-1]
        if last > first and not (last == first + 1 and texts[last] == "."):  # a time in seconds is one number
            problem = f"several numbers vary in names like {next(iter(files))}, so the order of frames is unclear."
            raise BadInput(problem, folder, remedy="Give each episode a folder, and name cameras in letters.")
        field = "_".join(filter(None, (text.strip("_-. ") for text in texts))) or "video"
        found.setdefault(field, []).extend((Decimal(".".join(own[first : last + 1])), n) for n, own in files.items())
    return {
        field if len(found) > 1 else "video": Series(folder, *map(list, zip(*sorted(frames), strict=True)))
        for field, frames in found.items()
    }


def _read(description: cameras.Grouped, unit: Unit) -> Iterator[Entry]:
    path, own = description.episodes[unit.start]
    try:
        fields = _fields_of(description.inputs, own)
    except BadInput as error:
        yield failed(path, error, unit.size)
        return
    load = functools.partial(_load, fields, {"file_name": description.file_name(path)}, description.options)
    yield Entry(path, load, unit.size, max(len(series.names) for series in fields.values()), path)


def _load(fields: dict[str, Series], metadata: dict[str, Any], options: Options) -> Iterator[Item]:
    if not (kept := {name: series for name, series in fields.items() if options.keeps(name)}):
        raise BadInput("it has none of the cameras that are kept.")
    numbers = _numbers(kept)
    length, told = cameras.common_length({name: len(series.names) for name, series in kept.items()}, options)
    yield from told
    gaps, hashers = timeline.gaps(numbers[:length]), {name: xxhash.xxh3_64() for name in fields}

    def facts(done: int) -> Facts:
        """Reads the files that are no steps, or not yet."""
        rest = {name: hasher.copy() for name, hasher in hashers.items()}
        for name, series in fields.items():
            for file in series.names[done * (name in kept) :]:
                with contextlib.suppress(DataError):
                    rest[name].update(_bytes(series.folder, file))
        return Facts(id=cameras.episode_id(hasher.intdigest() for hasher in rest.values()))

    if gaps:  # the episodes that are cut from it need the id first
        yield facts(0)
    held: dict[str, list[Any]] = {name: [] for name in kept}
    size = 0
    for step in range(length):
        for name, series in kept.items():
            file = series.names[min(step, len(series.names) - 1)]
            try:
                data = _bytes(series.folder, file)
                image, findings = stills.load(data)
            except DataError as error:
                raise bad_input(error, series.folder.root / file) from error
            yield from findings
            hashers[name].update(data if step < len(series.names) else b"")
            held[name].append(image)
            size += len(image.files[0]) if isinstance(image, EncodedImages) else image.nbytes
        if size >= PIECE_BYTES or step + 1 in gaps or step + 1 == length:
            yield Episode({name: concatenated(images) for name, images in held.items()}, metadata)
            held, size = {name: [] for name in kept}, 0
        if step + 1 in gaps:
            yield Gap(f"its frames' numbers jump from {numbers[step]} to {numbers[step + 1]}.")
    if not gaps:
        yield facts(length)


def _bytes(folder: Input, name: str) -> bytes:
    limits.check("The file's size in bytes", folder.companions[name].size, limits.VALUE_BYTES)
    return (folder.root / name).read()


def _numbers(fields: dict[str, Series]) -> list[Decimal]:
    """Those of the steps. Every series must have each of them once, up to its end."""
    every = sorted({number for series in fields.values() for number in series.numbers})
    for name, (folder, own, files) in fields.items():
        if repeats := [file for file, (a, b) in zip(files[1:], itertools.pairwise(own), strict=True) if a == b]:
            raise BadInput(f"{repeats[0]} repeats a number. A folder must hold one episode, each frame once.", folder)
        if own != every[: len(own)]:
            lacking = min(set(every) - set(own))
            fixes = [Fix("to leave that out", drop=[name]), cameras.APART]
            raise BadInput(f"{name!r} lacks frame {lacking}, which others have.", fixes=fixes)
    return every


IMAGES = Format(
    "folders of images",
    _recognise,
    _probe,
    _read,
    accepts=cameras.OPTIONS,
    units=cameras.units,
    holds_only_frames=True,
    may_be_previews=True,
    sizes_may_differ=True,
)
