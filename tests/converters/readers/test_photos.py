"""Photos: one step each, with their own bytes, and upright."""

import io
import pickle
import tarfile

import numpy as np
import pytest
from PIL import Image, ImageOps

import converters
import pipeline
from converters.conversion import workers
from tests.converters.inputs import image
from tests.helpers import assert_same, put
from tests.videos import moving, write_video


def picture(seed, size=(45, 70)):
    """Smooth, and without any symmetry."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return np.array(Image.fromarray(blocks).resize(size[::-1], Image.Resampling.BICUBIC))


def tagged(pixels, orientation, kind="JPEG", **settings):
    tags = Image.Exif()
    tags[274] = orientation
    return image(pixels, kind, exif=tags, **settings)


def shown(file):
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))


def converted(tmp_path, inputs="in", **options):
    converters.convert(tmp_path / inputs, tmp_path / "out", **{"workers": 1, "overwrite": True, **options})
    return pipeline.EpisodeSource(tmp_path / "out")


def frames(source):
    return [source[episode]["video"][0] for episode in range(len(source))]


def in_order(source, *transforms):
    loader = pipeline.Loader(source, 1, len(source), fields="video", shuffle=False, transforms=transforms)
    return loader.batch_at(0)["video"]


@pytest.fixture(params=["JPEG", "PNG", "WEBP"])
def turned(request, tmp_path):
    files = [tagged(picture(n), n, request.param) for n in range(1, 9)]
    for number, file in enumerate(files):
        put(tmp_path / f"in/{number}.{request.param.lower()}", file)
    return files


def test_photos_keep_their_bytes_and_are_upright_on_every_path(tmp_path, turned):
    source, upright = converted(tmp_path, episode_per_image=True), list(map(shown, turned))
    assert source.fields["video"].type_name == "uint8:?x?x3"
    assert source.frame_sizes("video").tolist() == 4 * [[45, 70]] + 4 * [[70, 45]]
    assert_same(frames(source), upright)
    stored = b"".join(shard.read_bytes() for shard in (tmp_path / "out").glob("*.array_record"))
    assert all(file in stored for file in turned)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok

    with pipeline.EpisodeWriter(tmp_path / "plain", fields={"video": pipeline.Field("uint8", (None, None, 3))}) as out:
        for frame in upright:
            out.write({"video": frame[None]})
    resize, plain = pipeline.Resize("video", (20, 24), fit="crop"), pipeline.EpisodeSource(tmp_path / "plain")
    for transform in resize, pipeline.Resize("video", 16, "bicubic", fit="pad"), pipeline.RandomResizedCrop("video", 9):
        assert_same(in_order(source, transform), in_order(plain, transform))
    for _ in "miss", "hit":
        assert_same(in_order(source, resize, pipeline.CacheFrames(tmp_path / "cache")), in_order(plain, resize))

    converters.convert(tmp_path / "out", tmp_path / "copy", workers=1, transform=lambda episode: episode[:1])
    assert_same(frames(pipeline.EpisodeSource(tmp_path / "copy")), upright)
    assert pipeline.EpisodeSource(tmp_path / "copy").fields == source.fields


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduce_jpeg_shows_the_same_part_of_a_turned_photo(tmp_path, orientation):
    with pipeline.EpisodeWriter(tmp_path / "out") as writer:
        writer.write({"video": [tagged(picture(0, (129, 193)), orientation, quality=98, subsampling=0)]})
    source = pipeline.EpisodeSource(tmp_path / "out")
    exact, reduced = (in_order(source, pipeline.Resize("video", 16, reduce_jpeg=r)) for r in (False, True))
    assert 0 < abs(exact.astype(int) - reduced).mean() < 3


@pytest.mark.parametrize("shape", [None, (None, None, 3)])
def test_the_writer_turns_photos_and_keeps_their_bytes(tmp_path, turned, shape):
    with pipeline.EpisodeWriter(tmp_path / "out", fields=shape and {"video": pipeline.Field("uint8", shape)}) as writer:
        for file in turned[4:]:
            writer.write({"video": [file]})
    source = pipeline.EpisodeSource(tmp_path / "out")
    assert source.fields["video"].codec in ("jpeg", "png")
    assert_same(frames(source), list(map(shown, turned[4:])))


def test_a_tagged_file_that_was_stored_unturned_stays_so(tmp_path):
    """Earlier releases stored all files like that."""
    file = tagged(picture(0), 3)
    with pipeline.EpisodeWriter(tmp_path / "in") as writer:
        writer.write({"video": pipeline.EncodedImages([file], orientations=1)})
    with pipeline.EpisodeWriter(tmp_path / "in", append=True) as writer:
        writer.write({"video": [file]})
    expected = [np.array(Image.open(io.BytesIO(file))), shown(file)]
    assert_same(frames(pipeline.EpisodeSource(tmp_path / "in")), expected)
    assert_same(frames(converted(tmp_path)), expected)


def test_ordinary_photos_of_every_kind_become_rgb(tmp_path):
    rgb, files = Image.fromarray(picture(0)), {}
    kinds = [*(f"L-{n}.jpg" for n in "abcdefghij"), "CMYK.jpg", "RGB.JPEG", "RGBA.png", "LA.png", "P.png", "1.png"]
    for name in [*kinds, "RGB.webp", "RGBA.webp", "P.gif", "RGB.bmp", "RGB.tif", "RGB.avif"]:
        rgb.convert(name.split(".")[0].split("-")[0]).save(path := put(tmp_path / f"in/{name}", b""), progressive=True)
        files[name] = path.read_bytes()
    files["motion.jpg"] = tagged(picture(1), 6) + b"\0\0\0\x18ftypmp42\xff\xd9\xff\xda" + bytes(99)
    files["misnamed.jpg"] = image(picture(2))
    for name in "motion.jpg", "misnamed.jpg":
        put(tmp_path / "in" / name, files[name])
    source = converted(tmp_path, episode_per_image=True)
    assert sorted(source.column("file_name")) == sorted(files)
    resized = in_order(source, pipeline.Resize("video", (45, 70)))
    for name, frame, fused in zip(source.column("file_name"), frames(source), resized, strict=True):
        assert abs(frame.astype(int) - shown(files[name])).max() <= (name == "CMYK.jpg"), name
        assert name == "motion.jpg" or np.array_equal(frame, fused[0]), name


def test_transparency_that_is_lost_is_named_and_can_be_kept(tmp_path):
    put(tmp_path / "in/logo.png", image(rgba := np.dstack([picture(0), picture(1)[..., 0]])))
    assert "alpha" in str(converters.convert(tmp_path / "in", tmp_path / "rgb", workers=1)[0].notes)
    assert_same(frames(converted(tmp_path, fields={"video": "uint8:?x?x4"})), [rgba])


def test_depth_maps_keep_their_bits(tmp_path):
    depth = picture(0)[..., 0].astype(np.uint16) * 201
    put(tmp_path / "in/room.png", image(depth))
    assert_same(frames(converted(tmp_path)), [depth[..., None]])


@pytest.mark.parametrize("damage", ["empty", "cut", "scrambled", "page", "heic"])
def test_a_broken_photo_costs_one_episode(tmp_path, damage):
    files = [image(picture(n), "JPEG", quality=95) for n in range(12)]
    good, middle = files[9], len(files[9]) * 2 // 3
    files[9] = {
        "empty": b"",
        "cut": good[:middle],
        "scrambled": good[:middle] + good[-2:],
        "page": b"<html>Not found</html>",
        "heic": b"\0\0\0\x18ftypheic" + bytes(99),
    }[damage]
    for number, file in enumerate(files):
        put(tmp_path / f"in/{number}.jpg", file)
    with pytest.raises(pipeline.DataError, match=r"9\.jpg.*--on-error skip"):
        converted(tmp_path, episode_per_image=True)
    names = converted(tmp_path, episode_per_image=True, on_error="skip").column("file_name")
    assert names.tolist() == [f"{number}.jpg" for number in range(12) if number != 9]


@pytest.mark.parametrize(
    "names", [["beach", "cat", "dog"], ["cat", "dog", "me2"], ["3fa9c1", "b07e22", "91d4af", "c0de"]]
)
@pytest.mark.parametrize("inputs", ["in", "in/*/*.jpg"])
def test_images_that_are_no_series_are_photos(tmp_path, names, inputs):
    for number, name in enumerate(names):
        put(tmp_path / f"in/{'ab'[number % 2]}/{name}.jpg", image(picture(number), "JPEG"))
    put(tmp_path / "in/README.md", b"Photos")
    source = converted(tmp_path, inputs)
    assert sorted(source.column("file_name")) == sorted(f"{'ab'[n % 2]}/{name}.jpg" for n, name in enumerate(names))
    assert source.fields["video"] == pipeline.Field("uint8", (45, 70, 3), codec="jpeg")


@pytest.mark.parametrize("sign", ["differ in size", "a text beside it", "named by a camera", "something else"])
def test_numbered_images_that_may_be_photos_ask(tmp_path, sign):
    for n in range(6):
        pixels = picture(n * (sign == "something else"), (45, 70 + n * (sign == "differ in size")))
        put(path := tmp_path / f"in/{'IMG_' * ('camera' in sign)}{n:04}.jpg", image(pixels, "JPEG"))
        if "text" in sign:
            put(path.with_suffix(".txt"), b"A caption")
    with pytest.raises(pipeline.UsageError, match=f"{sign}.*--episode-per-image, which gives 6.*--episode-per-file"):
        converted(tmp_path)
    assert converted(tmp_path, episode_per_file=True).lengths.tolist() == [6]


def test_a_panning_shot_is_frames_and_its_thumbnail_a_side_file(tmp_path):
    for step in range(6):
        put(tmp_path / f"in/{step}.jpg", image(picture(0, (48, 120))[:, 3 * step : 3 * step + 64], "JPEG"))
    put(tmp_path / "in/thumbnail.jpg", image(picture(1), "JPEG"))
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", workers=1)
    assert (report.steps, report.episodes, report.side_files) == (6, 1, [str(tmp_path / "in/thumbnail.jpg")])


def test_photos_get_their_captions_from_a_folder_or_a_tar(tmp_path):
    with tarfile.open(tmp_path / "shard-0.tar", "w") as tar:
        for n in range(3):
            tar.add(put(tmp_path / f"in/{n}.jpg", image(picture(n, (20, 30 + n)), "JPEG")), f"{n}.jpg")
            tar.add(put(tmp_path / f"in/{n}.txt", f"photo {n}".encode()), f"{n}.txt")
    source = converted(tmp_path, episode_per_image=True, sidecars=True)
    expected = source.ids.tolist(), ["photo 0", "photo 1", "photo 2"]
    assert source.column("caption").tolist() == expected[1]
    source = converted(tmp_path, "shard-0.tar")
    assert (source.ids.tolist(), source.column("caption").tolist()) == expected


def shard(tmp_path, **members):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for n in range(3):
            for suffix, make in {
                "jpg": lambda n: image(picture(n), "JPEG"),
                "txt": b"photo %d".__mod__,
                **members,
            }.items():
                tar.add(put(tmp_path / f"in/{n}.{suffix}", make(n)), f"{n}.{suffix}")
    return tmp_path / "0.tar"


def test_samples_of_several_images_ask_and_the_others_can_be_dropped(tmp_path):
    shard(tmp_path, **{"depth.png": lambda n: image(picture(n)[..., 0].astype(np.uint16))})
    with pytest.raises(pipeline.UsageError, match=r"--drop '\*\.depth\.png', which gives 3 episodes of 1 step"):
        converted(tmp_path, "0.tar")
    source = converted(tmp_path, "0.tar", drop="*.depth.png")
    assert source.column("caption").tolist() == ["photo 0", "photo 1", "photo 2"]
    assert_same(frames(source), [shown(image(picture(n), "JPEG")) for n in range(3)])
    assert converters.verify(tmp_path / "out", tmp_path / "0.tar").ok


def test_a_rate_alone_makes_no_video_of_captioned_photos(tmp_path):
    with pytest.raises(pipeline.UsageError, match="--episode-per-image.*--episode-per-file"):
        converted(tmp_path, shard(tmp_path), fps=10)
    (report,) = converters.convert(tmp_path / "0.tar", tmp_path / "out", fps=10, episode_per_file=True, workers=1)
    (note,) = [note for note in report.notes if "0.txt" in note]
    assert (report.episodes, report.steps) == (1, 3) and "--sidecars" not in note  # frames take none


def test_photos_beside_videos_are_named(tmp_path):
    write_video(tmp_path / "in/clips/run.mp4", moving(3))
    for seed, name in enumerate(["cat", "dog", "owl"]):
        put(tmp_path / f"in/photos/{name}.jpg", image(picture(seed), "JPEG"))
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", workers=1)
    assert "cat.jpg and 2 more: not converted, since photos" in "".join(report.notes)


def test_animations_among_photos_are_named_and_cost_no_still_gif(tmp_path):
    for seed, name in enumerate([*(f"{letter}.jpg" for letter in "abcdefghijklm"), "still.gif"]):
        put(tmp_path / "in" / name, image(picture(seed), "GIF" if "gif" in name else "JPEG"))
    for name in "xyz":
        more = [Image.fromarray(picture(1))]
        put(tmp_path / f"in/{name}.gif", image(picture(0), "GIF", save_all=True, append_images=more))
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", workers=1)
    assert pipeline.EpisodeSource(tmp_path / "out").column("file_name")[-2:].tolist() == ["m.jpg", "still.gif"]
    assert "x.gif and 2 more: not converted" in "".join(report.notes) and not report.dropped


def test_an_append_takes_duplicates_in_a_row(tmp_path):
    for folder, seeds in {"in": [0, 1, 2, 3], "more": [0, 0, 2, 4]}.items():  # as a site's placeholder comes
        for name, seed in zip("abcd", seeds, strict=True):
            put(tmp_path / f"{folder}/{name}.jpg", image(picture(seed), "JPEG"))
    converted(tmp_path)
    assert len(converted(tmp_path, "more", append=True, overwrite=False)) == 8


def test_an_append_takes_a_duplicate_but_not_the_same_photos_again(tmp_path):
    for folder, seeds in {"in": [0, 1, 2], "more": [3, 1, 4], "again": [5, 0, 1]}.items():
        for name, seed in zip("abc", seeds, strict=True):
            put(tmp_path / f"{folder}/{name}.jpg", image(picture(seed), "JPEG"))
    converted(tmp_path)
    assert len(converted(tmp_path, "more", append=True, overwrite=False)) == 6
    with pytest.raises(pipeline.UsageError, match="already holds"):
        converted(tmp_path, "again", append=True, overwrite=False)


def test_a_worker_is_told_only_of_its_own_photos(tmp_path, monkeypatch):
    sent, real = [], workers.pickled
    monkeypatch.setattr(workers, "pickled", lambda jobs: sent.append(real(jobs)) or sent[-1])
    for n in range(40):
        put(tmp_path / f"in/holiday{n}.jpg", image(picture(n), "JPEG"))
    source = converted(tmp_path, episode_per_image=True, workers=2, shard_size=10_000)
    assert source.column("file_name").tolist() == [f"holiday{n}.jpg" for n in range(40)]
    assert len(pickle.loads(sent[0])[0].tasks) > 2
    assert b"holiday" not in sent[0]


@pytest.mark.parametrize("codec", [None, "raw", "zstd"])
def test_photos_and_videos_are_read_together(tmp_path, codec):
    write_video(tmp_path / "in/clip.mp4", moving(6))
    put(tmp_path / "in/cat.jpg", cat := tagged(picture(0), 6))
    with pytest.raises(pipeline.UsageError, match=r"pipeline\.concat"):
        converted(tmp_path, episode_per_image=True)
    converters.convert(tmp_path / "in/*.mp4", tmp_path / "clips", workers=1, codecs=codec)
    clips, photos = pipeline.EpisodeSource(tmp_path / "clips"), converted(tmp_path, "in/*.jpg")
    both = pipeline.concat([clips, photos])
    assert both.frame_sizes("video").tolist() == [[48, 64], [70, 45]]
    assert_same([np.stack(both[0]["video"]), both[1]["video"][0]], [clips[0]["video"], shown(cat)])
    resize = pipeline.Resize("video", 16, fit="crop")
    apart = in_order(photos, resize)
    for more in [], *2 * [[pipeline.CacheFrames(tmp_path / "cache")]]:
        window = pipeline.Window(8, pad="zero")
        batch = pipeline.Loader(both, window, 2, fields="video", shuffle=False, transforms=[resize, *more]).batch_at(0)
        assert_same(batch["video"][1, :1], apart[0])
        alone = pipeline.Loader(clips, window, 1, shuffle=False, transforms=[resize]).batch_at(0)
        assert_same(batch["video"][0], alone["video"][0])
    buckets = {"clip": pipeline.SizeBucket(4, (24, 32), 2), "photo": pipeline.SizeBucket(1, (32, 24), 2)}
    loader = pipeline.size_buckets(both, "video", buckets)
    assert {loader.batch_at(step)["video"].shape for step in range(4)} == {(2, 4, 24, 32, 3), (2, 1, 32, 24, 3)}


def test_a_task_holds_a_bounded_number_of_photos(tmp_path, monkeypatch):
    monkeypatch.setattr("converters.readers.images.photos._MOST_IN_A_UNIT", 2)
    monkeypatch.setattr("converters.conversion.job._MOST_FILES", 4)
    for number in range(10):
        put(tmp_path / "in" / f"{number}.png", image(picture(number)))
    source = converted(tmp_path, episode_per_image=True)
    assert source.column("file_name").tolist() == [f"{number}.png" for number in range(10)]
    assert len(list((tmp_path / "out").glob("*.array_record"))) == 3
