"""Decodes a video file from its start, as a player shows it, and refuses it if it is damaged."""

import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import xxhash

from converters.model.findings import Finding
from converters.model.inputs import Input
from converters.readers import damage
from converters.readers.media import timing, undecoded
from converters.readers.media.stills import ALPHA, is_transparent
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import video

# Playlists and the like would make FFmpeg open other files or addresses.
_FORMATS = "mov,matroska,avi,ogg,flv,mpeg,mpegts,asf,yuv4mpegpipe,ivf,h264,hevc"
# MPEG-4, MJPEG and the like leave rounding to the decoder, and FFmpeg's quickest ways differ from one CPU to another.
_EXACT = {"flags": "+bitexact", "idct": "simple"}
_READ_BYTES = 1 << 18
_LONGEST_DELAY = 16  # in frames, between decoding and showing
_ADVICE = "Copy or encode the file again."


class Frame(NamedTuple):
    packet: int  # its number in the order of decoding
    keyframe: int  # the packet of the last keyframe that was shown
    time: Fraction | None  # in seconds
    stream: video.Stream
    pixels: Callable[[], Array]


class Packet(bytes):
    offset: int  # in the file


class PacketSurvey(NamedTuple):
    """What a video's packets tell."""

    id: int
    length: int  # unless some packets at the start cannot be decoded
    pace: timing.Pace
    ticks: list[int]  # of the frames as they are shown, if the packets' own ignore that the decoder reorders them

    def retimed(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        if not self.ticks:
            return frames
        times = itertools.chain((tick * self.pace.tick for tick in self.ticks), itertools.repeat(None))
        return (frame._replace(time=next(times)) for frame in frames)


@contextlib.contextmanager
def opened(file: Input | bytes) -> Iterator["VideoFile"]:
    av, settings = video.import_av(), {"format_whitelist": _FORMATS}
    # Tags need not be UTF-8. PyAV 19 lets them pass, and has dropped the argument.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with (
            io.BytesIO(file) if isinstance(file, bytes) else damage.watched(file) as source,
            av.open(source, buffer_size=_READ_BYTES, container_options=settings, **lenient) as container,
        ):
            yield VideoFile(av, container)
    except av.FFmpegError as error:
        raise DataError(f"it is damaged or truncated, or no video ({error.strerror}). {_ADVICE}") from error


class VideoFile:
    def __init__(self, av: Any, container: Any) -> None:
        if not container.streams.video:
            raise DataError("it holds no video stream.")
        self._av, self._container = av, container
        self._track, *others = container.streams.video
        if not all(map(_is_cover_art, others)):
            raise DataError("it holds several video streams. Give each a file of its own, as with ffmpeg -map.")
        self._decoder = self._track.codec_context
        if self._decoder is None:
            raise DataError("PyAV has no decoder for its video. Encode it again, as H.264.")
        self.pixels: int = self._decoder.width * self._decoder.height
        limits.check("The number of pixels in a frame", self.pixels, limits.IMAGE_PIXELS)
        self.codec: str = self._decoder.codec.canonical_name
        # A bare stream has no times, and FFmpeg takes it for 25 frames a second whatever it says itself.
        is_bare = container.format.name in ("h264", "hevc")
        stated = self._track.average_rate or self._track.guessed_rate
        self.rate: Fraction | None = (self._decoder.framerate or None) if is_bare else stated
        self._checker: Any = None
        self._buffers: undecoded.MarkedBuffers | None = None
        self._time_base: Fraction = self._track.time_base
        self.seconds: float = (container.duration or 0) / 1e6
        self.is_mp4: bool = "mp4" in container.format.name
        self.stated_length = self._track.frames if self.is_mp4 else 0
        self._has_only_dts = container.format.name in ("avi", "asf")  # FFmpeg guesses the rest, wrongly for B-frames
        self._has_sought = False
        self._is_opaque: bool | None = None  # of the frames so far

    def _packets(self, watch: Callable[[Any], None] | None) -> Iterator[Any]:
        for packet in self._container.demux(self._track):
            if packet.size:
                if watch:
                    watch(packet)
                yield packet

    def survey(self, most: int | None = None, watch: Callable[[Any], None] | None = None) -> PacketSurvey:
        """Reads the packets, or the first `most`, and decodes none. The file must then be opened anew."""
        hasher, found = xxhash.xxh3_64(self.pixels.to_bytes(8, "little")), []
        for packet in itertools.islice(self._packets(watch), most):
            hasher.update(packet)
            if packet.is_discard:  # by an edit list, which can cut several clips from the same packets
                hasher.update(b"unseen")
            else:
                found.append(packet.dts if self._has_only_dts else packet.pts)
        if None in found:  # such a stream has one rate by its standard
            return PacketSurvey(hasher.intdigest(), len(found), timing.Pace(self._time_base, self.rate), [])
        ticks, delay = np.sort(found), self._decoder.reorder_depth
        lacks_order = delay and not self._has_only_dts and np.array_equal(ticks, found)
        # A clip that was cut without encoding lacks the B-frames before its last frames.
        whole = ticks[:-delay] if delay and len(ticks) > _LONGEST_DELAY and not np.array_equal(ticks, found) else ticks
        pace = timing.pace_of(whole, self._time_base, self.rate)
        return PacketSurvey(hasher.intdigest(), len(found), pace, found if lacks_order else [])

    def findings(self, is_depth: bool = False) -> list[Finding]:
        """What the file holds and its frames will not. Alpha counts unless decoding has shown it to be opaque."""
        form, streams, aspect = self._decoder.format, self._container.streams, self._track.sample_aspect_ratio or 1
        is_cut = form and not is_depth and _pixels(form.name) == "rgb24" and form.components[0].bits > 8
        has_alpha = form and _has_alpha(form) if self._is_opaque is None else not self._is_opaque
        found = {
            Finding(f"the {form and form.name} pixels are cut to 8 bits"): is_cut,
            Finding(f"the pixels are {aspect} times as wide as high, and are not made square"): aspect != 1,
            ALPHA: has_alpha or self._track.metadata.get("alpha_mode") == "1",  # WebM has it beside the frames
            Finding("the sound ('audio') is not converted", lost=("audio",)): streams.audio,
            Finding("the 'subtitles' are not converted", lost=("subtitles",)): streams.subtitles,
        }
        return [finding for finding, applies in found.items() if applies]

    def times(self, watch: Callable[[Any], None] | None = None) -> tuple[Array, Array]:
        """The seconds at which the frames are shown, and those of the keyframes, by the packets alone."""
        packets = (packet for packet in self._packets(watch) if packet.pts is not None)
        marks = np.array([(p.pts, p.is_keyframe, p.is_discard) for p in packets], np.int64).reshape(-1, 3)
        marks = marks[marks[:, 0].argsort()]
        seconds = marks[:, 0] * float(self._time_base.numerator) / self._time_base.denominator
        return seconds[marks[:, 2] == 0], seconds[marks[:, 1] == 1]

    def seek(self, seconds: float) -> None:
        """Makes `frames` begin at the keyframe of this time, or at an earlier one."""
        self._container.seek(round(Fraction(seconds) / self._time_base), stream=self._track)
        self._has_sought = True

    def frames(self, on_packet: Callable[[bytes], None] | None = None, depth: str = "") -> Iterator[Frame]:
        """In the order of display. `on_packet` gets each packet before its frame comes. `depth` is a scale of codes."""
        reformatter = self._av.video.reformatter.VideoReformatter()
        stream, keyframe = None, 0
        for packet, is_keyframe, time, frame in self._decoded(on_packet):
            if stream is None or (stream.height, stream.width) != (frame.height, frame.width):
                stream = self._describe(frame, depth)
            keyframe = packet if is_keyframe else keyframe
            if self._is_opaque is not False:
                self._is_opaque = not (_has_alpha(frame.format) and is_transparent(frame.to_ndarray(format="rgba")))
            lease = self._buffers.take(frame) if self._buffers else None
            yield Frame(packet, keyframe, time, stream, functools.partial(_array_of, stream, frame, reformatter, lease))

    def first_frame(self, packet: bytes, depth: str) -> video.Stream:
        """What the first packet's frame tells of all. The file must then be opened anew."""
        self._decoder.thread_count, self._decoder.options = 1, {"max_pixels": str(limits.IMAGE_PIXELS)}
        own = self._av.Packet(len(packet))
        own.update(packet)
        with contextlib.suppress(self._av.FFmpegError):
            for frame in self._decoder.decode(own) or self._decoder.decode(None):
                return self._describe(frame, depth)
        raise DataError("its first packet gives no frame.")

    def _describe(self, frame: Any, depth: str) -> video.Stream:
        if depth and frame.format.name not in video.DEPTH_FORMATS:
            raise DataError(f"it is declared as depth, but its pixels are {frame.format.name}, and not of 12 bits.")
        colours = int(frame.colorspace), int(frame.color_range)
        return video.Stream(
            self.codec,
            video.DEPTH_PIXELS if depth else _pixels(frame.format.name),
            frame.height,
            frame.width,
            *colours,
            *_orientation(frame),
            depth=depth,
            extradata=bytes(self._decoder.extradata or b""),
        )

    def _decoded(self, on_packet: Callable[[bytes], None] | None) -> Iterator[tuple[int, bool, Fraction | None, Any]]:
        packets = shown = 0
        ends: dict[int, int] = {}  # by stream, in its own time base
        marks: dict[int | None, tuple[bool, Fraction | None]] = {}
        for packet in self._container.demux():
            if packet.dts is not None or packet.pts is not None:
                own_end = max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)
                ends[packet.stream_index] = max(ends.get(packet.stream_index, 0), own_end)
            if packet.stream is not self._track:
                continue
            if packet.size:
                if not packets:
                    self._set_strictness(bytes(packet))
                if on_packet:
                    data = Packet(packet)
                    data.offset = packet.pos
                    on_packet(data)
                marks[packets] = packet.is_keyframe, None if packet.pts is None else packet.pts * self._time_base
                packet.pts, packets = packets, packets + 1  # a frame then says which packet it came from
            for frame in self._frames_of(packet, shown):
                is_keyframe, time = marks.pop(frame.pts, (False, None))
                if self._has_only_dts:
                    time = None if frame.dts is None else frame.dts * self._time_base
                yield -1 if frame.pts is None else frame.pts, is_keyframe, time, frame
                shown += 1
        end = max((own * self._container.streams[index].time_base for index, own in ends.items()), default=Fraction(0))
        if not self._has_sought and self._is_truncated(packets, end):
            raise DataError(f"it is truncated after {packets:,} frames ({float(end):.1f} s). Copy it again.")

    def _set_strictness(self, first_packet: bytes) -> None:
        """By default a decoder papers over damage with made-up pixels."""
        lenient = {**_EXACT, "max_pixels": str(limits.IMAGE_PIXELS)}
        strict, extradata = {**lenient, "err_detect": "explode"}, bytes(self._decoder.extradata or b"")
        is_cut = video.opens_with_missing_references(self.codec, extradata, first_packet)
        self._decoder.options = lenient if is_cut else strict
        if is_cut:  # its first group names frames that are gone, so a strict decoder only judges the groups after it
            self._checker = self._av.CodecContext.create(self.codec, "r")
            self._checker.extradata, self._checker.options, self._keyframes = extradata or None, strict, 0
        if self.codec == "hevc":
            self._buffers = undecoded.MarkedBuffers(self._av, self._decoder, first_packet)

    def _check(self, packet: Any) -> None:
        self._keyframes += packet.is_keyframe
        try:
            self._checker.decode(packet)
        except self._av.InvalidDataError:
            if self._keyframes > 1:
                raise

    def _frames_of(self, packet: Any, shown: int) -> list[Any]:
        try:
            if self._checker and packet.size:
                self._check(packet)
            if self._buffers and packet.size:
                self._buffers.prepare(packet)
            frames = list(packet.decode())
        except self._av.FFmpegError as error:
            raise DataError(f"it is damaged or truncated at frame {shown:,} ({error.strerror}). {_ADVICE}") from error
        for number, frame in enumerate(frames, shown):
            if frame.is_corrupt or (self._buffers and undecoded.has_mark(frame)):
                raise DataError(f"frame {number:,} is damaged. {_ADVICE}")
        return frames

    def lacks_packets(self, found: int) -> bool:
        """For an MP4, by its index, out of which an edit list can leave frames."""
        return found < len(self._track.index_entries)

    def _is_truncated(self, packets: int, end: Fraction) -> bool:
        """FFmpeg takes the end of the file for the end of the video, so the header's promise is checked here."""
        track, kind = self._track, self._container.format.name
        if self.is_mp4:
            return self.lacks_packets(packets)
        promised = track.frames * track.time_base if kind == "avi" else self.seconds
        return bool(end < promised - max(0.25, 2 / (track.average_rate or 1)))


def _array_of(stream: video.Stream, frame: Any, reformatter: Any, lease: undecoded.Lease | None) -> Array:
    """On two threads, since the decoder's own have nothing to do meanwhile."""
    pixels = stream.array_of(frame, reformatter, 2)
    return pixels.copy() if lease and frame.format.name == stream.pixels else pixels  # a view would outlast the lease


def _has_alpha(form: Any) -> bool:
    return bool(form.has_palette or any(component.is_alpha for component in form.components))


def _is_cover_art(track: Any) -> bool:
    return getattr(track.codec_context, "name", "") in ("mjpeg", "png") and track.frames <= 1 and not track.average_rate


def _pixels(decoded: str) -> str:
    """Deep grey video is depth, whose low bits matter."""
    little_endian = decoded.replace("be", "le")
    return little_endian if little_endian.endswith("le") and little_endian in video.PIXELS else "rgb24"


def _orientation(frame: Any) -> tuple[bool, bool, bool]:
    """Whether to transpose, flip the rows and flip the columns, by the matrix in which phones note their tilt."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = ax + cy, and y' = bx + dy
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
