"""One LeRobot dataset: what it holds, what a download lacks, and what is there but will not be converted."""

import contextlib
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from converters.model.episode import PIECE_BYTES
from converters.model.findings import Finding
from converters.model.inputs import Input
from converters.model.options import Options
from converters.model.refusals import SKIP, BadInput, Fix
from converters.readers import arrow
from converters.readers.lerobot import columns, texts
from converters.readers.lerobot.episodes import NO_SPLIT, ListedEpisode, by_split, listed_episodes, parquet_files
from converters.readers.lerobot.info import Info, read_info, top_folder
from converters.readers.lerobot.joints import Joints, joints_of
from converters.readers.lerobot.rows import RowRange, RowReader, rows_in, scan
from pipeline.base.errors import DataError, some

_SAMPLED_EPISODES = 5
_RECORDED = re.compile(r"(?i)\.(jsonl|parquet|csv)$|annotat|caption|instruct|language|task")  # of files in meta/


@dataclass(frozen=True)
class LeRobotDataset:
    """What its description and a sample of its rows say.

    Args:
        scanned: Each episode's rows, where episodes share files.
        lacking: By episode, why its rows (under "") or a camera's video cannot be read.
        in_video: The episodes in each camera's files.
        left_out: Columns that are empty, or that few files have.
        has_listed_task: Whether `task` comes from the list of episodes, since the rows lead to none.
        has_more_tasks: Whether that list has tasks to which the rows do not lead.
        videos: A cache of each camera's last video, which the next unit may need too.
    """

    input: Input
    info: Info
    episodes: Sequence[ListedEpisode]
    scanned: Mapping[int, list[RowRange]] | None
    lacking: Mapping[int, Mapping[str, str]]
    in_video: Mapping[tuple[str, str], list[ListedEpisode]]
    columns: Sequence[str]
    left_out: Sequence[str]
    lookups: Mapping[str, texts.Lookup]
    has_listed_task: bool
    has_more_tasks: bool
    joints: Sequence[Joints]
    problems: Sequence[BadInput]
    findings: Sequence[Finding]
    videos: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def names(self) -> list[str]:
        declared = [name for name in self.info.features if name not in self.left_out]
        return list(dict.fromkeys([*declared, *self.columns, *self.lookups, *["task"] * self.has_listed_task]))


def open_dataset(given: Input, options: Options) -> LeRobotDataset:
    info = read_info(given)
    episodes, problems = listed_episodes(given, info)
    data_files = parquet_files(given, top_folder(info.data_path))
    scanned, unreadable = scan(given, data_files) if info.has_shared_files else (None, [])
    lacking = _lacking(given, episodes, scanned, unreadable)
    in_video = defaultdict(list)
    for episode in episodes:
        for camera, pointer in episode.videos.items():
            in_video[camera, pointer.path].append(episode)

    sample = _sample(given, info, [own for own in episodes if "" not in lacking.get(own.number, ())], scanned)
    tables = [table for _, table in sample]
    seen = Counter(name for table in tables for name in table.column_names)
    filled = {n for table in tables for n in table.column_names if not columns.is_empty(table[n], info.feature(n))}
    left_out = [n for n in seen if n not in filled or (n not in info.features and 2 * seen[n] < len(tables))]
    stored = [name for name in dict.fromkeys([*info.features, *seen]) if name not in (*info.cameras, *left_out)]
    lookups = texts.lookups(given, ("parquet", "jsonl")[:: 1 if info.has_shared_files else -1], stored, tables)
    if "task" in lookups and lookups["task"].problem and all(len(episode.tasks) == 1 for episode in episodes):
        del lookups["task"]
    has_listed_task = "task" not in (*lookups, *stored) and any(episode.tasks for episode in episodes)
    has_more_tasks = not has_listed_task and any(texts.untold(own, lookups, [table]) for own, table in sample)

    findings = [*_unconverted(given, info, episodes, scanned, unreadable), *_notes(info, episodes, tables, options)]
    findings += [Finding(f"{name!r} has no values, and is left out", "", True) for name in seen if name not in filled]
    findings, joints = [own._replace(where=str(given)) for own in findings], joints_of(given, info)
    return LeRobotDataset(
        given, info, episodes, scanned, lacking, dict(in_video), stored, left_out, lookups, has_listed_task,
        has_more_tasks, joints, problems, findings,
    )  # fmt: skip


def plain_columns(info: Info, file: arrow.Parquet) -> list[str]:
    return [name for name in file.columns if not info.feature(name).is_visual]


def _sample(
    given: Input, info: Info, episodes: Sequence[ListedEpisode], scanned: Mapping[int, list[RowRange]] | None
) -> list[tuple[ListedEpisode, Any]]:
    """The first rows of episodes that are spread out, so that no one file decides for all."""
    sample = []
    with contextlib.closing(RowReader(given, scanned)) as rows:
        for episode in episodes[:: math.ceil(len(episodes) / _SAMPLED_EPISODES) or 1]:
            with contextlib.suppress(DataError):
                file = rows.file((runs := rows.of(episode))[0].path)
                steps = max(1, PIECE_BYTES // file.row_bytes)
                sample.append((episode, rows.read(runs, plain_columns(info, file), 0, steps)))
    return sample


def _lacking(
    given: Input, episodes: Sequence[ListedEpisode], scanned: Mapping[int, list[RowRange]] | None, unreadable: list[str]
) -> dict[int, dict[str, str]]:
    @functools.cache
    def problem(path: str) -> str:
        try:
            return "" if path and given.companion(path) else "its pointer to a file is null."
        except DataError as error:
            return str(error)

    def of(episode: ListedEpisode) -> dict[str, str]:
        if scanned is None:
            rows = problem(episode.data_path)
        elif episode.length and episode.number not in scanned:
            own = [text for text in unreadable if text.startswith(episode.data_path)]
            rows = problem(episode.data_path) or [*own, *unreadable, "no data file has its rows."][0]
        else:
            rows = ""
        found = {"": rows} | {camera: problem(pointer.path) for camera, pointer in episode.videos.items()}
        return {key: text for key, text in found.items() if text}

    return {episode.number: own for episode in episodes if (own := of(episode))}


def complete(dataset: LeRobotDataset, options: Options) -> tuple[list[ListedEpisode], list[BadInput]]:
    """Its split's episodes that have their files, and a problem for each other. The first says all that is lacking."""
    for name, lookup in dataset.lookups.items():
        if lookup.problem and options.keeps(name):
            raise BadInput(lookup.problem, dataset.input, [Fix("to do without the text", drop=[name])])
    episodes = by_split(dataset.info, dataset.episodes)[part] if (part := dataset.input.part) else dataset.episodes
    cameras = list(filter(options.keeps, dataset.info.cameras))
    with_rows = [own for own in dataset.episodes if "" not in dataset.lacking.get(own.number, ())]
    absent = [c for c in cameras if with_rows and all(c in dataset.lacking.get(own.number, ()) for own in with_rows)]
    lacks = {own.number: dataset.lacking.get(own.number, {}) for own in episodes}
    why = {number: [own[key] for key in ("", *cameras) if key in own] for number, own in lacks.items()}
    whole = [episode for episode in episodes if not why[episode.number]]
    if len(whole) == len(episodes):
        return whole, []
    here = sum(own.keys().isdisjoint({"", *cameras} - set(absent)) for own in lacks.values())
    told = some(dict.fromkeys(text.rstrip(".") for own in why.values() for text in own), 6)
    summary = f"{'Apart from that video, ' * bool(absent)}{here:,} of {len(episodes):,} episodes are whole."
    short = absent or [c for c in cameras if any(c in own and "" not in own for own in lacks.values())]
    fixes = [Fix("to do without that video", drop=short)] if short else []
    if absent:
        fixes = [fix.then(SKIP) if here < len(episodes) else fix for fix in fixes]
        raise BadInput(f"it is incomplete: {told}. {summary}", dataset.input, fixes, "Or fetch the rest.")
    first, *rest = [BadInput(own[0], f"{dataset.input}, episode {number}") for number, own in why.items() if own]
    if not options.skips_errors:
        first = BadInput(f"the dataset is incomplete: {told}. {summary}", first.where, fixes, "Or fetch the rest.")
    return whole, [first, *rest]


def _unconverted(
    given: Input,
    info: Info,
    episodes: Sequence[ListedEpisode],
    scanned: Mapping[int, list[RowRange]] | None,
    unreadable: Sequence[str],
) -> Iterator[Finding]:
    lengths = {episode.number: episode.length for episode in episodes}
    if more := [number for number, runs in (scanned or {}).items() if rows_in(runs) > lengths.get(number, 0)]:
        yield lost("unlisted_rows", f"episode {some(more)} has more rows than meta/ lists")
    used = {episode.data_path for episode in episodes} | {run.path for own in (scanned or {}).values() for run in own}
    used |= {pointer.path for episode in episodes for pointer in episode.videos.values()}
    others = [path for path, stat in given.companions.items() if stat.size and path not in used and _is_data(path)]
    if others:
        yield lost("unlisted_files", f"no listed episode is in {some(others)}")


def _is_data(path: str) -> bool:
    """LeRobot leaves images/ behind when it has encoded them."""
    if path.startswith("meta/"):
        is_known = path in texts.FILES or path.startswith(("meta/episodes.", "meta/episodes/")) or "stats" in path
        return not is_known and "/." not in path and bool(_RECORDED.search(path))
    return not path.startswith("images/") and "/." not in path and not path.endswith((".md", "Thumbs.db"))


def lost(name: str, why: str) -> Finding:
    return Finding(f"{name!r} is not converted: {why}", lost=(name,))


def _notes(info: Info, episodes: Sequence[ListedEpisode], tables: Sequence[Any], options: Options) -> Iterator[Finding]:
    if isinstance(total := info.total_episodes, int) and total != len(episodes):
        yield Finding(f"info.json counts {total:,} episodes, but meta/ lists {len(episodes):,}")
    splits = by_split(info, episodes)
    if rest := splits.get(NO_SPLIT):
        yield Finding(f"episodes {some(own.number for own in rest)} are in no split of info.json", is_harmless=True)
    if shared := [n for n, times in Counter(e.number for own in splits.values() for e in own).items() if times > 1]:
        yield Finding(f"episodes {some(shared)} are in several splits")
    for name, feature in info.features.items():
        if feature.is_depth and options.keeps(name):
            unit = "millimetres" if feature.depth_scale else feature.depth_unit or "the unit it was recorded in"
            yield Finding(f"{name} is depth in {unit}", is_harmless=True)
    found = {name: table[name] for table in tables for name in filter(options.keeps, table.column_names)}
    if records := [name for name, own in found.items() if columns.holds_records(own, info.feature(name))]:
        yield Finding(f"the records in {some(records)} become JSON text", is_harmless=True)
    doubles = [name for name, own in found.items() if str(arrow.innermost(own.type)) == "double"]
    if wider := [name for name in doubles if info.feature(name).dtype == "float32"]:
        yield Finding(f"{some(wider)} stay float64 as stored, though info.json says float32", is_harmless=True)
