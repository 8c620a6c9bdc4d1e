"""Every reader, and the questions that are put to all of them."""

from collections.abc import Sequence
from dataclasses import replace

from converters.model.declaration import declared_in
from converters.model.inputs import Catalogue, FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers.base import Reader
from converters.readers.example.reader import ExampleReader
from converters.readers.jasmine.reader import JasmineReader
from converters.readers.lerobot.reader import LeRobotReader
from converters.readers.media.frames import FramesReader
from converters.readers.media.video import VideoReader
from converters.readers.minari.reader import MinariReader
from converters.readers.pickles.reader import PickleReader
from converters.readers.tables.dataset import DatasetReader
from converters.readers.tables.hdf5 import Hdf5Reader
from converters.readers.tables.npy import NumpyReader
from converters.readers.tfds.reader import TfdsReader
from converters.readers.whole.reader import WholeReader
from converters.readers.zarr.reader import ZarrReader

# The first to claim a file or a dataset gets it.
READERS: tuple[type[Reader], ...] = (
    TfdsReader,
    ExampleReader,
    JasmineReader,
    NumpyReader,
    PickleReader,
    Hdf5Reader,
    FramesReader,
    VideoReader,
    DatasetReader,
    LeRobotReader,
    ZarrReader,
    MinariReader,
)
WHOLE_READERS = tuple(reader for reader in READERS if issubclass(reader, WholeReader))
KINDS = tuple(dict.fromkeys(kind for reader in READERS for kind in reader.kinds))
FALLBACK_KIND = ExampleReader.kinds[0]  # its reader explains inputs of which none is recognised
_FOR_SOME_INPUTS = [name for name in declared_in(Options) if any(name in reader.accepts for reader in READERS)]


def reclaimed(files: list[InputFile]) -> list[InputFile]:
    for reader in READERS:
        files = reader.reclaim(files)
    return files


def catalogue_of(kind: FileKind, files: Sequence[InputFile]) -> Catalogue | None:
    found = (reader.catalogue(files) for reader in READERS if kind in reader.kinds)
    return next(filter(None, found), None)


def subsets_of(members: Members, options: Options) -> dict[str, Members]:
    found = (reader.subsets(members, options) for reader in READERS if members.kind in reader.kinds)
    return next(filter(None, found), {})


def reader_for(members: Members, options: Options) -> Reader:
    reader = next(reader for reader in READERS if reader.claims(members))
    # A Field may say of any input that it is per episode. Whether it is shows when the fields are settled.
    asked = replace(options, per_episode=[name for name in options.per_episode if name not in options.fields])
    asked.refuse(reader.subject, *(name for name in _FOR_SOME_INPUTS if name not in reader.accepts))
    return reader(members, options)
