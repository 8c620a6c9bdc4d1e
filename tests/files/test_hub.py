"""A dataset's name on the Hub, given as a path, gets the commands that download and link it."""

import shlex
import socket
from pathlib import Path

import pytest

import converters
import pipeline
from tests.helpers import episodes
from tests.robots import write_lerobot


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *arguments, **keywords: pytest.fail("a host was contacted"))


def refusal(call, *arguments):
    with pytest.raises(FileNotFoundError) as raised:
        call(*arguments)
    return str(raised.value)


@pytest.mark.parametrize(
    ("refused", "out"),
    [
        (lambda: refusal(pipeline.EpisodeSource, "lerobot/pusht"), "data/pusht"),
        (lambda: refusal(converters.convert, Path("lerobot/pusht"), "my data"), "my data"),
        (lambda: episodes("convert", "lerobot/pusht", "--out", "out").err, "out"),
    ],
)
def test_the_advised_commands_give_a_linked_dataset(refused, out):
    download, link = map(shlex.split, refused().splitlines()[1:])
    assert download[:-1] == ["hf", "download", "lerobot/pusht", "--repo-type", "dataset", "--local-dir"]
    write_lerobot(Path(download[-1]), lengths=(5, 7, 6, 4))
    Path(download[-1], ".cache/huggingface/download").mkdir(parents=True)  # as `hf` leaves it
    Path(download[-1], ".cache/huggingface/.gitignore").write_text("*")
    result = episodes(*link[1:], "--workers", "1")
    assert result.status == 0 and "It is linked" in result.out
    assert pipeline.EpisodeSource(out).lengths.tolist() == [5, 7, 6, 4]


def test_each_missing_name_is_downloaded_and_all_inputs_are_converted():
    Path("lerobot/here").mkdir(parents=True)
    names = ["lerobot/here", "lerobot/droid_1.0.1", "IPEC-COMMUNITY/bridge_orig"]
    *downloads, link = map(shlex.split, refusal(converters.convert, names, "out").splitlines()[1:])
    assert [command[2] for command in downloads] == names[1:] and link[2:5] == names


@pytest.mark.parametrize("path", ["robot", "data/robot", "./a/b", "a/b/c", "a/b.tfrecord", "a/*", "a/b; ls", "/a/b"])
def test_other_missing_paths_get_no_such_advice(path):
    assert "Hub" not in refusal(pipeline.EpisodeSource, path) + refusal(converters.convert, path, "out")
