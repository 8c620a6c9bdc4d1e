"""TFDS directories, written without TensorFlow."""

import json
import zlib

import fsspec
import numpy as np
import pytest

import converters
import pipeline
from tests.helpers import assert_same, coded, everything, example, framed, put


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"dtype": dtype, "encoding": encoding, "shape": {"dimensions": list(shape)}}}


def sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


STEP = {
    "action": tensor("float32", 2),
    "code": tensor("int32", encoding="zlib"),
    "say": {"text": {}},
    "twice": sequence(sequence(tensor("int64"))),
}
SCHEMA = {"featuresDict": {"features": {"steps": sequence({"featuresDict": {"features": STEP}})}}}


def record(number, say=b"go"):
    episode = coded(number, 3)
    steps = {
        "action": episode["action"],
        "code": [zlib.compress(code.tobytes()) for code in episode["code"].astype(np.int32)],
        "say": [say] * 3,
        "twice/ragged_flat_values": np.arange(4),
        "twice/ragged_row_lengths_0": np.array([1, 1, 1]),
        "twice/ragged_row_lengths_1": np.array([1, 1, 2]),
    }
    return example({f"steps/{name}": values for name, values in steps.items()})


def write(folder, splits, template="{SPLIT}-{SHARD_X_OF_Y}"):
    """`splits` has each shard's records, or None for a missing shard of one."""
    listed = []
    for split, shards in splits.items():
        counts = [1 if records is None else len(records) for records in shards]
        listed.append({"name": split, "shardLengths": counts, "filepathTemplate": template})
        for n, records in enumerate(shards):
            if records is not None:
                name = template.format(SPLIT=split, SHARD_X_OF_Y=f"{n:05}-of-{len(shards):05}", SHARD_INDEX=f"{n:05}")
                put(folder / name, framed(*records))
    put(folder / "features.json", json.dumps(SCHEMA).encode())
    put(folder / "dataset_info.json", json.dumps({"name": "d", "splits": listed}).encode())
    return folder


@pytest.mark.parametrize("template", ["{SPLIT}-{SHARD_X_OF_Y}", "{SPLIT}.{SHARD_INDEX}", "{SPLIT}/{SHARD_X_OF_Y}"])
@pytest.mark.parametrize(
    "splits", [{"train": [[record(0)], None, [record(1)]]}, {"train": [[record(0)], [record(1)]], "val": [None]}]
)
def test_a_missing_shard_is_refused_and_counted_once(tmp_path, template, splits):
    write(tmp_path / "in", splits, template)
    with pytest.raises(pipeline.DataError, match="lists this shard, but it is missing"):
        converters.convert(tmp_path / "in", tmp_path / "out")
    reports = converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip")
    assert [(report.split, report.episodes, report.skipped) for report in reports] == [("train", 2, 1)]


def test_a_shard_that_is_listed_as_empty_is_not_missing(tmp_path):
    write(tmp_path / "in", {"train": [[], [record(0)], []]})
    assert converters.convert(tmp_path / "in", tmp_path / "out")[0].episodes == 1
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok


def test_a_shard_that_git_lfs_has_not_fetched_is_named(tmp_path):
    write(tmp_path / "in", {"train": [[record(0)], [record(1)]]})
    put(tmp_path / "in" / "train-00001-of-00002", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(pipeline.DataError, match="00001-of-00002.*git lfs pull"):
        converters.convert(tmp_path / "in", tmp_path / "out")


def test_options_keep_the_ids_and_the_values(tmp_path):
    def converted(**options):
        converters.convert(tmp_path / "in", tmp_path / "out", merge_splits=True, overwrite=True, **options)
        source = pipeline.EpisodeSource(tmp_path / "out")
        assert ids in ([], source.ids.tolist())
        return source

    write(tmp_path / "in", {"train": [[record(0), record(1)]]})
    ids = []
    ids = converted().ids.tolist()
    assert converted(fps=5).fps.tolist() == [5, 5]
    assert list(converted(drop="twice").fields) == ["action", "code", "say"]
    assert list(converted(keep="twice").fields) == ["twice", "twice/ragged_row_lengths_1"]
    assert_same(converted(fields={"code": "float32"})[0]["code"], np.float32([1000, 1001, 1002]))


def test_one_text_in_another_encoding_does_not_turn_all_into_bytes(tmp_path):
    write(tmp_path / "in", {"train": [[record(0, b"caf\xe9"), record(1), record(2)]]})
    with pytest.raises(pipeline.DataError, match="record 0.*not UTF-8. Pass --field say=bytes, which gives 3"):
        converters.convert(tmp_path / "in", tmp_path / "out")
    converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip")
    assert [list(e["say"]) for e in everything(tmp_path / "out" / "train")] == [["go"] * 3] * 2


def test_more_shards_in_a_bucket_take_no_more_metadata_requests(tmp_path):
    asked, local = [], fsspec.filesystem("file")

    class Counted(fsspec.AbstractFileSystem):
        protocol, root_marker = "counted", "/"

        def info(self, path, **_):
            asked.append(path)
            return local.info(path)

        def ls(self, path, detail=True, **_):
            asked.append(path)
            return local.ls(path, detail)

        def cat_file(self, path, start=None, end=None, **_):
            return local.cat_file(path, start, end)

    def requests(shards):
        folder = write(tmp_path / str(shards), {"train": [[record(n)] for n in range(shards)]})
        asked.clear()
        assert converters.convert(f"counted://{folder}", tmp_path / f"out{shards}", workers=1)[0].episodes == shards
        return len(asked)

    fsspec.register_implementation("counted", Counted, clobber=True)
    assert requests(12) == requests(3)
