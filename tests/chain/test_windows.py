"""Windows, masks and coverage against a plain oracle."""

import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import pipeline
from pipeline import Loader, Window
from tests.helpers import LENGTHS, assert_same, coded, join, take, write, write_coded

steps_lists = st.lists(st.integers(-6, 8), min_size=1, max_size=4)
subsets = st.just([7, 2, 5]) | st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 7, 8, 9, 10]), min_size=1, max_size=5)


@st.composite
def windows(draw):
    pad = draw(st.sampled_from([None, "edge", "zero"]))
    return Window(
        draw(st.integers(1, 5)),
        draw(st.integers(1, 3)),
        draw(st.dictionaries(st.sampled_from(["video", "action"]), steps_lists)),
        pad,
        draw(st.sampled_from(["fit", "all"] if pad else ["fit"])),
    )


def offsets_of(window, name):
    return list(window.offsets.get(name, range(0, window.length * window.stride, window.stride)))


def valid_starts(window, length):
    if window.starts == "all":
        return list(range(length))
    needed = [offset for name in ("video", "action", "code") for offset in offsets_of(window, name)]
    fitting = [start for start in range(length) if all(0 <= start + offset < length for offset in needed)]
    return fitting or ([0] if window.pad else [])


def expected_row(window, episode, start):
    row, length = {}, LENGTHS[episode]
    for name, values in coded(episode, length).items():
        steps = start + np.array(offsets_of(window, name))
        real = (steps >= 0) & (steps < length)
        row[name] = values[steps.clip(0, length - 1)]
        if window.pad == "zero":
            row[name][~real] = 0
        if name in window.offsets or (name == "code" and window.pad):
            row["_mask" if name == "code" else f"_mask/{name}"] = real
    return {**row, "level": np.int64(episode), "_length": np.int64(length)}


@pytest.fixture(scope="module")
def by_codec(tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("codecs")
    return [source, *(write_coded(folder / c, LENGTHS, codecs={"video": c, "action": "lz4"}) for c in ("zstd", "png"))]


def run(source, window, hosts, rows, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pipeline.DataWarning)
        settings |= {"provenance": True, "num_threads": 0, "shard_count": hosts}
        per_host = [list(Loader(source, window, hosts * rows, shard_index=h, **settings)) for h in range(hosts)]
    return join([join(step) for step in zip(*per_host, strict=True)])


@given(windows(), subsets, st.sampled_from(["episode", "window"]), st.integers(0, 2), st.integers(1, 3), st.booleans())
def test_rows_masks_and_coverage_match_the_oracle(by_codec, window, subset, mode, codec, hosts, shuffle):
    starts = [valid_starts(window, LENGTHS[episode]) for episode in subset]
    assume(any(starts))
    found = run(by_codec[codec].select(subset), window, hosts, 7, sampling=mode, num_epochs=2, shuffle=shuffle)
    valid = found.pop("_valid")
    pairs = list(zip(found.pop("_episode")[valid].tolist(), found.pop("_start")[valid].tolist(), strict=True))
    for row, (episode, start) in enumerate(pairs):
        assert start in starts[episode]
        assert_same({name: value[row] for name, value in found.items()}, expected_row(window, subset[episode], start))
    assert not any(value[~valid].any() for value in found.values())
    for epoch in (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]):
        seen = epoch if mode == "window" else [episode for episode, _ in epoch]
        every = [(e, s) for e, own in enumerate(starts) for s in own]
        assert (sorted(seen) if shuffle else seen) == (every if mode == "window" else sorted({e for e, _ in every}))


@given(st.integers(1, 6), st.integers(1, 3), st.sampled_from([None, "edge", "zero"]), subsets, st.integers(1, 4))
def test_tiles_never_overlap_and_with_padding_cover_every_step(source, length, stride, pad, subset, hosts):
    subset = list(dict.fromkeys(subset))
    assume(pad or max(LENGTHS[episode] for episode in subset) > (length - 1) * stride)
    found = run(source.select(subset), Window(length, stride, pad=pad), hosts, 5, sampling="tile", num_epochs=1)
    seen = Counter(found["code"][found["_mask"] if pad else found["_valid"]].ravel().tolist())
    assert set(seen.values()) == {1}
    every = {code for episode in subset for code in coded(episode, LENGTHS[episode])["code"].tolist()}
    assert seen.keys() == every if pad else seen.keys() <= every


def test_one_window_on_four_hosts(source):
    found = run(source.select([2]), 4, 4, 2, num_epochs=1)
    assert found["_valid"].tolist() == [True] + [False] * 7
    assert found["code"][0].tolist() == [3000, 3001, 3002, 3003]


def test_a_whole_episode_is_a_window(source):
    found = run(source.select([3, 0, 6]), Window(17, pad="zero", starts="first"), 1, 3, num_epochs=1, shuffle=False)
    assert found["_mask"].sum(axis=1).tolist() == [5, 1, 17]
    assert not found["_start"].any()


def test_text_and_ragged_fields_are_padded_and_filled(tmp_path):
    ragged = [np.arange(2), np.arange(3)]
    source = write(tmp_path, [({"x": [1, 2], "say": ["a", "b"], "ragged": ragged}, {"title": "t"})])
    with pytest.warns(pipeline.DataWarning, match="'ragged'.*varies.*fields=") as caught:
        assert [list(batch) for batch in take(Loader(source, 2, 1), 3)] == [["x"]] * 3
    assert [warning.filename for warning in caught] == [__file__]
    found = run(source, Window(3, pad="zero"), 1, 2, num_epochs=1, fields=["say", "ragged", "title"])
    assert found["say"].tolist() == [["a", "b", ""], ["", "", ""]]
    assert found["title"].tolist() == ["t", ""]
    assert_same(found["ragged"], [[*ragged, np.arange(0)], [np.arange(0)] * 3])


@pytest.mark.parametrize(("codec", "most"), [("raw", 1.02), ("zstd", 1.5)])
@pytest.mark.parametrize("stride", [1, 50])
def test_only_the_wanted_steps_are_read(tmp_path, codec, most, stride):
    rng = np.random.default_rng(0)
    steps = {name: rng.integers(0, 256, (2000, 40, 40, 3), np.uint8) for name in ("video", "other")}
    source = write(tmp_path, [steps], codecs={"video": codec}, compress_together={"video": 4})
    with iter(Loader(source, Window(16, stride), 8, fields=["video"])) as iterator:
        delivered = next(iterator)["video"].nbytes
        # A compressed record holds four steps, so a stride reads all four for one.
        assert 1 <= iterator.stats().bytes_read / delivered < most * (3 if codec == "zstd" and stride > 1 else 1)


def test_a_plan_for_a_shorter_window_or_another_source_is_refused(source):
    view = source.select([5, 6])
    plan = pipeline.SliceWindows(view, 4, sampling="window", shuffle=False).map(pipeline.Rows(290, 8, [0, 1, 2]))
    with pytest.raises(pipeline.UsageError, match="steps 290 to 305 of .*, episode 5, which has 300"):
        pipeline.ReadWindows(view, 16).map(plan)
    assert pipeline.ReadWindows(view, Window(16, pad="edge")).map(plan)["_mask"].sum(axis=1).tolist() == [10, 9, 8]
    assert pipeline.ReadWindows(view, 2).map(plan)["code"].tolist() == [[6290, 6291], [6291, 6292], [6292, 6293]]
    with pytest.raises(pipeline.UsageError, match="outside range.*one source"):
        pipeline.ReadWindows(view.select([0]), 4).map(Loader(view, 4, 8).plan(0))


def test_offsets_before_the_first_step_repeat_it_under_a_false_mask(source):
    batch = Loader(source.select([4]), Window(1, offsets={"code": [-2, 0, 1]}, starts="first"), 1).batch_at(0)
    assert (batch["code"].tolist(), batch["_mask/code"].tolist()) == ([[5000, 5000, 5001]], [[False, True, True]])
