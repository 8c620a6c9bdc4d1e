"""Tells `.npy` files that hold a field each, as `obs.npy` and `actions.npy` do, from those that hold an episode."""

import io
import itertools
import re
from collections.abc import Collection, Mapping, Sequence

from converters.model.inputs import SPLITS, Input
from converters.model.refusals import Fix, unknown_layout
from converters.readers import timeline
from converters.readers.numpy import npy
from converters.readers.tables.groups import EPISODE_WORDS
from pipeline.base.errors import DataError, some

_SPLIT = rf"(?<![a-z])(?:{'|'.join(SPLITS)})(?![a-z])"
# What the files of one episode may share in their names, the surest first.
_KEYS = [re.compile(f"(?i){key}|{_SPLIT}") for key in (rf"(?<![a-z])(?:{EPISODE_WORDS})[_-]?[0-9]+", "[0-9]+", "$^")]
_MOST_FIELDS = 64


def grouped(starts: Mapping[str, bytes]) -> list[list[str]]:
    """The files of each episode, given their first bytes."""
    for key in _KEYS:
        groups: dict[tuple[str, ...], list[str]] = {}
        for name in starts:
            groups.setdefault(tuple(key.findall(_stem(name))), []).append(name)
        is_keyed = key is _KEYS[-1] or 2 * len(groups.get((), ())) < len(starts) >= 1.5 * len(groups)
        if is_keyed and any(_are_fields(names, starts) for names in itertools.islice(groups.values(), 8)):
            return list(groups.values())
    return [[name] for name in starts]


def fields(files: Collection[str]) -> list[str]:
    """The names of one episode's files, without what says which episode it is."""
    stems = list(map(_stem, files))
    key = next(key for key in _KEYS if key is _KEYS[-1] or _is_shared(key, stems))
    return [key.sub("", stem).strip("_-. ") if _is_shared(key, stems) else stem for stem in stems]


def _is_shared(key: re.Pattern[str], stems: list[str]) -> bool:
    found = {tuple(key.findall(stem)) for stem in stems}
    return len(found) == 1 and found != {()}


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.npy$", "", name)


def _are_fields(files: list[str], starts: Mapping[str, bytes]) -> bool:
    """Whether two of them are equally long, and differ in their steps' type or in what their names say they hold."""
    if not 1 < len(files) <= _MOST_FIELDS:
        return False
    names, found = fields(files), []
    if len(set(names)) < len(names) or any(re.fullmatch(rf"(?i)({EPISODE_WORDS})?[_-]?[0-9]*", name) for name in names):
        return False
    for name, file in zip(names, files, strict=True):
        try:
            shape, _, dtype = npy.read_header(io.BytesIO(starts[file]))
        except DataError:  # reported when it is read
            continue
        if shape:
            found.append((shape[0], re.sub("[0-9]", "", name), (shape[1:], dtype, timeline.step_words(name))))
    return any(abs(a[0] - b[0]) <= 1 and a[1] != b[1] and a[2] != b[2] for a, b in itertools.combinations(found, 2))


def check_are_episodes(inputs: Sequence[Input]) -> None:
    """Asks about lone files whose names or folders recur as those of fields do."""
    lone = [own.location for own in inputs if not own.companions and own.location.name.lower().endswith(".npy")]
    if len({file.name for file in lone}) == len(lone):
        return
    words = sorted({file.name for file in lone if not re.search("[0-9]", file.name)})
    folders = sorted({file.parent.name for file in lone})
    if len(words) > 1:
        problem = f"{some(words, 3)} repeat from folder to folder, like the fields of episodes."
    elif len(set(map(timeline.step_words, folders))) > 1:
        problem = f"The folders {some(folders, 3)} hold files of the same names, like the fields of episodes."
    else:
        return
    raise unknown_layout(problem, fixes=[Fix("if each file is an episode", episode_per_file=True)])
