"""A stored rate is true of all steps, `--fps` takes the frames on screen, and holes are not joined unasked."""

import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from converters.readers.media import embedded
from tests.converters.inputs import hdf5, records
from tests.helpers import assert_same
from tests.videos import copy_packets, moving, played, write_video

FRAMES = moving(40, (16, 16))
B_FRAMES = {"libx264": {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}, "mpeg4": {"bf": "2"}}
HOLE = [*range(18), *range(68, 90)]


def convert(path, **options):
    converters.convert(path, path.with_name("out"), workers=1, overwrite=True, **options)
    return pipeline.EpisodeSource(path.with_name("out"))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "asf", "ts", "flv", "mpg", "h264"])
@pytest.mark.parametrize(("fps", "steps"), [(None, range(40)), (10, range(0, 40, 2)), (40, np.arange(80) // 2)])
def test_fps_with_b_frames(tmp_path, suffix, fps, steps):
    file = write_video(tmp_path / f"v.{suffix}", FRAMES, options=B_FRAMES["libx264"], rate=20)
    source = convert(file, fps=fps)
    assert_same(source[0]["video"], played(file)[list(steps)])
    assert source.fps.tolist() == [fps or 20]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_fps_need_not_divide_the_rate(tmp_path, suffix):
    file = write_video(tmp_path / f"v.{suffix}", FRAMES, "mpeg4", B_FRAMES["mpeg4"], rate=30)
    assert_same(convert(file, fps=12)[0]["video"], played(file)[np.arange(16) * 5 // 2])


def test_fps_where_the_times_are_in_the_order_of_decoding(tmp_path):
    def as_from_a_bare_stream(packets):
        for packet in packets:
            packet.pts = packet.dts
        return packets

    whole = write_video(tmp_path / "w.mp4", FRAMES, options=B_FRAMES["libx264"], rate=20)
    file = copy_packets(whole, tmp_path / "v.mkv", as_from_a_bare_stream)
    assert_same(convert(file, fps=10)[0]["video"], played(whole)[::2])


@pytest.mark.parametrize(
    ("times", "fps"),
    [
        (np.arange(40) * 100 // 3, 30),
        (np.arange(40) * 40 + np.tile([0, 9, -9, 0], 10), 25),
        (np.r_[0:20, 21:41] * 40, np.nan),
        (np.r_[0:20, 20:80:3] * 40, np.nan),
        (np.r_[0:660:33, 660:1460:40], np.nan),
    ],
    ids=["rounding", "jitter", "a dropped frame", "slows to a third", "slows a little"],
)
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_only_an_even_rate_is_stored(tmp_path, suffix, times, fps):
    file = write_video(tmp_path / f"v.{suffix}", FRAMES, rate=1000, times=times.tolist())
    np.testing.assert_allclose([*convert(file).fps, embedded.load(file.read_bytes()).fps or np.nan], fps, rtol=0.03)


@pytest.mark.parametrize("holder", ["tfrecord", "h5", "reader"])
def test_fps_labels_no_uneven_video_that_another_file_holds(tmp_path, holder):
    video = write_video(tmp_path / "v.mp4", FRAMES, rate=1000, times=(np.r_[0:20, 20:80:3] * 40).tolist())
    file, options = tmp_path / f"in.{holder}", {}
    if holder == "reader":
        file, options = video, {"reader": lambda path: converters.Episode({"video": path, "action": np.arange(40)})}
    elif holder == "h5":
        hdf5(file, {"video": np.frombuffer(video.read_bytes(), np.uint8), "action": np.arange(40)})
    else:
        records(file, [{"video": video.read_bytes(), "action": np.arange(40)}])
    with pytest.raises(pipeline.DataError, match="rate varies, and --fps resamples only video files"):
        convert(file, fps=25, **options)
    assert np.isnan(convert(file, **options).fps).all()
    assert convert(file, fps=25, drop="video", **options).fps.tolist() == [25]


def test_a_clip_that_was_cut_among_b_frames_keeps_its_rate(tmp_path):
    whole = write_video(tmp_path / "w.mp4", FRAMES, options=B_FRAMES["libx264"])
    assert convert(copy_packets(whole, tmp_path / "v.mkv", lambda packets: packets[:26])).fps.tolist() == [25]


@pytest.mark.parametrize(("name", "codec"), [("v.mp4", "libx264"), ("v.avi", "libx264"), ("v.mkv", "mpeg4")])
def test_a_hole_is_cut_joined_or_filled_as_the_user_says(tmp_path, name, codec):
    file = write_video(tmp_path / name, FRAMES, codec, B_FRAMES[codec], times=HOLE)
    frames = played(file)
    with pytest.raises((pipeline.UsageError, pipeline.DataError), match="time jumps.*--gaps cut"):
        convert(file)
    for options, steps, fps in [
        ({"gaps": "cut"}, [range(18), range(18, 40)], 25),
        ({"gaps": "cut", "fps": 12.5}, [range(0, 18, 2), range(18, 40, 2)], 12.5),
        ({"gaps": "join"}, [range(40)], np.nan),
        ({"fps": 25}, [np.searchsorted(HOLE, range(90), "right") - 1], 25),
    ]:
        source = convert(file, **options)
        assert_same([episode["video"] for episode in source], [frames[list(own)] for own in steps])
        np.testing.assert_array_equal(source.fps, fps)
    assert embedded.load(file.read_bytes()).fps is None


def test_time_that_starts_anew_is_a_gap(tmp_path):
    halves = [write_video(tmp_path / f"{n}.ts", FRAMES[20 * n :][:20]) for n in (0, 1)]
    (file := tmp_path / "v.ts").write_bytes(b"".join(half.read_bytes() for half in halves))
    assert_same([episode["video"] for episode in convert(file, gaps="cut", fps=25)], list(map(played, halves)))


@pytest.mark.parametrize(
    ("durations", "fps"), [([30, 30, 40] * 2, 30), ([50] * 5 + [2000], 20), ([50, 50, 50, 2000, 50, 50], np.nan)]
)
def test_an_animation_has_a_rate_if_its_frames_are_evenly_spaced(tmp_path, durations, fps):
    first, *rest = map(Image.fromarray, FRAMES[:6])
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=durations)
    np.testing.assert_array_equal(convert(tmp_path / "a.gif").fps, [fps])


def test_fps_is_given_to_what_has_no_rate(tmp_path):
    first, *rest = pages = list(map(Image.fromarray, FRAMES[:4]))
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest)
    (tmp_path / "frames").mkdir()
    for step, page in enumerate(pages):
        page.save(tmp_path / f"frames/{step}.png")
    for name in ("a.tif", "frames"):
        source = convert(tmp_path / name, fps=7)
        assert (source.fps.tolist(), source.lengths.tolist()) == ([7], [4])
