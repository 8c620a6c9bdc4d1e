import json
import pickle
from unittest import mock

import numpy as np
import pytest

import pipeline
from pipeline import Goal, Loader, Mixture, UsageError, Window
from pipeline.store.read.read import Read
from tests.helpers import assert_same, coded, join, shards_of, take, write_coded

LENGTHS = [40, 9, 12, 7, 20, 15, 8, 30]
BAD = [0, 4]  # the first, which filler is read from, and the longest, which transforms are tried on


@pytest.fixture
def source(tmp_path):
    return write_coded(tmp_path / "data", LENGTHS)


def episodes_of(batch, key="code"):
    return batch[key] // 1000 - 1


def unchanged(sample):
    return sample


def run(loader, count=30):
    return join([loader.batch_at(step) for step in range(count)])


WAYS = {
    "episode": lambda source: (source, 4, {}),
    "window": lambda source: (source, 4, {"sampling": "window"}),
    "tile": lambda source: (source, 4, {"sampling": "tile", "shuffle": False}),
    "strides": lambda source: (source, Window(3, stride=[1, 2]), {}),
    "weights": lambda source: (source.weighted([1, 0, 2, 1, 5, 1, 1, 3]), 4, {}),
    "starts": lambda source: (source.select_starts([[(1, 3)]] * 8), 4, {"sampling": "window"}),
    "view": lambda source: (pipeline.concat([source.select([7, 4, 1]), source.select([0, 4, 2])]), 4, {}),
    "mixture": lambda source: (
        Mixture({"a": source.select(range(4)), "b": source.select(range(4, 8))}, transforms={"a": [unchanged]}),
        4,
        {},
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_only_the_excluded_rows_change_on_any_number_of_hosts(source, way):
    given, window, settings = WAYS[way](source)

    def loader(**more):
        return Loader(given, window, 6, transforms=[pipeline.RandomCrop("video", 4)], **settings, **more)

    before, after = run(loader()), run(loader(exclude=source.ids[BAD]))
    kept = ~np.isin(episodes_of(before)[:, 0], BAD)
    assert 0 < kept.sum() < len(kept)
    assert_same({name: value[kept] for name, value in after.items()}, {n: value[kept] for n, value in before.items()})
    assert not np.isin(episodes_of(after), BAD).any()
    assert (np.diff(after["code"]) > 0).all()
    if way == "mixture":
        assert_same(episodes_of(after)[:, 0] // 4, before["_source"].astype(np.int64))
    hosts = [loader(exclude=source.ids[BAD], shard_index=host, shard_count=3) for host in range(3)]
    assert_same(join([host.batch_at(step) for step in range(30) for host in hosts]), after)


@pytest.mark.parametrize("sampling", ["episode", "stream"])
def test_the_state_is_the_same_and_goes_both_ways(source, sampling):
    plain, without = (Loader(source, 4, 6, sampling=sampling, exclude=ids) for ids in (None, source.ids[BAD]))
    state = plain.iter_from(11).get_state()
    assert without.iter_from(11).get_state() == state
    with iter(pickle.loads(pickle.dumps(without))) as batches:
        batches.set_state(state)
        assert_same(take(batches, 9), [without.batch_at(step) for step in range(11, 20)])
    assert without.source is source
    assert_same(run(Loader(source, 4, 6, sampling=sampling)), run(plain))


@pytest.mark.parametrize("kept", [[1, 2, 3, 5, 6, 7], [1, 3]], ids=["most", "hardly any"])
def test_replacements_follow_the_weights_and_the_selected_starts(source, kept):
    weights = np.array([1e6 if len(kept) == 2 else 1, 1, 0, 3, 5, 1, 1, 2])
    view = source.weighted(weights).select_starts([[(1, 3)]] * 7 + [[(1, 5)]])
    plan = Loader(view, 4, 40_000, sampling="window", exclude=np.delete(source.ids, kept)).plan(0)
    shares = np.where(np.isin(range(8), kept), weights * [2, 2, 2, 2, 2, 2, 2, 4], 0)
    np.testing.assert_allclose(np.bincount(plan.episode, minlength=8) / 40_000, shares / shares.sum(), atol=0.01)
    assert set(plan.start[plan.episode != 7].tolist()) == {1, 2}
    assert 2 not in plan.episode


def test_a_further_exclusion_keeps_the_earlier_replacements(source):
    one, two = (Loader(source, 4, 500, exclude=source.ids[bad]).plan(0) for bad in ([0], [0, 4]))
    kept = one.episode != 4
    assert_same([one.episode[kept], one.start[kept]], [two.episode[kept], two.start[kept]])


def test_no_goal_comes_from_it_and_the_other_goals_stay(source):
    goals = {"goal": Goal("code", future=1, anywhere=3)}
    before, after = (run(Loader(source, 4, 8, goals=goals, exclude=ids)) for ids in ([], source.ids[BAD]))
    assert not np.isin(episodes_of(after, "goal/code"), BAD).any()
    kept = ~np.isin(episodes_of(before, "goal/code"), BAD) & ~np.isin(episodes_of(before)[:, 0], BAD)
    assert_same(after["goal/code"][kept], before["goal/code"][kept])
    future = after["_distance/goal"] >= 0
    assert_same(after["goal/code"][future], (after["code"][:, 0] + after["_distance/goal"])[future])


def test_a_finite_loader_gives_filler_so_that_the_others_come_once(source):
    settings = {"sampling": "tile", "num_epochs": 1, "goals": {"g": Goal("code")}, "transforms": [unchanged]}
    before, after = (
        join(list(Loader(source, Window(4, pad="zero"), 3, exclude=ids, **settings))) for ids in ([], source.ids[BAD])
    )
    kept = before["_valid"] & ~np.isin(episodes_of(before)[:, 0], BAD)
    assert_same(after["_valid"], kept)
    assert_same(after["code"], before["code"] * kept[:, None])
    assert_same(after["g/code"], before["g/code"] * kept)
    assert after["_mask"].sum() == np.delete(LENGTHS, BAD).sum()


def lanes(loader, count):
    batches = [loader.batch_at(step) for step in range(count)]
    return {
        name: np.concatenate([b[name] for b in batches], axis=1) for name in batches[0] if batches[0][name].ndim > 1
    }


@pytest.mark.parametrize("num_epochs", [None, 2])
def test_a_stream_keeps_its_other_steps_and_marks_every_jump(source, num_epochs):
    settings = {"sampling": "stream", "num_epochs": num_epochs, "transforms": [unchanged]}
    before, after = (lanes(Loader(source, 6, 4, exclude=ids, **settings), 12) for ids in ([], source.ids[BAD]))
    hit = np.isin(episodes_of(before), BAD)
    assert hit.any()
    assert_same({name: value[~hit] for name, value in after.items()}, {n: value[~hit] for n, value in before.items()})
    assert not np.isin(episodes_of(after), BAD).any()
    if num_epochs:
        assert_same(after["_mask"], before["_mask"] & ~hit)
        assert not after["code"][hit].any()
    else:
        assert after["_is_first"][:, 1:][np.diff(after["code"]) != 1].all()
        assert after["_is_first"][:, ::6][hit[:, ::6]].all()  # a run may be resumed at any batch
        assert_same(after["level"], episodes_of(after).astype(after["level"].dtype))
    halves = [Loader(source, 6, 4, exclude=source.ids[BAD], shard_index=h, shard_count=2, **settings) for h in (0, 1)]
    assert_same(join([lanes(half, 12) for half in halves]), after)


NEVER_READ = {
    "goals": {"goals": {"goal": Goal("video", anywhere=1)}},
    "finite": {"num_epochs": 3, "goals": {"goal": Goal("video", anywhere=1)}},
    "stream": {"sampling": "stream"},
    "finite stream": {"sampling": "stream", "num_epochs": 3},
    "mixture": {},
}


@pytest.mark.parametrize("way", NEVER_READ)
def test_no_read_is_even_planned_for_it(source, way):
    given = Mixture({"a": source, "b": source}, transforms={"a": [unchanged]}) if way == "mixture" else source
    transforms = [unchanged, pipeline.Cast("action", "float64")]
    with mock.patch.object(Read, "of", wraps=Read.of) as planned:
        loader = Loader(given, 4, 4, exclude=source.ids[BAD], transforms=transforms, **NEVER_READ[way])
        with iter(loader) as batches:
            take(batches, 20)
        loader.stats(["code", "video"], samples=200)
        loader.map(pipeline.RandomFlip("video")).dataset[1]
    read = np.concatenate([call.args[1].episodes for call in planned.call_args_list])
    assert set(read.tolist()) - {-1} == set(range(8)) - set(BAD)


def test_the_error_for_damage_has_the_way_past_it(source, tmp_path):
    (shard,), marker = shards_of(tmp_path / "data"), coded(4, 20)["video"][3].tobytes()
    shard.write_bytes(shard.read_bytes().replace(marker, bytes(len(marker))))
    view = source.select(range(2, 8))
    batches = iter(Loader(view, 4, 4, sampling="window"))
    with pytest.raises(pipeline.DataError, match=rf"episode 4: .*exclude=\[{source.ids[4]}\]") as raised:
        take(batches, 100)
    assert not hasattr(raised.value, "__notes__")
    assert 4 in [row.episode for row in batches.explain(0)]
    with iter(Loader(view, 4, 4, sampling="window", exclude=[source.ids[4]])) as mended:
        mended.set_state(batches.get_state())
        assert len(take(mended, 100)) == 100


@pytest.mark.parametrize("settings", [{}, {"sampling": "stream", "num_epochs": 9}])
def test_a_lost_shard_is_never_opened_also_by_a_frame_cache(tmp_path, settings):
    parts = [write_coded(tmp_path / name, own, codecs={"video": "png"}) for name, own in (("a", [40]), ("b", [9, 8]))]
    shards_of(tmp_path / "a")[0].unlink()
    transforms = [pipeline.CacheFrames(tmp_path / "cache", "1MiB"), unchanged]
    loader = Loader(pipeline.concat(parts), 4, 4, exclude=parts[0].ids, transforms=transforms, **settings)
    batch = join(take(loader, 12))
    real = batch.get("_mask", np.ones((48, 4), bool))
    assert set(batch["video"][real][:, 0, 0, 0].tolist()) == {1, 2}


def test_ids_may_come_in_any_exact_form(source):
    large = source.ids[source.ids >= 2**63][:2]
    expected = Loader(source, 4, 64, exclude=large).plan(0).episode
    assert len(large) == 2
    assert not np.isin(source.ids[expected], large).any()
    as_json = json.loads(json.dumps(large.tolist()))
    for ids in (as_json, set(as_json), map(str, as_json), list(large), large.view(np.int64), [*as_json, *as_json]):
        assert_same(Loader(source, 4, 64, exclude=ids).plan(0).episode, expected)
    assert large[0] not in source.ids[Loader(source, 4, 64, exclude=large[0]).plan(0).episode]


def test_what_is_no_id_is_refused(source):
    for exclude, message in [
        ([3], f"not episodes' numbers: .*episode 3, has the id {source.ids[3]}"),
        ([source.ids[1], 12345678], "exclude has 12345678, but no episode"),
        (source.ids[:1].astype(float), "a float cannot hold"),
        (source.lengths > 9, "not a mask"),
        ([2**64], "64 bits"),
        ("bad.json", "must be an integer"),
        ({"a": [1]}, "list of ids"),
        (Loader(source, 4, 2).explain(0), "Pass its `id`"),
    ]:
        with pytest.raises(UsageError, match=message):
            Loader(source, 4, 2, exclude=exclude)


def test_excluding_everything_is_refused(source):
    for given, window, exclude, settings in [
        (source, 4, source.ids, {}),
        (source, 4, source.ids, {"sampling": "stream"}),
        (source, 35, source.ids[0], {"num_epochs": 1}),
        (source.weighted(np.arange(8) == 2), 4, source.ids[2], {}),
        (Mixture({"a": source, "b": source.select([1])}), 4, source.ids[1], {}),
    ]:
        with pytest.raises(UsageError, match="exclude leaves no episode"):
            Loader(given, window, 2, exclude=exclude, **settings)


def test_one_list_serves_every_view(source):
    view = source.select([1, 2, 3])
    assert_same(run(Loader(view, 4, 2, exclude=source.ids[BAD])), run(Loader(view, 4, 2)))


def test_a_parent_names_its_clips_unless_it_is_an_episode_too(source, tmp_path):
    with pipeline.EpisodeWriter(tmp_path / "clips") as writer:
        for clip in range(6):
            writer.write(coded(20 + clip, 5), {"level": 0, "title": ""}, parent=source.ids[clip // 3])
    clips = pipeline.EpisodeSource(tmp_path / "clips")

    def served(given, exclude):
        return set(Loader(given, 4, 200, exclude=exclude).plan(0).episode.tolist())

    assert served(clips, [clips.parents[0]]) == {3, 4, 5}
    assert served(clips, [clips.ids[0]]) == {1, 2, 3, 4, 5}
    assert served(pipeline.concat([clips, source.select([0])]), [source.ids[0]]) == {0, 1, 2, 3, 4, 5}


def test_the_chain_by_hand_gives_the_loaders_batches(source):
    ids = source.ids[BAD]
    plan = pipeline.SliceWindows(source, 4, exclude=ids).map(pipeline.ShardRows(16).map(3))
    batch = pipeline.ReadWindows(source, 4, exclude=ids).map(plan)
    assert_same(dict(batch), Loader(source, 4, 16, exclude=ids).batch_at(3))
