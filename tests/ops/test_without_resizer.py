"""Where cykooz.resizer is not installed, as on Linux on ARM, Pillow does its work."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeline import Loader, RandomResizedCrop, Resize
from pipeline.ops.frames import bilinear
from tests.helpers import assert_same, run_python, write
from tests.ops.pictures import batch_of, difference, picture

BILINEAR = Image.Resampling.BILINEAR


def remove_resizer(monkeypatch):
    monkeypatch.setattr(bilinear, "rust_lib", None)
    monkeypatch.setattr(bilinear, "_workbench", bilinear._Workbench())


@pytest.mark.parametrize("channels", [1, 3, 4, 9])
@pytest.mark.parametrize("size", [(20, 31), (90, 70), (48, 64)])
def test_the_pixels_are_exactly_pillows(monkeypatch, channels, size):
    remove_resizer(monkeypatch)
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, channels), np.uint8)
    planes = [Image.fromarray(noise[..., channel]) for channel in range(channels)]
    for fit, resize in (("stretch", Image.Image.resize), ("crop", ImageOps.fit)):
        expected = np.stack([resize(plane, size[::-1], BILINEAR) for plane in planes], axis=2)
        assert_same(Resize("x", size, fit=fit).map(batch_of(1, 1, x=noise))["x"][0, 0], expected)


@pytest.mark.parametrize("reduce_jpeg", [False, True])
def test_a_loader_of_jpegs_gives_the_resizers_crops(monkeypatch, tmp_path, reduce_jpeg):
    source = write(tmp_path, [{"x": np.stack([picture(96, 128, seed=s) for s in range(4)])}], codecs={"x": "jpeg"})

    def crops():
        crop = RandomResizedCrop("x", 24, scale=(0.3, 1), reduce_jpeg=reduce_jpeg)
        return Loader(source, 2, 16, transforms=[crop]).batch_at(0)["x"]

    usual = crops()
    remove_resizer(monkeypatch)
    assert difference(crops(), usual).max() <= 2


def test_the_package_imports_and_resizes():
    run_python(
        """
        import sys

        sys.modules["cykooz_resizer"] = None
        import numpy as np
        import pipeline
        from tests.ops.pictures import batch_of

        resized = pipeline.Resize("x", 5).map(batch_of(1, 1, x=np.full((9, 9, 3), 7, np.uint8)))["x"]
        assert resized.tolist() == np.full((1, 1, 5, 5, 3), 7).tolist()
        """
    )
