"""Tells whether folders of frames are episodes, or the cameras or kinds of one: EPISODE/CAMERA/ and KIND/CLIP/."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pipeline.base.errors import some

_LEVELS = (1, 2, 3)  # counted from the frames up
_STREAM = re.compile(
    r"(?i)(?<![a-z])(left|right|front|back|rear|top|side|wrist|head|hand|ego|overhead|gripper|cam(era)?|view|rgb|"
    r"colou?r|depth|disparity|ir|thermal|(jpeg)?images?|imgs?|frames|masks?|seg(mentation)?|semantic|instance|labels?|"
    r"annotations?|gt|flow|normals?)s?(?![a-z])"
)
_TASK_WORD = re.compile(r"(?i)(?<![a-z])(turn|move|push|pull|go|swipe|slide|wave|open|close|pick|walk)")
_EPISODE = re.compile(r"(?i)(ep(isode)?|traj(ectory)?|demo|rollout|run|trial|take|seq(uence)?|clip|scene)?[_-]?[0-9]+")

Streams = dict[str, str]  # each folder by its field's name, which is "" if the folder is the whole episode


class Grouping(NamedTuple):
    episodes: dict[str, Streams]  # by the path without the level that names the streams
    doubt: str = ""


def separate(steps: Mapping[str, int]) -> Grouping:
    return Grouping({folder: {"": folder} for folder in steps})


def group(steps: Mapping[str, int]) -> Grouping:
    """`steps` has each folder's number of frames."""
    doubt = ""
    for level in _LEVELS:
        episodes = _by_level(steps, level)
        names = sorted({name for streams in episodes.values() for name in streams})
        shared = [streams for streams in episodes.values() if len(streams) > 1]
        if 2 * len(shared) <= len(episodes):
            continue
        lengths = [{steps[folder] for folder in streams.values()} for streams in shared]
        agree = 2 * sum(len(own) == 1 for own in lengths) >= len(lengths)
        are_named_so = all(map(is_stream, names))
        is_grid = all(len(streams) == len(names) for streams in episodes.values())
        if agree and (are_named_so or (is_grid and _belong_together(episodes, names, lengths, level))):
            return Grouping(episodes)
        if are_named_so or (agree and is_grid and not all(map(_EPISODE.fullmatch, names))):
            doubt = doubt or (
                f"Each of the {len(steps):,} folders is taken for an episode. If {some(names, 3)} are cameras or "
                f"kinds, there are {len(episodes):,}: give them equal lengths, and names like cam_{names[0]}."
            )
    return separate(steps)._replace(doubt=doubt)


def is_stream(name: str) -> bool:
    return bool(_STREAM.search(name)) and not _TASK_WORD.search(name)


def _by_level(steps: Mapping[str, int], level: int) -> dict[str, Streams]:
    episodes: dict[str, Streams] = {}
    for folder in steps:
        parts = folder.split("/")
        name = parts.pop(-level) if len(parts) > level else ""
        episodes.setdefault("/".join(parts), {})[name] = folder
    return episodes


def _belong_together(episodes: Mapping[str, Streams], names: list[str], lengths: list[set[int]], level: int) -> bool:
    """For names that say nothing: the lengths vary in step, or they are words inside numbered episodes."""
    if len(episodes) < 2 or any(len(own) > 1 for own in lengths) or all(map(_EPISODE.fullmatch, names)):
        return False
    are_numbered = level == 1 and all(_EPISODE.fullmatch(path.rpartition("/")[2]) for path in episodes)
    return len(set().union(*lengths)) > 1 or (are_numbered and not re.search("[0-9]", "".join(names)))
