"""That the harness runs and reports. No speed is asserted."""

import json
import subprocess
import sys

from benchmarks.harness import Result, summary
from tests.helpers import ROOT, write_coded


def test_a_run_writes_a_table_json_and_a_chart(tmp_path):
    dataset = write_coded(tmp_path / "data", [20] * 4).path
    flags = ["--dataset", dataset, "--rounds", "2", "--seconds", "0.05", "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "benchmarks", "dataset", *flags], cwd=ROOT, check=True, capture_output=True)
    (result,) = json.loads((tmp_path / "out" / "results.json").read_text())["results"]
    assert all(len(row["rounds"]) == 2 and row["median"] > 0 for row in result["rows"].values())
    assert "| ours, " in (tmp_path / "out" / "results.md").read_text()
    assert (tmp_path / "out" / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_ratios_are_taken_within_rounds_and_can_miss():
    result = Result("", rows={"a": summary([10, 40, 30]), "b": summary([1, 20, 10])})
    result.compare("a", "b", at_least=4)
    assert (result.checks[0]["value"], result.checks[0]["met"]) == (3, False)
