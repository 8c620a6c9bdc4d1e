"""Tells whether videos or folders of frames are episodes, or the cameras of one, and gives cameras one length."""

import contextlib
import functools
import os
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import xxhash

from converters.model.format import Description, Item, Unit
from converters.model.inputs import Input, natural_key
from converters.model.options import Options
from converters.model.refusals import ALIGN, BadInput, Fix, Question
from converters.readers import alignment
from pipeline.base.errors import DataError, UsageError, some
from pipeline.base.lazy import cached_property

OPTIONS = ("episode_per_file", "group_cameras", "align", "sidecars")
LAYOUT = ", a field for each camera (--episode-per-file makes each an episode)"
_FEW_CAMERAS, _MOST_CAMERAS, _SAMPLED = 4, 32, 16
_CAMERA = re.compile(  # or a kind of image
    r"(?i)(?<![a-z])(left|right|front|back|rear|top|side|wrist|head|hand|ego|overhead|gripper|cam(era)?|view|rgb|"
    r"colou?r|depth|disparity|ir|thermal|(jpeg)?images?|imgs?|frames|masks?|seg(mentation)?|semantic|instance|labels?|"
    r"annotations?|gt|flow|normals?)s?(?![a-z])"
)
_COUNTED_CAMERA = re.compile(r"(?i)(cam(era)?|view)[-_]?[0-9]{1,2}$")
_TASK = re.compile(r"(?i)(?<![a-z])(turn|move|push|pull|go|swipe|slide|wave|open|close|pick|walk)")
_EPISODE = re.compile(r"(?i)(ep(isode)?|traj(ectory)?|demo|rollout|run|trial|take|seq(uence)?|clip|scene)?[_-]?[0-9]+")
_SHARD = re.compile(r"(?i)(?!.*(cam(era)?|view)[-_]?[0-9]{1,2}\.tar).*[0-9].*\.tar")
APART = Fix("if each is an episode by itself", episode_per_file=True)

T = TypeVar("T")
Cameras = dict[str, int]  # each input's number by its camera's name, which is "" if it is the whole episode
Grouping = dict[str, Cameras]  # by the path without the camera's name


@dataclass(frozen=True, kw_only=True)
class Grouped(Description):
    episodes: Sequence[tuple[str, Cameras]]

    def file_name(self, path: str) -> str:
        return os.path.relpath(path.split("://")[-1], self._root)

    @cached_property
    def _root(self) -> str:
        return os.path.commonpath([os.path.dirname(path.split("://")[-1]) for path, _ in self.episodes])


def spread(items: Sequence[T]) -> Sequence[T]:
    return items[:: max(1, -(-len(items) // _SAMPLED))]


def group(inputs: Sequence[Input], length_of: Callable[[Input], int], options: Options) -> list[tuple[str, Cameras]]:
    """The episodes in order. `length_of` is asked for a few inputs, and only if their paths may name cameras."""
    paths = [str(own) if own.is_folder else os.path.splitext(str(own))[0] for own in inputs]
    groupings, question = [] if options.episode_per_file else _groupings(paths), None

    @functools.cache
    def length(number: int) -> int:
        with contextlib.suppress(DataError):  # it is refused when it is read
            return length_of(inputs[number])
        return 0

    for episodes, names in groupings:
        shared = spread([own for own in episodes.values() if len(own) > 1])
        is_inside = all(paths[number].endswith(f"/{name}") for name, number in shared[0].items())
        lengths = (list(filter(None, map(length, own.values()))) for own in shared)
        verdict = _are_cameras(episodes, names, filter(None, lengths), is_inside)
        if verdict or (verdict is None and options.group_cameras):
            return _in_order(episodes)
        if verdict is None and not question:
            problem = f"{some(names, 4)} may be cameras of one episode, or episodes. Names and lengths do not tell."
            fixes = [Fix("to make each a field of one episode", group_cameras=True), APART]
            question = Question(problem, inputs[min(shared[0].values())], fixes)
    if question:
        raise question
    if options.group_cameras and not groupings:
        raise UsageError("--group-cameras finds no paths like EPISODE/CAMERA or CAMERA/EPISODE. Leave it out.")
    if options.group_cameras:
        return _in_order(groupings[0][0])
    return [(str(own), {"": number}) for number, own in enumerate(inputs)]


def _in_order(episodes: Grouping) -> list[tuple[str, Cameras]]:
    return sorted(episodes.items(), key=lambda episode: natural_key(episode[0]))


def _groupings(paths: list[str]) -> list[tuple[Grouping, list[str]]]:
    """Each way to take names out of the paths that gives most episodes several, or gives only cameras' names."""
    splits: list[Callable[[str], tuple[str, str]]] = [functools.partial(_at_level, level) for level in (1, 2, 3)]
    cuts = [functools.partial(_at_word, word, side) for word in (1, 2, 3, 4, -1, -2, -3, -4) for side in (1, 0)]
    found, sample = [], spread(paths)
    for split in splits + [cut for cut in cuts if 2 * sum(bool(cut(path)[1]) for path in sample) > len(sample)]:
        episodes: Grouping = {}
        for number, (key, name) in enumerate(map(split, paths)):
            episodes.setdefault(key, {})[name] = number
        shared = [own for own in episodes.values() if len(own) > 1]
        names = sorted({name for own in shared for name in own})
        holds_all = sum(map(len, episodes.values())) == len(paths)  # not so with a.mp4 beside a.mkv
        are_all_named = all(name in names and is_camera(name) for own in episodes.values() for name in own)
        are_shards = any(_SHARD.fullmatch(name) for name in names)  # each may number its members from 0
        if (
            holds_all
            and not are_shards
            and (2 * len(shared) > len(episodes) or are_all_named)
            and len(names) <= _MOST_CAMERAS
        ):
            found.append((episodes, names))
    return sorted(found, key=lambda each: _rank(*each))


def _rank(episodes: Grouping, names: list[str]) -> tuple[int, int]:
    """Named cameras come first, and of those the fewest in numbered episodes: left and right, not 0_left and 1_left."""
    return (not all(_numbered(episodes)), len(names)) if all(map(is_camera, names)) else (2, 0)


def _numbered(episodes: Grouping) -> list[re.Match[str] | None]:
    return [_EPISODE.fullmatch(path.rpartition("/")[2]) for path in episodes]


def _at_level(level: int, path: str) -> tuple[str, str]:
    parts = path.split("/")
    name = parts.pop(-level) if len(parts) > level else ""
    return "/".join(parts), name


def _at_word(word: int, side: int, path: str) -> tuple[str, str]:
    """For episode_0_left and left_0. The episode's part has a number."""
    folder, _, stem = path.rpartition("/")
    joints = list(re.finditer(r"[-_. ]+", stem))
    if abs(word) > len(joints):
        return path, ""
    joint = joints[word - (word > 0)]
    halves = stem[: joint.start()], stem[joint.end() :]
    key, name = halves[1 - side], halves[side]
    is_sound = name[:1].isalpha() and not (_EPISODE.match(name) or is_camera(key)) and re.search("[0-9]", key)
    is_telling = is_camera(name) or ((numbered := _EPISODE.fullmatch(key)) and numbered[1])
    return (f"{folder}/{key}", name) if is_sound and is_telling else (path, "")


def is_camera(name: str) -> bool:
    return bool(_CAMERA.search(name)) and not _TASK.search(name)


def _are_cameras(episodes: Grouping, names: list[str], sample: Iterable[list[int]], is_inside: bool) -> bool | None:
    """None if both readings are plausible. `sample` has some episodes' lengths. `is_inside` is for EPISODE/CAMERA."""
    are_named, numbered = all(map(is_camera, names)), _numbered(episodes)
    are_words_in_numbered = is_inside and all(numbered) and not re.search("[0-9]", "".join(names))
    are_words_in_episodes = are_words_in_numbered and all(own and own[1] for own in numbered)
    is_grid = 2 * sum(len(own) == len(names) for own in episodes.values()) > len(episodes)
    if not (are_named or are_words_in_episodes or (is_grid and len(episodes) > 1)):
        return False
    lengths = list(sample)
    agreeing = [own[0] for own in lengths if max(own) - min(own) <= 1]
    agree, are_equal = 2 * len(agreeing) >= len(lengths), all(len(set(own)) == 1 for own in lengths)
    if are_named:
        are_counted = len({re.sub("[0-9]", "", name) for name in names}) == 1 and not _COUNTED_CAMERA.search(names[0])
        if are_counted and (not is_grid or re.search("[0-9]{3}", names[0])):  # as IMG_0001 is
            return None if is_grid and are_equal and len(episodes) > 1 else False
        if are_counted and (len(episodes) == 1 or len(names) > _FEW_CAMERAS):
            return None if are_equal else False
        return agree or None
    if all(map(_EPISODE.fullmatch, names)):  # unless they are serial numbers
        return None if are_equal and len(set(agreeing)) > 2 else False
    if len(episodes) == 1 or not is_grid:
        return None if agree else False
    if are_equal and (len(set(agreeing)) > 1 or are_words_in_numbered):
        return True
    are_hinted_at = are_words_in_episodes or 2 * sum(map(is_camera, names)) >= len(names)
    return None if are_equal or (agree and len(set(agreeing)) > 2) or are_hinted_at else False


def units(description: Grouped, size: int) -> list[Unit]:
    return [
        Unit(min(own.values()), sum(description.inputs[number].size for number in own.values()), start)
        for start, (_, own) in enumerate(description.episodes)
    ]


def episode_id(ids: Iterable[int]) -> int:
    """From its cameras' own, whatever they are called."""
    return xxhash.xxh3_64_intdigest(b"".join(sorted(own.to_bytes(8, "little") for own in ids)))


def common_length(lengths: Mapping[str, int], options: Options, more: Iterable[Fix] = ()) -> tuple[int, list[Item]]:
    longest, shortest = max(lengths, key=lengths.__getitem__), min(lengths, key=lengths.__getitem__)
    difference, usual = lengths[longest] - lengths[shortest], statistics.mode(sorted(lengths.values(), reverse=True))
    if difference <= bool(options.align):
        return alignment.common_length(lengths, options.align)
    drop = Fix("to leave that out", drop=[name for name, own in lengths.items() if own != usual])
    problem = f"{shortest!r} has {lengths[shortest]:,} frames, but {longest!r} has {lengths[longest]:,}."
    raise BadInput(problem, fixes=[*ALIGN * (difference == 1), *more, drop, APART])
