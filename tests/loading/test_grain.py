"""A loader is a Grain dataset: Grain's wrappers take it, and resume through it."""

import json
import pickle

import grain
import jax
import numpy as np
import pytest

import pipeline
from pipeline import Loader, Normalize, RandomCrop
from tests.helpers import assert_same, take

WRAPPERS = {
    "map": lambda loader: loader.map(lambda batch: {**batch}),
    "ThreadPrefetchIterDataset": lambda loader: grain.experimental.ThreadPrefetchIterDataset(
        loader, prefetch_buffer_size=3
    ),
    "device_put": lambda loader: grain.experimental.device_put(loader, jax.devices()[0]),
    "mix": lambda loader: grain.IterDataset.mix([loader]),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_give_the_same_batches_and_resume(long_enough, wrap):
    loader = Loader(long_enough, 4, 3, fields=["video", "action"])
    first, second = iter(wrap(loader)), iter(wrap(loader))
    found = take(first, 4)
    second.set_state(json.loads(json.dumps(first.get_state())))
    assert_same(jax.device_get(found + take(second, 3)), take(loader, 7))
    first.close()
    second.close()


def test_a_mix_of_loaders_takes_turns_and_resumes(long_enough):
    loaders = [Loader(long_enough, 4, 3, seed=seed) for seed in (0, 1)]
    first, second = (iter(grain.IterDataset.mix(loaders)) for _ in range(2))
    found = take(first, 3)
    second.set_state(first.get_state())
    assert_same(found + take(second, 3), [loaders[step % 2].batch_at(step // 2) for step in range(6)])


def test_the_iterator_is_ours_and_a_finite_loader_ends_inside_a_wrapper(long_enough):
    loader = Loader(long_enough, 4, 4, num_epochs=1)
    assert type(iter(loader)) is pipeline.LoaderIterator
    assert [int(count) for count in loader.map(lambda batch: batch["_valid"].sum())] == [4, 4, 2]


def test_workers_that_would_each_give_every_batch_are_refused(long_enough):
    with pytest.raises(pipeline.UsageError, match="num_threads.*loader.dataset"):
        Loader(long_enough, 4, 3).mp_prefetch(grain.MultiprocessingOptions(2))


def test_the_element_spec_is_that_of_the_batches(long_enough):
    transforms = [RandomCrop("video", 4), lambda sample: {"x": {"video": sample["video"][::2]}, "t": sample["title"]}]
    loader = Loader(long_enough, 4, 6, fields=["video", "title"], transforms=transforms, shard_index=0, shard_count=2)
    for dataset in (loader, loader.dataset, WRAPPERS["ThreadPrefetchIterDataset"](loader)):
        spec = grain.experimental.get_element_spec(dataset)
        assert jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), spec) == {
            "x": {"video": ((3, 2, 4, 4, 3), np.uint8)},
            "t": ((3,), object),
        }


def test_built_in_transforms_work_after_map(long_enough):
    plain, crop, scale = Loader(long_enough, 4, 3), RandomCrop("video", 4), Normalize("video")
    expected = take(Loader(long_enough, 4, 3, transforms=[crop, scale]), 3)
    copied = plain.dataset.map(lambda batch: {**batch})
    for dataset in (
        plain.dataset.map(crop).map(scale),
        copied.map(crop).map(scale),
        plain.dataset[:9].map(crop).map(scale),
    ):
        assert_same([dataset[step] for step in range(3)], expected)
        assert type(dataset[0]) is dict
    assert_same(pickle.loads(pickle.dumps(plain.dataset.map(crop).map(scale)))[2], expected[2])
    assert_same(take(plain.map(crop).map(scale), 3), expected)
    assert plain.batch_at(0)["video"].shape == (3, 4, 8, 6, 3)
    with pytest.raises(pipeline.UsageError, match="sample numbers.*`transforms`"):
        next(iter(plain.map(dict).map(crop)))
