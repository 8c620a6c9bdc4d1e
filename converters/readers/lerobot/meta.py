"""The lists of episodes and tasks, and the splits."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from converters.model.inputs import natural_key
from converters.readers.lerobot.info import Info, filled
from converters.readers.whole.arrow import Parquet
from converters.readers.whole.folder import Folder
from converters.readers.whole.reader import count
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError

NO_SPLIT = "unassigned"
_KNOWN_KEYS = ("episode_index", "length", "tasks", "dataset_from_index", "dataset_to_index")
_KNOWN_PREFIXES = ("data/", "videos/", "stats/", "meta/")


class Stretch(NamedTuple):
    """Where an episode is said to lie in a camera's video."""

    path: str
    start: float | None  # in seconds


class Listed(NamedTuple):
    number: int
    length: int
    data_path: str
    videos: dict[str, Stretch]


def episodes(folder: Folder, info: Info, files: Collection[str]) -> tuple[list[Listed], list[str]]:
    """The episodes in the order of their numbers, and the keys of their descriptions that are not read."""
    found: dict[int, Listed] = {}
    unread: dict[str, None] = {}
    for row in _episode_rows(folder, info, files):
        episode = _listed(info, row)
        if found.setdefault(episode.number, episode) != episode:
            raise DataError(f"episode {episode.number} is listed twice in meta/, in different ways.")
        unread |= dict.fromkeys(key for key in row if key not in _KNOWN_KEYS and not key.startswith(_KNOWN_PREFIXES))
    if not found:
        raise DataError("meta/ lists no episodes. If this is a download, fetch all of meta/.")
    return [found[number] for number in sorted(found)], list(unread)


def _episode_rows(folder: Folder, info: Info, files: Collection[str]) -> Iterator[dict[str, Any]]:
    if not info.has_shared_files:
        yield from _lines(folder, "meta/episodes.jsonl")
        return
    for path in parquet_files(files, "meta/episodes"):
        yield from _rows(folder, path)


def parquet_files(files: Collection[str], folder: str) -> list[str]:
    paths = (path for path in files if path.startswith(f"{folder}/") and path.endswith(".parquet") and "/." not in path)
    return sorted(paths, key=natural_key)


def _lines(folder: Folder, path: str) -> Iterator[dict[str, Any]]:
    text = folder.file(path).read(0, limits.JSON_BYTES + 1)
    limits.check(f"{path}: the size in bytes", len(text), limits.JSON_BYTES)
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            yield jsonfile.parse_object(line, f"{path}, line {number},")


def _rows(folder: Folder, path: str) -> Iterator[dict[str, Any]]:
    with contextlib.closing(Parquet(folder.file(path), path)) as table:
        yield from table.records([name for name in table.columns if not name.startswith("stats/")])


def _listed(info: Info, row: dict[str, Any]) -> Listed:
    number = count("An episode's number", row["episode_index"])

    def path(template: str, prefix: str, **more: str) -> str:
        chunk = count(f"The chunk of episode {number}", row.get(f"{prefix}/chunk_index", number // info.chunk_size))
        file = count(f"The file of episode {number}", row.get(f"{prefix}/file_index", 0))
        names = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file}
        return filled(template, episode_index=number, **names, **more)

    def stretch(camera: str) -> Stretch:
        start = row.get(f"videos/{camera}/from_timestamp")
        start = float(start) if start is not None and math.isfinite(start) else None
        return Stretch(path(info.video_path, f"videos/{camera}", video_key=camera), start)

    length = count(f"The length of episode {number}", row["length"])
    return Listed(number, length, path(info.data_path, "data"), {camera: stretch(camera) for camera in info.cameras})


def texts(folder: Folder, info: Info, name: str) -> dict[int, str]:
    """The text of each task or subtask by its number, in the order of the file."""
    path = f"meta/{name}s.{'parquet' if info.has_shared_files else 'jsonl'}"
    found: dict[int, str] = {}
    for place, row in enumerate(_rows(folder, path) if info.has_shared_files else _lines(folder, path)):
        number = count(f"A number in {path}", row.get(f"{name}_index", place))
        text = row.get(name, row.get("__index_level_0__"))
        if not isinstance(text, str) or found.setdefault(number, text) != text:
            raise DataError(f"{path} has no text, or two, for {name} {number}.")
    return found


def splits(info: Info, listed: Sequence[Listed]) -> dict[str, list[Listed]]:
    """A lone split gets all episodes, since its range goes stale."""
    found = {name: [episode for episode in listed if episode.number in span] for name, span in info.splits.items()}
    found = {name: own for name, own in found.items() if own}
    if len(found) < 2:
        return {name: list(listed) for name in found}
    if rest := unassigned(info, listed):
        found[NO_SPLIT] = found.get(NO_SPLIT, []) + rest
    return found


def unassigned(info: Info, listed: Sequence[Listed]) -> list[Listed]:
    return [episode for episode in listed if not any(episode.number in span for span in info.splits.values())]
