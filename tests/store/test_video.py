"""The writer's video codecs, frame rates, and all that takes frames taking video."""

import pickle

import fsspec
import numpy as np
import pytest

import converters
import pipeline
from pipeline import EpisodeSource, EpisodeWriter, Field, Loader, Mixture, Window
from pipeline.files.storage.objects import ObjectStorage
from pipeline.store.codecs.video import decoding
from pipeline.store.read.ranges import ranges_of
from pipeline.store.read.read import Reading
from pipeline.store.read.request import Request
from pipeline.store.write import video as tracks
from tests.helpers import assert_same, episodes, files_of, run_python, shards_of, take, write
from tests.videos import moving


def psnr(given, stored):
    return 10 * np.log10(255**2 / np.mean((given - stored.astype(float)) ** 2))


@pytest.mark.parametrize("codec", ["h264", "av1"])
@pytest.mark.parametrize(("size", "channels"), [((37, 51), 3), ((48, 64), 1), ((1, 3), 3)])
def test_frames_of_any_size_come_back_nearly(tmp_path, codec, size, channels):
    frames = moving(11, size)[..., :channels]
    source = write(tmp_path / "lossy", [{"video": frames}, {"video": frames[:0]}], codecs={"video": codec}, keyframes=4)
    assert source[0]["video"].shape == frames.shape
    assert psnr(frames, source[0]["video"]) > 27
    assert_same(source.read(0, 5, 10)["video"], source[0]["video"][5:10])
    assert source.ids[0] == write(tmp_path / "raw", [{"video": frames}]).ids[0]


@pytest.mark.parametrize("codec", ["h264", "av1", "video"])
def test_pieces_make_the_same_files_as_a_whole_episode(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(tracks, "_CLIP_STEPS", 16)
    frames, piece = moving(40), np.zeros((5, 48, 64, 3), np.uint8)

    def pieces():
        for start in range(0, 40, 5):
            piece[...] = frames[start : start + 5]
            yield {"video": piece}

    with EpisodeWriter(tmp_path / "pieces", codecs={"video": codec}) as writer:
        writer.write_pieces(pieces())
    write(tmp_path / "whole", [{"video": frames}], codecs={"video": codec})
    assert files_of(tmp_path / "pieces") == files_of(tmp_path / "whole")


def test_a_lower_quality_number_is_better_and_bad_settings_are_refused(tmp_path):
    frames = moving(8)
    good, poor = (write(tmp_path / str(q), [{"v": frames}], codecs={"v": "h264"}, video_quality=q) for q in (10, 45))
    assert psnr(frames, good[0]["v"]) > psnr(frames, poor[0]["v"]) + 6
    for episode, settings, message in (
        ({"v": frames}, {"video_quality": 52}, "from 0 to 51"),
        ({"v": frames}, {"keyframes": 0}, "keyframes"),
        ({"v": frames.astype(np.uint16)[..., :1]}, {}, "uint8"),
        (({"x": [1]}, {"v": frames[0]}), {}, "per episode"),
    ):
        with pytest.raises(pipeline.UsageError, match=message):
            write(tmp_path / "bad", [episode], codecs={"v": "h264"}, **settings)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A dataset of video, and one of the frames that it decodes to."""
    folder = tmp_path_factory.mktemp("twins")
    given = [{"video": moving(30)[30 - n :], "wrist": moving(n, (20, 20)), "t": np.arange(n)} for n in (30, 3, 17)]
    encoded = write(folder / "video", given, codecs={"video": "h264", "wrist": "av1"})
    return encoded, write(folder / "raw", list(encoded))


@pytest.mark.parametrize("pad", ["zero", "edge"])
def test_loaders_mixtures_and_transforms_take_video(twins, pad):
    def batches(source):
        window, transforms = (
            Window(4, 3, {"wrist": [9, -1, 0]}, pad),
            [pipeline.RandomCrop("video", 9), pipeline.Normalize()],
        )
        finite = Loader(
            pipeline.concat([source, twins[1]]), window, 7, sampling="tile", num_epochs=1, transforms=transforms
        )
        return list(finite) + take(
            Loader(Mixture({"a": pickle.loads(pickle.dumps(source)), "b": twins[1]}), window, 5), 3
        )

    assert_same(*map(batches, twins))


def test_statistics_preview_verify_and_object_stores_take_video(twins, tmp_path):
    assert dict(twins[0].stats("video", frames=9)) == dict(twins[1].stats("video", frames=9))
    for number, source in enumerate(twins):
        assert episodes("preview", source.path, "--out", tmp_path / f"{number}.png").status == 0
    assert (tmp_path / "0.png").read_bytes() == (tmp_path / "1.png").read_bytes()
    memory = fsspec.filesystem("memory")
    memory.put(twins[0].path, "/video-test", recursive=True)
    assert_same(list(EpisodeSource("memory://video-test")), list(twins[1]))
    assert converters.verify("memory://video-test").ok
    (shard,) = memory.glob("/video-test/shard-*")
    data = memory.cat(shard)
    for place in range(1500, 6000, 450):
        memory.pipe(shard, data[:place] + bytes(byte ^ 1 for byte in data[place : place + 60]) + data[place + 60 :])
        with pytest.raises(pipeline.DataError, match="episode 0.*checksum"):
            EpisodeSource("memory://video-test")[0]
    memory.rm("/video-test", recursive=True)


def test_frames_of_varying_size_and_a_bounded_number_of_decoders(tmp_path):
    frames = [moving(1, (16 + 2 * n, 16))[0] for n in range(20)]
    source = write(tmp_path, [{"v": frames}], fields={"v": Field("uint8", (None, None, 3))}, codecs={"v": "h264"})
    assert min(map(psnr, frames, source[0]["v"])) > 27
    assert len(decoding._idle.decoders) == decoding.KEPT_PER_THREAD


def test_decoders_survive_a_fork_and_pyav_loads_only_for_video(twins):
    code = """
        import os, sys, pipeline
        from tests.helpers import digest
        source = pipeline.EpisodeSource(sys.argv[1])
        source.read(0, fields="t")
        assert "av" not in sys.modules
        expected = digest(source[0])
        if not (child := os.fork()):
            os._exit(digest(source[0]) != expected)
        assert os.waitpid(child, 0)[1] == 0 and digest(source[0]) == expected
    """
    run_python(code, twins[0].path)


def test_frame_rates_are_stored_apart_from_fields_and_ids(tmp_path):
    steps = {"x": np.arange(3)}
    before = write(tmp_path, [(steps, {"level": 0})])
    with EpisodeWriter(tmp_path, append=True) as writer:
        writer.write(steps, {"level": 0}, fps=30000 / 1001)
        writer.write_pieces([steps], {"level": 0}, fps=np.float32(5))
        with pytest.raises(pipeline.UsageError, match="fps"):
            writer.write(steps, {"level": 0}, fps=0)
    opened = EpisodeSource(tmp_path)
    with EpisodeWriter(tmp_path, append=True) as writer:
        writer.write(steps, {"level": 0}, fps=before.fps[0])
    source = EpisodeSource(tmp_path)
    np.testing.assert_array_equal(source.fps, [np.nan, 30000 / 1001, 5, np.nan])
    np.testing.assert_array_equal(pipeline.concat([opened.select([2, 1]), before]).fps, [5, 30000 / 1001, np.nan])
    assert before.join(source.select([2])).fps.tolist() == [5]
    assert (len(set(source.ids)), list(source.fields)) == (1, ["x", "level"])
    assert converters.verify(tmp_path).ok


def test_an_append_goes_on_in_the_datasets_quality(tmp_path):
    write(tmp_path, [{"v": moving(9)}], codecs={"v": "h264"}, keyframes=2, video_quality=5)
    for _ in range(2):
        source = write(tmp_path, [{"v": moving(9)}], append=True)
    assert_same(source[2], source[0])


@pytest.mark.parametrize("empty", ["first part", "append"])
def test_a_writer_without_episodes_does_not_reset_the_quality(tmp_path, empty):
    settings = {"codecs": {"v": "h264"}, "keyframes": 2, "video_quality": 5}
    if empty == "append":
        write(tmp_path, [{"v": moving(9)}], **settings)
        write(tmp_path, [], append=True, attributes={"day": 2})
    else:
        EpisodeWriter(tmp_path, part=(0, 2), keyframes=2, video_quality=5).close()
        with EpisodeWriter(tmp_path, part=(1, 2), **settings) as writer:
            writer.write({"v": moving(9)})
        pipeline.join_parts(tmp_path)
    source = write(tmp_path, [{"v": moving(9)}], append=True)
    assert_same(source[1], source[0])


@pytest.mark.stress
def test_a_late_frame_fetches_nothing_between_it_and_its_header(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (120, 128, 128, 3), np.uint8)
    source = write(tmp_path, [{"video": frames}], codecs={"video": "h264"}, keyframes=2, video_quality=5)
    (read,) = source.table.plan(Request(np.array([0]), {"video": np.array([[118]])}))
    reading = Reading(read, read.datasets.shards.storage.in_place(read, is_ahead=False))
    *_, packets = reading.rounds()
    ranges = ranges_of(packets, read.datasets.shards.storage.sizes, ObjectStorage.largest_hole)
    assert len(ranges) == 2 and sum(own.stop - own.start for own in ranges) < shards_of(tmp_path)[0].stat().st_size / 30
