"""Finds where an MP4's packets lie, for --link."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from converters.model.inputs import Input
from converters.model.tar import Member
from converters.readers.media.video_file import VideoFile
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import video


class Linkable(NamedTuple):
    """If the standard vouches for it undecoded, `clip` is the whole video. Its steps are shown at `ticks`."""

    file: video.LinkedFile
    clip: video.Clip | None
    ticks: Array
    start: int  # of the video in `file`, which may be a tar

    def linked(self, kept: video.EncodedVideo) -> video.EncodedVideo:
        """Steps whose packets came from `VideoFile.frames`, and know their offsets."""
        return video.EncodedVideo(replace(clip, packets=self._placed(clip.packets)) for clip in kept.clips)

    def _placed(self, packets: Any) -> video.LinkedPackets:
        places = [(self.start + packet.offset, len(packet), video.packet_checksum(packet)) for packet in packets]
        return video.LinkedPackets(self.file, np.array(places, video.PLACE))


class PacketFinder:
    """It is shown the packets as `opened` demuxes them for another purpose, so the file is read once."""

    def __init__(self, opened: VideoFile, file: Input, is_wanted: object, depth: str = "") -> None:
        self._opened, self._file, self._depth = opened, file, depth
        self._is_linkable = is_wanted and opened.is_mp4 and opened.codec in video.DECODERS
        self._places: list[tuple[int, int, int]] = []
        self._marks: list[tuple[int, bool, bool]] = []
        self._scanner: video.Scanner | None = None

    def add(self, packet: Any) -> None:
        if not self._is_linkable:
            return
        data, is_keyframe = bytes(packet), packet.is_keyframe
        self._places.append((packet.pos or 0, len(data), video.packet_checksum(data)))
        try:
            if len(self._places) == 1 and self._opened.codec in video.SCANNED_CODECS:
                self._scanner = video.Scanner(self._opened.first_frame(data, self._depth))
            if packet.pts is None or packet.is_corrupt or (is_keyframe and packet.has_sidedata("new_extradata")):
                self._scanner = None
            if self._scanner:
                self._scanner.add(data, is_keyframe)
                self._marks.append((packet.pts, is_keyframe, packet.is_discard))
        except (ValueError, DataError):  # decoding will prove the keyframes, or say what is wrong
            self._scanner = None

    def result(self, is_whole: bool = True) -> Linkable | None:
        if not self._places:
            return None
        places, given = np.array(self._places, video.PLACE), self._file
        file = video.LinkedFile(given.root, given.location.name, given.size, video.packet_checksum(places.tobytes()))
        start = 0
        if isinstance(given.location, Member):  # all its videos are in one file, which readers open and cache once
            tar, start = given.location.tar, given.location.span[0]
            file = video.LinkedFile(tar.file.parent, tar.file.name, tar.stat.size, tar.identity)
            places["offset"] += start
        packets, (times, keys, hidden) = video.LinkedPackets(file, places), np.array(self._marks).reshape(-1, 3).T
        try:
            packets[-1]  # a demuxer may give other bytes than the file has
        except DataError:
            return None
        with contextlib.suppress(ValueError):
            if self._scanner and not (is_whole and self._opened.lacks_packets(len(places))):
                clip = self._scanner.clip(packets, times, keys > 0, hidden > 0)
                return Linkable(file, clip, times[clip.shown], start)
        return Linkable(file, None, times, start)
