"""What format version 1 wrote must open and continue unchanged. See docs/contributing.md first."""

import io
import json
from pathlib import Path

import lz4.block
import numpy as np
import pytest
import zstandard
from PIL import Image

import converters
import pipeline
from pipeline import Loader, Mixture, Window
from tests.helpers import assert_same, coded, digest, take
from tests.store.test_store import all_records

FOLDER = Path(__file__).parent / "frozen" / "v1"
LENGTHS = [5, 0, 9, 1, 12]
CODECS = {"zstd": "zstd", "lz4": "lz4", "png": "png", "jpeg": "jpeg", "depth": "png", "ragged": "zstd"}


def content(number):
    length = LENGTHS[number]
    steps = coded(number, length)
    steps |= dict.fromkeys(("zstd", "lz4", "png"), steps["video"])
    steps |= {
        "jpeg": np.full((length, 8, 8, 3), 40 * number + 20, np.uint8),
        "large": (np.arange(length * 2500).reshape(length, 2500) % 251).astype(np.uint8),
        "depth": steps["video"][..., 1:2] / np.float32(4),
        "ragged": [np.arange(step % 3, dtype=np.int16) for step in range(length)],
        "say": [f"é{step}" for step in range(length)],
        "nothing": np.zeros((length, 0), bool),
    }
    return steps, {"level": number, "captions": ["a", "b", "c"][: number % 3 + 1], "blob": bytes(number)}


def loaders():
    """Lossless values and integer draws only, since only those are frozen."""
    source = pipeline.EpisodeSource(FOLDER / "dataset")
    filled, fields = source.select(source.lengths > 0), [name for name in source.fields if name != "jpeg"]
    padded = Window(3, 2, {"action": [-2, 4]}, "zero", "all")
    transforms = [pipeline.RandomCrop("video", 3), pipeline.RandomFlip("png"), pipeline.PickOne("captions")]
    mixture = Mixture(filled.split({"a": 0.5, "b": 0.5}, seed=1), {"a": 0.7, "b": 0.2})
    return {
        "episode": Loader(source.select([4, 0, 2]), 4, 5, fields=fields),
        "window": Loader(filled, padded, 4, seed=7, sampling="window", fields=fields, transforms=transforms),
        "tile": Loader(filled, Window(2, pad="edge"), 3, sampling="tile", shuffle=False, num_epochs=2, fields=fields),
        "mixture": Loader(mixture, Window(2, pad="edge"), 6, seed=-1, fields=fields, provenance=True),
    }


def write_dataset(path):
    with pipeline.EpisodeWriter(path, codecs=CODECS, attributes={"made by": "tests/test_frozen.py"}) as writer:
        for number in range(len(LENGTHS)):
            writer.write(*content(number))


def test_the_dataset_opens_whole():
    assert converters.verify(FOLDER / "dataset").ok
    for number, found in enumerate(pipeline.EpisodeSource(FOLDER / "dataset")):
        expected = {**content(number)[0], **content(number)[1]}
        np.testing.assert_allclose(found.pop("jpeg"), expected.pop("jpeg"), atol=2)
        assert_same(found, expected)


@pytest.mark.parametrize("name", ["episode", "window", "tile", "mixture"])
def test_a_state_continues_with_the_same_batches(name):
    saved, iterator = json.loads((FOLDER / "streams.json").read_text())[name], iter(loaders()[name])
    iterator.set_state(saved["state"])
    assert [digest(batch) for batch in take(iterator, 6)] == saved["batches"]


def test_the_same_content_still_gets_the_same_ids(tmp_path):
    write_dataset(tmp_path)
    assert_same(pipeline.EpisodeSource(tmp_path).ids, pipeline.EpisodeSource(FOLDER / "dataset").ids)


def test_the_statistics_file_opens():
    actions = np.concatenate([content(number)[0]["action"] for number in range(len(LENGTHS))]).astype(np.float64)
    normalize = pipeline.Normalize("action", pipeline.Statistics.load(FOLDER / "stats.json"))
    np.testing.assert_allclose(normalize(actions), (actions - actions.mean(0)) / actions.std(0), atol=1e-6)


def test_other_libraries_decode_the_payloads():
    payloads = iter(record[4:-4] for record in all_records(FOLDER / "dataset"))
    groups = json.loads((FOLDER / "dataset" / "manifest.json").read_text())["groups"]
    runs = {
        g["fields"][0]: take(payloads, -(-LENGTHS[0] // g["steps_per_record"]) if g["per_step"] else 1) for g in groups
    }
    video = content(0)[0]["video"]
    assert (
        zstandard.decompress(runs["zstd"][0]) == lz4.block.decompress(runs["lz4"][0], video.nbytes) == video.tobytes()
    )
    assert_same(np.asarray(Image.open(io.BytesIO(runs["png"][4]))), video[4])
