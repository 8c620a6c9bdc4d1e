"""`explain`, and the episodes that errors and warnings name."""

import pickle
import re
import traceback
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

import converters
import pipeline
from converters.inspection import drawing
from pipeline import Goal, Loader, Mixture, UsageError, Window
from pipeline.store.read.read import Read
from tests.helpers import coded, take

LENGTHS = [6, 9, 12, 7, 20, 15, 8, 10]


def converted(folder, first=0):
    """Episode `n` has the codes of `first + n`, comes from the file of that name, and is bad if that is 5."""
    (inputs := folder.with_name(f"{folder.name}-inputs")).mkdir()
    for number, length in enumerate(LENGTHS, first):
        steps = coded(number, length)
        steps["action"] *= np.nan if number == 5 else 1
        np.savez(inputs / f"take{number:02}.npz", **steps)
    converters.convert(inputs, folder, workers=1)
    return pipeline.EpisodeSource(folder)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("explain") / "one")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("explain") / "two", first=10)


@pytest.fixture
def view(source):
    return source.select([7, 5, 3, 1, 6, 2])


def code_of(record):
    """The code of its first step, from the stored dataset, having checked that its id and origin agree."""
    stored = pipeline.EpisodeSource(record.dataset)
    code = stored.read(record.episode, record.start, record.start + 1)["code"][0]
    assert record.id == stored.ids[record.episode]
    assert f"take{code // 1000 - 1:02}.npz" in record.origin
    return code


def test_the_records_are_the_batchs_rows_behind_any_view(view, other):
    mixture = Mixture({"both": pipeline.concat([other.select([4, 0]), view]), "alone": other})
    settings = {"goals": {"goal": Goal("code", future=1, anywhere=1)}, "start_sample": 5}
    window = Window(2, stride=[1, 2])
    batch = Loader(mixture, window, 24, **settings).batch_at(3)
    host = Loader(mixture, window, 24, shard_index=1, shard_count=2, **settings)
    with mock.patch.object(Read, "of", side_effect=AssertionError):
        rows = host.explain(3)
    assert [(row.row, row.sample) for row in rows] == list(enumerate(range(77, 101)))
    assert [row.source for row in rows] == [mixture.names[number] for number in batch["_source"]]
    assert [[code_of(row), code_of(row) + row.stride] for row in rows] == batch["code"].tolist()
    assert [code_of(row.goals["goal"]) for row in rows] == batch["goal/code"].tolist()
    assert rows == host.explain(samples=range(77, 101)) == pickle.loads(pickle.dumps(rows))
    assert str(rows).splitlines()[1].split() == [
        "row",
        "sample",
        "source",
        "goal",
        "dataset",
        "episode",
        "id",
        "start",
        "stride",
        "origin",
    ]
    assert len(str(rows).splitlines()) == 2 + 2 * 24


@pytest.mark.parametrize("settings", [{}, {"num_epochs": 1}])
def test_a_streams_row_has_all_its_pieces(source, view, settings):
    loader = Loader(view, 10, 3, sampling="stream", exclude=source.ids[3], **settings)
    for step in range(3):
        batch = loader.batch_at(step)
        real = batch.get("_mask", np.ones((3, 10), bool))
        for row in loader.explain(step):
            codes = [code_of(piece) + n for piece in row.pieces for n in range(piece.stop - piece.start)]
            assert codes == batch["code"][row.row][real[row.row]].tolist()
            assert code_of(row) == codes[0] if codes else row.id is None
    assert max(len(row.pieces) for row in loader.explain(0)) > 1
    assert [row.pieces for row in loader.explain(samples=[4, 0])] == [
        loader.explain(1)[1].pieces,
        loader.explain(0)[0].pieces,
    ]


def test_the_table_has_a_line_for_each_row_and_filler(source, view):
    rows = Loader(view, 6, 4, shuffle=False, num_epochs=1, sampling="episode").explain(1)
    assert [line.split() for line in str(rows).splitlines()] == [
        ["Training", "step", "1:", "samples", "4", "to", "7"],
        ["row", "sample", "episode", "id", "start", "origin"],
        f"0 4 6 {source.ids[6]} {rows[0].start} {source.origins[6]}".split(),
        f"1 5 2 {source.ids[2]} {rows[1].start} {source.origins[2]}".split(),
        ["2", "6", "filler"],
        ["3", "7", "filler"],
    ]
    assert (rows[3].episode, rows[3].id, rows[3].origin) == (-1, None, "")


@pytest.mark.parametrize("size", [2, 7, 10])
def test_it_is_right_after_a_resume_with_another_batch_size(view, size):
    state, loader = Loader(view, 4, 4).iter_from(25).get_state(), Loader(view, 4, size)
    with iter(loader) as batches:
        batches.set_state(state)
        with pytest.raises(UsageError, match="since it was made or restored"):
            batches.explain()
        *_, before, last = take(batches, 3)
        assert [code_of(row) for row in batches.explain()] == last["code"][:, 0].tolist()
        assert [code_of(row) for row in batches.explain(-2)] == before["code"][:, 0].tolist()
        assert Loader(view, 4, size).explain(27, resumed=(25, state)) == batches.explain()
        assert Loader(view, 4, size, start_sample=100).explain(27, resumed=(25, 100)) == batches.explain()
        assert [code_of(row) for row in batches.explain(0)] == next(batches)["code"][:, 0].tolist()
    if size == 7:
        with pytest.raises(UsageError, match=r"another batch size.*resumed="):
            loader.explain(27)
    else:
        assert f"state to be of training step {100 // size}." in str(loader.explain(27))


def test_the_iterator_explains_a_finite_loaders_last_batch(view):
    batches = iter(Loader(view, 4, 3, num_epochs=2, start_sample=1))
    *_, last = batches
    assert [row.id is not None for row in batches.explain()] == last["_valid"].tolist() == [True, True, False]


def test_what_names_no_batch_is_refused(view):
    loader, state = Loader(view, 4, 4, num_epochs=2), Loader(view, 4, 4).iter_from(2).get_state()
    for arguments, message in [
        ({}, "takes a training step"),
        ({"step": 1, "samples": [1]}, "takes a training step"),
        ({"step": -1}, "at least 0"),
        ({"step": 3}, "past the loader's end"),
        ({"samples": 5}, "samples=range"),
        ({"samples": [99]}, "no sample 99"),
        ({"samples": range(10**12)}, "limit"),
        ({"step": 2, "resumed": state}, r"resumed=\(5000, state\)"),
        ({"step": 1, "resumed": (2, state)}, "came before the run was resumed"),
        ({"step": 2, "resumed": (2, {**state, "seed": 1})}, "differs in seed"),
    ]:
        with pytest.raises(UsageError, match=message):
            loader.explain(**arguments)


class BadActionError(Exception):
    def __init__(self, *, count):
        super().__init__(f"{count} bad values")


def check(sample):
    if np.isnan(sample["action"]).any():
        raise BadActionError(count=np.isnan(sample["action"]).sum())
    return sample


class Check(pipeline.BatchTransform):
    def apply(self, batch):
        check(batch)


def assert_names_the_bad_episode(text, source):
    assert f"{source.path}, episode 5 (from {source.origins[5]}), id {source.ids[5]}" in text
    assert re.findall(r"episode (\d+)", text) == ["5"]


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("place", ["loader", "mixture", "dataset"])
@pytest.mark.parametrize("transform", [check, Check("action")], ids=["sample", "batch"])
def test_a_transforms_error_names_the_episode_and_stays_itself(source, other, transform, place, threads):
    view = source.select([4, 3, 7, 5, 1])
    if place == "mixture":
        batches = Loader(Mixture({"a": other, "b": view}, transforms={"b": [transform]}), 4, 10, num_threads=threads)
    elif place == "loader":
        batches = Loader(view, 4, 5, transforms=[transform], num_threads=threads, shuffle=False)
    else:
        dataset = Loader(view, 4, 5).dataset.map(transform)
        batches = map(dataset.__getitem__, range(3))
    with pytest.raises(BadActionError, match=r"^\d+ bad values") as raised:
        take(batches, 3)
    (note,) = raised.value.__notes__
    assert_names_the_bad_episode(note, source)
    assert "(sample " in note
    assert "later rows" not in note
    assert traceback.extract_tb(raised.tb)[-1].name == "check"


def test_an_error_in_a_trial_names_no_sample(source, view):
    with pytest.raises(BadActionError, match="a trial, when the loader was built") as raised:
        Loader(Mixture({"a": view}, transforms={"a": [check]}), 4, 4)
    assert_names_the_bad_episode(raised.value.__notes__[0], source)


def test_the_note_has_a_streams_pieces_and_a_goals_episode(source):
    with pytest.raises(
        BadActionError, match=r"episode 4 .*, steps 14 to 19 and .*episode 5 .*, steps 0 to 1 \(sample 6"
    ):
        take(Loader(source, 8, 1, sampling="stream", shuffle=False, transforms=[check]), 9)
    goals, transforms = {"g": Goal("action", anywhere=1)}, [lambda sample: check({"action": sample["g/action"]})]
    with pytest.raises(BadActionError, match=r"episode 0 .*with 'g' from .*episode 5 "):
        take(Loader(source.select_starts([[(0, 1)]] + [[]] * 7), 4, 8, goals=goals, transforms=transforms), 9)


def test_errors_of_built_in_transforms_and_of_devices_name_the_episode(tmp_path):
    with pipeline.EpisodeWriter(tmp_path / "data") as writer:
        for episode in range(6):
            image = np.full((2 + (not episode), 8, 8, 3), 9.0 if episode == 4 else 0.5, np.float32)
            writer.write({"image": image, "count": np.full(len(image), 2**40 * (episode == 4))})
    view = pipeline.EpisodeSource(tmp_path / "data").select([0, 5, 4, 1])
    for settings in (
        {"transforms": [pipeline.Cast("count", "int16")]},
        {"transforms": [pipeline.ColorJitter("image", 0.2)]},
        {"sharding": jax.sharding.SingleDeviceSharding(jax.devices()[0])},
    ):
        with pytest.raises(
            ValueError, match=rf"raised on \S+, episode 4, id {view.ids[2]}, from step 0 \(sample \d\)\.$"
        ):
            next(iter(Loader(view, 2, 4, **settings)))


def test_an_error_that_no_one_row_causes_blames_none(source):
    class NoTwoAlike(pipeline.BatchTransform):
        def apply(self, batch):
            assert len(set(batch["code"][:, 0].tolist())) < 2

    class Always(pipeline.BatchTransform):
        def apply(self, batch):
            assert not len(batch["code"])

    with pytest.raises(AssertionError, match=r"a batch of 8 rows: .*explain\(samples=range\(16, 24\)\)"):
        Loader(source, 4, 8, transforms=[NoTwoAlike("code")]).batch_at(2)
    with pytest.raises(AssertionError, match=r"\(sample 16\), and on later rows"):
        Loader(source, 4, 8, transforms=[Always("code")]).batch_at(2)


@pytest.mark.parametrize("threads", [0, 2])
def test_a_transforms_warning_names_the_episode(source, view, threads):
    def to_integers(sample):
        return {"action": sample["action"].astype(np.int32)}

    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        list(Loader(view.select([5, 1, 0]), 4, 3, transforms=[to_integers], num_threads=threads, num_epochs=1))
        warnings.warn("of something else", stacklevel=1)
    *_, own, unrelated = given
    assert isinstance(own.message, RuntimeWarning)
    assert own.filename == __file__
    assert str(own.message).startswith("invalid value encountered in cast. It was given on ")
    assert_names_the_bad_episode(str(own.message), source)
    assert str(unrelated.message) == "of something else"


def test_a_batch_is_pickled_without_its_source(source):
    batch = Loader(source, 4, 2).chain.batch_at(0)
    assert source.path.encode() not in pickle.dumps(batch)


@pytest.mark.parametrize(
    ("key", "settings"),
    [("action", {}), ("action", {"sampling": "stream"}), ("g/action", {"goals": {"g": Goal("action", anywhere=1)}})],
)
def test_the_warning_of_statistics_names_the_episode(source, view, key, settings):
    with pytest.warns(pipeline.DataWarning, match="NaN") as given:
        Loader(view, 4, 3, **settings).stats(key, samples=100)
    assert_names_the_bad_episode(str(given[0].message), source)


def test_other_messages_have_the_stored_number(source, view):
    with pytest.warns(pipeline.DataWarning, match=r"The first is .*episode 3 \(from .*take03"):
        Loader(view, 8, 2)
    with pytest.raises(UsageError, match=r"steps 0 to 99 of .*episode 7 \(from .*take07"):
        view.read(0, 0, 99)
    with pytest.raises(UsageError, match=r"lacks the id of .*episode 7 \(from .*take07"):
        view.join(source.select(range(7)))


def test_previews_have_the_stored_number(view, tmp_path):
    def labels(shown):
        with mock.patch.object(drawing, "tile", wraps=drawing.tile) as tile:
            converters.preview(shown, tmp_path / "a.png", rows=2, fields="video")
        return [call.args[1] for call in tile.call_args_list]

    loader = Loader(view, 1, 4, shuffle=False, provenance=True, shard_index=1, shard_count=2)
    assert labels(loader) == ["row 2 (episode 3), frame 0", "row 3 (episode 1), frame 0"]
    assert labels(loader.batch_at(0)) == ["row 0 (source[2]), frame 0", "row 1 (source[3]), frame 0"]
    assert labels(view)[7:9] == ["episode 7, step 9", "episode 5, step 0"]
    with pytest.raises(UsageError, match="takes a Loader"):
        labels(view.path)
