"""Format 2 holds video in many forms, and each must open unchanged. See docs/contributing.md first.

The `write_` functions say how the files under frozen/v2 were made.
"""

import dataclasses
import json
import struct
from pathlib import Path

import av
import numpy as np
import pytest

import converters
import pipeline
from pipeline.store.codecs.video.stream import DECODERS, LOSSLESS, Stream
from tests.helpers import assert_same
from tests.store.test_store import all_records
from tests.videos import moving, write_video

FOLDER = Path(__file__).parent / "frozen" / "v2"
CAMERA = "observation.images.top"
FRAMES = moving(12, (64, 64))
CODES = (np.arange(6 * 48 * 64).reshape(6, 48, 64) % 4096).astype(np.uint16)  # every code there is


def write_video_dataset(path, scratch):
    """Packets that were kept, with B-frames and open groups, and frames in each of the video codecs."""
    file = write_video(scratch / "v.mp4", moving(30), options={"x264-params": "open-gop=1:keyint=12:b-adapt=0"})

    def with_copies(episode):
        small = moving(30, (17, 21))
        return converters.Episode({**episode.steps, "h264": small, "av1": small, "lossless": small[:, :2, :3]})

    codecs = {"h264": "h264", "av1": "av1", "lossless": "video"}
    converters.convert(file, scratch / "first", transform=with_copies, codecs=codecs, workers=1)
    converters.convert(scratch / "first", path, workers=1)


def write_depth_dataset(path, scratch):
    """LeRobot's depth video on its default, logarithmic scale, and then, by an append, on a linear one."""
    from tests import robots

    linear = {"video.use_log": False, "video.depth_min": 0.25, "video.depth_max": 8}
    for number, scale in enumerate(({}, linear)):
        root = scratch / f"lerobot{number}"
        robots.write_lerobot(root, lengths=[3, 2, 1])
        lossless = {"x265-params": "lossless=1:keyint=2:log-level=none"}
        write_video(next(root.rglob("*.mp4")), CODES, "libx265", lossless, "gray12le", robots.FPS)
        features = {CAMERA: {"dtype": "video", "info": {"is_depth_map": True, **scale}}}
        robots.edit_json(root / "meta/info.json", features=features)
        converters.convert(root, path, append=number > 0, workers=1)


def write_files_dataset(path, scratch):
    """An episode for each other thing that a header can say of a video file."""

    def bt709_full_range(container, stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2
        stream.height = FRAMES.shape[1]  # not that of the three planes together

    def turned(name, matrix):
        file = write_video(scratch / name, FRAMES)
        data, (a, b, c, d) = bytearray(file.read_bytes()), (value << 16 for value in matrix)
        struct.pack_into(">5i", data, data.rfind(b"tkhd") + 44, a, b, 0, c, d)
        file.write_bytes(data)

    write_video(scratch / "0.mp4", FRAMES, "libx265", pixels="yuv420p10le")
    to_bt709 = {"format": "yuv420p", "dst_colorspace": "ITU709", "dst_color_range": "JPEG"}
    planes = [av.VideoFrame.from_ndarray(frame, "rgb24").reformat(**to_bt709).to_ndarray() for frame in FRAMES]
    write_video(scratch / "1.webm", planes, "libvpx-vp9", {"g": "5"}, prepare=bt709_full_range)
    halves = [
        write_video(scratch / "halves" / f"{i}.h264", half, options={"x264-params": f"cabac={i}"}).read_bytes()
        for i, half in enumerate(np.split(FRAMES, 2))
    ]
    (scratch / "2.h264").write_bytes(b"".join(halves))  # the second half's parameter sets are in its packets alone
    turned("3.mp4", (0, 1, -1, 0))
    turned("4.mp4", (0, -1, 1, 0))
    converters.convert(sorted(scratch.glob("*.*")), path, workers=1)


def write_grey_dataset(path):
    """Frames of one channel, in pieces, with the encoder's settings changed."""
    steps = {"grey": FRAMES[..., :1], "deep": CODES[:, :4, :9, None].repeat(2, axis=0) * np.uint16(100)}
    pieces = [{name: frames[first : first + 6] for name, frames in steps.items()} for first in (0, 6)]
    with pipeline.EpisodeWriter(path, codecs={"grey": "h264", "deep": "video"}, keyframes=3, video_quality=15) as out:
        out.write_pieces(pieces)


def assert_shows(source, episode, name, given):
    """Each step is read by itself, and is nearer to its own frame than to any other."""
    steps = np.arange(len(given))
    found = source.gather([episode] * len(given), {name: steps[:, None]})[0][name]
    errors = abs(found.astype(float) - given).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == steps.tolist()
    assert errors.diagonal().max() < 8


@pytest.mark.parametrize("name", ["dataset", "depth", "files", "grey"])
def test_the_checksums_hold(name):
    assert converters.verify(FOLDER / name).ok


def test_kept_and_encoded_frames_open():
    source, small = pipeline.EpisodeSource(FOLDER / "dataset"), moving(30, (17, 21))
    assert source.fps.tolist() == [25]
    assert_same(source[0]["lossless"], small[:, :2, :3])
    for name, given in (("video", moving(30)), ("h264", small), ("av1", small)):
        assert_shows(source, 0, name, given)


def test_depth_reads_as_the_same_millimetres():
    source, share = pipeline.EpisodeSource(FOLDER / "depth"), CODES[..., None] / 4095
    metres = np.concatenate([3.51 * (13.5 / 3.51) ** share - 3.5, 0.25 + 7.75 * share])
    assert_same(np.concatenate([episode[CAMERA] for episode in source]), np.rint(1000 * metres).astype(np.uint16))


@pytest.mark.parametrize(("episode", "quarter_turns"), [(0, 0), (1, 0), (2, 0), (3, -1), (4, 1)])
def test_video_files_open_as_a_player_shows_them(episode, quarter_turns):
    assert_shows(pipeline.EpisodeSource(FOLDER / "files"), episode, "video", np.rot90(FRAMES, quarter_turns, (1, 2)))


def test_grey_frames_open():
    source = pipeline.EpisodeSource(FOLDER / "grey")
    assert_shows(source, 0, "grey", FRAMES[..., :1])
    assert_same(source[0]["deep"], CODES[:, :4, :9, None].repeat(2, axis=0) * np.uint16(100))


def test_every_key_and_codec_of_a_header_is_frozen():
    """A new one needs a dataset of its own, beside these."""
    datasets = [manifest.parent for manifest in FOLDER.parent.glob("*/*/manifest.json")]
    payloads = [record[4:-4] for dataset in datasets for record in all_records(dataset)]
    payloads = [payload[44:] if payload.startswith(bytes(8)) else payload for payload in payloads]  # if it is linked
    headers = [json.loads(payload.partition(b"\0")[0]) for payload in payloads if payload.startswith(b'{"codec"')]
    assert set().union(*headers) == {field.name for field in dataclasses.fields(Stream)} - {"extradata"}
    assert {header["codec"] for header in headers} == {LOSSLESS, *DECODERS}
