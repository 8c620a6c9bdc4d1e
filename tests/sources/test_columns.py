import pickle

import numpy as np
import pytest

import converters
import pipeline
from tests.helpers import LENGTHS, assert_same, join, take, write, write_coded
from tests.videos import write_cameras

COUNT = len(LENGTHS)
COLUMNS = {
    "caption": [f"clip {n} é\0" for n in range(COUNT)],
    "score": np.arange(COUNT) / 2,
    "embedding": np.arange(COUNT * 6, dtype=np.float16).reshape(COUNT, 2, 3),
    "tokens": [np.arange(n, dtype=np.int32) for n in range(COUNT)],
    "poster": np.arange(COUNT * 48, dtype=np.int64).reshape(COUNT, 4, 4, 3).astype(np.uint8),
    "level": [n + 100 for n in range(COUNT)],
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_coded(tmp_path_factory.mktemp("plain"), LENGTHS)


@pytest.fixture(scope="module")
def stored(plain, tmp_path_factory):
    """The same columns, written by the writer."""
    path = tmp_path_factory.mktemp("stored")
    with pipeline.EpisodeWriter(path, fields={"tokens": pipeline.Field("int32", (None,), per_step=False)}) as writer:
        for n, id in enumerate(plain.ids):
            metadata = {"title": plain[n]["title"]} | {name: column[n] for name, column in COLUMNS.items()}
            writer.write(plain.read(n, fields=["video", "code", "action"]), metadata, id=id)
    return pipeline.EpisodeSource(path)


VIEWS = {
    "itself": lambda source, stored: source,
    "select": lambda source, stored: source.select([7, 2, 2, 12, 5]),
    "split": lambda source, stored: source.split({"a": 0.5, "b": 0.5}, by="caption")["a"],
    "concat": lambda source, stored: pipeline.concat([source.select([5, 6]), stored.select([3, 4]), source]),
    "join": lambda source, stored: stored.select([6, 5, 4]).join(source),
    "pickle": lambda source, stored: pickle.loads(pickle.dumps(source.select([5, 6]))),
}
SETTINGS = {
    "windows": {"transforms": [pipeline.Normalize("poster"), pipeline.RandomFlip("poster")]},
    "finite": {"num_epochs": 1, "transforms": [pipeline.Resize("poster", 2)]},
    "goals": {"goals": {"goal": pipeline.Goal(["score", "caption"], anywhere=1)}},
    "stream": {"sampling": "stream"},
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_added_columns_are_read_as_stored_ones_are(plain, stored, view):
    added, expected = view(plain.with_columns(COLUMNS), stored), view(stored, stored)
    assert added.fields == expected.fields and added.fingerprint == expected.fingerprint
    for name in COLUMNS:
        assert_same({name: added.column(name)}, {name: expected.column(name)})
    assert_same(dict(sorted(added[1].items())), dict(sorted(expected[1].items())))
    for settings in SETTINGS.values():
        loaders = [
            pipeline.Loader(
                own,
                pipeline.Window(2, pad="zero" if "sampling" not in settings else None),
                4,
                fields=["code", *COLUMNS],
                **settings,
            )
            for own in (added, expected)
        ]
        assert_same(*(join(take(loader, 3)) for loader in loaders))


def test_a_mixture_takes_them_and_a_state_goes_on(plain):
    added = plain.with_columns({"score": COLUMNS["score"]})
    mixture = pipeline.Mixture({"a": added, "b": plain.with_columns({"score": -COLUMNS["score"]})})
    batch = pipeline.Loader(mixture, 1, 32, fields=["score", "level"]).batch_at(0)
    assert batch["score"].tolist() == (batch["level"] / 2 * (1 - 2 * batch["_source"])).tolist()
    batches = iter(pipeline.Loader(added, 1, 4, num_threads=0))
    batches.set_state(pipeline.Loader(plain, 1, 4).iter_from(9).get_state())
    assert_same(next(batches)["code"], pipeline.Loader(plain, 1, 4).batch_at(9)["code"])


def test_later_edits_change_nothing_and_a_mapped_file_is_not_copied(plain, tmp_path):
    np.save(tmp_path / "large.npy", COLUMNS["embedding"])
    scores, mapped, tokens = np.zeros(COUNT), np.load(tmp_path / "large.npy", mmap_mode="r"), [[1], [1, 2]] * 7
    source = plain.with_columns({"score": scores, "embedding": mapped, "tokens": tokens[:COUNT]})
    scores[:] = source[0]["tokens"][:] = source.column("score")[:] = 5
    assert not source.column("score").any() and source[0]["tokens"].tolist() == [1]
    assert np.shares_memory(source.table.added[0].columns["embedding"], mapped)
    assert "score" not in plain.fields


def test_converting_the_view_stores_them_and_keeps_the_packets(tmp_path):
    source = write_cameras(tmp_path / "in", "h264")
    view = source.with_columns({"caption": list("abcde"), "score": np.arange(5.0)}).select([4, 1])
    converters.convert(view, tmp_path / "out", workers=1)
    copy = pipeline.EpisodeSource(tmp_path / "out")
    for episode in range(2):
        assert_same(dict(sorted(copy[episode].items())), dict(sorted(view[episode].items())))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"score": [1, 2]}, "each of the source's 13 episodes, but has 2"),
        ({"score": {1: 2}}, "is a dict"),
        ({"caption": "a" * COUNT}, "is a str"),
        ({"score": np.float32(1)}, "each of the source's"),
        ({"caption": ["a"] * (COUNT - 1) + [None]}, "'caption' holds NoneType"),
        ({"_score": range(COUNT)}, "cannot name a field"),
    ],
)
def test_bad_columns_are_refused(plain, columns, message):
    with pytest.raises(ValueError, match=message):
        plain.with_columns(columns)


def test_a_view_without_episodes_takes_columns(tmp_path):
    source = write(tmp_path, [{"x": [1]}]).select([]).with_columns({"caption": [], "score": np.zeros(0)})
    assert source.column("caption").shape == source.column("score").shape == (0,)
