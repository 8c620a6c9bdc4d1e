"""Takes chosen frames from a video, as packets or as pixels."""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.model.episode import concatenated
from converters.model.findings import Finding
from converters.model.inputs import Input
from converters.readers.lerobot import matching
from converters.readers.lerobot.dataset import LeRobotDataset, lost
from converters.readers.media import video_file
from converters.readers.media.keeping import Keeper
from converters.readers.media.linking import Linkable, PacketFinder
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import video


class FrameTimes(NamedTuple):
    """What a video's packets tell without being decoded."""

    path: str
    file: Input
    codec: str
    pixels: int
    times: Array  # of its frames, in the order of display
    keyframes: Array  # the times of those
    places: Mapping[int, matching.Place]
    findings: Sequence[Finding]
    linkable: Linkable | None


def footage_of(dataset: LeRobotDataset, camera: str, path: str, links: bool) -> FrameTimes:
    if (known := dataset.videos.get(camera)) and known.path == path:
        return FrameTimes(*known)
    file, episodes = dataset.input.companion(path), dataset.in_video[camera, path]
    with video_file.opened(file) as opened:
        finder = PacketFinder(opened, file, links, dataset.info.features[camera].depth_scale)
        times, keyframes = opened.times(finder.add)
        if not len(times):
            raise DataError("it holds no frame.")
        places = matching.places(episodes, camera, times, keyframes, dataset.info.fps)
        findings = opened.findings(dataset.info.features[camera].is_depth)
        if len(times) > sum(episode.length for episode in episodes):
            findings.append(lost("spare_frames", "the video has more frames than its episodes have steps"))
        told = [finding._replace(where=str(file)) for finding in findings]
        dataset.videos[camera] = found = FrameTimes(
            path, file, opened.codec, opened.pixels, times, keyframes, places, told, finder.result()
        )
        return found


class Camera:
    """Decodes from the keyframe before the first wanted frame to the last. `depth` is a depth video's scale."""

    def __init__(self, footage: FrameTimes, frames: Array, keeps_packets: bool, depth: str) -> None:
        self._footage, self._depth, self._untaken = footage, depth, frames
        self._keeper = Keeper(trusts_standard=True) if keeps_packets else None
        self._frames = self._decoded(footage.times[frames].tolist())
        self.close = self._frames.close
        self.step_bytes = 0 if keeps_packets else 4 * footage.pixels

    def take(self, count: int) -> Any:
        frames, linkable = itertools.islice(self._frames, count), self._footage.linkable
        if self._keeper is None:
            return concatenated([frame.pixels()[None] for frame in frames])
        if linkable and linkable.clip:
            steps, self._untaken = np.split(self._untaken, [count])
            return video.EncodedVideo([linkable.clip.of_steps(steps)])
        kept = concatenated(list(self._keeper.pieces(frames)))
        return linkable.linked(kept) if linkable else kept

    def _decoded(self, times: list[float]) -> Generator[video_file.Frame, None, None]:
        footage, wanted = self._footage, iter(times)
        time = next(wanted)
        try:
            with video_file.opened(footage.file) as opened:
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
        earlier = self._footage.keyframes[self._footage.keyframes <= time]
        if len(earlier) > 1:
            opened.seek(float(earlier[-1]))
        return opened.frames(self._keeper.add_packet if self._keeper else None, self._depth)
