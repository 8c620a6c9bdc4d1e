"""Video has the same pixels on every CPU, and they are those of swscale on x86."""

import contextlib
import ctypes
import platform
from pathlib import Path

import av
import numpy as np
import pytest
import xxhash

import converters
from pipeline import EpisodeSource, kernel
from pipeline.store.codecs.video.stream import Stream
from tests.helpers import assert_same, files_of, write
from tests.videos import moving, played, write_video

BY_OWN_RULE = ["yuv420p", "yuvj420p", "yuva420p", "yuv422p", "yuvj422p"]
FORMATS = [*BY_OWN_RULE, "yuv444p", "yuv411p", "nv12", "yuv420p10le", "yuv422p10le", "gray", "gbrp"]
SIZES = [(16, 64), (6, 70), (4, 35), (5, 34)]
PINNED = "75c491dddde6cd53"  # of all_frames(), as swscale converts them on x86
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it compares with FFmpeg's x86 code")


@contextlib.contextmanager
def without_vector_instructions():
    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("FFmpeg's library is found through /proc")
    library = ctypes.CDLL(next(word for word in maps.read_text().split() if "/libavutil" in word))
    library.av_force_cpu_flags(0)
    try:
        yield
    finally:
        library.av_force_cpu_flags(-1)


def noise(pixels, height, width, colorspace=2, color_range=0):
    frame = av.VideoFrame(width, height, pixels)
    frame.colorspace, frame.color_range, bits = colorspace, color_range, frame.format.components[0].bits
    for number, plane in enumerate(frame.planes):
        lines = np.frombuffer(plane, np.uint16 if bits > 8 else np.uint8).reshape(plane.height, -1)[:, : width + 1]
        lines[...] = np.random.PCG64(number).random_raw((plane.height, width + 1))[:, : lines.shape[1]] % (1 << bits)
    return frame


def rgb(frame):
    return Stream("h264", "rgb24", frame.height, frame.width).array_of(frame, av.video.reformatter.VideoReformatter())


def all_frames():
    frames = [noise(pixels, *size) for pixels in FORMATS for size in SIZES]
    return frames + [noise("yuv420p", 64, 64, space, span) for space in (0, 1, 4, 5, 6, 7, 9) for span in (1, 2)]


@pytest.mark.parametrize("variant", kernel.variants())
def test_the_values_are_pinned_and_need_no_vector_instructions(monkeypatch, variant):
    monkeypatch.setenv(kernel.SWITCH, variant)
    for cpu in (contextlib.nullcontext, without_vector_instructions):
        with cpu():
            assert xxhash.xxh3_64_hexdigest(b"".join(rgb(frame).tobytes() for frame in all_frames())) == PINNED


@on_x86
def test_the_values_are_those_of_swscale_on_x86():
    for frame in all_frames():
        assert_same(rgb(frame), frame.to_ndarray(format="rgb24"))


@on_x86
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p"])
def test_interlaced_video_too(tmp_path, pixels):
    file = write_video(tmp_path / "v.mp4", moving(2), options={"x264-params": "interlaced=1"}, pixels=pixels)
    with without_vector_instructions():
        converters.convert(file, tmp_path / "out", workers=1)
        found = EpisodeSource(tmp_path / "out")[0]["video"]
    assert_same(found, played(file))


@pytest.mark.parametrize(("codec", "pixels"), [("mpeg4", "yuv420p"), ("wmv2", "yuv420p"), ("mjpeg", "yuvj422p")])
def test_converting_does_not_depend_on_the_cpu(tmp_path, codec, pixels):
    frames = np.where(moving(12) > 128, 255, 0).astype(np.uint8)  # FFmpeg's shortcuts err at the level 0
    file = write_video(tmp_path / "v.avi", frames, codec, pixels=pixels)
    converters.convert(file, tmp_path / "vector", workers=1)
    with without_vector_instructions():
        converters.convert(file, tmp_path / "plain", workers=1)
    assert_same(EpisodeSource(tmp_path / "vector")[0]["video"], EpisodeSource(tmp_path / "plain")[0]["video"])


@pytest.mark.parametrize("channels", [1, 3])
def test_encoding_does_not_depend_on_the_cpu(tmp_path, channels):
    episode = {"video": moving(3)[..., :channels]}
    write(tmp_path / "vector", [episode], codecs={"video": "h264"})
    with without_vector_instructions():
        write(tmp_path / "plain", [episode], codecs={"video": "h264"})
    assert files_of(tmp_path / "vector") == files_of(tmp_path / "plain")
