import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from tests.converters.inputs import follow, npz
from tests.helpers import assert_same, episodes

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.integers(0, 256, (3, 32, 48, 3), np.uint8)
IDS = RANDOM.choice(np.uint8([0, 10, 200]), (3, 32, 48, 1))
DEPTH = RANDOM.random((3, 32, 48), np.float32)


def nearest(frames):
    return frames[:, 1::2, 1::2]


def bilinear(frames):
    return np.stack([Image.fromarray(frame).resize((24, 16), Image.Resampling.BILINEAR) for frame in frames])


def convert(tmp_path, arrays, **options):
    npz(tmp_path / "in" / "a.npz", **arrays)
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", **options)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok
    return pipeline.EpisodeSource(tmp_path / "out")[0], "\n".join(report.notes)


def test_depth_and_ids_are_never_blended_in_any_layout(tmp_path):
    arrays = {
        "depth": DEPTH,
        "z": DEPTH[..., None],
        "range": (DEPTH * 9000).astype(np.uint16),
        "deep_colour": IMAGE * np.uint16(257),
        "depth_8": IMAGE[..., :1],
        "objects": IDS[..., 0].astype(np.int32),
        "colours": np.tile(IDS, 3),
        "segmentation": IDS,
    }
    found, notes = convert(tmp_path, {"image": IMAGE, **arrays}, resize="16x24", labels="colo*")
    assert_same(found, {"image": bilinear(IMAGE), **{name: nearest(frames) for name, frames in arrays.items()}})
    assert not notes


def test_channels_first_frames_keep_their_layout(tmp_path):
    planes, small = IMAGE.transpose(0, 3, 1, 2), bilinear(IMAGE).transpose(0, 3, 1, 2)
    arrays = {"chw": planes, "stack": np.tile(planes, (1, 3, 1, 1)), "depth": DEPTH[:, None], "grey": IMAGE[..., 0]}
    expected = {"chw": small, "stack": np.tile(small, (1, 3, 1, 1)), "depth": nearest(DEPTH)[:, None]}
    assert_same(convert(tmp_path, arrays, resize="16x24", axes="step")[0], expected | {"grey": small[:, 0]})


def test_what_is_left_alone_or_kept_exact_is_said(tmp_path):
    arrays = {"image": IMAGE, "things": IDS, "tokens": np.ones((3, 20, 64), "f4"), "pose": np.ones((3, 4, 4), "f4")}
    found, notes = convert(tmp_path, arrays, resize="16x24")
    assert (found["tokens"].shape, found["pose"].shape) == ((3, 20, 64), (3, 4, 4))
    assert "--resize tokens=16x24" in notes
    assert "'things' has few values" in notes
    assert_same(found["things"], nearest(IDS))
    assert "pose" not in notes
    assert "'image'" not in notes


def test_float_frames_are_resized_by_advice(tmp_path):
    npz(tmp_path / "in" / "a.npz", img=IMAGE.astype(np.float32))
    assert follow(tmp_path / "in", tmp_path / "out", "--resize", "16x24")[0] == "--resize img=16x24"
    np.testing.assert_allclose(pipeline.EpisodeSource(tmp_path / "out")[0]["img"], bilinear(IMAGE), atol=1.01)


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_labels_are_never_lossily_coded(tmp_path, codec):
    arrays = {"image": IMAGE, "old": IDS, "other": IDS}
    found, notes = convert(tmp_path, arrays, codecs=codec, labels="new", rename={"old": "new"})
    assert_same([found["new"], found["other"]], [IDS, IDS])
    assert not np.array_equal(found["image"], IMAGE)
    assert "'other' has few values" in notes


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_depth_and_masks_stay_exact_unless_they_are_named(tmp_path, codec):
    grey = IMAGE[..., :1]
    arrays = {"image": IMAGE, "depth": grey, "segMask": IMAGE, "was_depth": grey, "named_depth": grey}
    codecs = {"": codec, "named_depth": codec}
    found, _ = convert(tmp_path, arrays, codecs=codecs, rename={"was_depth": "z"})
    arrays["z"] = arrays.pop("was_depth")
    assert [name for name in arrays if not np.array_equal(found[name], arrays[name])] == ["image", "named_depth"]
    assert pipeline.EpisodeSource(tmp_path / "out").fields["z"].kind == "depth"


def test_grey_frames_of_few_values_are_blended_if_they_are_named(tmp_path):
    found, _ = convert(tmp_path, {"screen": IDS}, resize={"screen": "16x24"})
    assert_same(found["screen"][..., 0], bilinear(IDS[..., 0]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["ids", "--codec", "ids=jpeg"], "would change"), (["idz"], "Did you mean 'ids'"), (["reward"], "images of ids")],
)
def test_labels_are_obeyed_or_refused(tmp_path, flags, message):
    npz(tmp_path / "a.npz", ids=IDS, reward=np.zeros(3))
    assert message in episodes("convert", tmp_path / "a.npz", "--out", tmp_path / "out", "--labels", *flags).err
