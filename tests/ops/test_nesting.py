import jax
import numpy as np
import pytest

import pipeline
from pipeline import Loader, Mixture, UsageError, Window, nest
from tests.helpers import assert_same, take, write_coded


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_coded(tmp_path_factory.mktemp("nesting") / "data", [5, 9, 4])


def test_keys_are_split_at_slashes_and_nothing_is_copied():
    batch = {key: np.zeros(2) for key in ("image/left/rgb", "image/top", "a.b", "_mask/image/top", "_mask")}
    nested = nest(batch)
    expected = {"image": {"left": {"rgb": 0}, "top": 0}, "a.b": 0, "_mask": {"*": 0, "image": {"top": 0}}}
    assert jax.tree.structure(nested) == jax.tree.structure(expected) == jax.tree.structure(jax.jit(nest)(batch))
    assert nested["_mask"]["*"] is batch["_mask"] and nested["image"]["top"] is batch["image/top"]
    assert_same(nest(nested), nested)
    assert nest({"_mask": 1}) == {"_mask": {"*": 1}}


def test_nested_dicts_are_merged_and_left_unchanged():
    batch = {"image": {"top": 1}, "image/left": 2}
    assert nest(batch) == {"image": {"top": 1, "left": 2}} and batch["image"] == {"top": 1}


@pytest.mark.parametrize("batch", [{"a": 1, "a/b": 2}, {"a/b": 2, "a": 1}, {"a": {"b": 1}, "a/b": 2}])
def test_no_value_is_lost_to_another(batch):
    with pytest.raises(UsageError, match=r"'a(/b)?' .*Rename"):
        nest(batch)


def test_a_loader_is_nested_after_its_transforms(source):
    window = Window(2, offsets={"action": [0, 1, 2]}, pad="edge")
    loader = Loader(source, window, 4)
    assert_same(take(loader.map(nest), 1)[0], nest(loader.batch_at(0)))
    with pytest.raises(UsageError, match=r"loader.map\(pipeline.nest\)"):
        Loader(source, window, 4, transforms=[nest])


def standardize(sample):
    return {"observation": {"image": sample["video"], "arm": {"q/pos": sample["code"] * 2}}, "action": sample["action"]}


def test_a_mixtures_own_functions_may_nest_as_the_loaders_may(source):
    def later(sample):
        return {**sample, "first": sample["observation"]["arm"]["q/pos"][0]}

    sources, window = {"a": source, "b": source}, Window(3, pad="zero", starts="all")
    mixture = Mixture(sources, transforms={name: [standardize] for name in sources})
    ours, theirs = (
        Loader(mixture, window, 8, transforms=[later]),
        Loader(Mixture(sources), window, 8, transforms=[standardize, later]),
    )
    assert_same(take(ours, 3), take(theirs, 3))
    key = "observation/arm/q/pos"
    assert ours.stats(key, samples=50) == theirs.stats(key, samples=50)
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    placed = Loader(mixture, window, 8, sharding=sharding).batch_at(0)
    assert_same(placed["observation"]["image"], ours.batch_at(0)["observation"]["image"])


def test_nested_keys_go_by_their_paths_between_sources(source):
    def mixture(**settings):
        return Mixture(
            {"a": source, "b": source},
            rename={"b": {"video": "observation/image"}},
            fields={"b": ["observation/image", "action"]},
            transforms={"a": [standardize]},
            **settings,
        )

    with pytest.raises(UsageError, match="'b' lacks 'observation/arm/q/pos'"):
        Loader(mixture(), 2, 8)
    batch = Loader(mixture(absent={"b": ["observation/arm/q/pos"]}), 2, 8).batch_at(0)
    is_a = batch["_source"] == 0
    assert_same(batch["observation"]["image"], Loader(Mixture({"a": source, "b": source}), 2, 8).batch_at(0)["video"])
    assert_same(batch["observation"]["arm"]["q/pos"], (batch["action"][..., 0] * 2 * is_a[:, None]).astype(np.int64))
    assert_same(batch["_mask/observation/arm/q/pos"], is_a)


def test_sources_that_disagree_on_a_nested_value_are_refused(source):
    def shorter(sample):
        return standardize({**sample, "video": sample["video"][:, :4]})

    with pytest.raises(UsageError, match="disagree on 'observation/image'"):
        Loader(pipeline.Mixture({"a": source, "b": source}, transforms={"a": [standardize], "b": [shorter]}), 2, 8)
