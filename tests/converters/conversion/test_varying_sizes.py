"""Clips of different sizes, and what transforms make of them."""

import numpy as np
import pytest

import converters
import pipeline
from tests.converters.inputs import episodes, image
from tests.helpers import assert_same, put
from tests.videos import moving, played, write_video

WIDE, TALL = (32, 48), (48, 32)


def clips(folder, sizes, codec="libx264"):
    for number, size in enumerate(sizes):
        write_video(folder / f"{number}.mp4", moving(3 + number, size), codec)
    return [played(folder / f"{number}.mp4") for number in range(len(sizes))]


def converted(tmp_path, inputs="in", **options):
    (report,) = converters.convert(tmp_path / inputs, tmp_path / "out", **{"workers": 1, **options})
    source = pipeline.EpisodeSource(tmp_path / "out")
    assert report.fields == source.fields
    return source


def sizes_of(source):
    shapes = [source[episode]["video"][0].shape[:2] for episode in range(len(source))]
    assert list(map(tuple, source.frame_sizes("video").tolist())) == shapes
    return shapes


@pytest.mark.parametrize("place", [1, 10])
@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {}),
        ("libx264", {"link": True, "shard_size": 4000}),
        ("libx264", {"codecs": "h264"}),
        ("libx264", {"codecs": "jpeg", "shard_size": 100_000}),
        ("libx264", {"codecs": "raw"}),
        ("mpeg4", {}),
    ],
)
def test_an_odd_size_needs_no_flag_wherever_it_comes(tmp_path, place, codec, options):
    sizes = [TALL if number == place else WIDE for number in range(12)]
    videos = clips(tmp_path / "in", sizes, codec)
    source = converted(tmp_path, **options)
    assert (source.fields["video"].type_name, sizes_of(source)) == ("uint8:?x?x3", sizes)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok
    if not source.fields["video"].coder.is_lossy:
        assert_same([np.stack(source[n]["video"]) for n in range(12)], videos)


def test_a_job_array_agrees_on_sizes_that_only_one_task_sees(tmp_path):
    clips(tmp_path / "in", sizes := 11 * [WIDE] + [TALL])
    for task in 2, 0, 1:
        converters.convert(tmp_path / "in", tmp_path / "out", task=(task, 3), workers=1, shard_size=4000)
    assert sizes_of(pipeline.EpisodeSource(tmp_path / "out")) == sizes


def test_one_size_stays_fixed_until_an_append_brings_another(tmp_path):
    videos = clips(tmp_path / "in", [WIDE, WIDE]) + clips(tmp_path / "more", [TALL])
    assert converted(tmp_path).fields["video"].shape == (*WIDE, 3)
    source = converted(tmp_path, "more", append=True)
    assert sizes_of(source) == [WIDE, WIDE, TALL]
    assert_same([np.stack(source[n]["video"]) for n in range(3)], videos)


@pytest.mark.parametrize("options", [{"codecs": "zstd"}, {"resize": WIDE, "codecs": "h264"}])
def test_an_append_that_cannot_vary_is_refused_and_changes_nothing(tmp_path, options):
    clips(tmp_path / "in", [WIDE])
    clips(tmp_path / "more", [TALL])
    fields = converted(tmp_path, **options).fields
    with pytest.raises(pipeline.UsageError, match=r"--resize.*pipeline\.concat"):
        converted(tmp_path, "more", append=True, codecs=options["codecs"])
    assert pipeline.EpisodeSource(tmp_path / "out").fields == fields


def test_a_declared_size_is_kept_to(tmp_path):
    clips(tmp_path / "in", [WIDE, TALL])
    with pytest.raises(pipeline.DataError, match=r"1\.mp4.*shape"):
        converted(tmp_path, fields={"video": "uint8:32x48x3"})


def test_frames_that_change_size_within_an_episode_are_refused(tmp_path):
    for episode in range(10):
        for step in range(3):
            size = TALL if episode == 8 or (episode, step) == (9, 2) else WIDE
            put(tmp_path / f"in/ep{episode}/{step}.png", image(moving(3, size)[step]))
    with pytest.raises(
        pipeline.DataError, match=r"ep9.*change from 32x48 to 48x32. Pass --field 'video=uint8:\?x\?x3'"
    ):
        converted(tmp_path)
    assert sizes_of(converted(tmp_path, on_error="skip")) == 8 * [WIDE] + [TALL]


@pytest.mark.parametrize(("fit", "expected"), [("crop", (16, 16)), ("pad", (8, 8)), ("stretch", (8, 16))])
def test_resizing_unlike_aspect_ratios_asks_how(tmp_path, fit, expected):
    for number, (height, width) in enumerate([(32, 64), (64, 32)]):
        frame = np.zeros((height, width, 3), np.uint8)
        frame[height // 2 - 8 : height // 2 + 8, width // 2 - 8 : width // 2 + 8] = 255
        write_video(tmp_path / f"in/{number}.mp4", [frame] * (2 + number))
    with pytest.raises(pipeline.UsageError, match="aspect ratio.*Pass --fit crop.*--fit pad.*--fit stretch"):
        converted(tmp_path, resize=(32, 32), on_error="skip")
    white = converted(tmp_path, resize=(32, 32), fit=fit)[1]["video"][0, ..., 0] > 127
    assert (white.any(axis=1).sum(), white.any(axis=0).sum()) == expected
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok


def test_resizing_one_aspect_ratio_does_not_ask(tmp_path):
    clips(tmp_path / "in", [WIDE, (64, 96)])
    assert converted(tmp_path, resize=(16, 16)).fields["video"].shape == (16, 16, 3)


def latents_of(name, channels_first):
    def encode(episode):
        latent = np.asarray(episode.steps["video"])[:, ::8, ::8, [0, 1, 2, 0, 1]].astype(np.float16)
        return converters.Episode({name: np.moveaxis(latent, 3, 1) if channels_first else latent})

    return encode


@pytest.mark.parametrize("inputs", ["in", "stored"])
@pytest.mark.parametrize(("name", "shape"), [("latent", "?x?x5"), ("latent", "5x?x?"), ("video", "?x?x5")])
def test_a_transforms_field_varies_once_it_is_declared(tmp_path, inputs, name, shape):
    videos, encode = clips(tmp_path / "in", [(48, 64), (64, 48)]), latents_of(name, shape[0] == "5")
    converters.convert(tmp_path / "in", tmp_path / "stored", workers=1)
    with pytest.raises(pipeline.DataError) as refusal:
        converted(tmp_path, inputs, transform=encode)
    assert f"fields={{'{name}': 'float16:{shape}'}}" in str(refusal.value)
    source = converted(tmp_path, inputs, transform=encode, fields={name: f"float16:{shape}"})
    assert source.frame_sizes(name).tolist() == [[6, 8], [8, 6]]
    assert_same(np.stack(source[1][name]), encode(converters.Episode({"video": videos[1]})).steps[name])
    assert converters.verify(tmp_path / "out", tmp_path / inputs, transform=encode).ok
    with pytest.raises(pipeline.UsageError, match="Unknown field in --field 'latnet'"):
        converted(tmp_path, inputs, transform=encode, fields={"latnet": "float16"}, overwrite=True)


@pytest.mark.parametrize("codec", ["raw", "zstd", "png"])
def test_a_transform_gets_a_stored_clip_as_one_array_whatever_its_codec(tmp_path, codec):
    videos, encode = clips(tmp_path / "in", [WIDE, TALL]), latents_of("latent", False)
    converters.convert(tmp_path / "in", tmp_path / "stored", workers=1, codecs=codec)
    source = converted(tmp_path, "stored", transform=encode, fields={"latent": "float16:?x?x5"})
    expected = [encode(converters.Episode({"video": video})).steps["latent"] for video in videos]
    assert_same([np.stack(source[n]["latent"]) for n in range(2)], expected)


def test_a_transform_must_leave_a_per_step_field(tmp_path):
    clips(tmp_path / "in", [WIDE])
    with pytest.raises(pipeline.UsageError, match="no per-step field.*with_columns"):
        converted(tmp_path, transform=lambda episode: converters.Episode({}, {"embedding": np.ones(4)}))


def test_a_long_file_of_keyframes_does_not_hide_slow_clips(tmp_path):
    for number in range(3):
        write_video(tmp_path / f"in/a{number}.mp4", moving(90 + number, (16, 16)), options={"sc_threshold": "0"})
    write_video(tmp_path / "in/b.mp4", moving(900, (16, 16)), options={"g": "1"})
    assert "times what it delivers" in str(converters.convert(tmp_path / "in", tmp_path / "out", workers=1)[0].notes)


def test_the_commands_take_sizes_that_vary(tmp_path):
    clips(tmp_path / "in", [WIDE, TALL, (16, 16)])
    converted(tmp_path)
    fields = {"latent": "float16:5x?x?"}
    converters.convert(tmp_path / "out", tmp_path / "z", transform=latents_of("latent", True), fields=fields, workers=1)
    for command in (
        "info {0}/out",
        "info {0}/z",
        "audit {0}/out",
        "audit {0}/z",
        "preview {0}/out --out {0}/sheet.png",
        "stats {0}/out --field video --out {0}/video.json",
        "stats {0}/z --field latent --out {0}/latent.json",
    ):
        result = episodes(*command.format(tmp_path).split())
        assert result.status == 0, result
    assert pipeline.Statistics.load(tmp_path / "latent.json")["latent"].mean.shape == (5,)
    assert (tmp_path / "sheet.png").stat().st_size
