"""LeRobot v2.0, v2.1 and v3.0. A dataset with several splits is an input for each."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from converters.model.format import Description, Entry, Format, Unit
from converters.model.inputs import SPLITS, Folder, Input
from converters.model.options import Options
from converters.model.refusals import BadInput
from converters.readers import several
from converters.readers.lerobot import joints, texts
from converters.readers.lerobot.dataset import LeRobotDataset, complete, open_dataset
from converters.readers.lerobot.episodes import NO_SPLIT, TRAIN, ListedEpisode, by_split, listed_episodes
from converters.readers.lerobot.info import PATH, read_info, top_folder
from converters.readers.lerobot.loading import EpisodeLoader
from converters.readers.lerobot.rows import RowReader
from converters.readers.media.keeping import DECODED_EXPANSION
from converters.readers.metadata import described
from converters.readers.units import shares, units_of
from pipeline.base import kinds, limits
from pipeline.base.errors import DataError, UsageError
from pipeline.base.joints import NAMES
from pipeline.files.location import Location

_USUAL_FOLDERS = ("meta", "data", "videos", "images")
_OWN_FILES = {"episodes.jsonl", "episodes_stats.jsonl", "tasks.parquet"}


@dataclass(frozen=True, kw_only=True)
class LeRobotDescription(Description):
    """`episodes` and `sizes` are by input, `orders` line up joints, and `extras` are the per-episode fields."""

    datasets: Sequence[LeRobotDataset]
    episodes: Sequence[Sequence[ListedEpisode]]
    sizes: Sequence[Sequence[int]]
    orders: Mapping[str, Mapping[str, list[int]]]
    extras: Mapping[str, tuple[str, Callable[[Any], Any]]]


def _is_dataset(directory: Location) -> bool:
    """Also one whose info.json is lost or damaged, so that its videos are not taken for episodes."""
    described_by = (directory / "meta").children()
    if described_by.get("info.json") and b'"codebase_version"' in (directory / PATH).read(0, limits.JSON_BYTES):
        return True
    has_rows = any(name.endswith(".parquet") for name in (directory / "data/chunk-000").children())
    return has_rows or bool(_OWN_FILES & described_by.keys())


def recognise(folder: Folder) -> list[Input]:
    if not {"meta", "data"} & set(folder.folders) or not _is_dataset(folder.location):
        return []
    files, tops = folder.listing({"meta"} & set(folder.folders)), list(_USUAL_FOLDERS)
    with contextlib.suppress(DataError, UsageError), described(folder.location):  # `probe` says what is wrong
        info = read_info(folder.whole(files))
        tops += map(top_folder, filter(None, [info.data_path, info.video_path]))
    return [folder.whole(files | folder.listing(sorted(set(tops) & set(folder.folders) - {"meta"})))]


def splits(inputs: Sequence[Input], options: Options) -> dict[str, list[Input]]:
    """Beside a divided dataset, an undivided one is for training, unless its name says otherwise."""
    parts: dict[str, list[Input]] = defaultdict(list)
    named: dict[str, list[joints.Joints]] = defaultdict(list)
    for given in inputs:
        own: dict[str, Input] = {}
        with contextlib.suppress(DataError), described(given):  # `probe` says what is wrong
            listed = listed_episodes(given, info := read_info(given))[0]
            total = sum(episode.length + 1 for episode in listed)
            for name, episodes in by_split(info, listed).items():
                own[name] = replace(given, part=name, size=given.size * sum(e.length + 1 for e in episodes) // total)
                named[name] += joints.joints_of(given, info)
        words = [word for word in re.findall("[a-z]+", given.location.name.lower()) if word in SPLITS]
        for name, part in (own if set(own) - {TRAIN} else {[*words, TRAIN][0]: given}).items():
            parts[name].append(part)
    if not any(part.part for own_parts in parts.values() for part in own_parts) or set(parts) == {NO_SPLIT}:
        return {}
    joints.check_splits(named, options)
    return dict(sorted(parts.items()))


def probe(inputs: Sequence[Input], options: Options) -> LeRobotDescription:
    each: list[LeRobotDataset] = []
    problems: list[BadInput] = []
    for given in inputs:
        try:
            with described(f"The LeRobot dataset {given}"):
                each.append(open_dataset(given, options))
            problems += each[-1].problems
        except BadInput as problem:
            problems.append(problem)
    if not each:
        raise problems[0]
    inputs = [dataset.input for dataset in each]
    extras = _extras(each)
    # What is left out is no field, but may be dropped.
    left_out = [name for name in options.drop if any(name in own.left_out for own in each)]
    asked = replace(options, drop=[name for name in options.drop if name not in left_out])
    names, options = several.shared_names(inputs, [[*own.names, *extras] for own in each], asked)
    options = replace(options, drop=[*options.drop, *left_out])
    whole = [complete(dataset, options) for dataset in each]
    joint_names, orders = joints.lined_up([own for dataset in each for own in dataset.joints], options)
    attributes, disputes = several.shared_attributes([{"robot_type": own.info.robot_type} for own in each])
    features = [(name, feature) for own in each for name, feature in own.info.features.items() if options.keeps(name)]
    is_decoded = any(feature.dtype == "video" and options.recodes(name, feature.is_depth) for name, feature in features)
    return LeRobotDescription(
        inputs=inputs,
        options=options,
        layout=f"LeRobot {' and '.join(sorted({own.info.version for own in each}))}",
        names=names,
        kinds={name: kinds.DEPTH for name, feature in features if feature.is_depth},
        attributes={key: value for key, value in {**attributes, NAMES: joint_names}.items() if value},
        findings=[*(finding for own in each for finding in own.findings), *disputes],
        problems=[*problems, *(problem for _, lacking in whole for problem in lacking)],
        has_ids=True,
        compressed=True,
        expansion=DECODED_EXPANSION if is_decoded else 1,
        datasets=each,
        episodes=[episodes for episodes, _ in whole],
        sizes=[shares(given.size, [e.length for e in own]) for given, (own, _) in zip(inputs, whole, strict=True)],
        orders=orders,
        extras={name: extra for name, extra in extras.items() if options.keeps(name)},
    )


def _extras(datasets: Sequence[LeRobotDataset]) -> dict[str, tuple[str, Callable[[Any], Any]]]:
    """A per-episode field for all else that the lists of episodes say."""
    said, has_more_tasks = [_said(e) for own in datasets for e in own.episodes], any(d.has_more_tasks for d in datasets)
    keys = dict.fromkeys(key for own in said for key in own if key != "tasks" or has_more_tasks)
    limits.check("The number of fields", len(keys), limits.FIELDS)
    taken = {name for own in datasets for name in own.names}
    return {f"episode.{k}" if k in taken else k: (k, texts.cast_for([own.get(k) for own in said])) for k in keys}


def _said(episode: ListedEpisode) -> dict[str, Any]:
    return {**episode.extras, "tasks": "\n".join(episode.tasks)}


def units(description: LeRobotDescription, size: int) -> list[Unit]:
    return [unit for unit in units_of(description.sizes, size) if unit.stop]


def read(description: LeRobotDescription, unit: Unit) -> Iterator[Entry]:
    dataset, sizes = description.datasets[unit.input], description.sizes[unit.input]
    episodes, span = description.episodes[unit.input], slice(unit.start, unit.stop)
    orders = description.orders.get(str(dataset.input), {})
    with contextlib.closing(RowReader(dataset.input, dataset.scanned)) as rows:
        for episode, size in zip(episodes[span], sizes[span], strict=True):
            metadata = {name: cast(_said(episode).get(key)) for name, (key, cast) in description.extras.items()}
            loader = EpisodeLoader(dataset, description.options, orders, rows, episode, metadata)
            where = f"{dataset.input}, episode {episode.number}"
            yield Entry(where, loader.load, size, episode.length, peek=loader.peek)


LEROBOT = Format(
    "LeRobot datasets",
    recognise,
    probe,
    read,
    accepts=("by_position",),
    units=units,
    splits=splits,
    owns=lambda directory, name: name in _USUAL_FOLDERS and _is_dataset(directory),
    is_self_contained=True,
)
