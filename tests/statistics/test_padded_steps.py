"""Steps that nobody recorded count in no statistics, and are false in their field's mask."""

import json
import pickle
import shutil

import numpy as np
import pytest

import pipeline
from pipeline import EpisodeSource, EpisodeWriter, Loader, Mixture, Window
from tests.helpers import write, write_manifest

LENGTHS, PADDED = [5, 1, 5, 8], [1, 1, 0, 2]
RECORDED = [100 * episode + 1 + np.arange(LENGTHS[episode] - PADDED[episode]) for episode in range(4)]
ALL = np.concatenate(RECORDED)


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    with EpisodeWriter(path := tmp_path_factory.mktemp("padded")) as writer:
        for values, count in zip(RECORDED, PADDED, strict=True):
            action = np.pad(values, (0, count)).astype(np.float32)
            image = np.tile(np.where(action, 9, 0).astype(np.uint8)[:, None, None, None], (1, 8, 8, 3))
            steps = {"action": action, "state": np.ones(len(action)), "image": image}
            writer.write(steps, padded={"action": count, "image": count})
    return EpisodeSource(path)


def assert_describes(stats, values):
    assert stats.count == len(values)
    found = stats.mean, stats.std, stats.min, stats.p01
    np.testing.assert_allclose(found, [values.mean(), values.std(), values.min(), np.percentile(values, 1)])


def test_a_source_leaves_them_out_through_any_view(padded):
    for view in (padded, pipeline.concat([padded.select([3, 0]), padded.select([1, 2])]), padded.join(padded)):
        stats = view.stats(["action", "state", "image"])
        assert_describes(stats["action"], ALL)
        assert stats["state"].count == sum(LENGTHS)
        assert stats["image"].min.tolist() == [9, 9, 9]


def test_a_source_leaves_out_episodes_of_weight_zero(padded):
    assert_describes(padded.weighted([3, 1, 0, 0.5]).stats("action")["action"], np.append(RECORDED[0], RECORDED[3]))


@pytest.mark.parametrize(
    ("window", "sampling"),
    [(1, "window"), (Window(3, pad="edge"), "tile"), (Window(1, offsets={"action": [0]}), "window"), (3, "stream")],
)
@pytest.mark.parametrize("transforms", [[], [lambda sample: {**sample, "action": sample["action"] * 1}]])
def test_a_loader_leaves_them_out(padded, window, sampling, transforms):
    loader = Loader(padded, window, 2, sampling=sampling, num_epochs=1, transforms=transforms)
    stats = loader.stats(["action", "state", "image"])
    assert_describes(stats["action"], ALL)
    assert stats["state"].count == sum(LENGTHS)
    assert stats["image"].min.tolist() == [9, 9, 9]


def test_a_loader_leaves_them_out_of_goals_and_mixtures(padded, tmp_path):
    whole = write(tmp_path, [{"action": np.full(3, 7, np.float32)}])
    sources = {"a": whole, "b": padded, "c": padded.select([3]), "d": padded}
    mixture = Mixture(sources, transforms={"d": [pipeline.Cast("action", "float32")]})
    loader = Loader(mixture, 1, 400, fields="action", goals={"goal": pipeline.Goal("action", last=1, anywhere=1)})
    batch, stats = loader.batch_at(0), loader.stats(["action", "goal/action"], samples=400)
    assert set(batch) == {"action", "goal/action", "_distance/goal", "_source", "_mask/action", "_mask/goal/action"}
    for key in stats:
        np.testing.assert_array_equal(batch[f"_mask/{key}"], batch[key] != 0)
        assert_describes(stats[key], batch[key][batch[key] != 0].astype(np.float64))
        assert stats[key].count < 400


@pytest.mark.parametrize(
    "window", [Window(3, pad="zero", starts="all"), Window(1, offsets={"action": [-1, 0, 1]}, pad="zero", starts="all")]
)
def test_a_fields_mask_is_true_exactly_where_it_was_recorded(padded, tmp_path, window):
    whole = write(tmp_path, [{"action": np.full(3, 7, np.float32), "state": np.ones(3)}])
    for source in (padded, padded.select([2]), Mixture({"a": padded, "b": whole, "c": padded.select([3])})):
        batch = Loader(source, window, 60, sampling="window", fields=["action", "state"]).batch_at(0)
        np.testing.assert_array_equal(batch["_mask/action"], batch["action"] != 0)
        np.testing.assert_array_equal(batch["_mask"], batch["state"] != 0)


@pytest.mark.parametrize("sampling", ["episode", "window", "tile", "stream"])
def test_they_are_marked_in_a_window_without_pad_too(padded, sampling):
    batch = Loader(padded.select([0, 2, 3]), 5, 6, sampling=sampling, fields=["action", "state"]).batch_at(0)
    assert not batch["_mask/action"].all()
    np.testing.assert_array_equal(batch["_mask/action"], batch["action"] != 0)
    assert "_mask/state" not in batch


@pytest.mark.parametrize(
    "window", [5, Window(1, offsets={"action": [-2, 0, 3], "image": [-2, 0, 3]}, pad="edge", starts="all")]
)
@pytest.mark.parametrize("before", [[], [lambda sample: sample]])
def test_normalize_leaves_their_zeros_at_zero(padded, window, before):
    source, names = padded.select([0, 2, 3]), ["action", "image"]
    scale = pipeline.Normalize(names, {"mean": 1000, "std": 2})
    for own in (source, Mixture({"a": source, "b": source})):
        raw, batch = (
            Loader(
                own, window, 18, sampling="window", goals={"goal": pipeline.Goal(names, last=1)}, transforms=steps
            ).batch_at(0)
            for steps in ([], [*before, scale])
        )
        for key in (*names, "goal/action", "goal/image"):
            assert not raw[key].all()
            np.testing.assert_array_equal(batch[key], np.where(raw[key], (raw[key] - 1000.0) / 2, 0))


def of_format_2(path, names, **conversion):
    write(
        path,
        [dict.fromkeys(names, np.ones(length)) | {"ids": np.zeros((length, 4, 4), np.uint8)} for length in (3, 0, 2)],
    )
    document = json.loads((path / "manifest.json").read_text())
    shutil.move(path / document["index"].pop("name"), path / "index.bin")
    del document["generation"], document["parent"]
    write_manifest(path, document | {"version": 2, "conversion": conversion})
    return EpisodeSource(path)


MINARI = ["action", "rewards", "terminations", "truncations", "is_last", "observations"]
OPTIONS = {"rename": {"actions": "action", "objects": "ids"}, "labels": ["obj*", "rewards"]}


def test_what_an_earlier_conversion_recorded_is_known_and_outlasts_an_append(tmp_path):
    source = of_format_2(tmp_path, MINARI, options=OPTIONS, transform=False)
    pickled = pickle.dumps(source)
    write(tmp_path, [source[0]], append=True)
    for view, appended in ((source, 0), (pickle.loads(pickled), 0), (EpisodeSource(tmp_path), 3)):
        counts = {name: int(stats.count) - appended for name, stats in view.stats(MINARI).items()}
        assert counts == dict.fromkeys(MINARI[:4], 3) | dict.fromkeys(MINARI[4:], 5)
        assert {name: field.kind for name, field in view.fields.items() if field.kind} == {"ids": "labels"}


@pytest.mark.parametrize(
    ("names", "conversion"),
    [
        (MINARI, {"options": OPTIONS, "transform": True}),
        ([*MINARI, "is_first"], {"options": OPTIONS, "transform": False}),
        (MINARI[:4], {"options": OPTIONS, "transform": False}),
        ([*MINARI, "actions"], {}),
    ],
)
def test_no_other_earlier_dataset_is_taken_for_minari(tmp_path, names, conversion):
    assert of_format_2(tmp_path, names, **conversion).stats("action")["action"].count == 5
