"""Folders of images: numbering, gaps, TIFF, rotation and alpha."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import converters
import pipeline
from converters.conversion import stages
from converters.conversion.frame_sizes import FrameAxes
from converters.discovery import search
from pipeline.files.local import Local
from pipeline.store.toolkit import LinkSettings
from tests.converters.inputs import image
from tests.helpers import assert_same, coded, everything, put


def write(folder, video, encode=image, suffix="png"):
    for step, frame in enumerate(video):
        put(folder / f"{step}.{suffix}", encode(frame))


def converted(tmp_path, is_whole=True, **options):
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", workers=1, overwrite=True, **options)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok == is_whole
    return everything(report.path), report.notes


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 3), ("uint16", 1), ("uint16", 3), ("float32", 1)])
def test_tiff_frames_keep_their_bits(tmp_path, dtype, channels):
    video = (np.arange(3 * 8 * 6 * channels) * 131).astype(dtype).reshape(3, 8, 6, channels)
    for number, frame in enumerate(video):
        tifffile.imwrite(put(tmp_path / "in" / f"{number}.tif", b""), frame.squeeze())
    assert_same(converted(tmp_path)[0][0]["video"], video)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_frames_are_turned_as_a_viewer_shows_them(tmp_path, kind, orientation):
    tags, frame = Image.Exif(), coded(0, 1)["video"][0]
    tags[274] = orientation
    put(tmp_path / "in" / f"0.{kind}", image(frame, kind, exif=tags))
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(image(frame, exif=tags))))
    assert_same(converted(tmp_path)[0][0]["video"], np.array(shown)[None])


@pytest.mark.parametrize("options", [{}, {"resize": "8x6"}, {"fields": {"video": "uint8:8x6x3"}}])
def test_rgba_among_rgb_loses_its_alpha_and_says_so(tmp_path, options):
    video = coded(0, 3)["video"]
    write(tmp_path / "in" / "0", video)
    write(tmp_path / "in" / "1", np.concatenate([video, video[..., :1]], axis=3))
    write(tmp_path / "in" / "2", video[::-1])
    found, notes = converted(tmp_path, is_whole=False, **options)
    assert_same([episode["video"] for episode in found], [video, video, video[::-1]])
    assert "alpha" in notes[0]
    assert pipeline.Loader(pipeline.EpisodeSource(tmp_path / "out"), 2, 2).batch_at(0)["video"].shape == (2, 2, 8, 6, 3)


def test_resizing_decodes_a_bounded_stretch_at_a_time(tmp_path, monkeypatch):
    video, sizes, resize = coded(0, 20)["video"], [], FrameAxes.resized
    write(tmp_path / "in", video)
    monkeypatch.setattr(stages, "PIECE_BYTES", 400)
    monkeypatch.setattr(FrameAxes, "resized", lambda *args: (sizes.append(len(args[2])), resize(*args))[1])
    assert_same(converted(tmp_path, resize="8x6")[0][0]["video"], video)
    assert max(sizes) == 4


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_the_pages_of_a_tiff_are_steps(tmp_path, dtype):
    stack = (np.arange(4 * 6 * 8).reshape(4, 6, 8) * 1.25).astype(dtype)
    first, *rest = map(Image.fromarray, stack)
    first.save(file := put(tmp_path / "in" / "cells1.tif", b""), save_all=True, append_images=rest)
    source, notes = converted(tmp_path)
    assert_same(source[0]["video"], stack[..., None])
    assert "pages of the TIFF are taken for steps" in str(notes)
    file.write_bytes(file.read_bytes()[: -stack[0].nbytes - 60])
    with pytest.raises(pipeline.DataError, match="damaged"):
        converters.convert(file, tmp_path / "cut", workers=1)


def test_frames_without_a_name_do_not_replace_those_named_video(tmp_path):
    for step, frame in enumerate(coded(0, 3)["video"]):
        put(tmp_path / "in" / f"{step}.png", image(frame))
        put(tmp_path / "in" / f"video_{step}.png", image(frame + 1))
    with pytest.raises(pipeline.DataError, match="repeats a number"):
        converted(tmp_path)


def test_frames_come_in_the_order_of_the_number_that_varies(tmp_path):
    videos = {"run2": coded(0, 12)["video"], "run10": coded(1, 3)["video"]}
    for name, video in videos.items():
        for step, frame in enumerate(video):
            put(tmp_path / "in" / name / f"take1.{step}_cam0.PNG", image(frame))
    put(tmp_path / "in/run2/thumbnail.png", image(np.zeros((2, 2), np.uint8)))
    assert_same(converted(tmp_path)[0], [{"video": video, "file_name": name} for name, video in videos.items()])
    put(tmp_path / "in/run10/take1.1_cam0.PNG", image(videos["run10"][1])[:60])
    with pytest.raises(pipeline.DataError, match=r"take1\.1_cam0\.PNG.*cut short"):
        converted(tmp_path)


def test_two_cameras_in_one_folder(tmp_path):
    left, right = coded(0, 3)["video"], coded(1, 3)["video"][..., :1]
    for step in range(3):
        put(tmp_path / f"in/left_{step}.png", image(left[step]))
        put(tmp_path / f"in/right_{step}.png", image(right[step, ..., 0]))
    assert_same(converted(tmp_path, drop="file_name")[0], [{"left": left, "right": right}])
    (tmp_path / "in/right_1.png").unlink()
    with pytest.raises(pipeline.DataError, match="'right' lacks frame 1"):
        converted(tmp_path)


def test_an_unclear_order_is_refused_and_costs_only_its_folder(tmp_path):
    video = coded(0, 4)["video"]
    for step, frame in enumerate(video):
        put(tmp_path / f"in/a/ep{step // 2}_{step % 2}.png", image(frame))
    with pytest.raises(pipeline.UsageError, match="(?s)several numbers vary.*--reader"):
        converted(tmp_path)
    write(tmp_path / "in/b", video)
    assert converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip")[0].episodes == 1


def numbered(tmp_path, numbers):
    video = coded(0, len(numbers))["video"]
    for number, frame in zip(numbers, video, strict=True):
        put(tmp_path / f"in/{number}.png", image(frame))
    return video


@pytest.mark.parametrize("numbers", [(0, 1, 2, 4, 5), (0, 5, 10, 20, 25), ("1.03", "1.061", "1.1", "2.5", "2.532")])
def test_a_gap_in_the_numbers_is_cut_or_joined_as_the_user_says(tmp_path, numbers):
    video = numbered(tmp_path, numbers)
    with pytest.raises((pipeline.UsageError, pipeline.DataError), match=f"from {numbers[2]} to {numbers[3]}.*--gaps"):
        converted(tmp_path)
    assert_same([episode["video"] for episode in converted(tmp_path, gaps="cut")[0]], [video[:3], video[3:]])
    parents = pipeline.EpisodeSource(tmp_path / "out").parents.tolist()
    assert_same(converted(tmp_path, gaps="join")[0][0]["video"], video)
    numbered(tmp_path / "gapless", range(5))
    converted(tmp_path / "gapless")
    assert parents == 2 * pipeline.EpisodeSource(tmp_path / "gapless/out").ids.tolist()


@pytest.mark.parametrize("numbers", [(0, 10, 20, 30), (0, 33, 66, 100, 133), (1000, 1029, 1071, 1099, 1135)])
def test_strides_rounding_and_jitter_are_no_gaps(tmp_path, numbers):
    video = numbered(tmp_path, numbers)
    assert_same(converted(tmp_path)[0][0]["video"], video)


def keyed(index):
    """Red, but for a green pixel. The colour of this index is transparent."""
    frame = Image.new("P", (8, 8))
    frame.putpalette([255, 0, 0, 0, 255, 0, 0, 0, 255])
    frame.putpixel((3, 3), 1)
    frame.info["transparency"] = index
    return frame


@pytest.mark.parametrize(
    ("suffix", "frames", "is_lost"),
    [
        ("gif", [keyed(0), keyed(1)], True),
        ("gif", [keyed(2), keyed(2)], False),
        ("png", [keyed(0), keyed(1)], False),
        ("png", [Image.new("RGB", (8, 8)), Image.new("LA", (8, 8), (9, 0))], True),
    ],
)
def test_transparency_is_kept_or_must_be_dropped(tmp_path, suffix, frames, is_lost):
    for step, frame in enumerate(frames):
        frame.save(put(tmp_path / f"in/{step}.{suffix}", b""))
    assert ("alpha" in str(converted(tmp_path, is_whole=not is_lost)[1])) == is_lost
    converted(tmp_path, drop="alpha")


def test_an_animation_among_frames_is_refused(tmp_path):
    first, *rest = map(Image.fromarray, coded(0, 3)["video"])
    write(tmp_path / "in", coded(0, 2)["video"], lambda frame: image(frame, "GIF"), "gif")
    first.save(tmp_path / "in/2.gif", save_all=True, append_images=rest)
    with pytest.raises(pipeline.DataError, match=r"2\.gif.*animation"):
        converted(tmp_path)


def test_finding_the_frames_opens_one_of_a_folder(tmp_path, monkeypatch):
    write(tmp_path / "in", coded(0, 40)["video"])
    opened = []
    for real in (Local.open, Local.read):
        monkeypatch.setattr(Local, real.__name__, lambda *args, real=real: (opened.append(1), real(*args))[1])
    (claim,) = search.find(tmp_path / "in", Local(str(tmp_path / "out")), None, LinkSettings()).claims
    assert (len(claim.input.companions), len(opened)) == (40, 1)
