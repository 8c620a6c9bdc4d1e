"""The kernel's loops over pixels give the reference's bytes."""

import numpy as np
import pytest

from pipeline import Normalize, kernel
from pipeline.base.dtypes import ValueType
from pipeline.ops.frames import loops, reference
from pipeline.ops.frames.reference import FULL_TURN, SAME_SATURATION
from tests.helpers import assert_same


@pytest.fixture(params=[name for name in kernel.variants() if name != kernel.REFERENCE])
def native(request):
    return loops.of_variant(request.param)


def test_recolouring(native):
    rng = np.random.default_rng(0)
    for turn in range(300):
        levels = [0, 1, 127, 128, 254, 255] if turn % 2 else np.arange(256)  # ties and extremes, or anything
        pixels = rng.choice(levels, (1, 1, rng.integers(0, 900), 3)).astype(np.uint8)
        tone = (0, 0) if turn % 3 else (rng.choice([-1, 1, rng.uniform(-1, 1)]), rng.uniform(-255, 255))
        saturation = rng.choice([0, SAME_SATURATION, 2 * SAME_SATURATION, rng.integers(2 * SAME_SATURATION)])
        by = (*tone, int(saturation), int(rng.choice([0, 1, FULL_TURN - 1, rng.integers(FULL_TURN)])))
        found, expected = np.empty_like(pixels), np.empty_like(pixels)
        real = pixels[:, :, : rng.integers(900)]
        native.recolour(by, real, pixels, found)
        reference.recolour(by, real, pixels, expected)
        assert_same(found, expected)


def test_copying_between_any_strides(native):
    rng = np.random.default_rng(0)

    def view(shape):
        order = rng.permutation(4) if rng.random() < 0.3 else np.arange(4)
        whole = rng.integers(0, 256, (shape + rng.integers(0, 2, 4))[order], np.uint8)
        part = whole.transpose(order.argsort())[tuple(slice(side) for side in shape)]
        return whole, np.flip(part, tuple(np.flatnonzero(rng.random(4) < 0.2)))

    for _ in range(500):
        shape = rng.integers([0, 1, 1, 1], [3, 4, 9, 6])
        (_, frames), (whole, out) = view(shape), view(shape)
        before = out.copy(), whole.copy()
        native.copy(frames, out)
        assert_same(out, frames)
        out[...] = before[0]
        assert_same(whole, before[1])  # nothing around it was touched


def test_three_channels_go_into_four_at_any_width(native):
    rng = np.random.default_rng(0)
    for width in range(1, 40):
        frames, whole = (rng.integers(0, 256, (1, 2, width, channels), np.uint8) for channels in (3, 4))
        expected = np.concatenate([frames, whole[..., 3:]], axis=3)
        native.copy(frames, whole[..., :3])
        assert_same(whole, expected)


def test_blending_lines(native):
    rng = np.random.default_rng(0)
    for given, wanted, line_bytes, count in rng.integers(1, [20, 20, 700, 6], (50, 4)).tolist():
        frame = rng.choice([0, 1, 128, 255], (given, line_bytes)).astype(np.uint8)
        weights = rng.dirichlet(np.ones(count), wanted) * reference.FULL_WEIGHT
        taps = np.stack([rng.integers(given, size=weights.shape), weights], axis=2).astype(np.uint32)
        found, expected = np.empty((2, wanted, line_bytes), np.uint8)
        native.blend(taps, line_bytes, frame, found)
        reference.blend(taps, line_bytes, frame, expected)
        assert_same(found, expected)


@pytest.mark.parametrize("count", [0, 1, 255, 256, 257, 100_003])
def test_means_and_scaling(native, count):
    white, pixels = np.full(count, 255, np.uint8), np.random.default_rng(0).integers(0, 256, (count, 3), np.uint8)
    for real in (white, pixels):
        level = np.zeros(1, np.uint8)
        native.recolour((-1, 0, SAME_SATURATION, 0), real, level.copy(), level)  # without contrast, all is the mean
        assert level[0] == (np.rint(real.mean()) if count else 0)
    normalize, out = Normalize("x", mean=[0.5, 0.4, 0.3], std=0.2), np.empty(3 * count + 1, np.float32)[1:]
    native.scale(normalize.as_scaling_table("x", ValueType(pixels.dtype, (3,))), pixels, out)
    assert_same(out, normalize(pixels).ravel())


def test_arrays_that_do_not_fit_are_refused(native):
    frames, table = np.zeros((1, 2, 2, 3), np.uint8), np.zeros((6, 32), np.float32)
    for call in (
        lambda: native.copy(frames, frames[:, :1].copy()),
        lambda: native.copy(frames, frames.astype(np.int16)),
        lambda: native.copy(frames[0], frames[0].copy()),
        lambda: native.recolour((0, 0, SAME_SATURATION, 0), frames, frames, frames[:, :1].copy()),
        lambda: native.recolour((0, 0, SAME_SATURATION, 1), frames, frames[..., :1].copy(), frames[..., :1].copy()),
        lambda: native.blend(np.full((2, 1, 2), 2, np.uint32), 6, frames, frames.copy()),
        lambda: native.scale(table, frames, frames.copy()),
        lambda: native.scale(table[1:], frames, frames.astype(np.float32)),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            call()
