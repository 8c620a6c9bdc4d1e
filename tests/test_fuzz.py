"""Our parsers give a result or one of our errors, whatever they are fed. FUZZ_EXAMPLES=N makes a long random run."""

import contextlib
import copy
import functools
import gzip
import io
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import converters
import pipeline
from converters.readers import unpickle
from converters.readers.records import tensors, tfrecord
from tests.converters import inputs
from tests.helpers import coded, example, framed, index_of, put, video_example, write, write_manifest
from tests.store.test_store import png

pytestmark = pytest.mark.stress

OURS = (pipeline.DataError, pipeline.UsageError)
WORDS = st.sampled_from(
    ["", "-1", "0", "3", "raw", "zstd", "png", "offsets", "text", "bytes", "zlib", "uint8", "../x", "video"]
)
NUMBERS = st.integers(-2, 9) | st.sampled_from([2**31, 2**63, 10**30, 0.5, float("nan"), float("inf")])
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def mutated(data, document):
    document = copy.deepcopy(document)
    for _ in range(data.draw(st.integers(1, 2))):
        if found := list(places(document)):
            node, key = found[data.draw(st.integers(0, len(found) - 1))]
            if data.draw(st.integers(0, 4)):
                node[key] = data.draw(JSON)
            else:
                del node[key]
    return document


def mangled(data, original):
    result = bytearray(original)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(result)))
        new = data.draw(st.binary(max_size=4))
        result[at : at + data.draw(st.just(len(new)) | st.integers(0, 9))] = new
    return bytes(result)


@given(st.data(), st.sampled_from([bytes, gzip.compress]))
def test_framing_yields_only_records_that_were_written(data, wrap):
    records = [b"first", b"", b"third" * 9]
    file = mangled(data, wrap(framed(*records)))
    found = list(tfrecord.records(io.BytesIO(file), "file", len(file)))
    assert all(record.problem or record.data in records for record in found)
    if wrap is bytes:  # and nothing is passed over in silence
        assert any(record.problem for record in found) or framed(*(record.data for record in found)) == file


def converts_faithfully_or_is_refused(files, **options):
    convert_and_verify(tuple(files.items()), **options)


@functools.cache  # different draws often give the same files
def convert_and_verify(files, **options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, content in files:
            put(folder / "in" / file, content)
        try:
            converters.convert(folder / "in", folder / "out", workers=1, **options)
        except OURS as error:
            assert len(str(error)) > 20
        else:  # a flipped pixel inside an image file shows only when it is decoded
            problems = converters.verify(folder / "out", folder / "in").problems
            assert all("cannot be decoded" in p or "lie outside the episodes" in p for p in problems)


EPISODE = coded(0, 2, (2, 2))
FILES = list(map(png, EPISODE["video"]))
RECORDS = [
    video_example(EPISODE["video"], actions=EPISODE["code"]),
    example({"image": FILES, "action": EPISODE["action"], "name": "n"}),
    example({"name": "n"}, {"image": FILES, "action": EPISODE["action"]}),
    example({"0/a": 1, "1/a": 2, "0/b": "x", "1/b": "y"}),
]


@given(st.data(), st.sampled_from(RECORDS), st.integers(0, 2))
def test_records_with_valid_crcs(data, record, position):
    records = [record] * data.draw(st.integers(0, 2))
    records.insert(position, mangled(data, record))
    converts_faithfully_or_is_refused({"data": framed(*records)})


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"dtype": dtype, "encoding": encoding, "shape": {"dimensions": list(shape)}}}


def sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


STEPS = {
    "action": tensor("float32", "2"),
    "packed": tensor("int64", encoding="bytes"),
    "image": {"image": {"shape": {"dimensions": ["2", "2", "3"]}, "dtype": "uint8"}},
    "ragged": sequence(tensor("int32")),
}
OLD_TEXT = {"type": "tensorflow_datasets.core.features.text_feature.Text", "content": {}}
SCHEMA = {"featuresDict": {"features": {"steps": sequence({"featuresDict": {"features": STEPS}}), "name": OLD_TEXT}}}
INFO = {"name": "d", "fileFormat": "tfrecord", "splits": [{"name": "train", "shardLengths": ["1"]}]}
TFDS_RECORD = example(
    {
        "steps/action": EPISODE["action"],
        "steps/packed": [code.tobytes() for code in EPISODE["code"]],
        "steps/image": FILES,
        "steps/ragged/ragged_flat_values": np.arange(3),
        "steps/ragged/ragged_row_lengths_0": np.array([1, 2]),
        "name": "n",
    }
)


def tfds_files(schema=SCHEMA, info=INFO, record=TFDS_RECORD):
    documents = {"features.json": schema, "dataset_info.json": info}
    return {
        "d-train.tfrecord-00000-of-00001": framed(record),
        **{n: json.dumps(d).encode() for n, d in documents.items()},
    }


@given(st.data())
def test_schemas(data):
    converts_faithfully_or_is_refused(tfds_files(schema=mutated(data, SCHEMA)))


@given(st.data())
def test_dataset_info(data):
    converts_faithfully_or_is_refused(tfds_files(info=mutated(data, INFO)))


@given(st.data())
def test_tfds_records(data):
    converts_faithfully_or_is_refused(tfds_files(record=mangled(data, TFDS_RECORD)))


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


STEP_DICTS = [{"obs": {"rgb": EPISODE["video"][t]}, "action": EPISODE["action"][t], "say": "go"} for t in range(2)]
ARRAY_FILES = {
    "a.npz": saved(lambda file: np.savez_compressed(file, **EPISODE)),
    "a.npy": saved(lambda file: np.save(file, EPISODE["video"])),
}
STEP_FILES = {"a.npy": saved(lambda file: np.save(file, STEP_DICTS)), "a.pkl": pickle.dumps(STEP_DICTS)}
TIFF = inputs.image(EPISODE["video"][0], "TIFF")


def test_the_seeds_themselves_convert(tmp_path):
    """Or the tests that mangle them would meet nothing but refusals."""
    single = [*ARRAY_FILES.items(), *STEP_FILES.items(), *(("data", framed(record)) for record in RECORDS)]
    for number, files in enumerate([tfds_files(), {"0.tif": TIFF, "1.tif": TIFF}, *(dict([one]) for one in single)]):
        for name, content in files.items():
            put(tmp_path / f"in{number}" / name, content)
        assert converters.convert(tmp_path / f"in{number}", tmp_path / str(number))[0].steps == 2


@given(st.data(), st.sampled_from(list(ARRAY_FILES)))
def test_numpy_files(data, name):
    converts_faithfully_or_is_refused({name: mangled(data, ARRAY_FILES[name])})


@given(st.data(), st.sampled_from(list(STEP_FILES)))
def test_step_dicts(data, name):
    converts_faithfully_or_is_refused({name: mangled(data, STEP_FILES[name])})


@given(st.data())
def test_serialized_tensors(data):
    tensor = b"\x08\x01\x12\x08" + b"\x12\x02\x08\x02" * 2 + b"\x22\x10" + EPISODE["action"].tobytes()
    assert tensors.parse(tensor).tolist() == EPISODE["action"].tolist()
    records = [example({"action": own, "code": EPISODE["code"]}) for own in (tensor, mangled(data, tensor))]
    converts_faithfully_or_is_refused({"data": framed(*data.draw(st.permutations(records)))})


@given(st.data())
def test_tiff_frames(data):
    converts_faithfully_or_is_refused({"0.tif": mangled(data, TIFF)})


@settings(max_examples=settings.default.max_examples // 3 + 1)
@given(st.data())
def test_hdf5_files(data):
    file = io.BytesIO()
    with h5py.File(file, "w") as written:
        written.create_dataset("data/demo_0/video", data=EPISODE["video"], compression="gzip")
        written["data/demo_0/action"], written["mask/train"] = EPISODE["action"], np.array([b"demo_0"])
        written["data"].attrs["total"] = 2
    converts_faithfully_or_is_refused({"a.h5": mangled(data, file.getvalue())}, merge_splits=True)


SHAPES = st.lists(st.integers(0, 3), max_size=3).map(tuple)
TABLE_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "axes": st.sampled_from(["episode,step", "step,episode", "step", "none"]),
        "align": st.sampled_from(["pad", "trim"]),
        "episode_ends": st.just("ends"),
    },
)


@settings(max_examples=settings.default.max_examples // 3 + 1)  # HDF5 is slow to open
@given(st.dictionaries(st.sampled_from(["action", "ends", "is_first", "demo_0/x"]), SHAPES, min_size=1), TABLE_OPTIONS)
def test_hdf5_arrays_of_any_shapes(shapes, options):
    file = io.BytesIO()
    with h5py.File(file, "w") as written:
        written.update({name: np.arange(np.prod(shape, dtype=int)).reshape(shape) for name, shape in shapes.items()})
    converts_faithfully_or_is_refused({"a.h5": file.getvalue()}, **options)


@given(st.data(), st.integers(2, 5))
def test_pickles(data, protocol):
    value = {"raw_video": b"abc", "actions": EPISODE["action"], "more": {"n": np.int8(1), "list": [1.5, "x"]}}
    assert unpickle.load_dict(pickle.dumps(value, protocol))["raw_video"] == b"abc"
    with contextlib.suppress(pipeline.DataError):
        assert isinstance(unpickle.load_dict(mangled(data, pickle.dumps(value, protocol))), dict)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    episode = {**EPISODE, "image": FILES, "say": ["a", "b"]}, {"level": 1, "title": "t", "blob": b"x"}
    return Path(write(tmp_path_factory.mktemp("fuzz"), [episode] * 2, codecs={"video": "zstd"}).path)


def reads(dataset, document, index):
    """Or is refused. The checksums are made to match, so that the parsers behind them are reached."""
    with tempfile.TemporaryDirectory() as name, contextlib.suppress(*OURS):
        shutil.copytree(dataset, name, dirs_exist_ok=True)
        index_of(name).write_bytes(index)
        write_manifest(name, document)
        source = pipeline.EpisodeSource(name)
        for episode, length in enumerate(source.lengths):
            assert source.read(episode, 0, min(length, 5)).keys() == source.fields.keys()
        return True
    return False


def manifest_of(dataset):
    return {
        key: value for key, value in json.loads((dataset / "manifest.json").read_text()).items() if key != "checksum"
    }


def reads_with_index(dataset, index):
    document = manifest_of(dataset)
    for section in (document["index"]["table"], *document["index"]["columns"].values()):
        section["checksum"] = xxhash.xxh3_64_hexdigest(index[section["offset"] :][: section["size"]])
    return reads(dataset, document, index)


def test_an_edit_gets_past_the_checksums(dataset):
    index = index_of(dataset).read_bytes()
    assert reads_with_index(dataset, index[:8] + bytes(8) + index[16:])  # another id


@given(st.data())
def test_manifests(dataset, data):
    reads(dataset, mutated(data, manifest_of(dataset)), index_of(dataset).read_bytes())


@given(st.data())
def test_indexes(dataset, data):
    reads_with_index(dataset, mangled(data, index_of(dataset).read_bytes()))


@given(st.data())
def test_states(long_enough, data):
    loader = pipeline.Loader(pipeline.Mixture({"a": long_enough, "b": long_enough}), 4, 2, seed=3, num_threads=0)
    iterator, saved = iter(loader), loader.iter_from(4).get_state()
    state = mutated(data, saved)
    try:
        iterator.set_state(state)
    except OURS:
        assert iterator.sample == 0
    else:
        assert {**state, "sample": 8} == saved
        assert len(next(iterator)["code"]) == 2


@pytest.fixture(scope="module")
def statistics(source, tmp_path_factory):
    file = tmp_path_factory.mktemp("statistics") / "stats.json"
    source.stats("action").save(file)
    return json.loads(file.read_text())


@given(st.data())
def test_statistics_files(statistics, data):
    with tempfile.NamedTemporaryFile("w") as file, contextlib.suppress(*OURS):
        json.dump(mutated(data, statistics), file)
        file.flush()
        normalize = pipeline.Normalize("action", pipeline.Statistics.load(file.name))
        assert normalize(np.zeros((1, 2), np.float32)).shape == (1, 2)
