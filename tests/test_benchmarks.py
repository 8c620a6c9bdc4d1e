"""That the harness runs and reports. No speed is asserted."""

import json
import subprocess
import sys

import pytest

from benchmarks import epochs, linking, photos, report
from benchmarks.harness import Result, Settings, summary
from tests.helpers import ROOT, write_coded
from tests.videos import moving, write_video

pytestmark = pytest.mark.stress


def test_a_run_writes_a_table_json_and_a_chart(tmp_path):
    dataset = write_coded(tmp_path / "data", [20] * 4).path
    flags = ["--dataset", dataset, "--rounds", "2", "--seconds", "0.05", "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "benchmarks", "dataset", *flags], cwd=ROOT, check=True, capture_output=True)
    (result,) = json.loads((tmp_path / "out" / "results.json").read_text())["results"]
    assert all(len(row["rounds"]) == 2 and row["median"] > 0 for row in result["rows"].values())
    assert "| ours, " in (tmp_path / "out" / "results.md").read_text()
    assert (tmp_path / "out" / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_fine_tuning_runs_from_a_lerobot_set_to_a_warm_cache(tmp_path):
    clip = write_video(tmp_path / "clip.mp4", moving(20), options={"g": "2", "bf": "0"}, rate=30)
    results = list(epochs.measure(tmp_path, clip, 2, Settings(tmp_path, tmp_path, [], None, 1, 0.05, 1), side=32))
    assert [len(result.rows) for result in results] == [2, 2, 5]
    assert all(row["median"] > 0 for result in results for row in result.rows.values())
    assert "| ours, warm cache / ours, no cache |" in report.markdown(results[-1])
    assert results[1].checks[-1]["value"] == 2 * 20 * 3 * (32 * 32 * 3 + 9) / 1e6


def test_linking_is_timed_beside_decoding(tmp_path):
    clip = write_video(tmp_path / "clip.mp4", moving(20), options={"g": "2", "bf": "0"}, rate=30)
    result = next(linking.measure(tmp_path, clip, 2, Settings(tmp_path, tmp_path, [], None, 1, 0.05, 1)))
    assert "| ours, linking / PyAV, decoding every frame |" in report.markdown(result)
    assert all(row["median"] > 0 for row in result.rows.values())


def test_photos_are_converted_at_two_sizes(tmp_path):
    (result,) = photos.million(Settings(tmp_path, tmp_path, [], None, 1, 0.05, 2e-5))
    assert list(result.rows) == ["4 photos", "20 photos"]
    assert "| Seconds to open |" in report.markdown(result)


def test_ratios_are_taken_within_rounds_and_can_miss():
    result = Result("", rows={"a": summary([10, 40, 30]), "b": summary([1, 20, 10])})
    result.compare("a", "b", at_least=4)
    assert (result.checks[0]["value"], result.checks[0]["met"]) == (3, False)
