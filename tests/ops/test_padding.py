"""`Normalize` with statistics leaves the zeros that stand for no data at 0, and nothing else."""

import jax
import numpy as np
import pytest

import pipeline
from pipeline import Loader, Mixture, Normalize, Window
from tests.helpers import assert_same, write

STATS = {"mean": 100, "std": 0.5}
FIELDS = ["video", "state", "bytes"]


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    def episode(length):
        steps = np.arange(length)[::-1]  # so that the last is a real 0
        return {
            "video": np.broadcast_to(steps[:, None, None, None], (length, 40, 40, 3)).astype(np.uint8),
            "state": np.stack([steps] * 3, axis=1).astype(np.float32),
            "bytes": np.stack([steps] * 2, axis=1).astype(np.uint8),
            "action": steps,
        }

    return write(tmp_path_factory.mktemp("arm"), map(episode, (3, 9, 5)))


def expected(raw, is_blank):
    return np.where(np.expand_dims(is_blank, tuple(range(is_blank.ndim, raw.ndim))), 0, (raw - 100.0) * 2).astype("f")


@pytest.mark.parametrize(
    "before",
    [[], [pipeline.CenterCrop("video", 4)], [lambda x: x, pipeline.CenterCrop("video", 4)], [pipeline.TimeMajor()]],
    ids=["in the read", "among image transforms", "after a function", "time major"],
)
@pytest.mark.parametrize(
    ("window", "settings", "zeros"),
    [
        (Window(4, pad="zero", starts="all"), {"sampling": "window"}, "_mask"),
        (Window(4, pad="edge"), {"sampling": "tile", "num_epochs": 1}, "_valid"),
        (7, {"sampling": "stream", "num_epochs": 1}, "_mask"),
    ],
    ids=["zeros", "edges and filler", "stream"],
)
def test_padding_and_filler(arm, before, window, settings, zeros):
    plain = Loader(arm, window, 8, transforms=before, **settings)
    raw, batch = plain.batch_at(0), plain.map(Normalize(FIELDS, STATS)).batch_at(0)
    is_blank = ~raw[zeros]
    if zeros == "_valid" and raw["_mask"].shape != (8, 4):
        is_blank = np.broadcast_to(is_blank, (4, 8))
    assert is_blank.any()
    for name in FIELDS:
        assert_same(batch[name], expected(raw[name], is_blank))


@pytest.mark.parametrize("before", [[], [pipeline.CenterCrop("video", 4)], [lambda x: {**x, "state": x["state"] + 1}]])
def test_absent_fields_beside_repeated_edges(arm, before):
    sources = {"edge": arm, "none": arm, "zero": arm}
    mixed = Mixture(sources, absent={"none": FIELDS}, windows={"zero": Window(6, pad="zero")})
    plain = Loader(mixed, Window(6, pad="edge"), 9, transforms=before)
    raw, batch = plain.batch_at(0), plain.map(Normalize(FIELDS, STATS)).batch_at(0)
    for name in FIELDS:
        assert_same(batch[name], expected(raw[name], ~raw[f"_mask/{name}"] & (raw["_source"] > 0)[:, None]))


def test_a_key_that_a_transform_makes_and_a_dict_inside_jit(arm):
    plain = Loader(arm, Window(6, pad="zero"), 3, transforms=[lambda x: {**x, "new": x["state"] * 2}])
    raw = plain.batch_at(0)
    assert_same(plain.map(Normalize("new", STATS)).batch_at(0)["new"], expected(raw["new"], ~raw["_mask"]))
    on_device = jax.jit(Normalize("state", STATS))({name: raw[name] for name in ("state", "_mask")})
    assert_same(np.asarray(on_device["state"]), expected(raw["state"], ~raw["_mask"]))
    assert Normalize("x", STATS)({"x": [[101, 0]], "_mask": [[True, False]]})["x"].tolist() == [[2, 0]]


def test_padded_pixels_stay_black_without_statistics(arm):
    batch = Loader(arm, Window(6, pad="zero"), 3, transforms=[Normalize("video", range=(-1, 1))]).batch_at(0)
    assert (batch["video"][~batch["_mask"]] == -1).all()


@pytest.mark.parametrize(
    ("named", "moved"),
    [("a", ["a", "_mask/a"]), (["a", "_mask/a"], ["a", "_mask/a"]), ("b", ["b"]), (["b", "c"], ["b", "c", "_mask"])],
)
def test_a_mask_goes_time_major_with_all_that_it_covers(tmp_path, named, moved):
    source = write(tmp_path, [dict.fromkeys("abc", np.arange(1, 6))])
    window = pipeline.Window(4, offsets={"a": range(-1, 3)}, pad="zero", starts="all")
    plain, found = (
        pipeline.Loader(source, window, 4, sampling="window", transforms=own).batch_at(0)
        for own in ([], [pipeline.TimeMajor(named)])
    )
    for key, value in plain.items():
        np.testing.assert_array_equal(found[key], value.T if key in moved else value)
