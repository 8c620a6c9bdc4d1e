"""One file's steps, in pieces. They keep their packets where they can, or are decoded bit by bit."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from converters.model.episode import PIECE_BYTES
from converters.model.findings import Finding
from converters.model.format import Gap, Resampled
from converters.model.inputs import Input
from converters.model.options import Options
from converters.readers.media import stills, timing, video_file
from converters.readers.media.keeping import UNKEPT_ADVICE, CannotKeepError, Keeper
from converters.readers.media.linking import Linkable, PacketFinder
from converters.readers.videos import animations
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import video

_SURVEYED = 256  # frames, where only the first steps are wanted
_LINKED_STEPS = 1024  # in a piece, whose packets are read together if its frames are wanted

Piece = video.EncodedVideo | Array
Part = Piece | Gap | Finding


class Footage(NamedTuple):
    id: int
    fps: float | None
    parts: Iterator[Part]  # nothing is decoded for them before they are asked for
    resampled: Resampled | None


def of(file: Input, options: Options, may_keep: bool | None, most: int | None) -> Footage:
    """`may_keep` is None if the options rule it out. With `most`, only so many steps come, and the id is not right."""
    if _is_animation(file):
        return _of_animation(file, options, most)
    source = file if most or file.size > PIECE_BYTES else file.location.read()  # so that it is fetched once
    with video_file.opened(source) as opened:
        finder = PacketFinder(opened, file, options.link and may_keep)
        survey, codec = opened.survey(most and _SURVEYED, finder.add), opened.codec
        linkable, findings = finder.result(is_whole=not most), opened.findings()
    resampled = Resampled()

    def steps(opened: video_file.VideoFile, keeper: Keeper | None = None) -> Iterator[video_file.Frame | Gap]:
        frames = survey.retimed(opened.frames(keeper.add_packet if keeper else None))
        return itertools.islice(_steps(frames, survey.pace, options, resampled), most)

    def parts() -> Iterator[Part]:
        yield from _about(survey.pace, options)
        if linkable and linkable.clip:
            yield from (*_scanned(linkable, survey.pace, options, most, resampled), *findings)
            return
        done, reason = 0, f"{codec} packets cannot be kept"
        if may_keep and codec in video.DECODERS:
            try:
                with video_file.opened(source) as opened:
                    for part in _in_pieces(steps(opened, keeper := Keeper()), keeper.pieces):
                        done += 1 if isinstance(part, Gap) else len(part)
                        yield linkable.linked(part) if linkable and isinstance(part, video.EncodedVideo) else part
                    yield from opened.findings()
                    return
            except CannotKeepError as error:
                reason = f"the packets cannot be kept, since {error}"
        elif codec in video.DECODERS:
            reason = "most inputs cannot keep their packets, so these are not kept either"
        if may_keep is not None:
            yield Finding(f"{reason}. {UNKEPT_ADVICE}", is_harmless=True)
        with video_file.opened(source) as opened:
            yield from _in_pieces(itertools.islice(steps(opened), done, None), _decoded)
            yield from opened.findings()

    return Footage(survey.id, timing.stored_rate(survey.pace, options), parts(), resampled)


class _ShownFrame(NamedTuple):
    number: int
    time: Fraction | None
    frame: Any = None


def _steps(
    frames: Iterable[timing.T], pace: timing.Pace, options: Options, noted: Resampled
) -> Iterator[timing.T | Gap]:
    """`timing.steps`, which notes the frames that --fps takes. A second pass over the file notes the same."""

    def numbered() -> Iterator[_ShownFrame]:
        for noted.count, frame in enumerate(frames, 1):
            yield _ShownFrame(noted.count - 1, frame.time, frame)

    if not options.fps:
        yield from timing.steps(frames, pace, options)
        return
    noted.frames.clear()
    for step in timing.steps(numbered(), pace, options):
        noted.frames.extend(() if isinstance(step, Gap) else [step.number])
        yield step if isinstance(step, Gap) else step.frame


def _scanned(
    linkable: Linkable, pace: timing.Pace, options: Options, most: int | None, resampled: Resampled
) -> Iterator[Piece | Gap]:
    assert linkable.clip
    whole = video.EncodedVideo([linkable.clip])

    def pieces(numbers: Sequence[int]) -> Iterator[Piece]:
        return (whole[numbers[at : at + _LINKED_STEPS]] for at in range(0, len(numbers), _LINKED_STEPS))

    if not options.fps and not pace.has_holes:  # the usual case, for which times cost more than all else
        return pieces(range(len(whole))[:most])
    frames = (_ShownFrame(number, tick * pace.tick) for number, tick in enumerate(linkable.ticks.tolist()))
    steps = itertools.islice(_steps(frames, pace, options, resampled), most)
    return _in_pieces(steps, lambda own: pieces([step.number for step in own]))


def _is_animation(file: Input) -> bool:
    return file.location.name.lower().endswith(animations.SUFFIXES)


def _of_animation(file: Input, options: Options, most: int | None) -> Footage:
    id, resampled = 0 if most else animations.digest(file), Resampled()
    if stills.is_tiff(file.location.read(0, 4)):
        told = Finding("the pages of the TIFF are taken for steps", is_harmless=True)
        pages = _stacked(itertools.islice(animations.tiff_pages(file), most))
        return Footage(id, None, itertools.chain([told], pages), None)
    pace, has_alpha = animations.survey(file, most)
    steps = itertools.islice(_steps(animations.frames(file), pace, options, resampled), most)
    parts = itertools.chain([stills.ALPHA] * has_alpha, _about(pace, options), _in_pieces(steps, _decoded))
    return Footage(id, timing.stored_rate(pace, options), parts, resampled)


def can_keep(file: Input) -> bool:
    with contextlib.suppress(DataError), video_file.opened(file) as opened:
        return opened.codec in video.DECODERS
    return False


def frame_size(file: Input) -> tuple[int, ...] | None:
    """That of its first frame, as it is shown."""
    with contextlib.suppress(DataError):  # it is refused when it is loaded
        if _is_animation(file):
            return animations.frame_size(file)
        with video_file.opened(file) as opened:
            return next((frame.pixels().shape[:2] for frame in opened.frames()), None)
    return None


def length(file: Input) -> int:
    if _is_animation(file):
        return animations.length(file)
    with video_file.opened(file) as opened:
        return opened.stated_length or opened.survey().length


def rough_length(file: Input, options: Options) -> int | None:
    with contextlib.suppress(DataError):  # it is refused when it is loaded
        if _is_animation(file):
            return animations.length(file)
        with video_file.opened(file) as opened:
            return round(opened.seconds * (options.fps or opened.rate or 30))
    return None


def _about(pace: timing.Pace, options: Options) -> Iterator[Finding]:
    if pace.rate and not timing.stored_rate(pace, options):
        yield Finding(f"{timing.UNEVEN}. --fps evens it out")
    if options.fps and pace.has_holes and not options.gaps:
        yield Finding("--fps fills a hole in time with the frame before it. --gaps cut ends an episode there")


def _in_pieces(steps: Iterable[Any], pieces_of: Callable[[Any], Iterable[Piece]]) -> Iterator[Piece | Gap]:
    for is_gap, own in itertools.groupby(steps, lambda step: isinstance(step, Gap)):
        yield from own if is_gap else pieces_of(own)  # noqa: B031


def _decoded(frames: Iterable[video_file.Frame | animations.Still]) -> Iterator[Array]:
    return _stacked(frame.pixels() for frame in frames)


def _stacked(frames: Iterable[Array]) -> Iterator[Array]:
    for _, alike in itertools.groupby(frames, lambda pixels: pixels.shape):
        for first in alike:
            yield np.stack([first, *itertools.islice(alike, (PIECE_BYTES - 1) // first.nbytes)])  # noqa: B031
