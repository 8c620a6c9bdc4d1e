"""Video files and animations, an episode each. They keep their packets where they can, or are decoded bit by bit."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES, Entry, Episode
from converters.model.inputs import FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from converters.readers.media import animations, embedded, stills, timing, video_file
from converters.readers.media.keeping import DECODED_EXPANSION, UNKEPT_ADVICE, CannotKeepError, Keeper
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import VIDEO as VIDEO_CODEC
from pipeline.store.toolkit import sniff_image, video

_SAMPLED_FILES = 16


def _has_magic(start: bytes) -> bool:
    others = (b"OggS", b"FLV\x01", b"\x00\x00\x01\xba", b"DKIF")
    return embedded.is_video(start) or start[4:8] in (b"moov", b"mdat") or start.startswith(others)


VIDEO = FileKind("video", _has_magic, r"\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|m?ts|wmv|y4m|ivf|h?26[45]|hevc)$")


class VideoReader(Reader):
    kinds = (VIDEO,)
    subject = "video files"
    accepts = ("fps", "episode_per_file")
    layout = "video files"
    compressed = True

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self.bind(["video", "file_name"])
        self._may_keep = self.options.keeps("video") and not self.options.recodes("video")
        if self._may_keep and any(map(_has_keepable_codec, _spread(self.files))):
            self.codecs["video"] = VIDEO_CODEC.name
        else:
            self.expansion = DECODED_EXPANSION

    @classmethod
    def reclaim(cls, files: Sequence[InputFile]) -> list[InputFile]:
        """There may be millions of frames, so a few images decide. Beside other data, a GIF is a preview."""
        images = [file for file in files if file.may_be_frame]
        is_alone = all(file.may_be_frame or not file.kind for file in files)
        candidates = images if is_alone else [file for file in images if file.named]
        telling = [file for file in candidates if file.is_frame] or candidates
        # Of several, since a damaged animation, or one of a single frame, looks like any image.
        sampled = [animations.is_animation(file.location) for file in _spread(telling)]
        if not sampled or 2 * sum(sampled) < len(sampled):
            return list(files)
        suffixes = {_suffix(file) for file, is_one in zip(_spread(telling), sampled, strict=True) if is_one}
        animated = {file for file in candidates if _suffix(file) in suffixes}
        return [replace(file, kind=VIDEO) if file in animated else file for file in files]

    def read(self, unit: Unit) -> Iterator[Entry]:
        file = self.files[unit.file]
        start = file.location.read(0, 16)
        if stills.is_tiff(start) or sniff_image(start):
            self.consumed += unit.size
            yield Entry(str(file), functools.partial(self._pages if stills.is_tiff(start) else self._animation, file))
            return
        with video_file.opened(file.location) as opened:
            steps = round(opened.seconds * (self.options.fps or opened.rate or 30))
            for loss in opened.losses():
                self.findings.add(loss, file, is_loss=True)
        self.consumed += unit.size
        yield Entry(str(file), functools.partial(self._video, file), steps)

    def _episodes(self, file: InputFile, pieces: Iterable[Any], own_rate: Fraction | None) -> Iterator[Episode]:
        fps, is_empty = self.options.fps or (float(own_rate) if own_rate else None), True
        for piece in pieces:
            yield Episode({"video": piece}, {"file_name": file.location.name}, fps=fps)
            is_empty = False
        if is_empty:
            raise DataError("it holds no frame that can be decoded.")

    def _steps(
        self, file: InputFile, frames: Iterable[timing.T], rate: Fraction | None, unit: Fraction
    ) -> Iterator[timing.T]:
        if self.options.fps:
            yield from timing.resampled(frames, self.options.fps, rate, unit)
            return
        pace = timing.Pace()
        yield from pace.watch(frames)
        if pace.varies:
            self.findings.add(f"{timing.UNEVEN}. --fps evens it out", file, is_loss=True)

    def _pages(self, file: InputFile) -> Iterator[Episode]:
        self.options.refuse("TIFFs, which have no frame rate", "fps")
        self.findings.add("the pages of the TIFF are taken for steps", file, is_loss=False)
        yield from self._episodes(file, _stacked(animations.tiff_pages(file.location)), None)

    def _animation(self, file: InputFile) -> Iterator[Episode]:
        animation = animations.Animation(file.location)
        for _ in animation.frames():  # only the frames know their times
            pass
        if animation.has_transparency:
            self.findings.add("transparency is not converted", file, is_loss=True)
        rate = animation.rate
        steps = self._steps(file, animation.frames(), rate, animations.TIME_BASE)
        yield from self._episodes(file, _stacked(step.pixels() for step in steps), rate)

    def _video(self, file: InputFile) -> Iterator[Episode]:
        with video_file.opened(file.location) as opened:
            rate, codec = None if self.options.fps else opened.mean_rate(), opened.codec
        yield from self._episodes(file, self._pieces(file, codec), rate)

    def _pieces(self, file: InputFile, codec: str) -> Iterator[video.EncodedVideo | Array]:
        done, reason = 0, f"{codec} packets cannot be kept"
        if self.codecs and codec in video.DECODERS:
            try:
                for piece in self._kept(file):
                    done += len(piece)
                    yield piece
                return
            except CannotKeepError as error:
                reason = f"the packets cannot be kept, since {error}"
        elif codec in video.DECODERS:
            reason = "most inputs cannot keep their packets, so these are not kept either"
        if self._may_keep:
            self.findings.add(f"{reason}. {UNKEPT_ADVICE}", file, is_loss=False)
        with video_file.opened(file.location) as opened:
            steps = self._steps(file, opened.frames(), opened.rate, opened.time_base)
            yield from _stacked(step.pixels() for step in itertools.islice(steps, done, None))

    def _kept(self, file: InputFile) -> Iterator[video.EncodedVideo]:
        keeper = Keeper()
        with video_file.opened(file.location) as opened:
            for step in self._steps(file, opened.frames(keeper.add_packet), opened.rate, opened.time_base):
                if (piece := keeper.add_step(step)) is not None:
                    yield piece
        yield from keeper.finish()


def _spread(files: Sequence[InputFile]) -> Sequence[InputFile]:
    return files[:: max(1, -(-len(files) // _SAMPLED_FILES))]


def _suffix(file: InputFile) -> str:
    return file.location.name.rpartition(".")[2].lower()


def _has_keepable_codec(file: InputFile) -> bool:
    with contextlib.suppress(DataError), video_file.opened(file.location) as opened:
        return opened.codec in video.DECODERS
    return False


def _stacked(frames: Iterable[Array]) -> Iterator[Array]:
    held: list[Array] = []
    for pixels in frames:
        if held and (len(held) * pixels.nbytes >= PIECE_BYTES or pixels.shape != held[0].shape):
            piece, held = np.stack(held), []
            yield piece
        held.append(pixels)
    if held:
        yield np.stack(held)
