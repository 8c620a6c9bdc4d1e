"""Damage to a dataset gives the right data or an error that names the file."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import converters
import pipeline
from tests.helpers import assert_same, coded, episodes, index_of, shards_of, take, write, write_manifest

pytestmark = pytest.mark.stress

FILES = {
    "shard": lambda folder: shards_of(folder)[1],
    "index": index_of,
    "manifest": lambda folder: folder / "manifest.json",
}


def make(path, shift):
    def episode(number):
        steps = coded(number + shift, 12, (28, 28))
        small = steps["video"][:, :6, :6]
        return {**steps, "packed": small, "picture": small, "say": ["hello"] * 12}, {
            "level": number + shift,
            "title": "t",
        }

    codecs = {"packed": "zstd", "picture": "png"}
    with pipeline.EpisodeWriter(path, codecs=codecs, shard_size=70_000) as writer:
        for number in range(6):
            writer.write(*episode(number), id=number)  # the same ids and shapes, whatever the shift
    return Path(path)


def loader(path, **settings):
    source = pipeline.EpisodeSource(path)
    return pipeline.Loader(source, 4, 3, fields=list(source.fields), sampling="tile", num_epochs=1, **settings)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    return make(folder / "good", 0), make(folder / "twin", 10), list(loader(folder / "good"))


@pytest.fixture
def copy(tmp_path, originals):
    return Path(shutil.copytree(originals[0], tmp_path / "copy"))


def outcome(batches, expected):
    """The error, or None if every batch came. No batch may be wrong either way."""
    found = []
    try:
        found.extend(batches())
    except pipeline.DataError as error:
        return str(error)
    finally:
        assert_same(found, expected[: len(found)])
    assert len(found) == len(expected)
    return None


@pytest.mark.parametrize(("kind", "stride"), [("shard", 509), ("index", 3), ("manifest", 29)])
def test_flipped_bits(copy, originals, kind, stride):
    name = FILES[kind](copy).name
    data, errors = (copy / name).read_bytes(), 0
    for place in range(0, min(len(data), 66_000), stride):
        (copy / name).write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        error = outcome(lambda: loader(copy, num_threads=0), originals[2])
        assert error is None or name in error
        assert error is None or kind != "shard" or "episode 2" in error or "episode 3" in error
        errors += error is not None
    assert errors > 60


DAMAGE = {
    "truncated": lambda file, twin: file.write_bytes(file.read_bytes()[: min(file.stat().st_size // 2, 40_000)]),
    "emptied": lambda file, twin: file.write_bytes(b""),
    "zeroed": lambda file, twin: file.write_bytes(bytes(file.stat().st_size)),
    "deleted": lambda file, twin: file.unlink(),
    "swapped": lambda file, twin: shutil.copyfile(next(twin.glob(re.sub("[0-9a-f]{16}", "*", file.name))), file),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", FILES)
def test_damage_before_opening(copy, originals, kind, damage):
    name = FILES[kind](copy).name
    DAMAGE[damage](copy / name, originals[1])
    error = outcome(lambda: loader(copy), originals[2])
    assert name in error
    result = episodes("verify", copy)
    assert (result.status, name in result.out) == (1, True)


def repair(file, original):
    shutil.copy(original / file.name, file.with_name("repaired")).replace(file)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_a_shard_during_iteration_and_its_repair(copy, originals, damage):
    iterator = iter(loader(copy, num_threads=1, prefetch=1))
    found, shard = take(iterator, 1), FILES["shard"](copy)
    DAMAGE[damage](shard, originals[1])
    try:
        found.extend(iterator)
    except pipeline.DataError as error:
        assert shard.name in str(error)
        assert iterator.sample == 3 * len(found)
        repair(shard, originals[0])
        found.extend(iterator)
    else:
        assert damage == "deleted"  # an open file outlives its name
    assert_same(found, originals[2])


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_the_index_before_a_column_is_first_read_and_its_repair(copy, originals, damage):
    source, index = pipeline.EpisodeSource(copy), index_of(copy)
    DAMAGE[damage](index, originals[1])
    with pytest.raises(pipeline.DataError, match=index.name):
        source.column("level")
    repair(index, originals[0])
    assert source.column("level").tolist() == list(range(6))


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_the_manifest_before_a_worker_reopens_the_source_and_its_repair(copy, originals, damage):
    sent = pickle.dumps(loader(copy))
    DAMAGE[damage](copy / "manifest.json", originals[1])
    with pytest.raises(pipeline.DataError, match="was replaced" if damage == "swapped" else "manifest.json"):
        list(pickle.loads(sent))
    repair(copy / "manifest.json", originals[0])
    assert_same(list(pickle.loads(sent)), originals[2])


def test_shards_of_one_dataset_cannot_trade_places(copy, originals):
    first, second, _ = shards_of(copy)
    shutil.copyfile(first, second)
    with pytest.raises(pipeline.DataError, match=f"{second.name}, episode 2"):
        pipeline.EpisodeSource(copy).read(2, 5, 7, "video")


def test_records_cannot_trade_places(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (4, 3000), np.uint8)
    source, shard = write(tmp_path, [{"x": frames}]), shards_of(tmp_path)[0]
    data = bytearray(shard.read_bytes())
    first, second = (data.index(frame.tobytes()) - 4 for frame in frames[1:3])
    data[first : first + 3008] = data[second : second + 3008]
    shard.write_bytes(data)
    with pytest.raises(pipeline.DataError, match="checksum"):
        source.read(0, 1, 2)


def test_an_edit_that_leaves_the_manifest_well_formed_is_noticed(copy):
    file = copy / "manifest.json"
    file.write_text(file.read_text().replace('"float32"', '"int32"'))  # of the same size, so nothing else would tell
    with pytest.raises(pipeline.DataError, match="manifest.json fails its checksum"):
        pipeline.EpisodeSource(copy)


def test_a_newer_format_says_to_upgrade_and_reformatting_is_harmless(copy):
    document = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(document, indent=4).replace("\n", "\r\n"), "utf-8-sig")
    assert len(pipeline.EpisodeSource(copy)) == 6
    (copy / "manifest.json").write_text(json.dumps({**document, "version": 4}))
    with pytest.raises(pipeline.DataError, match=r"version 4.*Upgrade"):
        pipeline.EpisodeSource(copy)


def test_verify_lists_every_damaged_episode_and_sees_unused_bytes(copy):
    assert converters.verify(copy).ok
    for shard, place in zip(shards_of(copy), (5000, 50_000, -9), strict=True):
        data = bytearray(shard.read_bytes())
        data[place] ^= 1
        shard.write_bytes(data)
    problems = converters.verify(copy).problems
    assert [text.split("episode ")[1][0] for text in problems if ", episode " in text] == ["0", "3"]
    assert sum("has changed" in text for text in problems) == 3


def test_an_error_through_a_view_gives_both_numbers(copy):
    DAMAGE["zeroed"](shard := FILES["shard"](copy), None)
    view = pipeline.EpisodeSource(copy).select([5, 0, 3]).select([2, 1])
    for read in (lambda: view[0], lambda: pipeline.Loader(view, 4, 2).batch_at(0)):
        with pytest.raises(pipeline.DataError, match=rf"{shard.name}, episode 3: "):
            read()


@pytest.mark.parametrize(("old", "new"), [("zstd", "brotli"), ("int64", "float8"), ("xxh3-64", "blake3")])
def test_what_only_a_newer_release_knows_says_to_upgrade(copy, old, new):
    document = json.loads((copy / "manifest.json").read_text().replace(f'"{old}"', f'"{new}"'))
    write_manifest(copy, document)
    with pytest.raises(pipeline.DataError, match=f"{new}.*Upgrade"):
        pipeline.EpisodeSource(copy)
