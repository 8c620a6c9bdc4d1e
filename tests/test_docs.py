"""The Python blocks of each page run, in order, in a folder with the data that they speak of."""

import inspect
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import converters
import pipeline
from tests.helpers import ROOT, assert_same, episodes, write, write_videos

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each Python block, and the `output` block that follows it, if any."""
    return re.findall(r"^```python\n(.*?)^```\n(?:\n```output\n(.*?)^```)?", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)

    def frames(steps, side):
        return rng.integers(0, 256, (steps, side, side, 3), np.uint8)

    write_videos(folder / "recordings", 2, 4, 19, (32, 32))
    converters.convert(folder / "recordings", folder / "data" / "videos")
    robot = [
        {"video": frames(n, 32), "wrist": frames(n, 8), "action": rng.random((n, 7), np.float32), "reward": np.ones(n)}
        for n in range(16, 36)
    ]
    write(folder / "data" / "robot", [(steps, {"level": i, "film": f"f{i // 2}"}) for i, steps in enumerate(robot)])
    write(folder / "data" / "games", [{"video": frames(9, 16), "buttons": np.ones((9, 3), bool)}])
    with pipeline.EpisodeWriter(folder / "data" / "walks") as writer:
        for i, n in enumerate(range(20, 40)):
            state, step = rng.normal(size=(n, 7)).cumsum(axis=0).astype(np.float32), np.arange(n)
            steps = {"video": frames(n, 8), "state": state, "action": np.roll(state, -1, axis=0), "reward": np.ones(n)}
            writer.write({**steps, "is_moving": step >= 3, "is_terminal": step == n - 1 + i % 2}, fps=10)
    return folder


def assert_prints_what_it_says(block, printed):
    """A comment after each `print` shows its line, in which "..." stands for anything."""
    said = re.findall(r"^ *print\(.*\)  # (.*)", block, re.MULTILINE)
    for line, expected in zip(printed.splitlines(), said, strict=True):
        assert re.fullmatch(".*".join(map(re.escape, expected.split("..."))), line), f"{line!r} is not {expected!r}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "work"))
    names = {"__name__": "page"}
    for block, output in blocks(page):
        exec(compile(block, f"<{page.name}>", "exec"), names)
        printed = capsys.readouterr().out
        assert not output or printed == output
        if page.name in ("sampling.md", "recipes.md"):
            assert_prints_what_it_says(block, printed)
    if page.name == "format.md":
        assert_same(
            names["episode"],
            pipeline.EpisodeSource("data/robot").read(0, fields=["video", "wrist", "action", "reward"]),
        )
        assert_same(names["frame"], pipeline.EpisodeSource("data/robot")[1]["video"][0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_argument_and_flag_is_documented():
    manual, reference = "".join(page.read_text() for page in PAGES), (ROOT / "docs" / "api.md").read_text()
    for module in (pipeline, converters):
        assert [
            name for name in module.__all__ if not getattr(module, name) or not re.search(rf"\b{name}\b", manual)
        ] == []
    for function in (pipeline.Loader, pipeline.EpisodeWriter, pipeline.Mixture, pipeline.Normalize, converters.convert):
        call = re.search(rf"^(converters\.)?{function.__name__}\(.*?\)( ->.*?)?$", reference, re.DOTALL | re.MULTILINE)
        assert set(inspect.signature(function).parameters) - set(re.findall(r"\w+", call[0])) == set(), function
    assert set(re.findall(r"--[a-z-]+", episodes("convert", "--help").out)) - set(re.findall(r"--[a-z-]+", manual)) == {
        "--help"
    }


@pytest.mark.parametrize(
    "function",
    [converters.convert, pipeline.EpisodeWriter, pipeline.EpisodeWriter.write, pipeline.Field, pipeline.join_parts],
)
def test_docstrings_explain_every_argument(function):
    explained = re.findall(r"^ +(\w+): ", function.__doc__, re.MULTILINE)
    assert sorted(explained) == sorted(inspect.signature(function).parameters.keys() - {"self"})


def test_the_demo():
    result = subprocess.run(
        [sys.executable, "-m", "examples.demo"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "All 8 batches agree" in result.stdout
