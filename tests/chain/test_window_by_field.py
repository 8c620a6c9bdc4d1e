"""An int offset and a `pad` for each field give what a list of one and a single `pad` give."""

import numpy as np
import pytest

import pipeline
from pipeline import Loader, Mixture, Normalize, UsageError, Window
from tests.helpers import assert_same, coded, take, write

LENGTHS = [1, 3, 5, 9, 4]
FIELDS = ["video", "code", "action", "text", "depth"]


def robot(path, codec="raw"):
    def episode(number, length):
        steps = coded(number, length, (16, 16))
        return {**steps, "text": [f"step {n}" for n in range(length)], "depth": steps["video"][..., 1] + 1}

    return write(path, [episode(*each) for each in enumerate(LENGTHS)], codecs={"video": codec})


@pytest.fixture(scope="module", params=["raw", "zstd", "jpeg", "h264"])
def source(request, tmp_path_factory):
    return robot(tmp_path_factory.mktemp("robot") / "data", request.param)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return robot(tmp_path_factory.mktemp("robot") / "data")


def loader(source, window, **settings):
    return Loader(source, window, 24, **{"fields": FIELDS, "sampling": "window", **settings})


def transform_lists(source, folder):
    scaled = Normalize(["action", "code"], source.stats(["action", "code"]))
    crop = pipeline.RandomCrop(["video", "depth"], 6)
    cached = [pipeline.Resize("video", 8), pipeline.CacheFrames(folder), crop, Normalize("video"), scaled]
    return [
        [],
        [Normalize("video", source.stats(["video"])), scaled],
        [crop, pipeline.ColorJitter("video", 0.2)],
        cached,
    ]


@pytest.mark.parametrize(("offset", "pad"), [(0, None), (2, None), (-1, "zero"), (np.int32(2), "edge")])
def test_an_int_offset_gives_the_step_of_a_list_without_its_axis(source, tmp_path, offset, pad):
    for transforms in transform_lists(source, tmp_path):
        single, listed = (
            loader(source, Window(1, 1, dict.fromkeys(FIELDS, own), pad or "edge", "all" if pad else "fit"),
                   transforms=transforms, num_epochs=1)
            for own in (offset, [offset])
        )  # fmt: skip
        expected = {key: v if key in ("_mask", "_valid") else v[:, 0] for key, v in listed.batch_at(0).items()}
        with iter(single) as ours, iter(listed) as theirs:
            assert_same(next(ours), expected)
            next(theirs)
            assert ours.get_state() == theirs.get_state()
        assert list(map(type, single.chain.reader.rest)) == list(map(type, listed.chain.reader.rest))


def test_each_field_is_padded_its_own_way(source, tmp_path):
    for transforms in transform_lists(source, tmp_path):
        zero, edge = (
            loader(source, Window(4, pad=pad, starts="all"), transforms=transforms) for pad in ("zero", "edge")
        )
        for named in (["action", "text"], ["video", "code"]):
            pad = {**dict.fromkeys(named, "zero"), "*": "edge"}
            mixed = loader(source, Window(4, pad=pad, starts="all"), transforms=transforms)
            assert_same(mixed.batch_at(1), edge.batch_at(1) | {name: zero.batch_at(1)[name] for name in named})
            assert list(map(type, mixed.chain.reader.rest)) == list(map(type, edge.chain.reader.rest))
            assert iter(mixed).get_state() == iter(edge).get_state()


@pytest.mark.parametrize("own", [[], [pipeline.Cast("code", "int64")], [lambda sample: sample]])
def test_a_mixtures_sources_keep_their_own_pad_under_new_names(raw, own):
    def window(zero):
        return Window(4, offsets={"image": 0}, pad={zero: "zero", "*": "edge"}, starts="all")

    mixture = Mixture(
        {"a": raw, "b": raw},
        rename={name: {"video": "image", "action": "move"} for name in "ab"},
        transforms={"a": own},
        windows={"b": window("code")},
        absent={"b": ["image"]},
    )
    scaled = Normalize(["move", "code"], {"mean": 5.0, "std": 1.0})
    batch = loader(mixture, window("move"), fields=["image", "move", "code"], transforms=[scaled]).batch_at(0)
    is_a, padded = batch["_source"] == 0, ~batch["_mask"]
    assert padded[is_a].any() and padded[~is_a].any()
    assert_same(batch["move"][..., 0] == 0, padded & is_a[:, None])
    assert_same(batch["code"] == 0, padded & ~is_a[:, None])
    assert_same(batch["_mask/image"], is_a)
    assert_same(batch["image"].any(axis=(1, 2, 3)), is_a)


def test_single_steps_go_through_functions_statistics_and_time_major(raw):
    def changed(sample):
        return {"code": sample["code"] * 2, "move": sample["action"] + 1, "video": sample["video"]}

    window = Window(2, offsets={"code": 1, "action": 1}, pad="zero", starts="all")
    plain = loader(raw, window, fields=["code", "action", "video"])
    ours = plain.map(pipeline.PerSample(changed))
    batch, before = ours.batch_at(0), plain.batch_at(0)
    assert_same(batch["code"], before["code"] * 2)
    assert_same(batch["_mask/code"], before["code"] > 0)
    later = np.concatenate([raw[number]["code"][1:] for number in range(len(raw))])
    assert ours.stats("code", samples=ours.epoch_size)["code"].mean == pytest.approx(2 * later.mean())
    with pytest.raises(UsageError, match="return '_mask/move' too"):
        ours.stats("move")
    (swapped,) = take(plain.map(pipeline.TimeMajor()), 1)
    assert (swapped["video"].shape[:2], swapped["action"].shape) == ((2, 24), (24, 2))


def test_what_cannot_work_is_refused(raw):
    for settings, message in [
        ({"offsets": {"code": True}}, "offset of 'code' must be an integer"),
        ({"offsets": {"code": 0.5}}, "offset of 'code' must be an integer"),
        ({"pad": {}}, "empty dict"),
        ({"pad": {"code": "zeros"}}, "pad of 'code'"),
        ({"pad": {"code": None, "*": "edge"}}, "pad of 'code'"),
        ({"pad": {"cod": "zero", "*": "edge"}}, "field in pad.*'code'"),
        ({"pad": {"code": "zero"}}, r"how to fill 'video'.*Add '\*'"),
    ]:
        with pytest.raises(UsageError, match=message):
            loader(raw, Window(1, **settings))
    with pytest.raises(UsageError, match="Give their windows"):
        loader(Mixture({"a": raw, "b": raw}, windows={"b": 1}), Window(1, offsets={"code": 0}))


def test_alternatives_must_be_padded_alike(tmp_path):
    source = write(tmp_path, [{"left": np.ones(3), "right": np.ones(3)}])
    with pytest.raises(UsageError, match="padded in different ways"):
        Loader(
            source, Window(4, pad={"left": "zero", "*": "edge"}), 2, transforms=[pipeline.PickOne(["left", "right"])]
        )
