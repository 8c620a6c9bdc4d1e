"""`concat` and `join` give what one dataset with the same content gives."""

import pickle
import shutil

import numpy as np
import pytest

import pipeline
from pipeline import Loader, Mixture, Normalize, Window
from tests.helpers import LENGTHS, assert_same, coded, take, write


def write_some(path, episodes, names=("video", "code", "action", "say", "level"), **settings):
    with pipeline.EpisodeWriter(path, **settings) as writer:
        for episode in episodes:
            steps = {**coded(episode, LENGTHS[episode]), "say": [f"{episode}"] * LENGTHS[episode]}
            metadata = {"level": episode} if "level" in names else {}
            writer.write({name: steps[name] for name in names if name in steps}, metadata, id=100 + episode)
    return pipeline.EpisodeSource(path)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_some(tmp_path_factory.mktemp("whole"), range(13))


@pytest.fixture(scope="module", params=["concat", "concat of alike", "join", "nested"])
def combined(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    if request.param == "concat":
        first, empty = write_some(folder / "a", range(5), codecs={"video": "zstd"}), write(folder / "empty", [])
        return pipeline.concat([empty, first, write_some(folder / "b", range(12, 2, -1)).select(range(7, -1, -1))])
    if request.param == "concat of alike":
        odd, even = (write_some(folder / str(first), range(first, 13, 2)) for first in (1, 0))
        singles = [(odd if episode % 2 else even).select([episode // 2]) for episode in range(13)]
        return pipeline.concat([pipeline.concat(singles[:4]), *singles[4:]])
    stale = [{"video": coded(e, n)["video"], "code": np.zeros(n, bool)} for e, n in enumerate(LENGTHS)]
    with pipeline.EpisodeWriter(folder / "left") as writer:
        for episode, steps in enumerate(stale):
            writer.write(steps, id=100 + episode)
    names = ("code", "action", "say", "level")
    if request.param == "join":
        right = write_some(folder / "right", range(12, -1, -1), names)
    else:
        right = pipeline.concat([write_some(folder / str(odd), range(odd, 13, 2), names) for odd in (0, 1)])
    return pipeline.EpisodeSource(folder / "left").join(right)


def test_episodes_views_splits_statistics_and_pickles(whole, combined):
    assert (combined.fingerprint, len(combined)) == (whole.fingerprint, 13)
    for source in (combined, pickle.loads(pickle.dumps(combined))):
        assert_same(list(source), list(whole))
    assert_same(list(combined.select([12, 0, 5])), list(whole.select([12, 0, 5])))
    assert combined.column("level").tolist() == list(range(13))
    ours, theirs = (source.split({"a": 0.5, "b": 0.5})["b"] for source in (combined, whole))
    assert ours.ids.tolist() == theirs.ids.tolist()
    assert dict(combined.stats(["action", "video"])) == dict(whole.stats(["action", "video"]))


@pytest.mark.parametrize("pad", ["zero", "edge"])
def test_batches_with_padding_filler_and_mixtures(whole, combined, pad):
    def batches(source):
        window, how = Window(4, 2, {"action": [-1, 3]}, pad), {"fields": list(whole.fields), "provenance": True}
        finite = Loader(source, window, 7, sampling="tile", num_epochs=1, transforms=[Normalize()], **how)
        return list(finite) + take(Loader(Mixture({"a": source, "b": whole}), window, 7, **how), 4)

    assert_same(batches(combined), batches(whole))


def test_a_state_continues_on_the_same_episodes_stored_otherwise(whole, combined):
    iterator = iter(Loader(combined, 1, 3))
    iterator.set_state(Loader(whole, 1, 3).iter_from(9).get_state())
    assert_same(next(iterator), Loader(whole, 1, 3).batch_at(9))


def test_only_the_side_that_is_asked_for_is_read_and_errors_give_the_callers_number(tmp_path):
    left, right = write_some(tmp_path / "a", [2, 3], ["video"]), write_some(tmp_path / "b", [3, 2], ["code"])
    both = pipeline.concat([write_some(tmp_path / "c", [4], ["video", "code"]), left.join(right)])
    shutil.rmtree(tmp_path / "a")
    assert both.read(1, fields="code")["code"][0] == 3000
    with pytest.raises(pipeline.DataError, match=r"/a/shard.*array_record, episode 1: "):
        both.read(2)


def test_missing_and_repeated_ids_and_unequal_lengths_are_named(tmp_path, whole):
    with pytest.raises(pipeline.UsageError, match=r"lacks the id of .*episode 1, id 101;.* and 8 more"):
        whole.join(whole.select([0, 12]))
    with pytest.raises(pipeline.UsageError, match=r"repeats the id of .*episode 3, id 103"):
        whole.select([0, 3]).join(whole.select([3, 0, 3]))
    assert whole.select([0, 3, 0]).join(whole.select([3, 0, 5, 5])).column("level").tolist() == [0, 3, 0]
    with pipeline.EpisodeWriter(tmp_path) as writer:
        writer.write({"latent": np.zeros(75)}, id=105)
    with pytest.raises(pipeline.UsageError, match=r"id 105.*300 steps here and 75 there"):
        whole.select([5]).join(pipeline.EpisodeSource(tmp_path))


def test_sources_that_differ_and_things_that_are_none_are_refused(tmp_path, whole, source):
    with pytest.raises(pipeline.UsageError, match="'say' is text per step in .* but missing in"):
        pipeline.concat([whole, source])
    with pytest.raises(pipeline.UsageError, match="float64 per step.*float32 per step"):
        pipeline.concat([write(tmp_path / dtype, [{"x": np.ones(2, dtype)}]) for dtype in ("f8", "f4")])
    for call in (lambda: pipeline.concat(whole), lambda: pipeline.concat([]), lambda: whole.join(whole.path)):
        with pytest.raises(pipeline.UsageError):
            call()
