"""Selected starts, weights, drawn strides, frame rates and goals, all at once, against a plain oracle."""

import math
import pickle
import warnings
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats

import pipeline
from pipeline import Goal, Loader, Mixture, Window
from pipeline.sources import start_ranges
from tests.helpers import assert_same, coded, join, take

LENGTHS = [1, 3, 9, 0, 30, 17, 4, 12]
RATES = [
    Fraction(10),
    Fraction(30000, 1001),
    Fraction(5),
    Fraction(10),
    Fraction(10),
    Fraction(3),
    Fraction(50),
    Fraction(15),
]
KEEP = [np.random.default_rng(episode).random(length) < 0.6 for episode, length in enumerate(LENGTHS)]
GOALS = {"near": Goal(["code", "level"], future=2, last=1, discount=0.5), "far": Goal("video", anywhere=1, current=1)}


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timed")
    with pipeline.EpisodeWriter(folder) as writer:
        for episode, length in enumerate(LENGTHS):
            writer.write(
                {**coded(episode, length), "keep": KEEP[episode]}, {"level": episode}, fps=float(RATES[episode])
            )
    return pipeline.EpisodeSource(folder)


@pytest.fixture(autouse=True)
def _short_episodes_are_expected():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Leaving out", pipeline.DataWarning)
        yield


@st.composite
def windows(draw):
    pad = draw(st.sampled_from([None, "edge", "zero"]))
    spacing = draw(
        st.sampled_from([{}, {"stride": 2}, {"stride": [1, 2, 5]}, {"stride": [3, 2]}, {"fps": 4}, {"fps": 10 / 3}])
    )
    offsets = draw(st.dictionaries(st.just("action"), st.lists(st.integers(-3, 4), min_size=1, max_size=3)))
    starts = draw(st.sampled_from(["fit", "first", "all"] if pad else ["fit", "first"]))
    return Window(draw(st.integers(1, 4)), offsets=offsets, pad=pad, starts=starts, **spacing)


def steps_of(window, episode, stride):
    if window.fps:
        per_tick = RATES[episode] / Fraction(window.fps).limit_denominator(10)
        return [math.floor(tick * per_tick) for tick in range(window.length)]
    return [tick * stride for tick in range(window.length)]


def valid_starts(window, episode):
    length, needed = (
        LENGTHS[episode],
        [*steps_of(window, episode, window.strides[0]), *window.offsets.get("action", ())],
    )
    fitting = [start for start in range(length) if all(0 <= start + step < length for step in needed)]
    if window.starts == "all":
        return list(range(length))
    some = [0] if length and (fitting or window.pad) else []
    return fitting if fitting and window.starts == "fit" else some


def expected_row(window, episode, start, stride):
    row, length = {}, LENGTHS[episode]
    for name in ("code", "action"):
        steps = start + np.array(window.offsets.get(name) or steps_of(window, episode, stride))
        real = (steps >= 0) & (steps < length)
        row[name] = coded(episode, length)[name][steps.clip(0, length - 1)]
        if window.pad == "zero":
            row[name][~real] = 0
        if name in window.offsets or (name == "code" and window.pad):
            row["_mask" if name == "code" else "_mask/action"] = real
    return row


def check_goals(row, episode, start, subset):
    distance, left = row["_distance/near"], LENGTHS[episode] - 1 - start
    assert min(1, left) <= distance <= left
    assert (row["near/code"], row["near/level"]) == ((episode + 1) * 1000 + start + distance, episode)
    other, step = row["far/video"][0, 0, :2].astype(int) - (1, 0)
    assert other in subset
    assert_same(row["far/video"], coded(other, LENGTHS[other])["video"][step])
    assert row["_distance/far"] == -1 or (row["_distance/far"], other, step) == (0, episode, start)


@settings(max_examples=100)
@given(windows(), st.permutations(range(8)), st.sampled_from(["episode", "window"]), st.booleans(), st.booleans())
def test_rows_and_coverage_match_the_oracle(timed, window, order, mode, selects, weighs):
    subset, weights = order[:5], np.arange(8) % 3 if weighs else np.ones(8, int)
    source = timed.select_starts("keep") if selects else timed
    source = source.weighted(weights) if weighs else source
    source = pipeline.concat([source.select(subset[:2]), source.select(subset[2:])])
    starts = {e: [s for s in valid_starts(window, e) if KEEP[e][s] or not selects] for e in subset if weights[e]}
    items = [(e, s) for e, own in starts.items() for s in (own if mode == "window" else [None][: len(own)])]
    assume(items)
    more = {"fields": ["code", "action"], "sampling": mode, "goals": GOALS, "provenance": True, "shard_count": 2}
    hosts = [Loader(source, window, 2 * len(items), shard_index=host, **more) for host in range(2)]
    assert hosts[0].epoch_size == len(items)
    for epoch in (host.batch_at(3) for host in hosts):
        seen = Counter()
        for row in ({name: value[number] for name, value in epoch.items()} for number in range(len(items))):
            episode, start, stride = subset[row["_episode"]], row["_start"], row.get("_stride", window.strides[0])
            assert start in starts[episode]
            fitting = [own for own in window.strides if start + (window.length - 1) * own < LENGTHS[episode]]
            assert stride in (fitting or window.strides[:1])
            expected = expected_row(window, episode, start, stride)
            assert_same({name: row[name] for name in expected}, expected)
            check_goals(row, episode, start, subset)
            seen[episode, start if mode == "window" else None] += 1
        for item in items:
            share = Fraction(len(items) * int(weights[item[0]]), int(sum(weights[episode] for episode, _ in items)))
            assert math.floor(share) <= seen[item] <= math.ceil(share)


@settings(max_examples=30)
@given(st.integers(1, 4), st.integers(1, 3), st.sampled_from([None, "zero"]))
def test_selected_tiles_are_the_tiles_whose_start_is_selected(timed, length, stride, pad):
    def tiles(source):
        slicer = pipeline.SliceWindows(source, Window(length, stride, pad=pad), sampling="tile", shuffle=False)
        plan = slicer.map(pipeline.Rows(0, slicer.epoch_size, range(slicer.epoch_size)))
        return list(zip(plan.episode.tolist(), plan.start.tolist(), strict=True))

    assert tiles(timed.select_starts("keep")) == [(e, s) for e, s in tiles(timed) if KEEP[e][s]]


def selected(source):
    plan = Loader(source, 1, 200, sampling="window").plan(0)
    return set(zip(source.column("level")[plan.episode].tolist(), plan.start.tolist(), strict=True))


@settings(max_examples=40)
@given(st.tuples(*(st.lists(st.tuples(*[st.integers(0, n)] * 2).map(sorted), max_size=3) for n in LENGTHS)))
def test_ranges_may_overlap_and_intersect_with_a_field_and_a_join(timed, listed):
    inside = {(e, s) for e, own in enumerate(listed) for first, stop in own for s in range(first, stop)}
    kept = {(e, s) for e, s in inside if KEEP[e][s]}
    assume(kept)
    view = pickle.loads(pickle.dumps(timed.select_starts(listed)))
    assert selected(view) == inside
    assert selected(view.select_starts(np.stack([0 * timed.lengths, timed.lengths], 1)[:, None])) == inside
    assert selected(view.select_starts("keep")) == kept
    assert selected(timed.select_starts("keep").join(view.select(np.arange(8)[::-1]))) == kept
    assert selected(pipeline.concat([view.select(range(7)), timed.select([7])])) == inside | {(7, s) for s in range(12)}


def test_a_field_is_read_alone_and_in_parts_that_leave_no_seams(timed, monkeypatch):
    asked, gather = [], pipeline.EpisodeSource.gather
    monkeypatch.setattr(start_ranges, "_STEPS_AT_ONCE", 4)
    monkeypatch.setattr(pipeline.EpisodeSource, "gather", lambda *given: asked.append(given[2]) or gather(*given))
    starts = timed.select_starts("keep").constraints.starts
    assert all(list(steps) == ["keep"] and steps["keep"].size <= 4 for steps in asked)
    assert len(starts.first) == sum((np.diff(keep.astype(int), prepend=0) == 1).sum() for keep in KEEP)


def fits(values, chances):
    return stats.chisquare(np.bincount(values), np.array(chances) / sum(chances) * len(values)).pvalue > 1e-3


def test_strides_are_equally_likely_and_so_are_their_starts(timed):
    plan = Loader(timed.select([4, 7]), Window(4, stride=[1, 2, 4]), 30_000).plan(0)
    for episode, length, strides in ((0, 30, [1, 2, 4]), (1, 12, [1, 2])):
        own = plan.episode == episode
        assert fits(np.searchsorted([1, 2, 4], plan.stride[own]), [1] * len(strides))
        assert all(fits(plan.start[own & (plan.stride == s)], [1] * (length - 3 * s)) for s in strides)
    plan = Loader(timed.select([4]), Window(4, stride=[1, 2, 2]), 30_000, sampling="window").plan(0)
    assert fits(plan.stride[plan.start < 24] - 1, [1, 2])


def test_weights_multiply_and_leave_starts_uniform(timed):
    source = timed.select([4, 5, 7]).weighted([1, 2, 0.5]).weighted([3, 1, 1])
    plan = Loader(source, 4, 30_000).plan(0)
    assert fits(plan.episode, [3, 2, 0.5])
    assert fits(plan.start[plan.episode == 1], [1] * 14)
    assert fits(Loader(source, 4, 30_000, sampling="window").plan(0).episode, [3 * 27, 2 * 14, 0.5 * 9])


def test_goals_have_their_distributions(timed):
    goals = {
        "uniform": Goal("code"),
        "geometric": Goal("code", discount=0.8),
        "anywhere": Goal("code", anywhere=1),
        "mixed": Goal("code", future=5, last=1, current=2, anywhere=3),
    }
    source = timed.select_starts([[(2, 3)] if episode == 7 else [] for episode in range(8)])
    drawn = Loader(source, 4, 40_000, goals=goals).plan(0).goals
    assert fits(drawn["uniform"].distance - 1, [1] * 9)
    assert fits(drawn["geometric"].distance - 1, [0.2 * 0.8**n for n in range(8)] + [0.8**8])
    assert fits(np.cumsum([0, *LENGTHS])[drawn["anywhere"].episode] + drawn["anywhere"].step, [1] * sum(LENGTHS))
    assert fits(drawn["mixed"].distance + 1, [3, 2] + [5 / 9] * 8 + [5 / 9 + 1])
    assert abs(np.corrcoef(drawn["uniform"].step, drawn["geometric"].step)[0, 1]) < 0.02


def test_golden_plans(timed):
    def columns(source, window, **more):
        plan = Loader(source, window, 5, seed=11, **more).plan(10**9)
        rest = [plan.stride] * (plan.stride is not None) + [goal.step for goal in plan.goals.values()]
        return [column.tolist() for column in (plan.episode, plan.start, *rest)]

    found = [
        columns(timed, Window(3, stride=[1, 2, 4])),
        columns(timed, Window(3, stride=[1, 2, 4]), sampling="window"),
        columns(timed, Window(3, fps=4)),
        columns(timed.select_starts("keep"), 2),
        columns(timed.weighted(np.arange(8)), 2, sampling="window"),
        columns(timed, 2, goals={**GOALS, "uniform": Goal("code")}),
    ]
    assert found == [
        [[1, 6, 7, 2, 5], [0, 0, 4, 2, 3], [1, 1, 2, 1, 4]],
        [[4, 7, 7, 5, 4], [3, 5, 9, 4, 5], [2, 1, 1, 1, 4]],
        [[2, 4, 7, 5, 2], [5, 16, 3, 6, 2]],
        [[1, 6, 7, 2, 5], [0, 0, 9, 6, 5]],
        [[2, 6, 5, 2, 4], [4, 2, 8, 7, 6]],
        [[1, 6, 7, 2, 5], [1, 0, 4, 6, 10], [2, 3, 5, 7, 16], [1, 0, 4, 7, 3], [2, 1, 9, 8, 12]],
    ]


def test_a_mixture_gives_each_source_its_window_and_its_goals(timed):
    mixed = Mixture(
        {"drawn": timed.select([4]), "fixed": timed.select([5]).weighted([2]), "timed": timed.select([7])},
        windows={"drawn": Window(3, stride=[1, 4]), "timed": Window(3, fps=2, pad="edge", starts="all")},
        rename={"fixed": {"video": "old"}},
        absent={"fixed": ["video"]},
    )
    goals = {"goal": Goal(["code", "video"], anywhere=1)}
    batch = join(take(Loader(mixed, Window(3, stride=2), 30, fields=["code"], goals=goals), 2))
    drawn, fixed, by_rate = (batch["_source"] == source for source in range(3))
    assert [set(batch["_stride"][rows].tolist()) for rows in (drawn, fixed, by_rate)] == [{1, 4}, {2}, {0}]
    assert (np.diff(batch["code"]) == batch["_stride"][:, None])[~by_rate].all()
    assert (batch["code"] == np.minimum(batch["code"][:, :1] + [0, 7, 15], 8011))[by_rate].all()
    assert batch["_mask"][~by_rate].all() and not batch["_mask"][by_rate, 2].any()
    assert_same(batch["goal/code"] // 1000, batch["code"][:, 0] // 1000)
    assert_same(batch["_mask/goal/video"], ~fixed)
    assert_same(batch["goal/video"].any(axis=(1, 2, 3)), ~fixed)
    with pytest.raises(pipeline.UsageError, match="disagree on 'code'"):
        Loader(mixed, 2, 30, fields=["code"])


def test_goals_take_image_transforms_and_are_zero_in_filler_rows(timed):
    transforms = [pipeline.RandomCrop(["video", "goal/video"], 4), pipeline.TimeMajor()]
    goals = {"goal": Goal("video", current=1)}
    (batch,) = Loader(timed.select([2, 4, 5]), 2, 4, goals=goals, transforms=transforms, num_epochs=1)
    assert_same(batch["goal/video"], batch["video"][0])
    assert batch["goal/video"].any(axis=(1, 2, 3)).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda source: {"source": source.weighted(np.arange(8) + 1)}, "episodes' weights"),
        (lambda source: {"source": source.select_starts("keep")}, "select_starts"),
        (lambda source: {"window": Window(2, stride=[1, 2])}, "strides"),
        (lambda source: {"window": Window(2, fps=3)}, "fps"),
    ],
)
def test_a_state_of_another_order_is_refused_by_name(timed, change, message):
    plain = {"source": timed, "window": 2, "global_batch_size": 4}
    changed = Loader(**plain | change(timed))
    iter(changed).set_state(changed.iter_from(2).get_state())
    for saving, restoring in ((Loader(**plain), changed), (changed, Loader(**plain))):
        with pytest.raises(pipeline.UsageError, match=message):
            iter(restoring).set_state(saving.iter_from(2).get_state())


def test_goals_and_selecting_every_start_change_neither_windows_nor_state(timed):
    plain = Loader(timed, 2, 9)
    other = Loader(timed.select_starts([[(0, length)] for length in LENGTHS]), 2, 9, goals=GOALS)
    assert iter(other).get_state() == iter(plain).get_state()
    assert_same(other.batch_at(5)["code"], plain.batch_at(5)["code"])


def test_only_episodes_that_were_wanted_are_reported(timed):
    source = timed.select([1, 2, 4, 5]).select_starts([[], [(8, 9)], [(0, 5)], [(16, 17)]]).weighted([1, 1, 1, 0])
    with pytest.warns(pipeline.DataWarning, match="1 of 4 episodes: none of their selected starts") as caught:
        Loader(source, 4, 2)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda source: Window(2, stride=[]), "at least one"),
        (lambda source: Window(2, stride=[1, 0]), "at least 1"),
        (lambda source: Window(2, stride=2, fps=3), "only one"),
        (lambda source: Window(2, fps=0), "positive"),
        (lambda source: Goal([]), "at least one field"),
        (lambda source: Goal("code", future=-1), "'future'"),
        (lambda source: Goal("code", discount=1), "below 1"),
        (lambda source: source.select_starts("code"), "one bool per step"),
        (lambda source: source.select_starts("kep"), "Did you mean 'keep'"),
        (lambda source: source.select_starts([[(0, 1)]]), "ranges of 1 episodes"),
        (lambda source: source.select_starts([(0, 1)] * 8), "list of integer"),
        (lambda source: source.select_starts([[(0, 0.5)]] * 8), "list of integer"),
        (lambda source: source.select_starts([[(0, 2)]] * 8), r"source.0. has the range \(0, 2\)"),
        (lambda source: source.select_starts([[(-1, 0)]] * 8), "negative offsets"),
        (lambda source: source.weighted([1, 2]), "each of the 8"),
        (lambda source: source.weighted([1] * 7 + [np.nan]), "source.7. is nan"),
        (lambda source: source.weighted([-1] * 8), "at least 0"),
        (lambda source: Loader(source.weighted([0] * 8), 2, 2), "weight above 0"),
        (lambda source: Loader(source.select_starts([[]] * 8), 2, 2), "selected start"),
        (lambda source: Loader(source.weighted([1] * 8), 2, 2, num_epochs=1), "no epochs"),
        (lambda source: Loader(source.weighted([1] * 8), 2, 2, sampling="tile"), "weighted"),
        (lambda source: Loader(source, Window(2, stride=[1, 2]), 2, sampling="tile"), "one stride"),
        (lambda source: Loader(source, Window(2, fps=2), 2, sampling="tile"), "one stride"),
        (lambda source: Loader(source, Window(40, fps=1), 2), "40 ticks at 1 fps"),
        (lambda source: Loader(source, 2, 2, goals=Goal("code")), "must be a dict"),
        (lambda source: Loader(source, 2, 2, goals={"goal": ["code"]}), "maps names to Goals"),
        (lambda source: Loader(source, 2, 2, goals={"_mask": Goal("code")}), "loader's own"),
        (lambda source: Loader(source, 2, 2, goals={"goal": Goal("cod")}), "Did you mean 'code'"),
        (
            lambda source: Loader(
                Mixture({"a": source}, rename={"a": {"video": "g/code"}}), 2, 2, goals={"g": Goal("code")}
            ),
            "taken",
        ),
        (lambda source: pipeline.ReadWindows(source, 2, goals=GOALS).map(Loader(source, 2, 2).plan(0)), "lacks"),
    ],
)
def test_what_has_no_meaning_is_refused(timed, call, message):
    with pytest.raises(pipeline.UsageError, match=message):
        call(timed)


def test_a_rate_that_is_unknown_is_refused(source):
    with pytest.raises(pipeline.UsageError, match="13 of the 13 .* have none"):
        Loader(source, Window(2, fps=4), 2)


def test_pythons_ranges_select_all_their_steps(source):
    long = source.select([5])
    plan = pipeline.Loader(long.select_starts([[range(3, 5), range(9, 11)]]), 1, 4, sampling="window").plan(0)
    assert sorted(plan.start) == [3, 4, 9, 10]
    with pytest.raises(pipeline.UsageError, match="integer .first, stop. ranges"):
        long.select_starts([[range(0, 8, 4)]])


def test_weights_that_multiply_to_infinity_are_refused(source):
    heavy = np.full(len(source), 1e200)
    with pytest.raises(pipeline.UsageError, match="must be finite"):
        source.weighted(heavy).weighted(heavy)


@pytest.mark.parametrize("own", [3, pipeline.Window(1, offsets={"code": [0, 3]}, pad="zero")], ids=["field", "mask"])
def test_windows_that_disagree_are_named_as_the_cause(source, own):
    long = source.select([5])
    mixture = pipeline.Mixture({"a": long, "b": long}, windows={"a": own})
    with pytest.raises(pipeline.UsageError, match=r"Mixture\(windows=...\) and the Loader, equal lengths"):
        pipeline.Loader(mixture, pipeline.Window(2, pad="edge"), 4, fields="code")
