"""Folders of images: cameras, kinds, TIFF, rotation and alpha."""

import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

import converters
import pipeline
from converters.conversion import rewrite
from converters.conversion.frame_sizes import Frames
from tests.converters.inputs import image
from tests.helpers import assert_same, coded, everything, put


def write(folder, video, encode=image, suffix="png"):
    for step, frame in enumerate(video):
        put(folder / f"{step}.{suffix}", encode(frame))


def converted(tmp_path, **options):
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", workers=1, overwrite=True, **options)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok
    return everything(report.path), report.notes


@pytest.mark.parametrize(
    ("path", "names"),
    [("{e}/{n}", ("left", "right")), ("{n}/{e}", ("depth", "rgb")), ("{e}/{n}", ("alpha", "beta"))],
)
def test_a_field_per_camera_or_kind(tmp_path, path, names):
    expected = [
        {names[0]: coded(0, length)["video"], names[1]: coded(1, length)["video"], "file_name": f"clip{length}"}
        for length in (3, 4)
    ]
    for episode in expected:
        for name in names:
            write(tmp_path / "in" / path.format(e=episode["file_name"], n=name), episode[name])
    assert_same(converted(tmp_path)[0], expected)
    assert len(converted(tmp_path, episode_per_file=True)[0]) == 4


def test_classes_of_clips_stay_episodes_and_the_other_reading_is_shown(tmp_path):
    for folder in ("run/0", "run/1", "walk/0", "walk/1"):
        write(tmp_path / "in" / folder, coded(0, 3)["video"])
    found, notes = converted(tmp_path)
    assert (len(found), "If run, walk are cameras or kinds, there are 2" in notes[0]) == (4, True)


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 3), ("uint16", 1), ("uint16", 3), ("float32", 1)])
def test_tiff_frames_keep_their_bits(tmp_path, dtype, channels):
    video = (np.arange(3 * 8 * 6 * channels) * 131).astype(dtype).reshape(3, 8, 6, channels)
    write(tmp_path / "in", video, lambda frame: bytes(imagecodecs.tiff_encode(frame.squeeze())), "tif")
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
    found, notes = converted(tmp_path, **options)
    assert_same([episode["video"] for episode in found], [video, video])
    assert "alpha channel" in notes[0]
    assert pipeline.Loader(pipeline.EpisodeSource(tmp_path / "out"), 2, 2).batch_at(0)["video"].shape == (2, 2, 8, 6, 3)


def test_resizing_decodes_a_bounded_stretch_at_a_time(tmp_path, monkeypatch):
    video, sizes, resize = coded(0, 20)["video"], [], Frames.resized
    write(tmp_path / "in", video)
    monkeypatch.setattr(rewrite, "PIECE_BYTES", 400)
    monkeypatch.setattr(Frames, "resized", lambda *args: (sizes.append(len(args[2])), resize(*args))[1])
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
