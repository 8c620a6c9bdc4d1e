"""The examples of each page run, in order, in a folder with the data that they speak of, and print what it shows."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest

import pipeline
from tests import manual, manual_data
from tests.helpers import ROOT, assert_same

PAGES = [ROOT / "README.md", *sorted(manual.DOCS.glob("*.md"))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    manual_data.write_all(folder)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if manual.examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "work"))
    monkeypatch.syspath_prepend(tmp_path / "work")
    names = manual.run(page)
    if page.name == "format.md":
        source = pipeline.EpisodeSource("data/robot")
        assert_same(names["episode"], source.read(0, fields=["video", "wrist", "action", "reward"]))
        assert_same(names["frame"], source[1]["video"][0])


@pytest.mark.parametrize(
    "example",
    [
        "```python\nprint(1)\n```\n",
        "```python\nprint(1)  # 2\n```\n",
        "```python\nprint(1)\n```\n\n```output\n1\n2\n```\n",
        "```console\n$ echo 1\n2\n```\n",
    ],
)
def test_output_that_a_page_does_not_show_fails(example, tmp_path):
    (tmp_path / "page.md").write_text(example)
    with pytest.raises(AssertionError, match="The page shows"):
        manual.run(tmp_path / "page.md")


def test_the_tutorials_resumed_run_has_the_losses_of_its_unbroken_one():
    losses = re.findall(r"^step \d+: loss .*", (manual.DOCS / "tutorial.md").read_text(), re.MULTILINE)
    assert len(losses) == 10 and losses[:5] == losses[5:]


def test_the_picture_shows_what_the_loader_gives():
    assert runpy.run_path(str(manual.DOCS / "windows.py"))["make"]() == (manual.DOCS / "windows.svg").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_demo():
    result = subprocess.run(
        [sys.executable, "-m", "examples.demo"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "All 8 batches agree" in result.stdout
