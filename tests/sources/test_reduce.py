import numpy as np
import pytest

import pipeline
from pipeline.sources import reduction
from tests.helpers import LENGTHS, assert_same, write

RANDOM = np.random.default_rng(0)
EPISODES = [
    {
        "reward": RANDOM.normal(size=length).astype(np.float32),
        "touch": RANDOM.integers(0, 128, (length, 2), np.int8),
        "success": RANDOM.random(length) < 0.5,
        "say": [f"step {step}" for step in range(length)],
    }
    for length in LENGTHS
]
EXPECTED = {
    "sum": lambda x: x.sum(axis=0, dtype=float if x.dtype.kind == "f" else np.int64),
    "mean": lambda x: x.mean(axis=0, dtype=float),
    "min": lambda x: x.min(axis=0),
    "max": lambda x: x.max(axis=0),
    "any": lambda x: x.any(axis=0),
    "all": lambda x: x.all(axis=0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}


@pytest.mark.parametrize("how", EXPECTED)
def test_it_gives_what_numpy_does_in_any_chunks_and_views(tmp_path, monkeypatch, how):
    monkeypatch.setattr(reduction, "CHUNK_VALUES", 16)
    view = write(tmp_path, EPISODES).select(slice(None, None, -1))
    for name in ("reward", "touch", "success"):
        found, expected = view.reduce(name, how), np.array([EXPECTED[how](own[name]) for own in EPISODES[::-1]])
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_it_reads_that_field_alone_and_a_bounded_part_at_a_time(tmp_path, monkeypatch):
    source, asked, gather = write(tmp_path, EPISODES), [], pipeline.EpisodeSource.gather
    monkeypatch.setattr(reduction, "CHUNK_VALUES", 16)
    monkeypatch.setattr(pipeline.EpisodeSource, "gather", lambda *a: (asked.extend(a[2].items()), gather(*a))[1])
    source.reduce("reward", "sum")
    assert ({name for name, _ in asked}, max(steps.size for _, steps in asked)) == ({"reward"}, 16)


def test_padded_and_empty_episodes(tmp_path):
    with pipeline.EpisodeWriter(tmp_path) as writer:
        writer.write({"reward": [2.0, 4.0, 0.0], "n": [1, 2, 3]}, padded={"reward": 1})
        writer.write({"reward": np.zeros(0), "n": np.zeros(0, int)})
    source = pipeline.EpisodeSource(tmp_path)
    found = {how: source.reduce("reward", how) for how in ("sum", "mean", "min", "last", "all")}
    expected = {"sum": [6, 0], "mean": [3, np.nan], "min": [2, np.nan], "last": [4, np.nan], "all": [True, True]}
    np.testing.assert_equal(found, expected)
    with pytest.raises(pipeline.UsageError, match="episode 1 .* no max of 'n'"):
        source.reduce("n", "max")


def test_texts_have_ends_and_no_sum(tmp_path):
    source = write(tmp_path, [(own, {"level": 1}) for own in EPISODES])
    assert_same(source.reduce("say", "last"), [f"step {length - 1}" for length in LENGTHS])
    for name, how, message in [("say", "sum", "text"), ("level", "sum", "column"), ("reward", "avg", "'mean'")]:
        with pytest.raises(pipeline.UsageError, match=message):
            source.reduce(name, how)
    with pytest.raises(pipeline.UsageError, match="not a function.*reduce"):
        source.select(lambda episode: True)


def test_statistics_name_the_episodes_with_values_that_are_not_finite(tmp_path):
    with pipeline.EpisodeWriter(tmp_path) as writer:
        for number in range(40):
            writer.write({"action": np.full(3, np.nan if number == 37 else 1.0)}, origin=f"day{number}.npz")
    with pytest.warns(pipeline.DataWarning, match=r"episode 37 \(from day37.npz\)"):
        pipeline.EpisodeSource(tmp_path).select(slice(30, None)).stats()
