"""Mixtures whose weights change."""

import json
import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline import Loader, Mixture
from pipeline.sampling.interleave import interleave
from tests.helpers import assert_same, join, take

NAMES = "abcd"
weights = (
    st.tuples(*[st.sampled_from([0, 0, 1, 3, 0.07, 1 / 3])] * 4)
    .filter(any)
    .map(lambda w: dict(zip(NAMES, w, strict=True)))
)


@pytest.fixture(scope="module")
def sources(source):
    return dict(zip(NAMES, (source.select(own) for own in ([5], [6, 10], [4, 8], [11, 12])), strict=True))


def loader(sources, weights, schedule=None, rows=10):
    mixture = Mixture({name: sources[name] for name in weights}, weights, schedule=schedule)
    return Loader(mixture, 4, rows, sampling="window", fields="code", num_threads=0)


def windows(sources, weights, schedule=None, count=400):
    plan, names = loader(sources, weights, schedule, count).plan(0), sorted(weights)
    return [(names[source], *rest) for source, *rest in np.array([plan.source, plan.episode, plan.start]).T.tolist()]


@settings(max_examples=40)
@given(weights, st.dictionaries(st.integers(1, 399), weights, max_size=4))
def test_each_source_goes_on_from_where_it_was_at_the_weights_in_force(sources, initial, schedule):
    found = windows(sources, initial, schedule)
    for name in NAMES:
        own = [window for window in found if window[0] == name]
        assert own == windows(sources, {name: 1})[: len(own)]
    phases = dict(sorted({0: initial, **schedule}.items()))
    for (first, own_weights), stop in zip(phases.items(), [*list(phases)[1:], 400], strict=True):
        for name, weight in own_weights.items():
            count = sum(window[0] == name for window in found[first:stop])
            assert abs(count - (stop - first) * weight / sum(own_weights.values())) <= (4 if weight else 0)


def test_a_source_without_weight_and_a_change_to_the_same_weights_change_nothing(sources):
    same = windows(sources, {"a": 2, "b": 0, "c": 1}, {77: {"a": 0.2, "b": 0, "c": 0.1}})
    assert same == windows(sources, {"a": 2, "c": 1})


def test_golden_schedule(sources):
    plan = loader(sources, {"a": 9, "b": 1, "c": 0}, {10**15 + 4: {"a": 1, "b": 1, "c": 2}}).plan(10**14)
    assert [plan.source.tolist(), plan.start.tolist()] == [
        [0, 1, 0, 0, 2, 2, 1, 0, 2, 1],
        [17, 1, 184, 11, 3, 2, 2, 150, 7, 12],
    ]


def test_small_shares_give_what_the_same_arithmetic_in_big_integers_gives():
    shares, samples = [Fraction(5, 7), Fraction(2, 7) - Fraction(1, 2**27), Fraction(1, 2**27)], np.arange(5000) * 10**6
    with_a_large_sample = interleave(3, shares, np.append(samples, 2**62 - np.arange(9)))
    assert_same(list(interleave(3, shares, samples)), [column[:5000] for column in with_a_large_sample])


@pytest.mark.parametrize(
    "new",
    [{"a": 1, "b": 1}, {"a": 9, "b": 1, "c": 5}, {"a": 1}, {"c": 1 / 3, "d": 0.7}],
    ids=["weights", "added", "dropped", "replaced"],
)
def test_a_refusal_prints_the_schedule_that_continues_the_state(sources, new):
    old = {"a": 1 / 7, "b": 0.2}, {50: {"a": 9, "b": 1}}
    state = json.dumps(loader(sources, *old).iter_from(20).get_state())
    with pytest.raises(pipeline.UsageError, match="weights") as refusal:
        iter(loader(sources, new)).set_state(state)
    assert "start_sample" not in str(refusal.value)
    advised = eval(
        re.search(r"Mixture\(sources, .*\}\)", str(refusal.value))[0], {"sources": sources, "Mixture": loader}
    )
    iterator = iter(advised)
    iterator.set_state(state)
    assert_same(advised.batch_at(19)["code"], loader(sources, *old).batch_at(19)["code"])
    assert advised.source.phases[200] == loader(sources, new).source.phases[0]
    assert {advised.source.names[source] for source in join(take(iterator, 4))["_source"]} == set(new)


def test_a_source_on_its_own_can_be_joined_by_others(sources):
    alone = Loader(sources["a"], 4, 10, sampling="window", fields="code")
    state = alone.iter_from(3).get_state()
    with pytest.raises(pipeline.UsageError, match=r"weights=\{'': 1, 'a': 0, 'b': 0\}.*the name ''"):
        iter(loader(sources, {"a": 1, "b": 1})).set_state(state)
    joined = loader({"": sources["a"], "b": sources["b"]}, {"": 1, "b": 0}, {30: {"": 1, "b": 1}})
    iter(joined).set_state(state)
    assert_same(joined.batch_at(2)["code"], alone.batch_at(2)["code"])


def test_a_state_holds_only_what_came_before_it(sources):
    first, later = {"a": 1, "b": 1, "c": 0}, {"a": 1, "b": 0, "c": 1}
    state = loader(sources, first, {100: later}).iter_from(10).get_state()
    assert state == loader(sources, {"a": 1, "b": 1}).iter_from(10).get_state()
    with pytest.raises(pipeline.UsageError, match="schedule"):
        iter(loader(sources, first, {99: later})).set_state(state)
    with pytest.raises(pipeline.UsageError, match="dataset.*for 'b'"):
        iter(loader({**sources, "b": sources["d"]}, first)).set_state(state)


def test_a_long_schedule_keeps_the_state_small(sources):
    first, ramp = {"a": 1, "b": 0}, {10 * n: {"a": 100, "b": n} for n in range(1, 200)}
    state = loader(sources, first, ramp).iter_from(150).get_state()
    assert len(json.dumps(state)) < 400
    iter(loader(sources, first, ramp | {1500: first})).set_state(state)
    with pytest.raises(pipeline.UsageError, match=r"add to the schedule: \{1500: \{'a': 1, 'b': 2\}\}"):
        iter(loader(sources, {"a": 1, "b": 2})).set_state(state)
    with pytest.raises(pipeline.UsageError, match="schedule"):
        iter(loader(sources, first, ramp | {20: first})).set_state(state)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({5: {"a": 1}}, r"schedule\[5\] lacks 'b'"),
        ({5: {"a": 0, "b": 0}}, "at least one source"),
        ({5: {"a": 1, "b": 1, "x": 1}}, "Unknown source"),
        ({-5: {"a": 1, "b": 1}}, "at least 0"),
        ({1e6: {"a": 1, "b": 1}}, "integer"),
        ({10**30: {"a": 1, "b": 1}}, "past the last"),
        ([(5, {"a": 1, "b": 1})], "must be a dict"),
    ],
)
def test_a_bad_schedule_is_refused(sources, schedule, message):
    with pytest.raises(pipeline.UsageError, match=message):
        loader(sources, {"a": 1, "b": 1}, schedule)
