"""An image's kind, a clip's parent and a field's padding are stored, and follow their episodes."""

import pickle

import numpy as np
import pytest

import pipeline
from pipeline import EpisodeSource, EpisodeWriter, Field, UsageError
from pipeline.files.paths import locate
from pipeline.store.toolkit import StoredEpisodes

STEPS = {"x": np.zeros(3), "y": np.zeros(3)}
IDS = {"ids": np.zeros((2, 8, 8, 1), np.uint8)}


def labels(**settings):
    return {"ids": Field("uint8", (8, 8, 1), **{"kind": "labels", **settings})}


def write_ids(path, **settings):
    with EpisodeWriter(path, **settings) as writer:
        writer.write(IDS)
    return EpisodeSource(path)


def test_a_kind_is_stored_and_changes_no_id(tmp_path):
    plain, marked = write_ids(tmp_path / "plain"), write_ids(tmp_path / "marked", fields=labels())
    assert (plain.fields["ids"].kind, marked.fields["ids"].kind) == (None, "labels")
    assert plain.fingerprint == marked.fingerprint
    for view in (marked.select([0]), pipeline.concat([plain, marked]), plain.join(marked)):
        assert view.fields["ids"].kind == "labels"


@pytest.mark.parametrize("declared", [{}, labels(), labels(kind=None)])
def test_an_append_keeps_the_kind(tmp_path, declared):
    write_ids(tmp_path, fields=labels())
    assert write_ids(tmp_path, fields=declared, append=True).fields == labels()


def test_an_append_may_state_a_kind_but_not_change_one(tmp_path):
    before = pickle.dumps(write_ids(tmp_path))
    assert write_ids(tmp_path, fields=labels(), append=True).fields == labels()
    assert len(pickle.loads(before)) == 1
    with pytest.raises(UsageError, match=r"\(raw, labels\), so it cannot be appended as .* \(raw, depth\)"):
        write_ids(tmp_path, fields=labels(kind="depth"), append=True)


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_labels_are_never_coded_with_loss(tmp_path, codec):
    for settings in ({"fields": labels(codec=codec)}, {"fields": labels(), "codecs": {"ids": codec}}):
        with pytest.raises(UsageError, match=f"holds labels, which {codec} would change"):
            write_ids(tmp_path, **settings)


def test_only_an_image_has_a_kind():
    with pytest.raises(UsageError, match="Only images have a kind"):
        Field("int32", (4,), kind="labels")
    with pytest.raises(UsageError, match="labels"):
        Field("int32", (4, 4), kind="label")


def test_parents_and_padding_outlast_parts_and_appends_that_state_none(tmp_path):
    stated = {2: {"parent": -1, "padded": {"x": 1}}, 5: {"parent": 7, "padded": {"x": 0, "y": 3}}}
    for parts in ([[0]], [[1, 2, 3], [4], [5]], [[6]]):
        for number, ids in enumerate(parts):
            with EpisodeWriter(tmp_path, append=True, part=(number, len(parts))) as writer:
                for id in ids:
                    writer.write(STEPS, id=id, **stated.get(id, {}))
        pipeline.join_parts(tmp_path)
    stored = StoredEpisodes(locate(tmp_path))
    assert stored.parents.tolist() == [0, 1, 2**64 - 1, 3, 4, 7, 6]
    assert {name: counts.tolist() for name, counts in stored.padded.items()} == {
        "x": [0, 0, 1, 0, 0, 0, 0],
        "y": [0, 0, 0, 0, 0, 3, 0],
    }
    source = EpisodeSource(tmp_path)
    view = pipeline.concat([source.select([5]), source.select([3, 2])])
    assert view.parents.tolist() == [7, 3, 2**64 - 1] and view.table.padded("x").tolist() == [0, 0, 1]


def test_padding_may_be_counted_while_the_pieces_are_made(tmp_path):
    padded = {}

    def pieces():
        yield STEPS
        padded["x"] = 1

    with EpisodeWriter(tmp_path) as writer:
        writer.write_pieces(pieces(), padded=padded)
    assert StoredEpisodes(locate(tmp_path)).padded["x"].tolist() == [1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parent": 2**64}, "parent must fit in 64 bits"),
        ({"padded": {"x": 4}}, "only 3 steps"),
        ({"padded": {"x": -1}}, "at least 0"),
        ({"padded": {"z": 1}}, "'z'"),
        ({"padded": {"level": 1}}, "a value per episode"),
    ],
)
def test_an_impossible_parent_or_padding_is_refused_and_the_writer_goes_on(tmp_path, settings, message):
    with EpisodeWriter(tmp_path) as writer:
        with pytest.raises(UsageError, match=message):
            writer.write(STEPS, {"level": 1}, **settings)
        writer.write(STEPS, {"level": 1})
    assert len(EpisodeSource(tmp_path)) == 1
