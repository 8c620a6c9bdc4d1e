"""TensorFlow and TFDS as the oracle. These tests share a file so that one process imports them."""

import io
import json
import runpy

import numpy as np
import pytest
import simplejpeg

import converters
import pipeline
from tests.helpers import ROOT, assert_same, coded, episodes, everything, framed, put
from tests.store.test_store import png

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


def flatten(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix.removeprefix("steps/")[:-1]: tree}
    return {key: leaf for name, child in tree.items() for key, leaf in flatten(child, f"{prefix}{name}/").items()}


def as_ours(value):
    """TensorFlow's value in the form that a source gives."""
    if hasattr(value, "row_splits"):
        return [as_ours(row) for row in value]
    value = value.numpy() if hasattr(value, "numpy") else value
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [as_ours(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value


def read_with_tfds(tf, features, record):
    decoded = features.deserialize_example(record)
    if isinstance(decoded.get("steps"), tf.data.Dataset):
        steps = [flatten(step) for step in decoded.pop("steps")]
        columns = {name: [as_ours(step[name]) for step in steps] for name in steps[0]}
        decoded |= {n: np.stack(c) if isinstance(c[0], np.ndarray | np.generic) else c for n, c in columns.items()}
    return {name: as_ours(value) for name, value in flatten(decoded).items()}


def assert_equal_to_tfds(tf, features, records, folder):
    source = pipeline.EpisodeSource(folder)
    assert len(source) == len(records)
    for found, record in zip(source, records, strict=True):
        expected = read_with_tfds(tf, features, record)
        raw = tf.train.Example.FromString(record).features.feature
        for name in (name for name, field in source.fields.items() if field.codec == "jpeg"):
            files, channels = raw[f"steps/{name}"].bytes_list.value, source.fields[name].shape[2]
            accurate = np.stack([tf.io.decode_jpeg(file, channels, dct_method="INTEGER_ACCURATE") for file in files])
            assert found[name].shape == expected.pop(name).shape
            assert np.abs(found.pop(name).astype(int) - accurate).max() <= 2
        assert_same(found, expected)


def made_up(tfds, feature, rng):
    """A value for any feature. Sequences of unknown length get 3 items, or 0 to 2 when nested."""
    kinds = tfds.features

    def make(feature, depth):
        if isinstance(feature, kinds.FeaturesDict):
            return {name: make(child, depth) for name, child in feature.items()}
        if isinstance(feature, kinds.Video):
            return [make(feature.feature, depth + 1) for _ in range(feature.shape[0] or 3)]
        if isinstance(feature, kinds.Sequence):
            return [
                make(feature.feature, depth + 1) for _ in range(feature._length or (rng.integers(3) if depth else 3))
            ]
        shape = [side or 3 if side != 0 else 0 for side in feature.shape]
        if feature.np_dtype in (np.str_, np.object_):
            return np.full(shape, f"é{rng.integers(99)}", object)[()]
        values = rng.random(shape) * (
            2 if feature.np_dtype == np.bool_ else 60_000 if feature.np_dtype == np.uint16 else 100
        )
        values = values.astype(int) if feature.np_dtype == np.bool_ else values
        return values.astype(feature.np_dtype) if shape else values.astype(feature.np_dtype).item()

    return make(feature, 0)


def convert_with(tmp_path, features, values, **options):
    records = [features.serialize_example(value) for value in values]
    put(tmp_path / "in" / "shard", framed(*records))
    if "schema" not in options:
        features.save_config(tmp_path / "in")
    converters.convert(tmp_path / "in", tmp_path / "out", **options)
    return records


def test_every_kind_of_feature(tmp_path, tf, tfds):
    f, rng = tfds.features, np.random.default_rng(0)
    steps = {
        **{
            f"plain_{d}": f.Tensor(shape=(2, 3), dtype=np.dtype(d).type)
            for d in ("bool", "int8", "uint32", "float16", "float64")
        },
        **{
            f"{e}_{d}": f.Tensor(shape=(4,), dtype=np.dtype(d).type, encoding=e)
            for e in ("bytes", "zlib")
            for d in ("int16", "float64")
        },
        "scalar": f.Scalar(dtype=np.float32),
        "a/b": {"text": f.Text(), "strings": f.Tensor(shape=(2,), dtype=np.str_)},
        "jpeg": f.Image(shape=(16, 24, 3), encoding_format="jpeg"),
        "grey_jpeg": f.Image(shape=(16, 24, 1), encoding_format="jpeg"),
        "png": f.Image(shape=(5, 7, 4)),
        "depth16": f.Image(shape=(5, 7, 1), dtype=np.uint16),
        "depth32": f.Image(shape=(5, 7, 1), dtype=np.float32),
    }
    outside = {
        "goal": f.Image(shape=(4, 4, 3)),
        "captions": f.Sequence(f.Text()),
        "huge": f.Scalar(dtype=np.uint64),
        "label": f.ClassLabel(num_classes=200),
    }
    features = f.FeaturesDict({"steps": f.Dataset(steps), "meta": outside, "nothing": {}})
    values = [made_up(tfds, features, rng) for _ in range(2)]
    values[0]["meta"]["huge"] = np.uint64(2**64 - 1)
    assert_equal_to_tfds(tf, features, convert_with(tmp_path, features, values), tmp_path / "out")


def test_what_only_the_written_values_can_vouch_for(tmp_path, tfds):
    """TFDS writes these, but its own reader fails on some of them."""
    f = tfds.features
    steps = {
        "one_unknown": f.Tensor(shape=(None, 2), dtype=np.int32, encoding="zlib"),
        "two_unknown": f.Tensor(shape=(None, None), dtype=np.float32, encoding="bytes"),
        "zero": f.Tensor(shape=(0,), dtype=np.float32),
        "ragged": f.Sequence(f.Tensor(shape=(2,), dtype=np.int64)),
        "twice": f.Sequence(f.Sequence(np.int64)),
        "clip": f.Video(shape=(2, 3, 3, 1)),
        "any_size": f.Image(shape=(None, None, 3)),
        "binary": f.Tensor(shape=(), dtype=np.str_),
        "x": np.int64,
    }
    features = f.FeaturesDict(
        {"steps": f.Dataset(steps), "x": np.int32, "maybe": f.Tensor(shape=(), dtype=np.int32, optional=True)}
    )
    written = [
        {
            "one_unknown": np.full((t, 2), t, np.int32),
            "two_unknown": np.full((t + 1, 2 * t), t, np.float32),
            "zero": np.zeros(0, np.float32),
            "ragged": np.full((t, 2), t),
            "twice": [[t] * k for k in range(t + 1)],
            "clip": np.arange(t, t + 18, dtype=np.uint8).reshape(2, 3, 3, 1),
            "any_size": np.full((t + 1, 2, 3), t, np.uint8),
            "binary": b"\xff" + bytes(t),
            "x": t,
        }
        for t in range(3)
    ]
    convert_with(tmp_path, features, [{"steps": written, "x": 5, "maybe": None}, {"steps": [], "x": 6, "maybe": 2}])
    found, empty = everything(tmp_path / "out")
    for name in steps.keys() - {"twice", "x"}:
        assert_same(list(found[name]), [step[name] for step in written])
    assert [v.tolist() for v in found["twice"]] == [[], [1], [2, 2, 2]]
    assert [v.tolist() for v in found["twice/ragged_row_lengths_1"]] == [[0], [0, 1], [0, 1, 2]]
    assert (found["steps/x"].tolist(), found["x"], found["maybe"]) == ([0, 1, 2], 5, -(2**31))
    assert (len(empty["ragged"]), empty["clip"].shape, empty["maybe"]) == (0, (0, 2, 3, 3, 1), 2)


def test_a_plain_tensor_of_unknown_width(tmp_path, tfds):
    f = tfds.features
    features = f.FeaturesDict({"steps": f.Dataset({"wide": f.Tensor(shape=(None,), dtype=np.int64), "x": np.int64})})
    convert_with(tmp_path, features, [{"steps": [{"wide": np.arange(n), "x": 0}] * 3} for n in (4, 2)])
    assert_same([e["wide"] for e in everything(tmp_path / "out")], [[np.arange(n)] * 3 for n in (4, 2)])


@pytest.mark.parametrize("channels", [1, 4])
def test_open_channels_and_variable_translations(tmp_path, tfds, channels):
    kinds = tfds.features
    step = {"image": kinds.Image(shape=(4, 5, None)), "say": kinds.TranslationVariableLanguages(["de", "en"])}
    pixels = np.arange(20 * channels, dtype=np.uint8).reshape(4, 5, channels)
    steps = [{"image": pixels, "say": {"de": "los", "en": "go"}}] * 2
    convert_with(tmp_path, kinds.FeaturesDict({"steps": kinds.Dataset(step)}), [{"steps": steps}])
    episode = pipeline.EpisodeSource(tmp_path / "out")[0]
    assert_same(episode["image"][1], pixels)
    assert (episode["say/language"][1].tolist(), episode["say/translation"][1].tolist()) == (
        ["de", "en"],
        ["los", "go"],
    )


def test_images_are_read_by_their_bytes_in_the_declared_channels(tmp_path, tf, tfds):
    frame = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)
    files = [
        png(frame[..., 0]),
        png(frame),
        png(frame[..., :3]),
        png(frame[..., :2]),
        simplejpeg.encode_jpeg(frame[..., :3].copy()),
    ]
    images = {str(c): tfds.features.Image(shape=(8, 8, c), encoding_format="png") for c in (1, 3)}
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(images)})
    convert_with(tmp_path, features, [{"steps": [{name: io.BytesIO(file) for name in images} for file in files]}])
    (found,) = everything(tmp_path / "out")
    for channels in (1, 3):
        expected = [tf.io.decode_jpeg(file, channels, dct_method="INTEGER_ACCURATE") for file in files]
        assert np.abs(found[str(channels)].astype(int) - np.stack(expected)).max() <= (channels == 1)


SCHEMAS = "bair berkeley kuka maniskill moving_mnist mt_opt rlu_atari robomimic robonet tidybot"


@pytest.mark.parametrize("name", SCHEMAS.split())
@pytest.mark.stress
def test_published_schemas_round_trip(tmp_path, tf, tfds, samples, name):
    (schema,) = (samples / "tfds_schemas").glob(f"{name}*")
    features = tfds.features.FeatureConnector.from_json(json.loads(schema.read_text()))
    values = [made_up(tfds, features, np.random.default_rng(seed)) for seed in range(2)]
    records = convert_with(tmp_path, features, values, schema=schema, gaps="join")  # is_first is random
    if name == "tidybot":  # TFDS gives a ragged step as a plain tensor
        assert_same(
            [list(e["observation/receptacles"]) for e in everything(tmp_path / "out")],
            [[s["observation"]["receptacles"] for s in v["steps"]] for v in values],
        )
    assert_equal_to_tfds(tf, features, records, tmp_path / "out")
    if name == "robonet":
        assert pipeline.EpisodeSource(tmp_path / "out").fields["actions"] == pipeline.Field("float32", (5,))


@pytest.fixture
def rlds(tmp_path, tfds):
    """A TFDS directory with two splits."""
    f, folder = tfds.features, tmp_path / "robot" / "1.0.0"
    steps = {
        "observation": {"image_0": f.Image(shape=(8, 6, 3))},
        "action": f.Tensor(shape=(2,), dtype=np.float32),
        "language_instruction": f.Text(),
    }
    features = f.FeaturesDict({"steps": f.Dataset(steps)})
    for split, shard, count in (("train", 0, 2), ("train", 1, 2), ("val", 0, 1)):
        episode = coded(shard, 5)
        value = {
            "steps": [
                {"observation": {"image_0": v}, "action": a, "language_instruction": "go"}
                for v, a in zip(episode["video"], episode["action"], strict=True)
            ]
        }
        put(
            folder / f"robot-{split}.tfrecord-{shard:05}-of-{count:05}",
            framed(*[features.serialize_example(value)] * 2),
        )
    splits = [tfds.core.SplitInfo("train", [2, 2], 0), tfds.core.SplitInfo("val", [2], 0)]
    tfds.folder_dataset.write_metadata(data_dir=folder, features=features, split_infos=splits, check_data=False)
    return folder


def test_a_tfds_directory_is_held_to_its_metadata(tmp_path, rlds):
    schema, shard = rlds / "features.json", rlds / "robot-train.tfrecord-00001-of-00002"
    schema.write_bytes(schema.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert [(r.split, r.episodes) for r in converters.convert(rlds.parent, tmp_path / "a")] == [
        ("train", 4),
        ("val", 2),
    ]
    assert converters.verify(tmp_path / "a", rlds).ok
    with pytest.raises(pipeline.UsageError, match="train, val"):
        pipeline.EpisodeSource(tmp_path / "a")
    for kept in (shard.stat().st_size // 2, 0):
        shard.write_bytes(shard.read_bytes()[:kept])
        with pytest.raises(pipeline.DataError, match=rf"00001-of-00002, record {int(kept > 0)} .*lists 2"):
            converters.convert(rlds, tmp_path / "b")
    shard.unlink()
    with pytest.raises(pipeline.DataError, match="00001-of-00002: .* missing"):
        converters.convert(rlds, tmp_path / "b")
    assert [(r.split, r.episodes) for r in converters.convert(rlds / "*train*", tmp_path / "c")] == [("", 2)]


def test_tfds_in_array_record_files(tmp_path, tf, rlds):
    from array_record.python.array_record_module import ArrayRecordWriter

    converters.convert(rlds, tmp_path / "expected")
    for shard in rlds.glob("*.tfrecord*"):
        writer = ArrayRecordWriter(str(shard).replace(".tfrecord", ".array_record"), "group_size:1")
        for record in tf.data.TFRecordDataset(str(shard)).as_numpy_iterator():
            writer.write(record)
        writer.close()
        shard.unlink()
    info = rlds / "dataset_info.json"
    info.write_text(info.read_text().replace('"tfrecord"', '"array_record"'))
    converters.convert(rlds, tmp_path / "found")
    assert_same(everything(tmp_path / "found" / "train"), everything(tmp_path / "expected" / "train"))


def test_the_robot_example(tmp_path, rlds):
    loader, actions = runpy.run_path(str(ROOT / "examples" / "robot_policy.py"))["make_loader"](rlds, tmp_path / "out")
    batch, plan = loader.batch_at(0), loader.plan(0)
    assert batch["observation/image_0"].shape == (32, 2, 64, 64, 3)
    assert np.array_equal(batch["_mask/action"].sum(axis=1), 5 - plan.start)
    assert np.abs(batch["action"][..., 0]).max() == 1
    np.testing.assert_allclose(actions.inverse(batch["action"])[:, 0, 0], 1000 * (plan.episode // 2 + 1) + plan.start)


def records_of(tf, path, compression=""):
    return list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator())


def values_of(feature):
    kind = feature.WhichOneof("kind")
    values = list(getattr(feature, kind).value) if kind else []
    return values if kind == "bytes_list" else np.array(values, np.int64 if kind == "int64_list" else np.float32)


def features_of(tf, record):
    return {key: values_of(feature) for key, feature in tf.train.Example.FromString(record).features.feature.items()}


def follow_the_advice(path, out, *flags):
    """Converts with flags, each of which the refusal without them must have named."""
    if flags:
        refusal = episodes("convert", path, "--out", out)
        assert refusal.status in (1, 2)
        assert all(flag.rpartition("/")[2] in refusal.err for flag in map(str, flags) if not flag.endswith(".json"))
    assert episodes("convert", path, "--out", out, *flags).status == 0
    assert episodes("verify", out, "--against", path).status == 0


def assert_same_numbers(found, expected):
    """Lists are flat, so shapes are checked apart."""
    assert_same(
        {name: np.ravel(value) for name, value in found.items()},
        {name: np.ravel(value) for name, value in expected.items()},
    )


def test_bridge(tmp_path, tf, tfds, samples):
    follow_the_advice(samples / "octo_bridge_old", tmp_path)
    folder = samples / "octo_bridge_old" / "bridge_dataset" / "1.0.0"
    for split in ("train", "val"):
        records = records_of(tf, folder / f"bridge_dataset-{split}.tfrecord-00000-of-00001")
        assert_equal_to_tfds(tf, tfds.builder_from_directory(folder).info.features, records, tmp_path / split)
    batch = pipeline.Loader(pipeline.EpisodeSource(tmp_path / "train"), 4, 8).batch_at(0)
    assert batch["observation/image_0"].shape == (8, 4, 64, 64, 3)


def test_mt_opt(tmp_path, tf, tfds, samples):
    schema = samples / "tfds_schemas" / "mt_opt__rlds__1.0.0.features.json"
    follow_the_advice(samples / "mt_opt_rlds", tmp_path, "--schema", schema)
    features = tfds.features.FeatureConnector.from_json(json.loads(schema.read_text()))
    assert_equal_to_tfds(tf, features, records_of(tf, next(samples.glob("mt_opt_rlds/*/*"))), tmp_path)


def test_bair(tmp_path, tf, samples):
    cameras = ("image_aux1/encoded", "image_main/encoded")
    follow_the_advice(
        samples / "bair", tmp_path, *(word for name in cameras for word in ("--field", f"{name}=uint8:64x64x3"))
    )
    for split in ("train", "test"):
        stored = features_of(tf, records_of(tf, next((samples / "bair" / split).iterdir()))[0])
        expected = {
            name: np.stack([stored[f"{t}/{name}"] for t in range(30)]) for name in ("action", "endeffector_pos")
        }
        for name in cameras:
            expected[name] = (
                tf.io.decode_raw([stored[f"{t}/{name}"][0] for t in range(30)], tf.uint8).numpy().reshape(30, 64, 64, 3)
            )
        assert_same(everything(tmp_path / split), [expected])


def test_starcraft(tmp_path, tf, samples):
    follow_the_advice(samples / "starcraft", tmp_path, "--field", "rgb_screen=uint8:?x?x3")
    for split in ("train", "valid", "test"):
        files = sorted((samples / "starcraft").glob(f"*{split}*"))
        for found, file in zip(everything(tmp_path / split), files, strict=True):
            record = tf.train.SequenceExample.FromString(records_of(tf, file)[0])
            frames = [
                tf.io.decode_png(f.bytes_list.value[0]).numpy()
                for f in record.feature_lists.feature_list["rgb_screen"].feature
            ]
            assert_same(found.pop("rgb_screen"), frames)
            assert_same_numbers(found, {key: values_of(feature) for key, feature in record.context.feature.items()})


def test_dmlab(tmp_path, tf, samples):
    follow_the_advice(samples / "rlu_dmlab", tmp_path)
    records = records_of(tf, next(samples.glob("rlu_dmlab/*/*/*")), "GZIP")
    for found, record in zip(everything(tmp_path), records, strict=True):
        expected = features_of(tf, record)
        expected["observations_pixels"] = np.stack([tf.io.decode_png(file) for file in expected["observations_pixels"]])
        assert_same_numbers(found, expected)
        assert (found["observations_action"].shape, found["episode_id"].shape) == ((181, 15), ())


def test_locomotion(tmp_path, tf, samples):
    camera = "observation/walker/egocentric_camera"
    follow_the_advice(samples / "rlu_locomotion", tmp_path, "--field", f"{camera}=uint8:64x64x3")
    records = records_of(tf, next(samples.glob("rlu_locomotion/*/*")), "GZIP")
    for found, record in zip(everything(tmp_path), records, strict=True):
        expected = features_of(tf, record)
        assert_same_numbers(found, {**expected, camera: tf.io.decode_raw(expected[camera], tf.uint8).numpy()})
        assert found["action"].shape == (len(expected["reward"]), 56)


def test_kitchen(tmp_path, tf, samples):
    flags = ["--episode-start", "step_type=0", "--field", "step_type=int32", "--field", "next_step_type=int32"]
    follow_the_advice(samples / "ibc_kitchen", tmp_path, *flags)
    steps = [
        features_of(tf, record) for record in records_of(tf, samples / "ibc_kitchen" / "kitchen-complete-v0_0.tfrecord")
    ]
    expected = {
        name: np.stack([np.frombuffer(s[name][0], np.int32) if "type" in name else s[name] for s in steps])
        for name in steps[0]
    }
    found = everything(tmp_path)
    assert [len(episode["reward"]) for episode in found] == [184, 185, 191, 195]
    assert_same_numbers({name: np.concatenate([episode[name] for episode in found]) for name in found[0]}, expected)


def test_torchdata(tmp_path, tf, samples):
    file = samples / "torchdata" / "sequence_example.tfrecord"
    follow_the_advice(file, tmp_path)
    for found, data in zip(everything(tmp_path), records_of(tf, file), strict=True):
        record = tf.train.SequenceExample.FromString(data)
        expected = {key: values_of(feature) for key, feature in record.context.feature.items()}
        expected |= {
            key: np.stack([values_of(f) for f in steps.feature])
            for key, steps in record.feature_lists.feature_list.items()
        }
        assert_same(found, {**expected, "x_byte": "test str", "x_byte_seq": ["test str"] * len(expected["x_byte_seq"])})


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("tetrominoes", "no episodes"),
        ("torchdata", "plain Example, but.*SequenceExamples"),
        ("torchdata/example.tfrecord", "Nothing shows a time axis"),
        ("grain_digits", "(?s)no tf.train.Example.*--reader"),
        ("tfds_schemas", "no episodes"),
    ],
)
def test_samples_that_must_be_refused(tmp_path, samples, name, reason):
    with pytest.raises((pipeline.DataError, pipeline.UsageError), match=reason):
        converters.convert(samples / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def clips_by_pyav(samples):
    import av

    for file in sorted((samples / "clips").iterdir()):
        with av.open(str(file)) as container:
            yield np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
@pytest.mark.parametrize("real", [False, True])
def test_raw_video_written_by_tensorflow_comes_back_byte_for_byte(tmp_path, tf, request, compression, real):
    videos = [coded(i, 9)["video"] for i in range(3)]
    if real:
        videos = [clip[: 30 if compression else None] for clip in clips_by_pyav(request.getfixturevalue("samples"))]
    with tf.io.TFRecordWriter(str(tmp_path / "videos"), compression) as writer:
        for video in videos:
            record = tf.train.Example()
            record.features.feature["raw_video"].bytes_list.value.append(video.tobytes())
            for key, size in zip(("sequence_length", "height", "width", "channels"), video.shape, strict=True):
                record.features.feature[key].int64_list.value.append(size)
            writer.write(record.SerializeToString())
    converters.convert(tmp_path / "videos", tmp_path / "out", workers=1)
    assert_same(everything(tmp_path / "out"), [{"video": video} for video in videos])


def test_real_videos_and_arrays(tmp_path, samples):
    follow_the_advice(samples / "clips", tmp_path / "clips")
    assert_same([episode["video"] for episode in everything(tmp_path / "clips")], list(clips_by_pyav(samples)))
    follow_the_advice(samples / "npz_metaworld", tmp_path / "npz")
    assert_same(
        everything(tmp_path / "npz"), [dict(np.load(file)) for file in sorted((samples / "npz_metaworld").iterdir())]
    )


def test_sequences_of_different_lengths_need_a_choice(tmp_path, tfds):
    features = tfds.features.FeaturesDict(
        {"a": tfds.features.Sequence(np.int64), "b": tfds.features.Sequence(np.int64)}
    )
    with pytest.raises(pipeline.UsageError, match="--steps-from"):
        convert_with(tmp_path, features, [{"a": [1, 2], "b": [3, 4, 5]}])
    convert_with(tmp_path, features, [{"a": [1, 2], "b": [3, 4, 5]}], steps_from="b")
    assert_same(pipeline.EpisodeSource(tmp_path / "out").read(0, 1, 3), {"a": np.array([1, 2]), "b": np.array([4, 5])})
