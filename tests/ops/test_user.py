"""What a loader promises of its batches also holds after transforms that users have written."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grain
import numpy as np
import pytest

import pipeline
from pipeline import Loader, Mixture, Window
from tests.helpers import assert_same, join, take, write

CHUNKS = Window(4, offsets={"action": range(8)}, pad="zero", starts="all")


def batch_of(source, *transforms, window=CHUNKS):
    view = source.select([1, 2, 3])  # of 3, 4 and 5 steps
    return Loader(view, window, 12, fields=["code", "action"], sampling="window", transforms=transforms).batch_at(0)


def on_the_batch(function):
    class Own(pipeline.BatchTransform):
        def apply(self, batch):
            function(batch)

    return Own("code")


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("per_sample", [True, False])
def test_a_scratch_array_may_be_returned(long_enough, per_sample, threads):
    scratch = [np.zeros((4,) if per_sample else (5, 4), np.int64) for _ in range(2)]

    def double(values):
        scratch.reverse()
        if len(values["code"]):
            values["code"] = np.multiply(values["code"], 2, out=scratch[0])[...]
            time.sleep(0.001)  # lets another thread in
        return values

    transform = double if per_sample else on_the_batch(double)
    found = take(Loader(long_enough, 4, 5, fields="code", transforms=[transform], num_threads=threads), 8)
    assert_same(found, [{"code": batch["code"] * 2} for batch in take(Loader(long_enough, 4, 5), 8)])


@pytest.mark.parametrize("per_sample", [True, False])
def test_a_scratch_array_that_the_first_calls_do_not_use(long_enough, per_sample):
    scratch, calls = np.zeros((4,) if per_sample else (5, 4), np.int64), itertools.count()

    def double(values):
        out = scratch if next(calls) > 12 else None
        values["code"] += 1  # in place, so a second call on the same sample would show
        values["code"] = np.multiply(values["code"], 2, out=out)
        time.sleep(0.001)
        return values

    transform = double if per_sample else on_the_batch(double)
    found = take(Loader(long_enough, 4, 5, fields="code", transforms=[transform], num_threads=4), 30)
    assert_same(found, [{"code": (batch["code"] + 1) * 2} for batch in take(Loader(long_enough, 4, 5), 30)])


def test_a_transform_that_keeps_nothing_runs_in_several_threads_at_once(long_enough):
    together, calls = threading.Barrier(2, timeout=10), itertools.count()

    def double(sample):
        if next(calls):  # the first call shows what the transform keeps
            together.wait()
        return {"code": sample["code"] * 2}

    loader = Loader(long_enough, 4, 1, fields="code", transforms=[double])
    first = loader.batch_at(0)
    with ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(loader.batch_at, [0, 0])), [first, first])


SLICES = {
    "renamed": lambda x: {"new": x["action"]},
    "renamed, with the rest": lambda x: {**x, "new": x["action"]},
    "subsampled": lambda x: {**x, "action": x["action"][::2]},
    "reversed": lambda x: {**x, "action": x["action"][::-1]},
    "a column, shifted": lambda x: {"new": x["action"][1:, 0]},
    "swapped": lambda x: {**x, "action": x["code"], "code": x["action"]},
    "the window, subsampled": lambda x: {**x, "code": x["code"][1::2]},
    "the window, in two": lambda x: {"past": x["code"][:1], "future": x["code"][1:]},
}


def assert_masks_mark_the_padding(batch):
    for name in (name for name in batch if not name.startswith("_")):
        is_real = batch[name].reshape(*batch[name].shape[:2], -1).any(axis=2)
        assert_same(batch.get(f"_mask/{name}", batch["_mask"]), is_real)


@pytest.mark.parametrize("function", SLICES.values(), ids=SLICES)
def test_masks_follow_keys_that_are_renamed_or_sliced(source, function):
    assert_masks_mark_the_padding(batch_of(source, function))
    assert_masks_mark_the_padding(batch_of(source, function, lambda x: {f"x{k}": x[k] for k in x if k[0] != "_"}))


def test_masks_follow_random_slices_and_whole_batches(source):
    class Shift(grain.transforms.RandomMap):
        def random_map(self, sample, rng):
            return {**sample, "action": sample["action"][rng.integers(4) :][:4]}

    assert_masks_mark_the_padding(batch_of(source, Shift()))
    assert_masks_mark_the_padding(batch_of(source, on_the_batch(lambda b: b.update(new=b.pop("action")[:, ::3]))))
    assert_masks_mark_the_padding(batch_of(source, on_the_batch(lambda b: b.update(code=b["code"][:, 2:]))))


class Sometimes(grain.transforms.RandomMap):
    def __init__(self, function):
        self.function = function

    def random_map(self, sample, rng):
        return self.function(sample, rng.random() < 0.5)


@pytest.mark.parametrize(
    ("function", "keys"),
    [
        (lambda x, draw: {**x, "video": x["video"][:, :, ::-1] if draw else x["video"]}, []),
        (lambda x, draw: {name: value[::-1] if draw and name[0] != "_" else value for name, value in x.items()}, []),
        (lambda x, draw: {**x, "new": x["action"] if draw else x["action"] + 0}, ["new", "_mask/new"]),
    ],
    ids=["mirrored", "reversed", "renamed"],
)
def test_random_draws_change_masks_but_never_the_keys(source, function, keys):
    view, fields = source.select([1, 2, 3]), ["video", "code", "action"]
    loader = Loader(view, CHUNKS, 3, fields=fields, sampling="window", transforms=[Sometimes(function)], num_threads=0)
    for batch in take(loader, 60):
        assert set(batch) == {*fields, "_mask", "_mask/action", *keys}
        assert_masks_mark_the_padding(batch)


def test_a_mask_that_the_transform_makes_is_kept(source):
    def own(x):
        return {"action": x["action"][::2] * 2, "_mask/action": x["_mask/action"][::2], "code": x["code"]}

    assert_masks_mark_the_padding(batch_of(source, own))
    assert not batch_of(source, lambda x: {"a": x["action"], "_mask/a": np.zeros(8, bool)})["_mask/a"].any()


def reverse_in_place(x):
    x["action"][:] = x["action"][::-1].copy()
    return x


MOVES = {
    "picked": ("action", lambda x: {**x, "action": x["action"][[0, 4]]}),
    "in chunks": ("action", lambda x: {**x, "action": x["action"][np.arange(4)[:, None] + np.arange(2)]}),
    "a reversed view": ("code", lambda x: {**x, "code": x["code"][::-1]}),
    "subsampled": ("code", lambda x: {**x, "code": x["code"][::2] + 1}),
    "a reversed copy": ("action", lambda x: {**x, "action": x["action"][::-1] * 2}),
    "permuted": ("code", lambda x: {**x, "code": x["code"][[1, 0, 2, 3]]}),
    "rolled": ("action", lambda x: {**x, "action": np.roll(x["action"], 1, axis=0)}),
    "shifted": ("code", lambda x: {**x, "code": np.append(x["code"][1:], 0)}),
    "in place": ("action", reverse_in_place),
    "under a new name": ("new", lambda x: {"new": x["action"][::-1] * 2}),
    "of the batch": ("code", on_the_batch(lambda b: b.update(code=np.roll(b["code"], 1, axis=1)))),
    "sometimes": ("code", Sometimes(lambda x, draw: {**x, "code": np.roll(x["code"], int(draw))})),
}


@pytest.mark.parametrize(("name", "function"), MOVES.values(), ids=MOVES)
def test_steps_that_leave_their_mask_are_refused_when_the_loader_is_built(source, name, function):
    with pytest.raises(pipeline.UsageError, match=f"no longer fits it. Return a '_mask/{name}'"):
        Loader(source, CHUNKS, 4, transforms=[function])


def test_the_fix_that_the_refusal_names_works(source):
    def rolled(x):
        return {**x, "code": np.roll(x["code"], 1), "_mask/code": np.roll(x["_mask"], 1)}

    assert_masks_mark_the_padding(batch_of(source, rolled))


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: a - a[0],
        lambda a: a - a[-1],
        lambda a: a - a.min(),
        lambda a: np.cumsum(a[::-1], axis=0)[::-1],
        lambda a: np.diff(a, axis=0, prepend=a[:1]),
        lambda a: a + np.random.default_rng().normal(size=a.shape),
        lambda a: np.linalg.norm(a, axis=-1),
    ],
)
def test_a_value_that_is_computed_with_its_steps_in_place_keeps_its_mask(source, compute):
    batch = batch_of(source, lambda x: {**x, "action": compute(x["action"])})
    assert_same(batch["_mask/action"], batch_of(source)["_mask/action"])


def test_a_key_that_is_computed_in_place_of_another_gets_its_mask(source):
    assert_masks_mark_the_padding(batch_of(source, lambda x: {"new": x["action"] * 2}))


@pytest.mark.parametrize("size", [3, 5], ids=["as many dimensions as steps", "more"])
@pytest.mark.parametrize("keeps_names", [False, True])
def test_an_n_step_return_is_taken_as_it_is(tmp_path, size, keeps_names):
    def n_step(x):
        total = (x["reward"] * x["_mask/reward"] * 0.5 ** np.arange(3)).sum()
        return {**x, "reward": total} if keeps_names else {"obs": x["state"][0], "reward": total}

    source = write(tmp_path, [{"state": np.ones((4, size)), "reward": np.arange(1.0, 5)}])
    window = Window(1, offsets={"reward": range(3)}, pad="edge", starts="all")
    batch = Loader(source, window, 4, sampling="window", shuffle=False, transforms=[n_step]).batch_at(0)
    assert batch.keys() == {"state" if keeps_names else "obs", "reward", "_mask"}
    assert batch["reward"].tolist() == [2.75, 4.5, 5, 4]


def unit(x):
    assert x["action"].all(), "filler"
    return {**x, "action": x["action"] / np.linalg.norm(x["action"], axis=-1, keepdims=True), "sum": x["code"] + 1}


@pytest.mark.parametrize("transform", [unit, on_the_batch(lambda b: b.update(unit(b)))], ids=["sample", "batch"])
def test_filler_rows_stay_zeros_and_no_transform_meets_them(long_enough, transform):
    def last(**host):
        settings = {"fields": ["action", "code", "title"], "num_epochs": 1, "provenance": True, **host}
        return Loader(long_enough, 4, 8, transforms=[transform, pipeline.Cast("sum", "int32")], **settings).batch_at(1)

    batch = last()
    assert batch["_valid"].tolist() == [True] * 2 + [False] * 6
    np.testing.assert_allclose(batch["action"][:2], np.broadcast_to([0.5**0.5, -(0.5**0.5)], (2, 4, 2)), rtol=1e-6)
    assert not any(batch[name][2:].any() for name in ("action", "sum", "title"))
    assert (batch["_episode"][2:] == -1).all()
    assert_same(join([last(shard_index=host, shard_count=8) for host in range(8)]), batch)


def test_the_end_of_a_stream_holds_no_nan(source):
    def inverse(x):
        with np.errstate(divide="ignore", invalid="ignore"):
            return {"one": x["action"] / x["action"], "nested": {"inverse": 1 / x["action"]}}

    *_, batch = Loader(source, 8, 3, sampling="stream", num_epochs=1, transforms=[inverse])
    assert not batch["_mask"].all()
    assert_same(batch["one"][..., 0], batch["_mask"].astype(np.float32))
    assert np.isfinite(batch["nested"]["inverse"]).all()


def test_nothing_is_said_where_no_padding_can_be_mistaken(source):
    unpadded = Window(1, offsets={"action": range(2)})
    assert "new" in batch_of(source, lambda x: {"new": x["action"] * 2}, window=unpadded)
    assert batch_of(source, lambda x: {"code": x["code"].sum()})["code"].shape == (12,)


@pytest.mark.parametrize(
    "change",
    [
        lambda b: b.update(code=b["code"][:, : 1 + b.samples.sum() % 3]),
        lambda b: b.update(code=b["code"][b.samples % 2 == 0]),
        lambda b: b.update(code=b["code"].astype(float if b.samples.sum() % 2 else int)),
        lambda b: b.update({f"key{b.samples.sum()}": b["code"]}),
    ],
)
def test_a_batch_transform_cannot_vary_keys_shapes_or_dtypes(long_enough, change):
    with pytest.raises(pipeline.UsageError, match="Own.*in another batch"):
        take(Loader(long_enough, 4, 1, transforms=[on_the_batch(change)]), 4)


def test_the_transforms_of_a_mixtures_source_see_provenance(long_enough):
    def rebuilt(x):
        return {"code": x["code"][0], "end": x["_length"] - x["_start"], "episode": x["_episode"]}

    mixed = Mixture({"a": long_enough, "b": long_enough}, transforms={"a": [rebuilt], "b": [rebuilt]})
    batch = Loader(mixed, 4, 8, provenance=True).batch_at(0)
    assert_same(batch["end"], long_enough.lengths[batch["episode"]] - batch["code"] % 1000)
    assert_same(batch["episode"], batch["_episode"])


def test_asking_for_a_field_that_is_not_read_names_fields(tmp_path):
    source = write(tmp_path, [{"x": np.ones(2), "video": [np.zeros((n, 4, 3), np.uint8) for n in (4, 5)]}])
    with pytest.warns(pipeline.DataWarning, match="'video'"), pytest.raises(pipeline.UsageError, match="fields="):
        Loader(source, 2, 1, transforms=[pipeline.Resize("video", 4)])
    with pytest.raises(KeyError, match="fields="):
        Loader(source, 2, 1, fields="x", transforms=[lambda x: {"y": x["video"]}]).batch_at(0)
