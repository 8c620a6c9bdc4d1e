import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from tests.helpers import assert_same, write
from tests.ops.pictures import picture

JITTER = [pipeline.RandomCrop("image", 128), pipeline.ColorJitter("image", 0.3, hue=0.5)]


@pytest.fixture
def source(tmp_path):
    frames = np.stack([picture(140, 150, seed=step) for step in range(5)])
    return write(tmp_path / "data", [{"image": frames, "action": np.zeros((5, 20))}])


@pytest.mark.parametrize(
    "more",
    [[], [pipeline.Normalize("image", range=(-1, 1))], [pipeline.ChannelsFirst("image"), pipeline.TimeMajor()]],
    ids=["uint8", "floats", "other axes"],
)
def test_the_sheet_holds_the_pixels_that_the_model_gets(source, tmp_path, more):
    converters.preview(pipeline.Loader(source, 3, 4, transforms=JITTER + more), tmp_path / "a.png", step=5, rows=2)
    sheet, expected = np.asarray(Image.open(tmp_path / "a.png")), pipeline.Loader(source, 3, 4, transforms=JITTER)
    assert sheet.shape == (2 * 144 - 2, 3 * 130 - 2, 3)
    assert_same(sheet[-128:, -128:], expected.batch_at(5)["image"][1, 2])


def test_a_plain_batch_makes_an_animation(source, tmp_path):
    converters.preview(next(iter(pipeline.Loader(source, 3, 4))), tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as animation:
        assert animation.n_frames == 3


def test_what_is_no_image_is_refused(source, tmp_path):
    with pytest.raises(pipeline.UsageError, match=r"no image to show in \['action'\]"):
        converters.preview(pipeline.Loader(source, 3, 4), tmp_path / "a.png", fields=["image", "action"])
