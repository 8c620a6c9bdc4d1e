"""The reader for each kind of input."""

from converters.datasets import Members
from converters.options import Options
from converters.readers.base import Reader
from converters.readers.examples import ExampleReader
from converters.readers.frames import FramesReader
from converters.readers.hdf5 import Hdf5Reader
from converters.readers.jasmine import JasmineReader
from converters.readers.npy import NumpyReader
from converters.readers.video import VideoReader

READERS: dict[str, type[Reader]] = {
    "tfrecord": ExampleReader,
    "arrayrecord": JasmineReader,
    "numpy": NumpyReader,
    "hdf5": Hdf5Reader,
    "image": FramesReader,
    "video": VideoReader,
}


def reader_for(members: Members, options: Options) -> Reader:
    is_tfds = members.kind == "arrayrecord" and members.schema is not None
    return (ExampleReader if is_tfds else READERS[members.kind])(members, options)
