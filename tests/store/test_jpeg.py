"""A JPEG whose header is odd but harmless is read, and the oddity hides no damage."""

import io

import numpy as np
import pytest
from PIL import Image

import pipeline
from tests.helpers import assert_same, write
from tests.ops.pictures import picture


def saved(**settings):
    file = io.BytesIO()
    Image.fromarray(picture(38, 50)).save(file, "JPEG", **settings)
    return file.getvalue()


def patched(file, at, new):
    return file[:at] + new + file[at + len(new) :]


ODDITIES = {
    "JFIF 2.01": lambda file: patched(file, 11, b"\x02"),
    "a scan that ends at coefficient 0": lambda file: patched(file, file.find(b"\xff\xda") + 12, b"\0"),
    "a bad ICC marker": lambda file: file[:20] + b"\xff\xe2\x00\x14ICC_PROFILE\0\0\0abcd" + file[20:],
    "stray bytes in the header": lambda file: file[:20] + b"stray\xff\0" + file[20:],
    "all of them": lambda file: patched(file, 11, b"\x02")[:20] + b"stray" + file[20:-2] + bytes(16) + file[-2:],
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_the_pixels_are_those_of_the_plain_file(tmp_path, oddity):
    source = write(tmp_path, [{"x": pipeline.EncodedImages([ODDITIES[oddity](saved()), saved()])}])
    assert_same(source[0]["x"][0], np.asarray(Image.open(io.BytesIO(saved()))))
    assert_same(*pipeline.Loader(source, 2, 1, transforms=[pipeline.Resize("x", 9)]).batch_at(0)["x"][0])


def test_a_progressive_file_keeps_its_scans(tmp_path):
    file = saved(progressive=True)
    source = write(tmp_path, [{"x": pipeline.EncodedImages([ODDITIES["JFIF 2.01"](file)])}])
    assert_same(source[0]["x"][0], np.asarray(Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("oddity", ODDITIES)
def test_damage_behind_an_oddity_is_found(tmp_path, oddity):
    file = saved()
    source = write(tmp_path, [{"x": pipeline.EncodedImages([ODDITIES[oddity](file[:-300] + file[-2:])])}])
    with pytest.raises(pipeline.DataError, match="cannot be decoded"):
        source[0]
