"""The loader resizes labels and depth by nearest, whatever happens to them on the way, and blends pictures."""

import numpy as np
import pytest

import pipeline
from pipeline import Cast, Field, Loader, Normalize, RandomResizedCrop, Rename, Resize
from pipeline.base.dtypes import ValueType
from pipeline.base.kinds import kind_of
from tests.helpers import write

IDS = np.random.default_rng(0).choice(np.uint8([0, 7, 20]), (4, 8, 8, 1)).repeat(4, 1).repeat(4, 2)


def is_exact(source, name, before=(), **settings):
    found = []
    for resizing in (Resize(name, 13), RandomResizedCrop(name, 13)):
        batch = Loader(source, 2, 8, transforms=[*before, resizing], **settings).batch_at(0)
        found.append(len(np.unique(batch[name])) <= 3)
    assert found[0] == found[1]
    return found[0]


def stored(path, kind, name="x", values=IDS, **settings):
    return write(
        path, [{name: values}] * 4, fields={name: Field(values.dtype, values.shape[1:], kind=kind)}, **settings
    )


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "kind"),
    [
        ("image", "uint8", (8, 8, 3), "picture"),
        ("grey", "uint8", (8, 8), "picture"),
        ("masked_image", "uint8", (8, 8, 3), "picture"),
        ("depth_camera/rgb", "uint8", (8, 8, 3), "picture"),
        ("radiance", "float32", (8, 8, 3), "picture"),
        ("segmentation", "uint8", (8, 8, 3), "labels"),
        ("obs/instanceSegMap", "uint8", (8, 8), "labels"),
        ("MASKS", "uint8", (2, 8, 8), "labels"),
        ("objects", "int32", (8, 8, 3), "labels"),
        ("visible", "bool", (8, 8), "labels"),
        ("wrist_depth", "uint8", (8, 8, 3), "depth"),
        ("z", "float32", (1, 8, 8), "depth"),
    ],
)
def test_without_a_stated_kind_the_name_and_type_decide(name, dtype, shape, kind):
    assert kind_of(name, ValueType(np.dtype(dtype), shape)) == kind


@pytest.mark.parametrize("codec", ["raw", "png", "zstd"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "kind", "exact"),
    [("x", "labels", True), ("x", "depth", True), ("x", None, False), ("seg", None, True), ("seg", "picture", False)],
)
def test_the_stored_kind_decides_and_else_the_name(tmp_path, name, kind, exact, channels, codec):
    source = stored(tmp_path, kind, name, IDS.repeat(channels, 3), codecs={name: codec})
    assert is_exact(source, name) == exact


@pytest.mark.parametrize(("name", "kind"), [("x", "labels"), ("seg", None)])
def test_labels_stay_labels_on_every_way_to_the_resizing(tmp_path, name, kind):
    source, plain = stored(tmp_path / "a", kind, name), stored(tmp_path / "b", None, "y")
    assert is_exact(source, name, sampling="stream")
    assert is_exact(source, f"goal/{name}", goals={"goal": pipeline.Goal(name)})
    assert is_exact(source, "y", [Rename({name: "y"}), Cast("y", "float32")])
    assert is_exact(source, "y", [lambda sample: {"y": sample[name]}])
    assert is_exact(source, name, [lambda sample: {name: sample[name] + 1}])
    assert is_exact(pipeline.Mixture({"a": plain, "b": source}, rename={"b": {name: "y"}}), "y")


def test_a_grey_picture_is_blended_as_floats_too_but_a_stored_plane_of_floats_is_not(tmp_path):
    assert not is_exact(stored(tmp_path / "a", None), "x", [Normalize("x")])
    assert is_exact(stored(tmp_path / "b", None, values=IDS.astype(np.float32)), "x")
