"""Small inputs of many kinds, and a newcomer who follows the advice of each refusal."""

import functools
import io
import pickle
import re
import shlex

import av
import h5py
import numpy as np
from PIL import Image

from tests.helpers import episodes, example, framed, put


def npz(path, **arrays):
    np.savez(put(path, b""), **arrays)


def hdf5(path, arrays, attributes=None, **settings):
    with h5py.File(put(path, b""), "w", **settings) as file:
        file.update(arrays)
        for group, values in (attributes or {}).items():
            file[group].attrs.update(values)


def pickled(path, value):
    put(path, pickle.dumps(value))


def records(path, features, lists=None):
    put(path, framed(*map(example, features, lists or [None] * len(features))))


def image(pixels, kind="PNG", **settings):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **settings)
    return file.getvalue()


@functools.cache  # x264 need not give the same bytes twice
def movie(length, codec="libx264", container="mp4"):
    """A video file, and its frames as PyAV decodes them."""
    file = io.BytesIO()
    with av.open(file, "w", container) as written:
        stream = written.add_stream(codec, 10, width=32, height=32)
        for step in range(length):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 9 * step, np.uint8), format="rgb24")
            written.mux(stream.encode(frame))
        written.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as read:
        return file.getvalue(), np.stack([frame.to_ndarray(format="rgb24") for frame in read.decode(video=0)])


def first_advice(message):
    """The flags of a refusal's first suggestion, and what it says that they give."""
    match = re.search(r"Pass (--.*?), which gives (\d[\d,]* episodes? of [\d, to]+ steps?)", message)
    assert match, message
    assert "--" not in re.sub(r"--[a-z-]+ (needs|does)", "", message[: match.start()]), message
    return shlex.split(match[1]), match[2]


def follow(folder, out, *flags):
    """Is refused, adds the first suggestion, and must then succeed. Returns what was suggested."""
    refusal = episodes("convert", folder, "--out", out, "--workers", 1, *flags)
    assert refusal.status
    added, promise = first_advice(refusal.err)
    result = episodes("convert", folder, "--out", out, "--workers", 1, *flags, *added)
    assert result.status == 0, result.err
    return shlex.join(added), promise
