"""The reader for each kind of input."""

from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers.base import Reader
from converters.readers.example.reader import ExampleReader
from converters.readers.jasmine.reader import JasmineReader
from converters.readers.media.frames import FramesReader
from converters.readers.media.video import VideoReader
from converters.readers.tables.hdf5 import Hdf5Reader
from converters.readers.tables.npy import NumpyReader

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
