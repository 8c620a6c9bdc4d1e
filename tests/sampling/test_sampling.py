import itertools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pipeline import Window
from pipeline.base import hashing
from pipeline.sampling.interleave import interleave
from pipeline.sampling.order import Order
from pipeline.sampling.permutation import permute
from pipeline.sampling.splits import SplitHistory, assign, group_keys


def order(size, seed=0, epoch=0):
    return permute(hashing.make_key(seed), np.full(size, epoch), np.arange(size), size)


@pytest.mark.parametrize("size", [1, 2, 3, 10, 256, 257, 1000, 65_535, 65_536, 65_537, 2**18 + 1])
def test_the_permutation_is_a_bijection(size):
    assert np.array_equal(np.sort(order(size, epoch=3)), np.arange(size))


def test_the_hash_is_splitmix64():
    # The generator's published first outputs for the seed 1234567.
    assert hashing.draw(np.uint64(1234567), [1, 2]).tolist() == [6457827717110365317, 3203168211198807973]


def test_golden_orders():
    assert order(10).tolist() == [2, 4, 9, 0, 7, 5, 6, 8, 1, 3]
    assert order(65_537, 1, 2)[:5].tolist() == [47613, 20387, 50948, 41594, 14510]
    assert permute(hashing.make_key(0), np.arange(2), np.arange(2), 10**15).tolist() == [
        283006315556239,
        745938128751352,
    ]
    episodes, starts = Order(np.array([20, 3, 9, 100]), Window(4), "episode", True, 7, "").locate(np.arange(6))
    assert (episodes.tolist(), starts.tolist()) == ([0, 2, 3, 3, 0, 2], [0, 4, 20, 2, 7, 1])
    sources, numbers = interleave(0, [Fraction(1, 2), Fraction(1, 3), Fraction(1, 6)], np.arange(12))
    assert (sources.tolist(), numbers.tolist()) == (
        [0, 1, 0, 1, 0, 2, 0, 1, 1, 0, 2, 0],
        [0, 0, 1, 1, 2, 0, 3, 2, 3, 4, 1, 5],
    )
    keys = group_keys(np.array([*"abcdefgh"], object))
    mask, _ = assign(keys, {"a": 0.5, "b": 0.5}, 0, SplitHistory(), None)["a"]
    assert mask.nonzero()[0].tolist() == [0, 1]


@pytest.mark.parametrize("size", [200, 5000])
def test_seeds_and_epochs_are_unrelated(size):
    orders = [np.arange(size)] + [order(size, seed, epoch) for seed in range(4) for epoch in range(4)]
    for first, second in itertools.combinations(orders, 2):
        assert abs(np.corrcoef(first, second)[0, 1]) < 4.5 / size**0.5
        assert (first == second).sum() < 9


def test_small_permutations_are_uniform():
    samples = np.arange(4 * 24_000)
    orders = Counter(map(tuple, permute(hashing.make_key(0), *np.divmod(samples, 4), 4).reshape(-1, 4).tolist()))
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > 1e-3


def test_places_and_neighbours_are_uniform_in_large_permutations():
    epochs, key = np.arange(60_000), hashing.make_key(0)
    first, second = (permute(key, epochs, np.full_like(epochs, place), 300) for place in (0, 1))
    assert stats.chisquare(np.bincount(first)).pvalue > 1e-3
    assert stats.chisquare(np.bincount((second - first) % 300)[1:]).pvalue > 1e-3


def test_every_start_is_reachable_and_uniform():
    episodes, starts = Order(np.array([4, 10, 41]), Window(4), "episode", True, 0, "").locate(np.arange(60_000))
    assert not starts[episodes == 0].any()
    for episode, count in ((1, 7), (2, 38)):
        seen = np.bincount(starts[episodes == episode])
        assert len(seen) == count
        assert stats.chisquare(seen).pvalue > 1e-3


@pytest.mark.parametrize(
    ("window", "mode", "expected"),
    [
        (Window(3), "window", [[], [], [0], [0, 1, 2, 3, 4]]),
        (Window(3, pad="edge"), "window", [[], [0], [0], [0, 1, 2, 3, 4]]),
        (Window(3, stride=2), "window", [[], [], [], [0, 1, 2]]),
        (Window(1, offsets={"a": [-1, 0], "b": range(4)}), "window", [[], [], [], [1, 2, 3]]),
        (Window(1, offsets={"a": [-2]}, pad="zero"), "window", [[], [0], [2], [2, 3, 4, 5, 6]]),
        (Window(3, pad="zero", starts="all"), "window", [[], [0, 1], [0, 1, 2], [0, 1, 2, 3, 4, 5, 6]]),
        (Window(5, pad="zero", starts="first"), "window", [[], [0], [0], [0]]),
        (Window(3), "tile", [[], [], [0], [0, 3]]),
        (Window(3, pad="edge"), "tile", [[], [0], [0], [0, 3, 6]]),
        (Window(2, stride=2, pad="edge"), "tile", [[], [0, 1], [0, 1], [0, 1, 4, 5]]),
        (Window(2, offsets={"a": [-1]}), "tile", [[], [], [1], [1, 3, 5]]),
    ],
)
def test_golden_valid_starts(window, mode, expected):
    stream = Order(np.array([0, 2, 3, 7]), window, mode, False, 0, "")
    episodes, starts = stream.locate(np.arange(stream.epoch_size))
    assert [starts[episodes == episode].tolist() for episode in range(4)] == expected


def test_a_trillion_windows_take_no_memory():
    stream = Order(np.full(1000, 10**9), Window(16), "window", True, 0, "")
    episodes, starts = stream.locate(10**17 + np.arange(1000))
    assert stream.epoch_size == 1000 * (10**9 - 15)
    assert len(set(episodes)) > 550
    assert 0 <= starts.min() < 10**7 < 99 * 10**7 < starts.max() <= 10**9 - 16


@given(
    st.lists(st.floats(1e-4, 1e3) | st.just(1e-300), min_size=1, max_size=25),
    st.integers(0, 9),
    st.sampled_from([0, 10**15]),
)
def test_every_prefix_of_a_mixture_holds_each_share(weights, seed, first):
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    samples = first + np.arange(600)
    sources, numbers = interleave(seed, shares, samples)
    bound = (len(shares) - 1).bit_length()
    for source, share in enumerate(shares):
        own, at = numbers[sources == source].tolist(), samples[sources == source].tolist()
        assert own == list(range(own[0] if first and own else 0, own[-1] + 1 if own else 0))
        for number, sample in zip(own, at, strict=True):
            assert abs(number - share * sample) <= bound
            assert abs(number + 1 - share * (sample + 1)) <= bound
        assert abs(len(own) - share * len(samples)) <= (2 if first else 1) * bound


def test_a_mixture_has_no_period():
    sources, _ = interleave(0, [Fraction(1, 2)] * 2, np.arange(8000))
    for stride in (2, 4, 8):
        assert 0.44 < sources[::stride].mean() < 0.56
