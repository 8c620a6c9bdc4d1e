"""Takes chosen frames from a video, as packets or as pixels."""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from converters.model.episode import concatenated
from converters.readers.media import video_file
from converters.readers.media.keeping import Keeper
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.store.toolkit import video


class Footage(NamedTuple):
    """What a video's packets tell without being decoded."""

    path: str
    location: Location
    codec: str
    pixels: int
    times: Array  # of its frames, in the order of display
    keyframes: Array  # the times of those
    losses: list[str]


def survey(location: Location, path: str) -> Footage:
    with video_file.opened(location) as opened:
        times, keyframes = opened.times()
        if not len(times):
            raise DataError("it holds no frame.")
        return Footage(path, location, opened.codec, opened.pixels, times, keyframes, opened.losses())


class Camera:
    """Decodes from the keyframe before the first wanted frame to the last. `depth` is a depth video's scale."""

    def __init__(self, footage: Footage, frames: Array, keeper: Keeper | None, depth: str) -> None:
        self._footage, self._keeper, self._depth = footage, keeper, depth
        self._frames = self._decoded(footage.times[frames].tolist())
        self.close = self._frames.close
        self.step_bytes = 0 if keeper else 3 * footage.pixels

    def take(self, count: int) -> Any:
        frames = itertools.islice(self._frames, count)
        if self._keeper is None:
            return concatenated([frame.pixels()[None] for frame in frames])
        pieces = [piece for frame in frames if (piece := self._keeper.add_step(frame)) is not None]
        return _joined([*pieces, *self._keeper.finish()])

    def _decoded(self, times: list[float]) -> Generator[video_file.Frame, None, None]:
        footage, wanted = self._footage, iter(times)
        time = next(wanted)
        try:
            with video_file.opened(footage.location) as opened:
                for frame in self._frames_from(opened, time):
                    if frame.time is not None and float(frame.time) > time:
                        break
                    if frame.time is not None and float(frame.time) == time:
                        yield frame
                        time = next(wanted, np.inf)
            raise DataError(f"its frame at {time:.4f} s cannot be decoded.")
        except DataError as error:
            raise DataError(f"{footage.path}: {error}") from error

    def _frames_from(self, opened: video_file.VideoFile, time: float) -> Iterator[video_file.Frame]:
        on_packet: Callable[[bytes], None] | None = self._keeper.add_packet if self._keeper else None
        earlier = self._footage.keyframes[self._footage.keyframes <= time]
        if len(earlier) > 1:
            opened.seek(float(earlier[-1]))
        return opened.frames(on_packet, self._depth)


def _joined(pieces: list[video.EncodedVideo]) -> video.EncodedVideo:
    first, last = pieces[0].known_hash, pieces[-1].known_hash
    known = video.KnownHash(first.before, last.after) if first and last else None
    return video.EncodedVideo((clip for piece in pieces for clip in piece.clips), known)
