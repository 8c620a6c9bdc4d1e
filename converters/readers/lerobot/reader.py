"""LeRobot v2.0, v2.1 and v3.0. A dataset with several splits is an input per split."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from converters.model.episode import Entry
from converters.model.inputs import SPLITS, Catalogue, FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers.base import Unit
from converters.readers.lerobot import info, meta
from converters.readers.lerobot.dataset import Dataset
from converters.readers.lerobot.steps import Steps
from converters.readers.media.keeping import DECODED_EXPANSION
from converters.readers.units import shares, units_of
from converters.readers.whole.folder import Children, Folder, as_input, listing
from converters.readers.whole.reader import Claim, WholeReader, described
from pipeline.base import limits
from pipeline.files.location import Location

KIND = FileKind("LeRobot", lambda start: False)
_TRAIN = "train"  # what LeRobot calls all of a dataset that nobody has divided
_OWN_FILES = {"episodes.jsonl", "episodes_stats.jsonl", "tasks.parquet"}


def _is_dataset(directory: Location) -> bool:
    """Also one whose info.json is lost or damaged, so that its videos are not taken for episodes."""
    described_by = (directory / "meta").children()
    if described_by.get("info.json") and b'"codebase_version"' in (directory / info.PATH).read(0, limits.JSON_BYTES):
        return True
    has_rows = any(name.endswith(".parquet") for name in (directory / "data/chunk-000").children())
    return has_rows or bool(_OWN_FILES & described_by.keys())


def _split_in(name: str) -> str:
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in SPLITS), _TRAIN)


def _title(directory: Location) -> str:
    return f"The LeRobot dataset {directory}"


class LeRobotReader(WholeReader):
    kinds = (KIND,)
    subject = "LeRobot datasets"
    compressed = True

    @classmethod
    def claim_directory(cls, directory: Location, children: Children, named: bool) -> Claim | None:
        folders = {name for name, stat in children.items() if stat and stat.is_dir}
        if not folders & {"meta", "data"} or not _is_dataset(directory):
            return None
        with described(_title(directory)):
            about = info.Info(Folder(directory))
            files = listing(directory, about.folders)
            listed = meta.episodes(Folder(directory), about, files)[0] if set(about.splits) - {_TRAIN} else []
        whole, total = as_input(directory, files, KIND, named), sum(episode.length + 1 for episode in listed)
        parts = [
            replace(whole, part=name, size=whole.size * sum(episode.length + 1 for episode in own) // total)
            for name, own in meta.splits(about, listed).items()
        ]
        is_divided = any(file.part != _TRAIN for file in parts)
        return Claim(
            parts if is_divided else [whole],
            [(directory / name).path for name in children if name not in about.folders],
        )

    @classmethod
    def owns(cls, directory: Location, name: str) -> bool:
        return name in info.USUAL_FOLDERS and _is_dataset(directory)

    @classmethod
    def catalogue(cls, files: Sequence[InputFile]) -> Catalogue | None:
        """Beside a divided dataset, an undivided one is for training, unless its name says otherwise."""
        if not any(file.part for file in files):
            return None
        return Catalogue({}, "", info.PATH, {str(file): file.part or _split_in(file.location.name) for file in files})

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        datasets: dict[Location, Dataset] = {}
        for folder in self.folders:
            with described(_title(folder.root)):
                datasets[folder.root] = datasets.get(folder.root) or Dataset(folder)
        self._datasets = [datasets[file.location] for file in self.files]
        self.folders = [dataset.folder for dataset in self._datasets]
        self.layout = f"LeRobot {' and '.join(sorted({dataset.info.version for dataset in self._datasets}))}"
        self.bind_shared([dataset.names for dataset in self._datasets])
        self._episodes = list(self._chosen_episodes())
        for dataset, episodes in zip(self._datasets, self._episodes, strict=True):
            with described(_title(dataset.folder.root)):
                dataset.check_complete(episodes, self.options)
        for dataset in datasets.values():
            self._adopt(dataset)
        self.share_attributes([dataset.attributes for dataset in datasets.values()])
        self._sizes = [
            shares(file.size, [episode.length for episode in episodes])
            for file, episodes in zip(self.files, self._episodes, strict=True)
        ]

    def _chosen_episodes(self) -> Iterator[list[meta.Listed]]:
        """Those of each input. Splits may overlap, and merging them must not repeat an episode."""
        taken: set[tuple[Location, int]] = set()
        for file, dataset in zip(self.files, self._datasets, strict=True):
            own = meta.splits(dataset.info, dataset.episodes)[file.part] if file.part else dataset.episodes
            yield [episode for episode in own if (file.location, episode.number) not in taken]
            taken.update((file.location, episode.number) for episode in own)

    def _adopt(self, dataset: Dataset) -> None:
        root, options = dataset.folder.root, self.options
        with described(_title(root)):
            dataset.read_texts(options)
        self.losses += [f"{root}: {loss}" for loss in dataset.losses()]
        self.notes += [f"{root}: {note}" for note in dataset.notes(options)]
        if any(map(options.recodes, filter(options.keeps, dataset.info.cameras))):
            self.expansion = DECODED_EXPANSION

    def units(self, size: int) -> list[Unit]:
        return units_of(self._sizes, size)

    def read(self, unit: Unit) -> Iterator[Entry]:
        dataset, span = self._datasets[unit.file], slice(unit.start, unit.stop)
        with contextlib.closing(Steps(dataset, self.options, self.findings, self.glimpse)) as steps:
            for episode, size in zip(self._episodes[unit.file][span], self._sizes[unit.file][span], strict=True):
                self.consumed += size
                where = f"{dataset.folder.root}, episode {episode.number}"
                yield Entry(where, functools.partial(steps.pieces, episode), episode.length)
