"""Puts an episode's rows and frames together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES, Episode
from converters.model.findings import Finding
from converters.model.format import Facts, Item
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix
from converters.readers.lerobot import columns, matching, texts
from converters.readers.lerobot.camera import Camera, FrameTimes, footage_of
from converters.readers.lerobot.dataset import LeRobotDataset, lost, plain_columns
from converters.readers.lerobot.episodes import ListedEpisode
from converters.readers.lerobot.rows import RowRange, RowReader, require
from converters.readers.media.keeping import UNKEPT_ADVICE, CannotKeepError
from pipeline.base.errors import DataError, some
from pipeline.base.types import Array
from pipeline.store.toolkit import video

_PIECE_STEPS = 2048  # bounds the packets that are held
_PEEKED_STEPS = 8
_CLOCKS = ("frame_index", "timestamp")  # the conversion watches them for gaps, kept or not


@dataclass(frozen=True)
class EpisodeLoader:
    """`orders` lines up the joints of some fields, and `metadata` are the per-episode values."""

    dataset: LeRobotDataset
    options: Options
    orders: Mapping[str, list[int]]
    rows: RowReader
    episode: ListedEpisode
    metadata: dict[str, Any]

    def peek(self) -> Iterator[Item]:
        return self.load(_PEEKED_STEPS)

    def load(self, most_steps: int | None = None) -> Iterator[Item]:
        info, runs = self.dataset.info, self.rows.of(self.episode)
        file = self.rows.file(runs[0].path)
        require(file, list(filter(self.options.keeps, self.dataset.columns)))
        plain, at_once = plain_columns(info, file), max(1, PIECE_BYTES // file.row_bytes)

        def tables() -> Iterator[Any]:
            return (self.rows.read(runs, plain, n, n + at_once) for n in range(0, self.episode.length, at_once))

        clocks = self._clocks(tables(), runs[0].path)
        yield Facts(id=columns.digest(tables(), self.episode.length))
        yield from self._unconverted(file.columns, tables)
        timestamps = clocks.get("timestamp", np.arange(self.episode.length) / info.fps).astype(np.float64)
        shots = {name: self._shot(name, timestamps) for name in filter(self.options.keeps, info.cameras)}
        as_packets, done = [], 0
        for name, (footage, _) in shots.items():
            yield from footage.findings
            if self.options.recodes(name, info.features[name].is_depth):
                continue
            if reason := _why_unkept(footage, info.features[name].depth_scale):
                yield Finding(f"the packets of {name!r} cannot be kept, since {reason}. {UNKEPT_ADVICE}", "", True)
            else:
                as_packets.append(name)
        try:
            for piece in self._pieces(runs, plain, clocks, shots, as_packets, 0, most_steps or _PIECE_STEPS):
                done += len(piece)
                yield piece
        except CannotKeepError as error:
            yield Finding(f"the packets cannot be kept, since {error}. {UNKEPT_ADVICE}", "", True)
            yield from self._pieces(runs, plain, clocks, shots, [], done, most_steps or _PIECE_STEPS)

    def _clocks(self, tables: Iterator[Any], path: str) -> dict[str, Array]:
        """Those that have all their values, once the rows have proved to be the episode's, and in order."""
        parts: dict[str, list[Array]] = {name: [] for name in _CLOCKS}
        for table in tables:
            has_numbers = "episode_index" in table.column_names
            if has_numbers and (columns.numbers_of("episode_index", table) != self.episode.number).any():
                raise DataError(f"{path} holds rows of another episode.")
            for name in parts.keys() & table.column_names:
                with contextlib.suppress(DataError):
                    parts[name].append(columns.numbers_of(name, table))
        clocks = {name: np.concatenate(own) for name, own in parts.items() if sum(map(len, own)) == self.episode.length}
        if "frame_index" in clocks and not (clocks["frame_index"][1:] > clocks["frame_index"][:-1]).all():
            raise DataError(f"its rows in {path} are repeated or out of order, by 'frame_index'.")
        return clocks

    def _unconverted(self, present: Sequence[str], tables: Callable[[], Iterator[Any]]) -> Iterator[Finding]:
        dataset = self.dataset
        for name in filter(self.options.keeps, present):
            is_other = name not in dataset.columns and name not in dataset.info.cameras
            if is_other and any(table[name].null_count < len(table) for table in tables()):
                yield lost(name, "most episodes have no values in that column")
        is_told = dataset.has_listed_task or "tasks" in self.metadata or not self.options.keeps("tasks")
        if not is_told and (tasks := texts.untold(self.episode, dataset.lookups, tables())):
            yield lost("tasks", f"no row leads to {some(map(repr, sorted(tasks)), 2)}, which the list of episodes has")

    def _shot(self, camera: str, timestamps: Array) -> tuple[FrameTimes, Array]:
        path = self.episode.videos[camera].path
        try:
            footage = footage_of(self.dataset, camera, path, self.options.link)
            place = footage.places[self.episode.number]
            return footage, matching.frames_of(place, footage.times, timestamps, self.dataset.info.fps)
        except DataError as error:
            raise BadInput(f"{path}: {error}", fixes=[Fix("to do without that video", drop=[camera])]) from error

    def _pieces(
        self,
        runs: Sequence[RowRange],
        plain: Sequence[str],
        clocks: Mapping[str, Array],
        shots: Mapping[str, tuple[FrameTimes, Array]],
        as_packets: Sequence[str],
        first: int,
        most_steps: int,
    ) -> Iterator[Episode]:
        info, length = self.dataset.info, self.episode.length
        with contextlib.ExitStack() as resources:
            cameras = {}
            for name, (footage, frames) in shots.items():
                cameras[name] = Camera(footage, frames[first:], name in as_packets, info.features[name].depth_scale)
                resources.callback(cameras[name].close)
            # Depth images are decoded, and others keep their bytes.
            depths = [own.size for own in info.features.values() if own.is_depth and own.dtype == "image"]
            decoded = 4 * sum(depths) + sum(camera.step_bytes for camera in cameras.values())
            at_once = max(1, min(PIECE_BYTES // (self.rows.file(runs[0].path).row_bytes + decoded), most_steps))
            for start in range(first, length, at_once):
                stop = min(start + at_once, length)
                steps = {name: own[start:stop] for name, own in clocks.items() if name in self.dataset.columns}
                steps |= self._columns(runs, plain, start, stop)
                steps |= {name: camera.take(stop - start) for name, camera in cameras.items()}
                yield Episode(steps, self.metadata, fps=info.fps)

    def _columns(self, runs: Sequence[RowRange], plain: Sequence[str], start: int, stop: int) -> dict[str, Any]:
        dataset, keeps, steps = self.dataset, self.options.keeps, {}
        kept, table = list(filter(keeps, dataset.columns)), self.rows.read(runs, plain, start, stop)
        images = [name for name in kept if name not in plain]
        pictures = self.rows.read(runs, images, start, stop) if images else {}
        for name in kept:
            column = (pictures if name in images else table)[name]
            steps[name] = columns.values_of(name, column, dataset.info.feature(name), dataset.input)
        for name, order in self.orders.items():
            if getattr(steps[name], "shape", ())[1:] != (len(order),):
                problem = f"{name!r} has {len(order)} names in another order, but its rows are no vectors of that size."
                raise BadInput(problem, fixes=[Fix("to leave its columns as they are", by_position=[name])])
            steps[name] = steps[name][:, order]
        steps |= {name: own.values(name, table) for name, own in dataset.lookups.items() if keeps(name)}
        if dataset.has_listed_task:
            steps["task"] = np.full(stop - start, "\n".join(self.episode.tasks), object)
        return steps


def _why_unkept(footage: FrameTimes, depth_scale: str) -> str:
    if depth_scale and video.millimetres(depth_scale).dtype != np.uint16:
        return "depth beyond 65 m needs 32 bits"
    return "" if footage.codec in video.DECODERS else f"they are {footage.codec}"
