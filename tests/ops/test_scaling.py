"""`Normalize` gives the same values inside the read, on the host and under `jit`, or says that it cannot."""

import jax
import numpy as np
import pytest

import pipeline
from pipeline import Loader, Mixture, Normalize, Window
from pipeline.loading.devices import x64
from pipeline.ops.scaling import Scaling
from tests.helpers import assert_same, take, write

FUSED = [
    {},
    {"range": (-1, 1), "dtype": "bfloat16"},
    {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "dtype": "float16"},
    {"stats": {"mean": [100.3, 7, 250], "std": [1e-4, 0, 60]}, "clip": 2.5, "skip": [1]},
    {"stats": {"mean": 100.3, "std": 1e-4}, "dtype": "float16"},
    {"stats": {"p01": [3, 4, 5], "p99": [200, 4, 99]}, "method": "percentile", "clip": True},
]


@pytest.fixture(scope="module")
def pixels(tmp_path_factory):
    levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
    episodes = [
        ({"video": np.stack([levels] * n), "rgb": levels[0, :n]}, {"goal": levels.repeat(8, 0)}) for n in (5, 2, 3)
    ]
    return write(tmp_path_factory.mktemp("pixels"), episodes)


@pytest.mark.parametrize("settings", FUSED, ids=str)
def test_scaling_inside_the_read_is_identical_with_padding_and_filler(pixels, monkeypatch, settings):
    normalize = Normalize(["video", "rgb", "goal"], **settings)
    how = {"window": Window(4, pad="zero"), "global_batch_size": 3, "sampling": "tile", "num_epochs": 1}
    expected = [normalize(batch) for batch in Loader(pixels, **how)]
    assert_same(list(Loader(pixels, transforms=[normalize], **how)), expected)
    monkeypatch.setattr(Scaling, "forward", pytest.fail)
    assert_same(Loader(pixels, transforms=[normalize], **how).batch_at(0), expected[0])
    take(Loader(Mixture({"a": pixels}, transforms={"a": [normalize]}), how["window"], 3), 1)


def test_scalings_of_one_field_keep_their_order(pixels):
    wide = {"mean": np.arange(16 * 3).reshape(16, 3), "std": 2}  # more channels than the executor takes
    for first in (Normalize(), Normalize(stats=wide)):
        second = Normalize(stats={"mean": 1, "std": 3})
        found = Loader(pixels, 2, 3, transforms=[first, second]).batch_at(0)
        assert_same(found, second(first(Loader(pixels, 2, 3).batch_at(0))))


def standardized(values):
    """As from `source.stats`, with the right answer in exact arithmetic."""
    offsets = (values - values[0]).astype(np.float64)
    stats = {"mean": float(values[0]) + offsets.mean(), "std": offsets.std(), "dtype": values.dtype.name}
    return Normalize("x", stats), (offsets - offsets.mean()) / offsets.std()


@pytest.mark.parametrize(
    "values",
    [
        np.int32(10**8) + np.arange(8, dtype=np.int32),
        np.int32(-(2**31)) + np.arange(8, dtype=np.int32),
        np.uint32(2**32 - 8) + np.arange(8, dtype=np.uint32),
        np.int64(1_700_000_000) + np.arange(8),
        np.float32(2**24 - 8) + np.arange(8, dtype=np.float32),
    ],
    ids=lambda values: str(values.dtype),
)
def test_large_values_are_right_under_jit_and_come_back(values):
    normalize, expected = standardized(values)
    found = jax.jit(normalize)(values)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert jax.jit(normalize.inverse)(found).tolist() == values.tolist()


@pytest.mark.parametrize("values", [1.7e9 + np.arange(8) / 4, 1_700_000_000_000 + np.arange(8)], ids=["s", "ms"])
def test_timestamps_that_32_bits_lose_are_refused_under_jit_and_right_with_64(values):
    normalize, expected = standardized(values)
    for function, argument in ((normalize, values), (normalize.inverse, expected)):
        with pytest.raises(pipeline.UsageError, match="'x'.*jax_enable_x64"):
            jax.jit(function)(argument)
    with x64(True):
        found = jax.jit(normalize)(values)
        np.testing.assert_allclose(found, expected, atol=1e-5)
        np.testing.assert_allclose(np.asarray(jax.jit(normalize.inverse)(found)), values, rtol=0, atol=1e-5)


def test_inverting_under_jit_saturates_and_scaling_has_its_derivative():
    for dtype in (np.uint8, np.int16, np.int32):
        normalize = Normalize("x", {"mean": 100.4, "std": 1e3, "dtype": np.dtype(dtype).name})
        y = np.array([-1e9, -0.05, 0, 0.0002, 1e9], np.float32)
        assert_same(np.asarray(jax.jit(normalize.inverse)(y)), normalize.inverse(y))
    normalize = Normalize("x", {"mean": 0.1, "std": 4})
    assert jax.grad(normalize)(jax.numpy.float32(0.1)) == 0.25
    assert jax.grad(normalize.inverse)(jax.numpy.float32(0)) == 4
