"""One LeRobot dataset: what it holds, what it lacks, and what is doubtful about it."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from converters.model.options import Options
from converters.readers.lerobot import columns, depth, matching, meta
from converters.readers.lerobot.camera import Footage
from converters.readers.lerobot.info import Info
from converters.readers.lerobot.meta import Listed
from converters.readers.lerobot.rows import Whereabouts, rows_in
from converters.readers.whole import arrow
from converters.readers.whole.folder import Folder, listing, why_unusable
from converters.readers.wording import drop_flags
from pipeline.base.errors import DataError, some

_TEXTS = ("task", "subtask")


class Dataset:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.info = folder, Info(folder)
        info = self.info
        self._files = listing(folder.root, info.folders)
        self.episodes, self._unread_keys = meta.episodes(folder, info, self._files)
        self._data_files = meta.parquet_files(self._files, info.data_folder)
        self.whereabouts = Whereabouts(folder, self._data_files) if info.has_shared_files else None
        self._types = self._column_types()
        stored = [*(name for name in info.features if name not in info.cameras), *self._types]
        self.columns = [name for name in dict.fromkeys(stored) if name not in info.cameras]
        has_subtasks = "meta/subtasks.parquet" in self._files
        offered = [name for name in _TEXTS if name == "task" or has_subtasks]
        self.text_names = [name for name in offered if f"{name}_index" in self.columns and name not in self.columns]
        self.names = list(dict.fromkeys([*info.features, *self.columns, *self.text_names]))
        self.texts: dict[str, dict[int, str]] = {}
        self.places = {camera: self._places(camera) for camera in info.cameras}
        self.footage: dict[str, Footage] = {}  # each camera's last video, which the next task may need too
        depths = [name for name in info.cameras if info.features[name].is_depth]
        self.depth_scales = {name: depth.scale_of(name, info.features[name]) for name in depths}

    def _column_types(self) -> dict[str, Any]:
        for path in self._data_files:
            with (
                contextlib.suppress(DataError),
                contextlib.closing(arrow.Parquet(self.folder.file(path), path)) as file,
            ):
                return dict(zip(file.columns, file.schema.types, strict=True))
        return {}

    def _places(self, camera: str) -> dict[int, matching.Place]:
        by_file = defaultdict(list)
        for episode in self.episodes:
            by_file[episode.videos[camera].path].append(episode)
        found: dict[int, matching.Place] = {}
        for episodes in by_file.values():
            found |= matching.places(episodes, camera, self.info.fps)
        return found

    def read_texts(self, options: Options) -> None:
        for name in filter(options.keeps, self.text_names):
            try:
                self.texts[name] = meta.texts(self.folder, self.info, name)
            except DataError as error:
                raise DataError(f"{error} Pass {drop_flags([name])} to convert it without.") from error

    @property
    def attributes(self) -> dict[str, Any]:
        names = {name: feature.names for name, feature in self.info.features.items() if feature.names}
        return {key: value for key, value in {"robot_type": self.info.robot_type, "names": names}.items() if value}

    def _problem(self, path: str) -> str | None:
        problem = why_unusable(self.folder.root / path, self._files.get(path))
        return problem and f"{path} {problem}"

    def _lacks_rows(self, episode: Listed) -> str | None:
        if self.whereabouts is None:
            return self._problem(episode.data_path)
        if episode.number in self.whereabouts.runs or not episode.length:
            return None
        otherwise = f"No data file has the rows of episode {episode.number}."
        return self._problem(episode.data_path) or next(iter(self.whereabouts.problems), otherwise)

    def check_complete(self, episodes: Sequence[Listed], options: Options) -> None:
        """Says at once all that an unfinished download lacks, and the flags that convert the rest."""
        no_rows = {episode.number: problem for episode in episodes if (problem := self._lacks_rows(episode))}
        usable = [episode for episode in episodes if episode.number not in no_rows]
        problems, absent, spoiled = list(no_rows.values()), [], set(no_rows)
        for camera in filter(options.keeps, self.info.cameras):
            lacking = {e.number: problem for e in usable if (problem := self._problem(e.videos[camera].path))}
            problems += lacking.values()
            if len(lacking) == len(usable):
                absent.append(camera)
            else:
                spoiled.update(lacking)
        if not problems or (options.skips_errors and not absent):
            return
        told = some((problem.rstrip(".") for problem in dict.fromkeys(problems)), 6)
        if not usable:
            raise DataError(f"it is incomplete, and no episode has its rows: {told}. Fetch the rest.")
        if len(spoiled) == len(episodes):  # each episode lacks another camera
            absent, spoiled = list(filter(options.keeps, self.info.cameras)), set(no_rows)
        flags = f"{drop_flags(absent)} {'--on-error skip' if spoiled and not options.skips_errors else ''}".strip()
        share = f"the {len(episodes) - len(spoiled):,} of {len(episodes):,} episodes that are" if spoiled else "what is"
        raise DataError(f"it is incomplete: {told}. Pass {flags} to convert {share} here, or fetch the rest.")

    def losses(self) -> Iterator[str]:
        if self._unread_keys:
            yield f"the list of episodes also has {some(map(repr, self._unread_keys), 10)}, which is not converted."
        if isinstance(total := self.info.total_episodes, int) and total != len(self.episodes):
            yield f"info.json counts {total:,} episodes, but meta/ lists {len(self.episodes):,}."
        yield from self._unlisted_rows()
        listed = {stretch.path for episode in self.episodes for stretch in episode.videos.values()}
        if others := [
            path for path in self._files if path.endswith(".mp4") and path not in listed and "/." not in path
        ]:
            yield f"no listed episode has its frames in {some(others)}."

    def _unlisted_rows(self) -> Iterator[str]:
        if self.whereabouts is None:
            listed = {episode.data_path for episode in self.episodes}
            if others := [path for path in self._data_files if path not in listed]:
                yield f"meta/ lists no episode for {some(others)}, which is not converted."
            return
        yield from self.whereabouts.problems
        lengths = {episode.number: episode.length for episode in self.episodes}
        if more := [n for n, runs in self.whereabouts.runs.items() if rows_in(runs) > lengths.get(n, 0)]:
            yield f"episode {some(more)} has more rows than meta/ lists. Those are not converted."

    def notes(self, options: Options) -> Iterator[str]:
        if self.info.splits and (rest := meta.unassigned(self.info, self.episodes)):
            is_divided = len(meta.splits(self.info, self.episodes)) > 1
            fate = f"They are the split {meta.NO_SPLIT!r}" if is_divided else "They are converted with the others"
            yield f"episodes {some(episode.number for episode in rest)} are in no split of info.json. {fate}."
        if shared := [e.number for e in self.episodes if sum(e.number in s for s in self.info.splits.values()) > 1]:
            yield f"episodes {some(shared)} are in several splits."
        for name, texts in self.texts.items():
            if self.info.has_shared_files and list(texts) != list(range(len(texts))):
                yield f"{name}s are looked up by their number. LeRobot goes by their row, which differs here."
        for name in filter(options.keeps, self.depth_scales):
            yield f"{name} is depth in millimetres."
        yield from self._type_notes(options)

    def _type_notes(self, options: Options) -> Iterator[str]:
        wider = []
        for name in filter(options.keeps, self._types):
            feature, kind = self.info.features.get(name), self._types[name]
            if feature and feature.dtype == "image":
                if feature.is_depth:
                    yield f"{name} is depth in {feature.details.get('depth_unit') or 'the unit it was recorded in'}."
            elif columns.holds_records(kind):
                yield f"{name} holds records, which become JSON text."
            elif feature and feature.dtype == "float32" and str(arrow.innermost(kind)) == "double":
                wider.append(name)
        if wider:
            yield f"{some(wider)} stay float64 as stored, though info.json says float32."
