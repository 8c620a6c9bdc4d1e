"""The list of episodes in `meta/`, and their splits."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from converters.model.inputs import Input, natural_key
from converters.model.refusals import BadInput
from converters.readers.arrow import Parquet
from converters.readers.lerobot.info import Info, filled
from converters.readers.metadata import count, described
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError

TRAIN, NO_SPLIT = "train", "unassigned"
_BOOKKEEPING = ("episode_index", "length", "tasks", "dataset_from_index", "dataset_to_index")
_BOOKKEEPING_GROUPS = ("data/", "videos/", "stats/", "meta/")


class Pointer(NamedTuple):
    """Where an episode is said to lie in a camera's video, in seconds. What is null is empty, or NaN."""

    path: str
    start: float
    end: float


class ListedEpisode(NamedTuple):
    number: int
    length: int
    data_path: str
    videos: Mapping[str, Pointer]
    tasks: Sequence[str]
    extras: Mapping[str, Any]  # what else the list says of it


def listed_episodes(given: Input, info: Info) -> tuple[list[ListedEpisode], list[BadInput]]:
    """In the order of their numbers, and what is wrong with the others. A killed session leaves an unfinished list."""
    found: dict[int, list[ListedEpisode]] = defaultdict(list)
    problems: list[BadInput] = []

    @contextlib.contextmanager
    def noted() -> Iterator[None]:
        try:
            with described(given):
                yield
        except BadInput as problem:
            problems.append(problem)

    for path in parquet_files(given, "meta/episodes") if info.has_shared_files else ["meta/episodes.jsonl"]:
        with noted():
            for row in records(given, path):
                with noted():
                    episode = _listed(info, parsed(row, path))
                    found[episode.number].append(episode)
    for number in [number for number, own in found.items() if own.count(own[0]) < len(own)]:
        problems.append(BadInput(f"episode {number} is listed twice in meta/, in different ways.", given))
        del found[number]
    if not found:
        raise problems[0] if problems else DataError("meta/ lists no episodes. If this is a download, fetch all of it.")
    return [found[number][0] for number in sorted(found)], problems


def parquet_files(given: Input, folder: str) -> list[str]:
    paths = (path for path in given.companions if path.startswith(f"{folder}/") and path.endswith(".parquet"))
    return sorted((path for path in paths if "/." not in path), key=natural_key)


def records(given: Input, path: str) -> Iterator[Any]:
    """A table's rows, or numbered lines of JSON. Those are `parsed` apart, so that a bad one costs no other."""
    file = given.companion(path)
    if path.endswith(".parquet"):
        with contextlib.closing(Parquet(file, path)) as table:
            yield from table.records([name for name in table.columns if not name.startswith("stats/")])
        return
    limits.check(f"{path}: the size in bytes", file.size, limits.JSON_BYTES)
    yield from (pair for pair in enumerate(file.location.read(0, file.size).splitlines(), 1) if pair[1].strip())


def parsed(record: Any, path: str) -> dict[str, Any]:
    return record if isinstance(record, dict) else jsonfile.parse_object(record[1], f"{path}, line {record[0]},")


def _listed(info: Info, row: dict[str, Any]) -> ListedEpisode:
    number = count("An episode's number", row["episode_index"])

    def path(template: str, prefix: str, camera: str = "") -> str:
        place = row.get(f"{prefix}/chunk_index", number // info.chunk_size), row.get(f"{prefix}/file_index", 0)
        if any(math.isnan(_finite(own)) for own in place):
            return ""
        chunk, file = (count(f"A file's number for episode {number}", own) for own in place)
        return filled(template, number, chunk, file, camera)

    def pointer(camera: str) -> Pointer:
        start, end = row.get(f"videos/{camera}/from_timestamp", 0), row.get(f"videos/{camera}/to_timestamp")
        return Pointer(path(info.video_path, f"videos/{camera}", camera), _finite(start), _finite(end))

    tasks = row["tasks"] if isinstance(row.get("tasks"), list) else [row.get("tasks")]
    extras = (key for key in row if key not in _BOOKKEEPING and not f"{key}/".startswith(_BOOKKEEPING_GROUPS))
    return ListedEpisode(
        number,
        count(f"The length of episode {number}", row["length"]),
        path(info.data_path, "data"),
        {camera: pointer(camera) for camera in info.cameras},
        [task for task in tasks if task and isinstance(task, str)],
        {key: row[key] for key in extras if row[key] is not None},
    )


def _finite(value: Any) -> float:
    return math.nan if value is None or not math.isfinite(value) else float(value)


def by_split(info: Info, listed: Sequence[ListedEpisode]) -> dict[str, list[ListedEpisode]]:
    """Only the splits that have episodes. LeRobot writes 0:total_episodes for "all", and the two go stale together."""
    if [(span.start, span.stop) for span in info.splits.values()] in ([], [(0, info.total_episodes)]):
        return {next(iter(info.splits), TRAIN): list(listed)}
    found = {name: [episode for episode in listed if episode.number in span] for name, span in info.splits.items()}
    rest = [episode for episode in listed if not any(episode.number in span for span in info.splits.values())]
    found[NO_SPLIT] = found.get(NO_SPLIT, []) + rest
    return {name: own for name, own in found.items() if own}
