import io
import os
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import simplejpeg
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import pipeline
from pipeline import Field
from pipeline.base.dtypes import DTYPE_NAMES, as_dtype
from pipeline.store.format import container
from tests.helpers import assert_same, coded, everything, files_of, listing, write, write_coded

NUMERIC = [name for name in DTYPE_NAMES if name not in ("text", "bytes")]
BLOCK = container.BLOCK_DATA


def random_array(rng, shape, dtype):
    dtype = as_dtype(dtype)
    if dtype.char in "gG":  # some of their bytes are padding
        return (rng.random(shape) / np.longdouble(3) * np.ones(shape, dtype)).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)


def png(pixels):
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "png")
    return data.getvalue()


def all_records(folder):
    records = []
    for shard in sorted(Path(folder).glob("*.array_record")):
        reader = ArrayRecordReader(str(shard))
        assert reader.ok()
        records += reader.read_all()
        reader.close()
    return records


field_specs = st.tuples(
    st.sampled_from(NUMERIC),
    st.sampled_from([(), (0,), (3,), (2, 0, 3), (5, 7), (300,), (1100,), (70, 100, 3)]),
    st.sampled_from(["raw", "raw", "lz4", "zstd"]),
    st.booleans(),
)


@settings(max_examples=60)
@given(st.lists(field_specs, max_size=5), st.lists(st.integers(0, 25), min_size=1, max_size=4), st.randoms())
def test_any_fields_come_back_whole_and_in_ranges(specs, lengths, random):
    rng = np.random.default_rng(0)
    fields = {
        f"f{i}": Field(d, s, per_step, c) for i, (d, s, c, per_step) in enumerate([("int8", (), "raw", True), *specs])
    }
    stored = [
        {n: random_array(rng, (length, *f.shape) if f.per_step else f.shape, f.dtype_name) for n, f in fields.items()}
        for length in lengths
    ]
    parts = [tuple({n: v for n, v in e.items() if fields[n].per_step == k} for k in (True, False)) for e in stored]
    with tempfile.TemporaryDirectory() as folder:
        source = write(
            folder,
            parts,
            fields=fields,
            shard_size=1 << 20,
            compress_together=dict.fromkeys(fields, random.randint(1, 4)),
        )
        assert source.fields == fields
        assert source.lengths.tolist() == lengths
        for number, (steps, metadata) in enumerate(parts):
            assert_same(source[number], stored[number])
            start = random.randint(0, lengths[number])
            stop = random.randint(start, lengths[number])
            assert_same(source.read(number, start, stop), {**{n: v[start:stop] for n, v in steps.items()}, **metadata})


near_edges = st.sampled_from([120, 16_376, BLOCK - 100, BLOCK, 2 * BLOCK - 100]).flatmap(
    lambda n: st.integers(n - 15, n + 30)
)


@given(st.lists(st.integers(1, 300) | near_edges, min_size=1, max_size=8))
def test_offsets_agree_with_what_array_record_writes(sizes):
    records = [os.urandom(size + 8) for size in sizes]
    with tempfile.NamedTemporaryFile() as file:
        writer = ArrayRecordWriter(file.name, container.OPTIONS)
        for record in records:
            writer.write(record)
        writer.close()
        data = np.fromfile(file.name, np.uint8)
    at = container.FIRST_CHUNK
    for size, record in zip(sizes, records, strict=True):
        assert data[container.position(at + container.lead(size) + np.arange(size))].tobytes() == record[4:-4]
        at += container.chunk_size(size)


@settings(max_examples=40)
@given(
    st.integers(2049, 3000) | near_edges.filter(lambda n: n > 4096),
    st.lists(st.integers(0, 30), min_size=1, max_size=3),
)
def test_direct_reads_equal_array_record_readers(size, lengths):
    rng = np.random.default_rng(size)
    with tempfile.TemporaryDirectory() as folder:
        source = write(folder, [{"x": rng.integers(0, 256, (n, size), np.uint8)} for n in lengths])
        ours = [step.tobytes() for episode in range(len(source)) for step in source[episode]["x"]]
        assert ours == [record[4:-4] for record in all_records(folder)]


def test_a_block_header_may_fall_on_any_byte_around_a_payload(tmp_path):
    for size in range(BLOCK - 155, BLOCK - 80):
        steps = np.random.default_rng(size).integers(0, 256, (2, size), np.uint8)
        source = write(tmp_path / str(size), [{"x": steps}])
        for start, stop in ((0, 1), (1, 2), (0, 2)):
            assert_same(source.read(0, start, stop)["x"], steps[start:stop])


def test_an_episode_of_many_records_comes_back(tmp_path):
    episode = coded(0, 1500, (30, 30))
    assert_same(write(tmp_path, [episode])[0], episode)


@pytest.mark.parametrize("codec", ["raw", "lz4", "zstd"])
def test_values_of_varying_size_come_back(tmp_path, codec):
    steps = {
        "text": ["", "naïve ☃", "nul\0"],
        "blob": [b"\0\0", b"", b"\xff" * 70_000],
        "ragged": [np.zeros((0, 2), np.int16), np.ones((3, 2), np.int16), np.ones((1, 2), np.int16)],
        "words": [["a"], [], ["b", "c"]],
        "half": np.ones((3, 2), ml_dtypes.bfloat16),
    }
    metadata = {"captions": ["one", "two"], "note": "x", "payload": b"\x01", "goal": np.ones((50, 50, 3), np.uint8)}
    empty = {name: values[:0] for name, values in steps.items()}
    source = write(
        tmp_path, [(steps, metadata), (empty, {**metadata, "captions": []})], codecs=dict.fromkeys(steps, codec)
    )
    assert_same(source[0], {**steps, **metadata})
    assert_same(source.read(0, 1, 3, "ragged"), {"ragged": steps["ragged"][1:]})
    assert_same(source[1], {**empty, **metadata, "captions": []})
    assert source.fields["ragged"].shape == (None, 2)


def test_image_files_keep_their_bytes(tmp_path):
    video = coded(3, 4, (16, 24))["video"]
    jpegs = [simplejpeg.encode_jpeg(frame) for frame in video]
    varied = [frame[: 4 + i] for i, frame in enumerate(video)]
    source = write(tmp_path, [({"a": jpegs, "b": list(map(png, varied))}, {"goal": png(video[0])})])
    assert {name: field.codec for name, field in source.fields.items()} == {"a": "jpeg", "b": "png", "goal": "png"}
    decoded = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in jpegs])
    assert_same(source[0], {"a": decoded, "b": varied, "goal": video[0]})
    assert {*jpegs, *map(png, varied)} <= {record[4:-4] for record in all_records(tmp_path)}


@pytest.mark.parametrize(
    ("dtype", "channels"), [("uint8", 1), ("uint8", 2), ("uint8", 4), ("uint16", 1), ("uint16", 3), ("float32", 1)]
)
def test_png_is_lossless(tmp_path, dtype, channels):
    frames = random_array(np.random.default_rng(0), (2, 5, 3, channels), dtype)
    assert_same(write(tmp_path, [{"x": frames}], codecs={"x": "png"})[0], {"x": frames})


def test_pieces_make_the_same_files_as_a_whole_episode(tmp_path):
    episode = {**coded(1, 500), "text": [str(i) for i in range(500)]}
    options = {"codecs": {"video": "zstd"}, "shard_size": 1000}
    write(tmp_path / "whole", [(episode, {"level": 1})], **options)

    def pieces():
        reused = np.empty_like(episode["video"])
        for start, stop in ((0, 1), (1, 1), (1, 333), (333, 500)):
            reused[: stop - start] = episode["video"][start:stop]
            yield {**{name: values[start:stop] for name, values in episode.items()}, "video": reused[: stop - start]}

    with pipeline.EpisodeWriter(tmp_path / "pieces", **options) as writer:
        writer.write_pieces(pieces(), {"level": 1})
    assert files_of(tmp_path / "pieces") == files_of(tmp_path / "whole")


def test_ids_follow_content_and_not_codecs(tmp_path):
    sources = [write_coded(tmp_path / codec, [3, 3, 9], codecs={"video": codec}) for codec in ("raw", "zstd", "jpeg")]
    assert len({source.fingerprint for source in sources}) == 1
    assert len(set(sources[0].ids)) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": np.zeros((4, 3), np.float32)}, r"'action'.*\(2,\).*\(3,\).*Field"),
        ({"code": np.full(4, 0.5)}, "'code'.*float64"),
        ({"action": np.full((4, 2), 0.1)}, "'action'.*float64"),
        ({"code": np.full(4, 2**63, np.uint64)}, "'code'.*uint64"),
        ({"code": np.arange(5)}, "number of steps"),
        ({"code": ["a"] * 4}, "'code'.*text"),
        ({"code": 7}, "one value per step"),
        ({"code": [None] * 4}, "NoneType"),
        ({"more": np.arange(4)}, "'more'"),
    ],
)
def test_a_refused_episode_leaves_the_writer_usable(tmp_path, change, message):
    with pipeline.EpisodeWriter(tmp_path) as writer:
        writer.write(coded(0, 4))
        with pytest.raises(pipeline.DataError, match=message):
            writer.write({**coded(1, 4), **change})
        writer.write(coded(2, 4))
    assert_same(everything(tmp_path), [coded(0, 4), coded(2, 4)])


def test_odd_arrays_are_stored_by_value(tmp_path):
    values = np.arange(24).reshape(4, 3, 2)
    steps = {"big": values.astype(">i4"), "fortran": np.asfortranarray(values), "strided": values[::-1, ::2]}
    assert_same(write(tmp_path, [steps])[0], {**steps, "big": values.astype(np.int32)})


def test_an_interrupted_writer_leaves_an_unfinished_dataset(tmp_path):
    with pytest.raises(ZeroDivisionError), pipeline.EpisodeWriter(tmp_path, shard_size=1) as writer:
        for episode in range(3):
            writer.write(coded(episode, 4))
        raise ZeroDivisionError
    with pytest.raises(pipeline.DataError, match="unfinished"):
        pipeline.EpisodeSource(tmp_path)
    assert len(write(tmp_path, [coded(5, 2)])) == 1
    assert listing(tmp_path) == ["index-00000.bin", "manifest.json", "shard-00000-00000-00000.array_record"]


def test_a_dataset_is_only_replaced_on_request(tmp_path):
    write(tmp_path, [coded(0, 2)], attributes={"fps": np.int64(10)})
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(pipeline.UsageError, match="overwrite=True"):
        pipeline.EpisodeWriter(tmp_path)
    assert pipeline.EpisodeSource(tmp_path).attributes == {"fps": 10}
    assert write(tmp_path, [coded(0, 3)], overwrite=True).lengths.tolist() == [3]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_changed_container_layout_is_caught_before_publishing(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "OPTIONS", "group_size:2,uncompressed")
    with pytest.raises(OSError, match="did not read back"):
        write(tmp_path, [coded(0, 50)])
    assert not list(tmp_path.glob("*.array_record"))


def test_parts_join_in_order_and_keep_ids(tmp_path, source):
    def write_part(part, fail=False):
        with pipeline.EpisodeWriter(tmp_path, part=(part, 4), shard_size=1) as writer:
            for episode in np.array_split(range(len(source)), [5, 5, 9])[part]:
                writer.write({"latent": source[episode]["code"]}, {"level": episode}, id=source.ids[episode])
            if fail:
                raise ZeroDivisionError

    for part in (3, 1, 0):
        write_part(part)
    with pytest.raises(ZeroDivisionError):
        write_part(2, fail=True)
    with pytest.raises(pipeline.DataError, match="part 2 of 4"):
        pipeline.join_parts(tmp_path)
    write_part(2)
    for _ in range(2):
        pipeline.join_parts(tmp_path)
    latents = pipeline.EpisodeSource(tmp_path)
    assert latents.fingerprint == source.fingerprint
    assert latents.column("level").tolist() == list(range(len(source)))
    assert_same([episode["latent"] for episode in latents], [episode["code"] for episode in source])


def test_parts_that_disagree_or_collide_are_refused(tmp_path):
    with pipeline.EpisodeWriter(tmp_path, part=(0, 2)) as writer:
        writer.write({"x": np.zeros(2, np.int32)})
        with pytest.raises(pipeline.UsageError, match="Another writer"):
            pipeline.EpisodeWriter(tmp_path, part=(0, 2))
    with pipeline.EpisodeWriter(tmp_path, part=(1, 2)) as writer:
        writer.write({"x": np.zeros(2, np.float32)})
    with pytest.raises(pipeline.DataError, match=r"'x' is float32.*part 1"):
        pipeline.join_parts(tmp_path)


def test_overwriting_waits_for_a_good_episode_and_respects_a_live_writer(tmp_path):
    write(tmp_path, [coded(0, 2)])
    with pytest.raises(pipeline.UsageError, match="Did you mean 'video'"):
        write(tmp_path, [coded(1, 3)], codecs={"vidoe": "zstd"}, overwrite=True)
    assert_same(everything(tmp_path), [coded(0, 2)])
    with pipeline.EpisodeWriter(tmp_path, overwrite=True) as writer:
        writer.write(coded(2, 4))
        with pytest.raises(pipeline.UsageError, match="Another writer"):
            pipeline.EpisodeWriter(tmp_path, overwrite=True)
    assert_same(everything(tmp_path), [coded(2, 4)])


@pytest.mark.parametrize(
    ("episode", "fields", "message"),
    [
        (({"x": [1]}, {"tags": []}), {}, "Declare"),
        ({"x": pipeline.EncodedImages([])}, {}, "Declare"),
        ({"x": [1]}, {"x": Field(int, per_step=False)}, "as metadata"),
    ],
)
def test_types_are_not_guessed_from_nothing(tmp_path, episode, fields, message):
    with pytest.raises(pipeline.DataError, match=message):
        write(tmp_path, [episode], fields=fields)
