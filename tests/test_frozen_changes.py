"""Datasets of every format can be changed, and format 3's commits open unchanged. See docs/contributing.md first.

The `write_` functions say how the files under frozen/v3 were made.
"""

import io
import json
import pickle
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest

import converters
import pipeline
from tests.helpers import assert_same, coded, digest, files_of, shards_of, write, write_manifest
from tests.videos import moving, write_video

FROZEN = Path(__file__).parent / "frozen"
DATASETS = ["v1/dataset", "v2/dataset", "v2/depth", "v3/grown"]


def write_dataset(path):
    """A conversion that skips a file, and an append in parts whose commit is not yet copied over manifest.json."""
    np.savez(good := io.BytesIO(), **coded(0, 3), level=0)
    fsspec.filesystem("memory").pipe({"/inputs/good.npz": good.getvalue(), "/inputs/spoilt.npz": b"PK\x03\x04"})
    converters.convert("memory://inputs", path, codecs="jpeg", jpeg_quality=30, on_error="skip", workers=1)
    with pipeline.EpisodeWriter(path, append=True, part=(0, 1)) as writer:
        writer.write(coded(1, 4), {"level": 1}, fps=10)
    pipeline.join_parts(path)
    shutil.copyfile(path / "commits" / "0.json", path / "manifest.json")


def write_linked_dataset(folder):
    """H.264 with B-frames in two directories, and AV1. The inputs lie beside the dataset."""
    options = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
    write_video(folder / "videos" / "0.mp4", moving(80, (64, 64)), options=options)
    write_video(folder / "videos" / "1.mp4", moving(6, (64, 64)), "libsvtav1", {"g": "2"})
    files = {f"/frozen/videos/{name}": data for name, data in files_of(folder / "videos").items()}
    (memory := fsspec.filesystem("memory")).pipe(files)
    converters.convert("memory://frozen/videos", "memory://frozen/linked", link=True, workers=1)
    memory.get("/frozen/linked", str(folder / "linked"), recursive=True)


def test_linked_video_is_found_beside_its_dataset():
    source = pipeline.EpisodeSource(FROZEN / "v3" / "linked")
    assert converters.verify(source.path, FROZEN / "v3" / "videos").ok
    assert [file.name for file in source.table.linked_files()] == ["0.mp4", "1.mp4"]
    assert [digest(episode["video"]) for episode in source] == ["20710c1207d22f3c", "fd9b3d24fcdc5141"]
    assert_same(source.read(0, 62, 75)["video"], source[0]["video"][62:75])


def test_the_newest_commit_is_found():
    source = pipeline.EpisodeSource(FROZEN / "v3" / "grown")
    assert converters.verify(source.path).ok
    assert_same([episode["code"] for episode in source], [coded(0, 3)["code"], coded(1, 4)["code"]])
    assert (source.column("level").tolist(), source.fps[1]) == ([0, 1], 10)


def test_an_append_keeps_the_quality_and_the_list_of_bad_episodes(tmp_path):
    copy = shutil.copytree(FROZEN / "v3" / "grown", tmp_path / "d")
    (copy / "skipped.jsonl").unlink()
    grown = write(copy, [(coded(1, 4), {"level": 2})], append=True)
    assert_same(grown[2]["video"], grown[1]["video"])
    assert json.loads((copy / "skipped.jsonl").read_text())["where"].endswith("spoilt.npz")


def first_episode(source):
    values, fields = source[0], source.fields
    return tuple({name: values[name] for name in values if fields[name].per_step == kind} for kind in (True, False))


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_is_appended_to_under_an_open_source_and_overwritten(tmp_path, name):
    copy, old = shutil.copytree(FROZEN / name, tmp_path / "d"), list(pipeline.EpisodeSource(FROZEN / name))
    before, shards = pipeline.EpisodeSource(copy), set(shards_of(copy))
    sent = pickle.dumps(before)
    grown = write(copy, [first_episode(pipeline.EpisodeSource(copy))], append=True, fields=before.fields)
    assert (len(grown), shards < set(shards_of(copy)), converters.verify(copy).ok) == (len(old) + 1, True, True)
    for source in (before, pickle.loads(sent), grown.select(range(len(old)))):
        assert_same(list(source), old)
    assert_same(list(write(copy, [coded(0, 2)], overwrite=True)), [coded(0, 2)])
    assert len([file for file in files_of(copy) if not file.startswith("commits/")]) == 3


def test_an_old_conversions_quality_and_bad_episodes_are_kept(tmp_path):
    copy = shutil.copytree(FROZEN / "v1" / "dataset", tmp_path / "d")
    document = json.loads((copy / "manifest.json").read_text())
    write_manifest(copy, {**document, "conversion": {"options": {"jpeg_quality": 30}}})
    (copy / "skipped.jsonl").write_text('{"where": "a", "why": "b"}\n')
    write(copy, [first_episode(pipeline.EpisodeSource(copy))], append=True)
    assert json.loads((copy / "manifest.json").read_text())["encoding"] == {"jpeg_quality": 30}
    assert (copy / "skipped.jsonl").read_text() == '{"where": "a", "why": "b"}\n'
