import json
import tracemalloc

import numpy as np
import pytest

import pipeline
from pipeline.statistics import accumulator, compute
from pipeline.store.codecs import imagefiles
from tests.helpers import episodes, write, write_coded

rng = np.random.default_rng(0)
HARD = {
    "two ranges": np.concatenate([rng.random((3000, 2)), 100 + rng.random((3000, 2))]).astype(np.float32),
    "large mean": rng.normal(1e6, 0.01, (6000, 2)),
    "near 255": rng.integers(253, 256, (6000, 3), np.uint8),
    "almost constant": np.where(rng.random((6000, 2)) < 0.995, 0.1, rng.normal(0, 50, (6000, 2))),
    "scalar flags": rng.random(6000) < 0.3,
    "matrices": rng.integers(-(2**40), 2**40, (6000, 2, 3)),
}


def as_episodes(values):
    return [{"x": part} for part in np.split(values, [0, 1, 700, 1400, 3000])]


@pytest.mark.parametrize("case", HARD)
def test_statistics_match_float64_numpy(tmp_path, monkeypatch, case):
    monkeypatch.setattr(compute, "CHUNK_VALUES", 2000)
    found = write(tmp_path, as_episodes(HARD[case]), shard_size=1).stats()["x"]
    values = HARD[case].astype(np.float64)
    assert (found.count == 6000).all()
    assert found.rank_error == 0
    np.testing.assert_allclose(found.mean, values.mean(0), rtol=1e-12)
    np.testing.assert_allclose(found.std, values.std(0), rtol=1e-7)
    np.testing.assert_array_equal([found.min, found.max], [values.min(0), values.max(0)])
    np.testing.assert_allclose([found.p01, found.p99], np.percentile(values, [1, 99], axis=0), rtol=1e-15)


@pytest.mark.parametrize("order", ["random", "sorted"])
def test_percentiles_of_large_data_keep_their_stated_bound_in_bounded_memory(monkeypatch, order):
    monkeypatch.setattr(accumulator, "EXACT_VALUES", 1)
    values = np.random.default_rng(1).standard_cauchy((1_000_001, 2))
    values = np.sort(values, axis=0) if order == "sorted" else values
    values[::3, 1] = np.nan
    sums = accumulator.Accumulator(2)
    tracemalloc.start()
    for start in range(0, len(values), 1001):
        sums.add(values[start : start + 1001])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = sums.result((2,), "float64")
    assert peak < values.nbytes / 10
    assert 0 < found.rank_error < 0.003
    for share, value in ((0.01, found.p01), (0.99, found.p99)):
        assert (np.abs((values <= value).sum(0) / found.count - share) <= found.rank_error).all()


def test_nans_are_counted_reported_and_left_out(tmp_path):
    values = np.array([[1, np.nan, np.nan], [3, 5, np.nan], [np.inf, 7, np.nan]])
    write(tmp_path / "data", [({"x": values}, {"score": 2.5})])
    result = episodes("stats", tmp_path / "data", "--out", tmp_path / "stats.json")
    assert (result.status, "4 NaN and 1 infinite" in result.err) == (0, True)
    json.loads((tmp_path / "stats.json").read_text(), parse_constant=pytest.fail)
    found = pipeline.Statistics.load(tmp_path / "stats.json")
    np.testing.assert_array_equal(found["x"].mean, [2, 6, np.nan])
    assert (found["x"].count.tolist(), found["x"].nan_count.tolist()) == ([2, 2, 0], [0, 1, 3])
    assert (found["score"].mean, found["score"].count) == (2.5, 1)


def test_images_are_read_only_when_asked_and_then_by_channel(tmp_path, monkeypatch):
    source = write_coded(tmp_path, [30, 50, 9], codecs={"video": "png"}).select([1, 0])
    with monkeypatch.context() as patch:
        patch.setattr(imagefiles, "decode", pytest.fail)
        assert set(source.stats()) == {"code", "action", "level"}
    pixels = np.concatenate([episode["video"] for episode in source]).reshape(-1, 3)
    np.testing.assert_allclose(source.stats("video")["video"].std, pixels.std(0))
    first, again, other = (source.stats("video", frames=10, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first["video"].count.tolist() == [480] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_file_loads_as_editors_save_it(tmp_path, source, encoding):
    stats, file = source.stats(), tmp_path / "stats.json"
    stats.save(file)
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert pipeline.Statistics.load(file) == stats


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 2}', "Upgrade"), ("{", "line 1"), ('{"fields": {"a": {}}}', "in 'a', 'count' is missing")],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "stats.json").write_text(text)
    with pytest.raises(pipeline.DataError, match=f"stats.json.*{message}"):
        pipeline.Statistics.load(tmp_path / "stats.json")


def test_a_field_too_large_for_statistics_by_dimension_is_pooled_on_request(tmp_path):
    depth = np.random.default_rng(0).random((3, 130, 130))
    source = write(tmp_path, [{"depth": depth}])
    with pytest.warns(pipeline.DataWarning, match="Leaving out depth"):
        assert not source.stats()
    scaled = pipeline.Normalize("depth", source.stats("depth"))(depth)
    np.testing.assert_allclose(scaled, (depth - depth.mean()) / depth.std(), atol=1e-6)
