"""Video files and animations. Each is an episode, or one of an episode's cameras."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from converters.model.episode import Episode
from converters.model.findings import Finding
from converters.model.format import Entry, Facts, Format, Gap, Item, Unit
from converters.model.inputs import Folder, Input
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix, bad_input
from converters.readers.media import cameras, embedded, stills
from converters.readers.media.cameras import Grouped
from converters.readers.media.keeping import DECODED_EXPANSION
from converters.readers.videos import animations, footage
from pipeline.base.errors import DataError
from pipeline.store.toolkit import VIDEO

_PEEKED_STEPS = 32
_VOTERS = 5  # since an animation of one frame looks like any image. PNGs are mostly frames, and one is asked


def _has_magic(start: bytes) -> bool:
    others = (b"OggS", b"FLV\x01", b"\x00\x00\x01\xba", b"DKIF")
    return embedded.is_video(start) or start[4:8] in (b"moov", b"mdat") or start.startswith(others)


def _recognise_videos(folder: Folder) -> Iterator[Input]:
    yield from map(folder.file, stills.without_images(folder).with_magic(_has_magic))
    yield from _recognise_animations(folder) if folder.has_named_files else ()


def _recognise_animations(folder: Folder) -> Iterator[Input]:
    """There may be millions of frames, so a few files decide for all with their suffix."""
    for suffix in animations.SUFFIXES:
        names = [name for name in folder.files if name.lower().endswith(suffix)]
        telling = cameras.spread(list(filter(stills.is_numbered, names)) or names)
        votes = (animations.is_animation(folder.file(name)) for name in telling)
        cast = list(itertools.islice((vote for vote in votes if vote is not None), 1 if suffix == ".png" else _VOTERS))
        if cast and 2 * sum(cast) >= len(cast):
            if 2 * len(names) < sum(map(stills.is_named_so, folder.files)):  # among photos, each speaks for itself
                names = [name for name in names if animations.is_animation(folder.file(name)) is not False]
            yield from (folder.file(name, is_weak=not folder.has_named_files) for name in names)


def _probe(inputs: Sequence[Input], options: Options) -> Grouped:
    episodes = cameras.group(inputs, footage.length, options)
    names = list(dict.fromkeys(name or "video" for _, own in episodes for name in own))
    options = options.bound([*names, "file_name"])
    wanted = [name for name in names if options.keeps(name) and not options.recodes(name)]
    sample = [(name or "video", inputs[number]) for _, own in cameras.spread(episodes) for name, number in own.items()]
    packed = [name for name in wanted if any(footage.can_keep(file) for own, file in sample if own == name)]
    return Grouped(
        inputs=inputs,
        options=options,
        layout="video files" + cameras.LAYOUT * ("" not in episodes[0][1]),
        names=[*names, "file_name"],
        codecs=dict.fromkeys(packed, VIDEO.name),
        has_ids=True,
        compressed=True,
        expansion=1 if packed == list(filter(options.keeps, names)) else DECODED_EXPANSION,
        episodes=episodes,
    )


def _frame_sizes(description: Grouped, name: str) -> Iterator[tuple[int, ...]]:
    numbers = (
        number for _, own in description.episodes for camera, number in own.items() if (camera or "video") == name
    )
    return filter(None, (footage.frame_size(description.inputs[number]) for number in numbers))


def _read(description: Grouped, unit: Unit) -> Iterator[Entry]:
    path, own = description.episodes[unit.start]
    files = {name or "video": description.inputs[number] for name, number in own.items()}
    first = description.inputs[unit.input]
    file_name = first.location.name if "" in own else description.file_name(path)
    load = functools.partial(_load, description, files, {"file_name": file_name})
    steps = footage.rough_length(first, description.options)
    media = {name: description.inputs[number].location for name, number in own.items()}
    yield Entry(path, load, unit.size, steps, peek=functools.partial(load, _PEEKED_STEPS), media=media)


def _load(
    description: Grouped, files: dict[str, Input], metadata: dict[str, Any], most: int | None = None
) -> Iterator[Item]:
    options, found = description.options, {}
    for name, file in files.items():
        try:
            found[name] = footage.of(file, options, None if options.recodes(name) else name in description.codecs, most)
        except DataError as error:
            if options.keeps(name):
                raise bad_input(error, file) from error
    if not (kept := {name: own for name, own in found.items() if options.keeps(name)}):
        raise BadInput("it has none of the cameras that are kept.")
    yield Facts(id=cameras.episode_id(own.id for own in found.values()))
    for name, own in kept.items() if options.fps and description.sidecars else ():
        if own.resampled:
            own.resampled.camera = name
            yield own.resampled
    rates = [own.fps for own in kept.values()]
    is_shared = all(rate and rates[0] and abs(rate / rates[0] - 1) < 0.01 for rate in rates)
    resample = [] if is_shared or not any(rates) else [Fix("to give all one rate", fps=min(filter(None, rates)))]
    streams = {name: _located(own.parts, files[name]) for name, own in kept.items()}
    for item in _in_step(streams, options, resample):
        yield Episode(item, metadata, fps=rates[0] if is_shared else None) if isinstance(item, dict) else item


def _located(parts: Iterator[footage.Part], file: Input) -> Iterator[footage.Part]:
    is_empty = True
    try:
        for part in parts:
            is_empty &= isinstance(part, Finding)
            yield part._replace(where=str(file)) if isinstance(part, Finding) else part
    except DataError as error:
        raise bad_input(error, file) from error
    if is_empty:
        raise BadInput("it holds no frame that can be decoded.", file)


def _in_step(
    streams: dict[str, Iterator[footage.Part]], options: Options, fixes: list[Fix]
) -> Iterator[dict[str, Any] | Item]:
    """Cuts the cameras' pieces to equal lengths. Their own are known only once all has been decoded."""
    held: dict[str, Any] = dict.fromkeys(streams, ())
    lengths, last, has_ended = dict.fromkeys(streams, 0), {}, False
    while not has_ended:
        gap = None
        for name in [*streams, *streams]:  # once one has ended, the others are read to their ends
            while has_ended or not len(held[name]):
                if (part := next(streams[name], None)) is None:
                    has_ended = True
                    break
                if isinstance(part, Finding):
                    yield part
                elif isinstance(part, Gap):
                    gap = part
                else:
                    held[name], lengths[name] = part, lengths[name] + len(part)
        if not has_ended:
            count = min(map(len, held.values()))
            last = {name: own[:count] if len(own) > count else own for name, own in held.items()}
            held = {name: own[count:] if len(own) > count else () for name, own in held.items()}
            yield from [gap] if gap else []
            yield last
    length, told = cameras.common_length(lengths, options, fixes)
    yield from told
    if length > min(lengths.values()):
        yield {name: own if len(own) else last[name][-1:] for name, own in held.items()}


VIDEOS: Format[Grouped] = Format(
    "video files",
    _recognise_videos,
    _probe,
    _read,
    accepts=cameras.OPTIONS,
    units=cameras.units,
    name_hint=r"\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|m?ts|wmv|asf|y4m|ivf|h?26[45]|hevc)$",
    holds_only_frames=True,
    sizes_may_differ=True,
    frame_sizes=_frame_sizes,
)
# Those that were not named. Beside any other input they are previews.
ANIMATIONS = replace(VIDEOS, name="animations", recognise=_recognise_animations, name_hint="", may_be_previews=True)
