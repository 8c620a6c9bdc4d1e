"""Puts an episode's rows and frames together."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES, Episode
from converters.model.findings import Findings
from converters.model.options import Options
from converters.readers.lerobot import columns, depth, matching
from converters.readers.lerobot.camera import Camera, survey
from converters.readers.lerobot.dataset import Dataset
from converters.readers.lerobot.meta import Listed
from converters.readers.lerobot.rows import Rows, Run, numbers_of, rows_in
from converters.readers.media.keeping import UNKEPT_ADVICE, CannotKeepError, Keeper
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import video

_PIECE_STEPS = 2048  # bounds the packets that are held
_COUNTERS = ("episode_index", "frame_index")


class Steps:
    """Reads one episode after another, and keeps what the next may need."""

    def __init__(self, dataset: Dataset, options: Options, findings: Findings, most_steps: int | None) -> None:
        self._most_steps = most_steps or _PIECE_STEPS  # in a piece
        self._dataset, self._options, self._findings = dataset, options, findings
        self._rows = Rows(dataset.folder)
        self.close = self._rows.close
        self._footage = dataset.footage
        self._cameras = list(filter(options.keeps, dataset.info.cameras))
        self._kept = list(filter(options.keeps, dataset.columns))

    def pieces(self, episode: Listed) -> Iterator[Episode]:
        if not episode.length:
            raise DataError("it has no steps.")
        runs = self._runs(episode)
        self._check_counters(episode, runs)
        frames = {name: self._frames(name, episode, runs) for name in self._cameras}
        as_packets, done = [name for name in self._cameras if self._may_keep(name)], 0
        try:
            for piece in self._pieces(runs, frames, as_packets, 0):
                done += len(piece)
                yield piece
        except CannotKeepError as error:
            self._remark(f"the packets cannot be kept, since {error}. {UNKEPT_ADVICE}", f"episode {episode.number}")
            yield from self._pieces(runs, frames, [], done)

    def _remark(self, text: str, place: str, is_loss: bool = False) -> None:
        self._findings.add(text, f"{self._dataset.folder.root}, {place}", is_loss)

    def _runs(self, episode: Listed) -> list[Run]:
        if self._dataset.whereabouts:
            return self._dataset.whereabouts.of(episode)
        rows = self._rows.file(episode.data_path).rows
        if rows != episode.length:
            raise DataError(f"it is listed with {episode.length:,} steps, but {episode.data_path} has {rows:,} rows.")
        return [Run(episode.data_path, 0, rows)]

    def _check_counters(self, episode: Listed, runs: Sequence[Run]) -> None:
        file = self._rows.file(runs[0].path)
        if extra := [n for n in file.columns if n not in self._dataset.names and self._options.keeps(n)]:
            self._remark(f"the column {extra[0]!r}, which other files lack, is not converted", file.name, True)
        counters = [name for name in _COUNTERS if name in file.columns]
        last, has_gaps = -1.0, False
        for start in range(0, episode.length if counters else 0, _PIECE_STEPS):
            table = self._rows.read(runs, counters, start, start + _PIECE_STEPS)
            if "episode_index" in counters and (numbers_of("episode_index", table) != episode.number).any():
                raise DataError(f"{runs[0].path} holds rows of another episode.")
            if "frame_index" in counters:
                numbers = numbers_of("frame_index", table).astype(np.float64)
                rises = np.diff(numbers, prepend=last)
                if not (rises > 0).all():
                    raise DataError(f"its rows in {runs[0].path} are repeated or out of order, by 'frame_index'.")
                last, has_gaps = numbers[-1], has_gaps or bool((rises != 1).any())
        if has_gaps:
            self._remark("'frame_index' has gaps, so steps may be missing", f"episode {episode.number}", True)

    def _frames(self, camera: str, episode: Listed, runs: Sequence[Run]) -> Array:
        path, dataset = episode.videos[camera].path, self._dataset
        location = dataset.folder.file(path)
        try:
            if camera not in self._footage or self._footage[camera].path != path:
                self._footage[camera] = survey(location, path)
            footage = self._footage[camera]
            if len(footage.times) < episode.length:
                raise DataError(f"it has {len(footage.times):,} frames, but the episode {episode.length:,} steps.")
            place, timestamps = dataset.places[camera][episode.number], self._timestamps(runs)
            found = matching.match(footage.times, footage.keyframes, place, timestamps, dataset.info.fps)
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
        for loss in footage.losses:
            self._remark(loss, path, is_loss=True)
        if found.remark:
            self._remark(found.remark, f"episode {episode.number}, {path}", found.is_loss)
        return found.frames

    def _timestamps(self, runs: Sequence[Run]) -> Array:
        if "timestamp" not in self._rows.file(runs[0].path).columns:
            return np.arange(rows_in(runs)) / self._dataset.info.fps
        table = self._rows.read(runs, ["timestamp"], 0, rows_in(runs))
        return np.asarray(numbers_of("timestamp", table), np.float64)

    def _may_keep(self, camera: str) -> bool:
        if self._options.recodes(camera):
            return False
        footage, scale = self._footage[camera], self._dataset.depth_scales.get(camera)
        if scale and not depth.fits_video(scale):
            self._remark("depth beyond 65 m needs 32 bits, and is stored in more space than its video", footage.path)
            return False
        if footage.codec not in video.DECODERS:
            self._remark(f"{footage.codec} packets cannot be kept. {UNKEPT_ADVICE}", footage.path)
        return footage.codec in video.DECODERS

    def _pieces(
        self, runs: Sequence[Run], frames: dict[str, Array], as_packets: list[str], first: int
    ) -> Iterator[Episode]:
        with contextlib.ExitStack() as resources:
            cameras = {}
            for name, chosen in frames.items():
                keeper = Keeper(trusts_standard=True) if name in as_packets else None
                scale = self._dataset.depth_scales.get(name, "")
                cameras[name] = Camera(self._footage[name], chosen[first:], keeper, scale)
                resources.callback(cameras[name].close)
            step_bytes = self._row_bytes(runs) + sum(camera.step_bytes for camera in cameras.values())
            at_once, length = max(1, min(PIECE_BYTES // step_bytes, self._most_steps)), rows_in(runs)
            for start in range(first, length, at_once):
                stop = min(start + at_once, length)
                steps = self._columns(runs, start, stop)
                steps |= {name: camera.take(stop - start) for name, camera in cameras.items()}
                yield Episode(steps, fps=self._dataset.info.fps)

    def _row_bytes(self, runs: Sequence[Run]) -> int:
        """Depth images are decoded, and others keep their bytes."""
        features = self._dataset.info.features
        depths = [features[name] for name in self._kept if name in features and features[name].is_depth]
        return self._rows.file(runs[0].path).row_bytes + sum(4 * abs(math.prod(depth.shape)) for depth in depths)

    def _columns(self, runs: Sequence[Run], start: int, stop: int) -> dict[str, Any]:
        dataset = self._dataset
        needed = list(dict.fromkeys([*self._kept, *(f"{name}_index" for name in dataset.texts)]))
        if not needed:
            return {}
        table, features = self._rows.read(runs, needed, start, stop), dataset.info.features
        steps = {name: columns.values_of(name, table[name], features.get(name), dataset.folder) for name in self._kept}
        for name, texts in dataset.texts.items():
            steps[name] = columns.looked_up(name, numbers_of(f"{name}_index", table), texts)
        return steps
