"""No name, clip, concatenation or weight carries a held-out episode into training."""

import json
import pickle

import numpy as np
import pytest

import converters
import pipeline
from pipeline import EpisodeSource, EpisodeWriter, Loader, Mixture, UsageError, concat
from pipeline.base import hashing
from tests.helpers import assert_same, write, write_manifest

SHARES = {"train": 0.8, "val": 0.2}


def numbered(path, numbers):
    return write(path, [({"x": np.full(4, n)}, {"film": n % 50}) for n in numbers])


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("ours"), range(300))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("theirs"), range(1000, 1300))


def ids(source):
    return set(source.ids.tolist())


def between(source, low, high, *earlier):
    points = hashing.uniform(hashing.make_key(0, "split", *earlier), source.ids)
    return set(source.ids[(low <= points) & (points < high)].tolist())


@pytest.mark.parametrize(
    ("order", "starts"),
    [
        (None, {"train": 0, "test": 0.8, "val": 0.9}),
        ("largest", {"train": 0, "test": 0.8, "val": 0.9}),
        ("given", {"val": 0, "train": 0.1, "test": 0.9}),
        ("sorted", {"test": 0, "train": 0.1, "val": 0.9}),
    ],
)
def test_the_splits_take_their_shares_in_order(ours, order, starts):
    shares = {"val": 0.1, "train": 0.8, "test": 1 - 0.8 - 0.1}
    splits = ours.split(shares, order=order)
    assert list(splits) == list(shares)
    for name, start in starts.items():
        assert ids(splits[name]) == between(ours, start, start + shares[name])


@pytest.mark.parametrize("shares", [{"train": 0.8, "test": 0.2}, {"test": 0.2, "train": 0.8}, {"z": 0.8, "a": 0.2}])
def test_by_default_no_name_matters_even_to_a_split_of_a_split(ours, shares):
    held_out, val = ours.split(shares)[min(shares, key=shares.get)], ours.split(SHARES)["val"]
    assert ids(held_out) == ids(val)
    assert ids(held_out.split({"a": 0.4, "b": 0.6})["a"]) == ids(val.split({"b": 0.4, "a": 0.6})["b"]) != ids(val)


@pytest.mark.parametrize(("order", "earlier"), [("sorted", "val"), ("given", "#1")])
def test_a_split_of_a_split_in_a_stated_order_is_frozen(ours, order, earlier):
    val = ours.split(SHARES, order=order)["val"]
    assert ids(val.split({"a": 0.5, "b": 0.5}, order=order)["a"]) == between(val, 0, 0.5, earlier)


@pytest.mark.parametrize(
    "make",
    [
        lambda source, order: source.split({"train": 0.8, "test": 0.2}, order=order)["train"],
        lambda source, order: source.split(SHARES, order=order)["train"].split(SHARES, order=order)["val"],
        lambda source, order: concat([source.split({"b": 0.8, "a": 0.2}, order=order)["b"].select(range(99)), source]),
        lambda source, order: Mixture({"all": source, **source.split({"b": 0.8, "a": 0.2}, order=order)}),
    ],
)
def test_a_state_of_the_sorted_order_says_which_order_continues_it(ours, make):
    earlier = Loader(make(ours, "sorted"), 2, 4)
    state = earlier.iter_from(7).get_state()
    with pytest.raises(UsageError, match="pass order='sorted'") as refusal:
        iter(Loader(make(ours, None), 2, 4)).set_state(state)
    assert "start_sample" not in str(refusal.value)
    with iter(Loader(make(ours, "sorted"), 2, 4)) as batches:
        batches.set_state(state)
        assert_same(next(batches), earlier.batch_at(7))


def test_the_order_is_not_blamed_where_it_makes_no_difference(ours):
    state = iter(Loader(ours, 2, 4)).get_state()
    with pytest.raises(UsageError, match="Build the loader as it was"):
        iter(Loader(ours.split(SHARES)["train"], 2, 4)).set_state(state)


@pytest.mark.parametrize("order", [None, "given", "sorted"])
def test_each_part_of_a_concat_splits_as_it_does_alone(ours, theirs, order):
    extra = theirs.split(SHARES, order=order)["train"]
    both = concat([extra.select(range(9)), concat([ours, extra.select(range(9, len(extra)))])])
    shuffled = pickle.loads(pickle.dumps(both.select(np.random.default_rng(0).permutation(len(both)))))

    def val(source):
        return source.split(SHARES, order=order)["val"]

    assert ids(val(both)) == ids(val(shuffled)) == ids(val(ours)) | ids(val(extra))
    assert ids(val(val(both))) == ids(val(val(ours))) | ids(val(val(extra)))
    assert len(val(extra)) > 20


def test_episodes_that_belong_together_but_would_draw_apart_are_refused(ours, theirs):
    with pytest.raises(UsageError, match="belong in one split"):
        concat([ours, ours.split(SHARES)["train"]]).split(SHARES)
    with pytest.raises(UsageError, match="belong in one split"):
        concat([ours, theirs.split(SHARES)["train"]]).split(SHARES, by="film")


def cut(source, path, **settings):
    with EpisodeWriter(path, **settings) as writer:
        for episode, parent in zip(source, source.parents, strict=True):
            half = len(episode["x"]) // 2
            for steps in (episode["x"][:half], episode["x"][half:]):
                writer.write({"x": steps}, {"film": episode["film"]}, id=len(writer) + 10**6 * half, parent=parent)
    return EpisodeSource(path)


def test_clips_go_with_the_episode_that_they_were_cut_from(ours, tmp_path):
    def recordings(source):
        return {int(episode["x"][0]) for episode in source.split(SHARES)["val"]}

    clips = cut(ours, tmp_path / "clips")
    cut(ours.select(range(100)), tmp_path / "grown")
    with EpisodeWriter(tmp_path / "tokens") as writer:
        for id in clips.ids:
            writer.write({"token": [0, 0]}, id=id)
    views = [
        clips,
        cut(clips, tmp_path / "shorter"),
        cut(ours.select(range(100, 300)), tmp_path / "grown", append=True),
        concat([clips.select(range(599, 199, -1)), ours]),
        EpisodeSource(tmp_path / "tokens").join(clips),
    ]
    for view in views:
        assert recordings(view) == recordings(ours)
    assert len(clips.split(SHARES)["val"]) == 2 * len(ours.split(SHARES)["val"])


def test_an_episode_of_weight_zero_gives_no_goal(tmp_path):
    source = write(tmp_path, [{"x": 10 * n + np.arange(2 + n)} for n in range(5)]).weighted([0, 1, 0, 9, 0])
    for view in (source, Mixture({"a": source, "b": source.select([3, 2])})):
        batch = Loader(view, 1, 400, goals={"goal": pipeline.Goal("x", anywhere=1)}).batch_at(0)
        assert set(batch["goal/x"].tolist()) == {10, 11, 12, 30, 31, 32, 33, 34}


def test_a_clips_id_is_not_written_without_its_parent(ours, tmp_path):
    with EpisodeWriter(tmp_path / "clips") as writer:
        writer.write({"x": [1]}, parent=ours.ids[0])
        writer.write({"x": [2]})
    clips = EpisodeSource(tmp_path / "clips")
    with EpisodeWriter(tmp_path / "tokens") as writer:
        with pytest.raises(UsageError, match=r"that of a clip in .*clips. Pass parent="):
            writer.write({"y": [1]}, id=clips.ids[0])
        with pytest.raises(UsageError, match="that of a clip"):
            writer.write_pieces([{"y": [1]}], id=int(clips.ids[0]))
        writer.write({"y": [1]}, id=clips.ids[0], parent=clips.parents[0])
        writer.write({"y": [2]}, id=clips.ids[1])
    assert_same(EpisodeSource(tmp_path / "tokens").parents, clips.parents)


def test_what_an_earlier_transform_made_splits_only_if_told_how(ours, tmp_path, tmp_path_factory):
    numbered(tmp_path, range(300))
    document = json.loads((tmp_path / "manifest.json").read_text())
    write_manifest(tmp_path, document | {"conversion": {"options": {}, "transform": True}})
    made = write(tmp_path, [({"x": np.full(4, 300)}, {"film": 0})], append=True)
    converters.convert(tmp_path, derived := tmp_path_factory.mktemp("derived"), workers=1)
    for view in (made, made.select([300, 7]), concat([ours, made]), made.join(made), EpisodeSource(derived)):
        with pytest.raises(UsageError, match=r"did not store which episodes are clips.*order='sorted'"):
            view.split(SHARES)
    earlier, expected = made.select(range(300)), ours.split(SHARES)["val"].ids
    assert_same(earlier.join(ours).split(SHARES)["val"].ids, expected)
    assert_same(*(own.split(SHARES, order="sorted")["val"].ids for own in (earlier, ours)))
    assert_same(earlier.split(SHARES, by="film")["val"].ids, ours.split(SHARES, by="film")["val"].ids)
    assert sum(map(len, made.select([300]).split(SHARES).values())) == 1


@pytest.mark.parametrize("order", [None, "sorted"])
def test_a_state_from_a_concat_that_was_split_whole_says_how_to_go_on(ours, theirs, order):
    both = concat([theirs, ours.split(SHARES, order=order)["train"]])
    state = iter(Loader(both.select(range(50)), 1, 4)).get_state()
    with pytest.raises(UsageError, match="Save the split's `ids` with that release"):
        iter(Loader(both.split(SHARES, order=order)["train"], 1, 4)).set_state(state)
