"""Image transforms that run during a read give what they give one by one afterwards."""

import tracemalloc

import numpy as np
import pytest
import simplejpeg

import pipeline
from pipeline import ColorJitter, Loader, Normalize, RandomResizedCrop, Resize, Window, kernel
from tests.helpers import assert_same, write
from tests.ops.pictures import difference, picture

CODECS = ["raw", "zstd", "jpeg", "png", "video", "h264"]
LISTS = {
    "octo": [RandomResizedCrop("x", 16), ColorJitter("x", 0.1, 0.2, saturation=0.3, hue=0.1), Normalize("x")],
    "drq": [
        pipeline.RandomShift("x", 3),
        Normalize(["action", "x"], {"mean": 3, "std": 2}),
        pipeline.ChannelsFirst("x"),
    ],
    "openpi": [
        Resize("x", 20, fit="pad"),
        pipeline.RandomCrop("x", 18),
        Resize("x", 20),
        Normalize("x", dtype="bfloat16"),
    ],
    "colour first": [
        ColorJitter("x", 0.1, 0.2),
        pipeline.RandomFlip("x"),
        pipeline.RandomFlip("x"),
        pipeline.Cutout("x", 5, 9),
    ],
    "floats": [
        Normalize("action", {"mean": 3, "std": 2}),
        pipeline.CenterCrop("x", 9),
        Normalize("x"),
        pipeline.PixelNoise("x", 0.1),
        Resize("x", 5),
    ],
    "planet": [Resize("x", 8, "area"), pipeline.Dequantize("x")],
}
WINDOWS = [Window(4, pad="zero"), Window(3, stride=2, pad="edge"), Window(1, offsets={"x": [-2, 0, 0]}, pad="zero")]


def episodes(channels=3, sizes=((24, 32),)):
    for episode, length in enumerate((1, 11, 4)):
        size = sizes[episode % len(sizes)]
        frames = np.stack([picture(*size, channels, 20 * episode + step) for step in range(length)])
        yield {"x": frames, "action": np.arange(length, dtype=np.float32)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {codec: write(tmp_path_factory.mktemp(codec), episodes(), codecs={"x": codec}) for codec in CODECS}


def assert_fusing_changes_nothing(source, window, transforms, **more):
    settings = {"fields": ["x", "action"], "num_epochs": 1, "sampling": "window"} | more
    fused, plain = Loader(source, window, 7, transforms=transforms, **settings), Loader(source, window, 7, **settings)
    one_by_one = plain.dataset
    for transform in transforms:
        one_by_one = one_by_one.map(transform)
    batches = list(fused)
    assert not batches[-1].get("_mask", batches[-1]["_valid"]).all()
    assert_same(batches, list(one_by_one))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("name", LISTS)
def test_with_every_codec_and_padding(sources, codec, name):
    for window in WINDOWS:
        assert_fusing_changes_nothing(sources[codec], window, LISTS[name])


@pytest.mark.parametrize("codec", ["raw", "zstd", "jpeg", "h264"])
def test_when_frames_come_a_few_at_a_time(sources, codec, monkeypatch):
    for module in ("store.read.piecewise", "store.codecs.base", "ops.frames.program"):
        monkeypatch.setattr(f"pipeline.{module}.PIECE_BYTES", 3 * 24 * 32 * 3)
    for name in ("octo", "colour first"):
        assert_fusing_changes_nothing(sources[codec], WINDOWS[0], LISTS[name])


@pytest.mark.parametrize("codec", ["raw", "zstd", "jpeg", "png", "video"])
@pytest.mark.parametrize("channels", [1, 3])
def test_with_frames_of_varying_size(tmp_path, codec, channels):
    fields = {"x": pipeline.Field("uint8", (None, None, channels), codec=codec)}
    source = write(tmp_path, episodes(channels, [(24, 32), (40, 22)]), fields=fields)
    for name in ("octo", "openpi", "floats"):
        assert_fusing_changes_nothing(source, WINDOWS[0], LISTS[name])


@pytest.mark.parametrize("codec", ["raw", "zstd"])
def test_without_a_channel_axis(tmp_path, codec):
    source = write(tmp_path, ({**steps, "x": steps["x"][..., 0]} for steps in episodes()), codecs={"x": codec})
    assert_fusing_changes_nothing(source, WINDOWS[0], LISTS["octo"])


def test_through_views_and_concatenations(sources):
    joined = pipeline.concat([sources["jpeg"].select([2, 0]), sources["raw"].select([1])])
    assert_fusing_changes_nothing(joined, WINDOWS[0], LISTS["octo"])


BOTH = ["x", "wrist"]
SHARED_DRAWS = [RandomResizedCrop(BOTH, 16), ColorJitter(BOTH, 0.3, 0.3), Normalize(BOTH, range=(-1, 1))]


@pytest.mark.parametrize(
    "own",
    [[], [Resize("x", (24, 32), "area")], [pipeline.RandomFlip("x")], [lambda sample: sample]],
    ids=["plain", "resized", "random", "user"],
)
@pytest.mark.parametrize("transforms", [LISTS["octo"], SHARED_DRAWS], ids=["one camera", "an absent camera"])
def test_in_mixtures(sources, tmp_path, own, transforms):
    two = write(tmp_path, ({**steps, "wrist": steps["x"][:, ::-1]} for steps in episodes()), codecs={"x": "jpeg"})
    mixture = pipeline.Mixture({"a": two, "b": sources["h264"]}, absent={"b": ["wrist"]}, transforms={"a": own})
    transforms = [*transforms, pipeline.Cast("action", "float16"), pipeline.RandomFlip("x"), transforms[0]]
    one_by_one = Loader(mixture, WINDOWS[0], 8).dataset
    for transform in transforms:
        one_by_one = one_by_one.map(transform)
    assert_same(Loader(mixture, WINDOWS[0], 8, transforms=transforms).batch_at(1), one_by_one[1])


@pytest.mark.parametrize("name", LISTS)
def test_without_the_kernel(sources, name, monkeypatch):
    def batch():
        return Loader(sources["jpeg"], WINDOWS[0], 5, transforms=LISTS[name]).batch_at(0)

    native = batch()
    monkeypatch.setenv(kernel.SWITCH, kernel.REFERENCE)
    assert_same(batch(), native)


@pytest.mark.parametrize("codec", ["raw", "zstd", "jpeg", "png", "h264"])
def test_no_batch_of_full_size_frames_is_made(tmp_path, codec):
    source = write(tmp_path, [{"x": np.stack([picture(128, 128)] * 4)}], codecs={"x": codec})
    mixed = pipeline.Mixture({"a": source, "b": source}) if codec == "jpeg" else source
    loader = Loader(mixed, 4, 64, transforms=LISTS["octo"])
    loader.batch_at(0)
    tracemalloc.start()
    try:
        batch = loader.batch_at(1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    stored = source.gather(np.zeros(64, int), {"x": np.tile(np.arange(4), (64, 1))})[1] if codec != "raw" else 0
    assert peak < 2 * batch["x"].nbytes + 2 * stored + 64 * 4 * 128 * 128 * 3 / 4


@pytest.mark.parametrize("size", [(480, 640), (250, 333), (70, 70)])
@pytest.mark.parametrize(
    "make", [lambda **more: RandomResizedCrop("x", 50, **more), lambda **more: Resize("x", 50, fit="pad", **more)]
)
def test_reduced_decoding_is_close_and_only_for_frames_that_are_large_enough(tmp_path, size, make):
    frame = np.ascontiguousarray(Resize("x", size, "bicubic").map({"x": picture(60, 60)})["x"])
    source = write(
        tmp_path, [{"x": pipeline.EncodedImages([simplejpeg.encode_jpeg(frame, 95, colorsubsampling="420")])}]
    )
    exact, reduced = (Loader(source, 1, 8, transforms=[make(reduce_jpeg=on)]).batch_at(0)["x"] for on in (False, True))
    error = difference(reduced, exact)
    assert error.any() == (size != (70, 70))
    assert error.mean() < 1.5


REDUCED = RandomResizedCrop("x", 8, reduce_jpeg=True)


def test_reduced_decoding_gives_the_same_pixels_wherever_it_is_taken(sources, tmp_path):
    def first_source(source, *transforms):
        batch = Loader(source, 1, 8, transforms=transforms).batch_at(0)
        return batch["x"][batch["_source"] == 0] if "_source" in batch else batch["x"]

    def beside(other, **settings):
        return first_source(pipeline.Mixture({"a": jpeg, "b": other}, **settings), REDUCED)

    jpeg, cast = sources["jpeg"], pipeline.Cast("action", "float32")
    plain, blind = first_source(jpeg, REDUCED), write(tmp_path, [{"action": np.zeros(3, np.float32)}])
    assert difference(plain, first_source(jpeg, RandomResizedCrop("x", 8))).any()
    assert_same([first_source(jpeg, cast, REDUCED), Loader(jpeg, 1, 8).map(REDUCED).batch_at(0)["x"]], [plain] * 2)
    others = [
        beside(sources["raw"]),
        beside(sources["raw"], transforms={"b": [pipeline.RandomFlip("x")]}),
        beside(sources["raw"], transforms={"b": [lambda sample: sample]}),
        beside(jpeg, transforms={"a": [cast]}),
        beside(blind, absent={"b": ["x"]}),
    ]
    assert_same(others, [beside(jpeg)] * 5)


def test_reduced_decoding_is_refused_where_the_frames_come_decoded(sources):
    jpeg, unchanged = sources["jpeg"], [pipeline.Cast("x", "uint8")]
    for read in (
        lambda: Loader(jpeg, 1, 8, transforms=[*unchanged, REDUCED]),
        lambda: Loader(jpeg, 1, 8, transforms=[lambda sample: sample, REDUCED]),
        lambda: Loader(pipeline.Mixture({"a": jpeg}, transforms={"a": unchanged}), 1, 8, transforms=[REDUCED]),
        lambda: Loader(jpeg, 1, 8).dataset.map(REDUCED)[0],
        lambda: Resize("x", 8, reduce_jpeg=True).map(Loader(jpeg, 1, 8).batch_at(0)),
    ):
        with pytest.raises(pipeline.UsageError, match="reduce_jpeg=True, but 'x' is decoded before"):
            read()
    assert Loader(sources["raw"], 1, 8, transforms=[*unchanged, REDUCED]).batch_at(0)["x"].shape == (8, 1, 8, 8, 3)


@pytest.mark.parametrize("codec", ["raw", "zstd", "png", "h264"])
@pytest.mark.parametrize("way", ["goal", "stream", "absent camera", "beside a source's own transform"])
def test_no_full_size_batch_is_made_of_goals_streams_or_mixtures(tmp_path, codec, way):
    frames, action = np.zeros((6, 160, 160, 3), np.uint8), np.zeros((6, 2), np.float32)
    source = write(
        tmp_path / "a", [{"x": frames, "action": action}] * 6, codecs={"x": codec}, compress_together={"x": 2}
    )
    blind, padded = write(tmp_path / "b", [{"action": action}]), {"a": [pipeline.PadVector("action", 2)]}
    given, settings = {
        "goal": (source, {"fields": "action", "goals": {"goal": pipeline.Goal("x")}}),
        "stream": (source, {"sampling": "stream"}),
        "absent camera": (pipeline.Mixture({"a": source, "b": blind}, absent={"b": ["x"]}), {}),
        "beside a source's own transform": (pipeline.Mixture({"a": source}, transforms=padded), {}),
    }[way]
    name = "goal/x" if way == "goal" else "x"
    loader = Loader(given, 4, 128 if way == "goal" else 32, transforms=[Resize(name, 8)], **settings)
    loader.batch_at(0)
    tracemalloc.start()
    try:
        loader.batch_at(1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 128 * frames[0].nbytes / 3


def test_a_damaged_image_is_named(tmp_path):
    file = simplejpeg.encode_jpeg(picture(64, 64), 95)
    source = write(tmp_path, [{"x": pipeline.EncodedImages([file[:-400] + file[-2:]])}])
    for transforms in ([Resize("x", 8)], [pipeline.RandomFlip("x")]):
        with pytest.raises(pipeline.DataError, match="episode 0: field 'x': An image cannot be decoded"):
            Loader(source, 1, 1, transforms=transforms).batch_at(0)


@pytest.mark.parametrize("codec", CODECS)
def test_with_goals_and_streams(sources, codec):
    both = ["x", "goal/x"]
    paired = [RandomResizedCrop(both, 16), ColorJitter(both, 0.2), RandomResizedCrop(both, 16), Normalize(both)]
    assert_fusing_changes_nothing(sources[codec], WINDOWS[0], paired, goals={"goal": pipeline.Goal(["x"])})
    assert_fusing_changes_nothing(sources[codec], 2, LISTS["octo"], sampling="stream")
    assert_fusing_changes_nothing(sources[codec], 5, LISTS["colour first"], sampling="stream")


@pytest.mark.parametrize("size", [(4, 4), (40, 40)], ids=["in the index", "in the shards"])
def test_with_an_image_per_episode(tmp_path, size):
    source = write(tmp_path, [({"action": np.zeros(3)}, {"x": picture(*size, 3, number)}) for number in range(3)])
    assert_fusing_changes_nothing(source, WINDOWS[0], [RandomResizedCrop("x", 3), Normalize("x")])
