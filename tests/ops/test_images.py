"""Each image transform against Pillow, TensorFlow or a few lines of NumPy."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats as distributions

import pipeline
from pipeline import ChannelsFirst, ChannelsLast, ColorJitter, Loader, RandomResizedCrop, RandomShift, Resize, Window
from pipeline.base import hashing
from tests.helpers import assert_same, digest, write
from tests.ops.pictures import batch_of, difference, picture

BILINEAR = Image.Resampling.BILINEAR
FRAME = picture(48, 64)


def first(transform, frame):
    return transform.map(batch_of(1, 1, x=frame))["x"][0, 0]


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("size", [(20, 31), (48, 10), (90, 70), (1, 1)])
def test_resizing_is_within_a_level_of_pillow(channels, size):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, channels), np.uint8)
    planes = [Image.fromarray(noise[..., channel]).resize(size[::-1], BILINEAR) for channel in range(channels)]
    assert difference(first(Resize("x", size), noise), np.stack(planes, 2)).max() <= 1


@pytest.mark.parametrize(("side", "new"), [(128, 224), (160, 128)])
def test_sizes_with_many_ties_are_within_a_level_too(side, new):
    for frame in (picture(side, side, seed=seed) for seed in range(5)):
        assert (
            difference(first(Resize("x", new), frame), Image.fromarray(frame).resize((new, new), BILINEAR)).max() <= 1
        )


def test_a_change_of_height_alone_is_exactly_pillows():
    rng = np.random.default_rng(0)
    for given, wanted in rng.integers(1, 300, (200, 2)).tolist():
        noise = rng.integers(0, 256, (given, 5, 3), np.uint8)
        assert_same(
            first(Resize("x", (wanted, 5)), noise), np.asarray(Image.fromarray(noise).resize((5, wanted), BILINEAR))
        )


@pytest.mark.parametrize(
    ("method", "filter"), [("nearest", "NEAREST"), ("bicubic", "BICUBIC"), ("lanczos", "LANCZOS"), ("area", "BOX")]
)
def test_other_methods_are_exactly_pillows(method, filter):
    expected = Image.fromarray(FRAME).resize((23, 17), Image.Resampling[filter])
    assert_same(first(Resize("x", (17, 23), method), FRAME), np.asarray(expected))


@pytest.mark.parametrize("frame", [FRAME, picture(64, 48), picture(30, 30)], ids=["wide", "tall", "square"])
def test_fitting_pads_or_crops_the_middle(frame):
    image = Image.fromarray(frame)
    assert difference(first(Resize("x", 32, fit="pad"), frame), ImageOps.pad(image, (32, 32), BILINEAR)).max() <= 1
    assert difference(first(Resize("x", 32, fit="crop"), frame), ImageOps.fit(image, (32, 32), BILINEAR)).max() <= 2


def test_depths_and_ids_are_not_blended_unless_asked():
    cliff = np.zeros((32, 32, 1))
    cliff[:, 15:] = 200
    for name, dtype in (("x", "uint16"), ("x", "int32"), ("wrist_depth", "float32"), ("depth", "uint8")):
        batch = batch_of(**{name: cliff.astype(dtype)})
        for transform in (Resize(name, 12), RandomResizedCrop(name, 12)):
            assert np.unique(transform.map(batch)[name]).tolist() == [0, 200]
        assert len(np.unique(Resize(name, 12, "bilinear").map(batch)[name])) > 2
    assert len(np.unique(first(Resize("x", 12), cliff.astype(np.float32)))) > 2


def parts_taken(transform, rows):
    """Each row's top, left, height and width, as shares of a frame whose pixels hold their own places."""
    places = np.stack(np.mgrid[:40, :60], 2).astype(np.float32) + 0.5
    found = transform.map(batch_of(rows, 1, x=places))["x"][:, 0] / [40, 60]
    near, far = found[:, 16, 16], found[:, 47, 47]  # far from the edges, where bilinear is linear
    sides = (far - near) * 64 / 31
    return np.concatenate([near - sides * 16.5 / 64, sides], axis=1)


def test_resized_crops_have_the_stated_distribution():
    top, left, tall, wide = parts_taken(RandomResizedCrop("x", 64, (0.2, 0.5), (0.5, 2)), 500).T
    uniform = [(tall * wide - 0.2) / 0.3, np.log2(wide / tall) / 2 + 0.5, top / (1 - tall), left / (1 - wide)]
    assert all(distributions.kstest(draws, "uniform").pvalue > 1e-3 for draws in uniform)
    assert np.abs(np.corrcoef(uniform) - np.eye(4)).max() < 0.2


def test_a_resized_crop_is_pillows_of_the_same_part_in_fields_of_any_size():
    transform = RandomResizedCrop(["x", "y"], 64, (0.3, 1))
    places = np.stack(np.mgrid[:40, :60], 2).astype(np.float32) + 0.5
    found = transform.map(batch_of(8, 2, x=places, y=FRAME))
    assert_same(found["y"][:, 0], found["y"][:, 1])
    for taken, frame in zip(found["x"][:, 0] / [40, 60], found["y"][:, 0], strict=True):
        sides = (taken[47, 47] - taken[16, 16]) * 64 / 31
        corner = taken[16, 16] - sides * 16.5 / 64
        edges = np.concatenate([corner[::-1], (corner + sides)[::-1]]).clip(0, 1) * [64, 48, 64, 48]
        assert difference(frame, Image.fromarray(FRAME).resize((64, 64), BILINEAR, tuple(edges))).max() <= 2


def test_a_crop_of_everything_is_a_resize():
    assert_same(first(RandomResizedCrop("x", 20, (1, 1), (1, 1)), FRAME), first(Resize("x", 20), FRAME))


@pytest.mark.parametrize(("size", "pixels"), [((9, 12), 2), ((2, 3), 4)])
def test_a_shift_is_padding_with_the_edge_and_cropping_back(size, pixels):
    frame, places = picture(*size), range(2 * pixels + 1)
    padded = np.pad(frame, [(pixels, pixels), (pixels, pixels), (0, 0)], "edge")
    crops = [padded[top : top + size[0], left : left + size[1]].tobytes() for top in places for left in places]
    found = [clip[1].tobytes() for clip in RandomShift("x", pixels).map(batch_of(2000, x=frame))["x"]]
    assert set(found) == set(crops)
    counts = [[found.count(crop) / 2000, crops.count(crop) / len(crops)] for crop in set(crops)]
    assert distributions.chisquare(*np.transpose(counts) * 2000).pvalue > 1e-3


def jitter_draws(rows):
    """Brightness, contrast, saturation and hue, each from -1 to 1."""
    keys = batch_of(rows, x=FRAME).random_keys("ColorJitter", "x")
    return hashing.uniform(keys[:, None], [0, 1, 2, 3]) * 2 - 1


@pytest.mark.parametrize("scale", [np.uint8(1), np.float32(1 / 255)])
def test_saturation_is_pillows_within_two_levels(scale):
    found = ColorJitter("x", saturation=1).map(batch_of(20, x=FRAME * scale))["x"][:, 0] / scale
    for frame, draw in zip(found, jitter_draws(20)[:, 2], strict=True):
        assert difference(frame, ImageEnhance.Color(Image.fromarray(FRAME)).enhance(1 + draw)).max() <= 2


@pytest.mark.parametrize(("scale", "tolerance"), [(np.uint8(1), 0.6), (np.float32(1 / 255), 0.001)])
def test_hue_is_tensorflows(tf, scale, tolerance):
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    found = ColorJitter("x", hue=0.5).map(batch_of(20, x=noise * scale))["x"][:, 0] / scale
    for frame, draw in zip(found, jitter_draws(20)[:, 3], strict=True):
        assert difference(frame, tf.image.adjust_hue(noise.astype(np.float32), draw / 2)).max() <= tolerance


def test_saturation_and_hue_leave_the_other_draws_and_grey_alone():
    for grey in (FRAME[..., :1], FRAME[..., :1].repeat(3, axis=2)):
        both = [
            ColorJitter("x", 0.2, 0.3, **more).map(batch_of(x=grey)) for more in ({}, {"saturation": 1, "hue": 0.5})
        ]
        assert difference(both[0]["x"], both[1]["x"]).max() <= 1


def test_golden_draws():
    transforms = [
        RandomResizedCrop("x", 16, method="nearest"),
        RandomShift("x", 3),
        ColorJitter("x", saturation=0.5, hue=0.2),
    ]
    noise = (np.arange(20 * 30 * 3) ** 2 % 251).astype(np.uint8).reshape(20, 30, 3)
    assert [digest(transform.map(batch_of(8, x=noise))["x"]) for transform in transforms] == [
        "1b61279acf6c2393",
        "5a379f7a49688e54",
        "05d900b70f924600",
    ]


def test_channels_move_there_and_back_and_only_once():
    planes = np.moveaxis(FRAME, 2, 0)
    for frame in (FRAME, planes):
        assert_same(first(ChannelsFirst("x"), frame), planes)
        assert_same(first(ChannelsLast("x"), frame), FRAME)
    tiny = batch_of(x=FRAME[:3, :4])
    assert_same(ChannelsLast("x").map(ChannelsFirst("x").map(tiny)), tiny)


SPATIAL = [
    Resize("x", 8),
    RandomResizedCrop("x", 8),
    RandomShift("x", 1),
    pipeline.RandomFlip("x"),
    pipeline.RandomCrop("x", 2),
    pipeline.CenterCrop("x", 2),
    pipeline.Cutout("x", 2),
    ColorJitter("x", hue=0.1),
]


@pytest.mark.parametrize("transform", SPATIAL, ids=repr)
@pytest.mark.parametrize("shape", [(3, 64, 64), (9, 64, 64), (1, 28, 28), (4, 90, 160), (3, 160, 90)])
def test_channels_first_frames_are_refused(transform, shape):
    with pytest.raises(pipeline.UsageError, match=r"ChannelsLast\('x'\)"):
        first(transform, np.zeros(shape, np.uint8))


def test_what_only_looks_channels_first_can_pass():
    assert first(Resize("x", 8), np.zeros((64, 64, 9), np.uint8)).shape == (8, 8, 9)
    features = ChannelsLast("x", already=True).map(batch_of(x=np.zeros((8, 16, 16), np.float32)))
    assert Resize("x", 4).map(features)["x"].shape[2:] == (4, 4, 16)
    with pytest.raises(pipeline.UsageError, match="ChannelsLast"):
        Resize("x", 2).map(ChannelsFirst("x").map(batch_of(x=FRAME[:3, :3])))


def test_channels_first_frames_of_varying_size_can_be_resized(tmp_path):
    source = write(tmp_path, [{"x": [np.moveaxis(picture(*size), 2, 0) for size in ((20, 30), (24, 18))]}])
    with pytest.raises(pipeline.UsageError, match="ChannelsLast"):
        Loader(source, 2, 1, fields="x", transforms=[Resize("x", 8)])
    found = Loader(source, 2, 1, fields="x", transforms=[ChannelsLast("x"), Resize("x", 8)]).batch_at(0)["x"]
    assert_same(found[0, 1], first(Resize("x", 8), picture(24, 18)))


def test_depth_without_a_channel_axis_follows_its_image():
    depth = FRAME[..., 0].astype(np.uint16)
    batch = batch_of(image=FRAME, depth=depth)
    for transform in (RandomResizedCrop(list(batch), 16, method="nearest"), RandomShift(list(batch), 3)):
        found = transform.map(batch)
        assert_same(found["depth"], found["image"][..., 0].astype(np.uint16))


BRIGHTENING = [
    ColorJitter("wrist", 0.5, 0.5),
    pipeline.PixelNoise("wrist", 0.2),
    pipeline.Cutout("wrist", 3, 200),
    pipeline.Dequantize("wrist", range=(0, 1)),
]


@pytest.mark.parametrize("transform", BRIGHTENING, ids=repr)
def test_absent_cameras_and_zero_padding_stay_dark(tmp_path, transform):
    frames = np.full((3, 8, 8, 3), 99, np.uint8)
    sources = {
        "a": write(tmp_path / "a", [{"cam": frames, "wrist": frames}]),
        "b": write(tmp_path / "b", [{"cam": frames}]),
    }
    mixture = pipeline.Mixture(sources, absent={"b": ["wrist"]})
    batch = Loader(mixture, Window(4, pad="zero"), 32, transforms=[transform]).batch_at(0)
    real = batch["_mask/wrist"]
    assert 0 < real.any(axis=1).sum() < 32
    assert not batch["wrist"][~real].any()
    assert len(np.unique(batch["wrist"][real])) > 1


def test_edge_padding_is_jittered_with_its_clip(tmp_path):
    source = write(tmp_path, [{"x": FRAME[None]}])
    batch = Loader(source, Window(3, pad="edge"), 4, transforms=[ColorJitter("x", 0.5)]).batch_at(0)
    assert_same(batch["x"][:, 2], batch["x"][:, 0])
    assert (batch["x"][:, 0] != FRAME).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomResizedCrop("x", 8, scale=(0.5, 1.5)), "most scale"),
        (lambda: RandomResizedCrop("x", 8, ratio=(2, 1)), "most ratio"),
        (lambda: RandomResizedCrop("x", 8, scale=0.5), "pair"),
        (lambda: RandomShift("x", -1), "pixels"),
        (lambda: Resize("x", 8, fit="letterbox"), "pad"),
        (lambda: ColorJitter("x", hue=0.6), "hue"),
        (lambda: first(ColorJitter("x", hue=0.1), picture(20, 20, 4)), "need RGB"),
        (lambda: first(ChannelsFirst("x"), FRAME[..., 0]), "channel axis"),
        (lambda: first(Resize("x", 8), np.zeros(7)), "needs images"),
    ],
)
def test_bad_settings_are_explained(make, message):
    with pytest.raises(pipeline.UsageError, match=message):
        make()


def test_statistics_do_not_take_columns_for_channels(tmp_path):
    source = write(tmp_path, [{"x": np.zeros((2, 3, 80, 80), np.uint8)}])
    with pytest.raises(pipeline.UsageError, match="ChannelsLast"):
        source.stats(["x"])


class _Transposed(pipeline.BatchTransform):
    def apply(self, batch):
        batch["x"] = np.moveaxis(batch["x"], -1, -3)


@pytest.mark.parametrize("transpose", [lambda sample: {"x": np.moveaxis(sample["x"], -1, -3)}, _Transposed("x")])
def test_channels_that_a_user_has_moved_are_noticed(tmp_path, transpose):
    source = write(tmp_path, [{"x": FRAME[None]}])
    with pytest.raises(pipeline.UsageError, match="ChannelsLast"):
        Loader(source, 1, 1, transforms=[Resize("x", 32), transpose, pipeline.RandomFlip("x")])


@pytest.mark.parametrize("shape", [(16, 32, 32), (18, 40, 32)])
def test_channels_move_as_told_where_the_shape_leaves_doubt(shape):
    features = np.random.default_rng(0).random(shape, np.float32)
    assert_same(first(ChannelsFirst("x"), features), np.moveaxis(features, 2, 0))
    assert_same(first(ChannelsLast("x"), features.T), np.moveaxis(features.T, 0, 2))
    stack = np.zeros((9, 64, 64), np.uint8)
    assert first(ChannelsFirst("x"), stack).shape == first(ChannelsLast("x"), stack.T).shape[::-1] == stack.shape


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_colours_in_other_integers_are_blended(dtype):
    expected = Image.fromarray(FRAME // 2).resize((20, 20), BILINEAR)
    assert difference(first(Resize("x", 20), (FRAME // 2).astype(dtype)), expected).max() <= 1


@pytest.mark.parametrize(
    "last",
    [
        [ColorJitter("x", 0.3, 0.3, range=(-3, 3))],
        [pipeline.Cutout("x", 4)],
        [ChannelsFirst("x"), pipeline.PixelNoise("x", 0.1, range=(-3, 3))],
    ],
    ids=repr,
)
def test_an_absent_camera_is_spared_after_normalizing_too(last):
    batch = batch_of(2, x=FRAME)
    batch |= {"x": batch["x"] * np.uint8([1, 0]).reshape(2, 1, 1, 1, 1), "_mask/x": np.array([[True] * 2, [False] * 2])}
    for transform in (pipeline.Normalize("x", mean=[0.4, 0.5, 0.6], std=[0.25] * 3), *last[:-1]):
        batch = transform.map(batch)
    changed = (last[-1].map(batch)["x"] != batch["x"]).any(axis=(1, 2, 3, 4))
    assert changed.tolist() == [True, False]


def test_a_subclass_may_have_attributes_and_keys_of_its_own(tmp_path):
    class KeepingOriginals(ColorJitter):
        def __init__(self):
            super().__init__("x", 0.3)
            self.stage, self.title = "train", "Jitter"

        def apply(self, batch):
            batch["original"], batch.per_step["original"] = batch["x"].copy(), batch.per_step["x"]
            super().apply(batch)

    source = write(tmp_path, [{"x": np.stack([FRAME] * 2)}])
    batch = Loader(source, 2, 3, transforms=[KeepingOriginals(), pipeline.TimeMajor()]).batch_at(0)
    assert_same(batch["original"], np.broadcast_to(FRAME, (2, 3, *FRAME.shape)))
    assert (batch["x"] != batch["original"]).any()


@pytest.mark.parametrize(("shape", "advice"), [((4, 7), "Name only image fields"), ((4, 2, 16, 24), "add a last axis")])
def test_what_is_no_image_gets_advice_that_fits(shape, advice):
    batch = pipeline.Batch({"x": np.zeros(shape, np.uint16)}, np.arange(4), 0, {})
    with pytest.raises(pipeline.UsageError, match=advice):
        Resize("x", 4).map(batch)
