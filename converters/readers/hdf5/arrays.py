"""One HDF5 dataset as an array. It is refused where HDF5 itself would hand out zeros or another file's bytes."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from converters.model.episode import PIECE_BYTES
from converters.readers import damage
from converters.readers.hdf5 import groups
from converters.readers.tables.table import BlockReader
from pipeline.base import limits
from pipeline.base.errors import DataError, import_extra

_HELD_BYTES = 8 * PIECE_BYTES
_FAILURES = (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError, AttributeError)


def import_h5py() -> ModuleType:
    return import_extra("h5py", "hdf5", "Reading HDF5")


@contextlib.contextmanager
def as_data_errors(subject: str = "it") -> Iterator[None]:
    try:
        with damage.as_damage(_FAILURES, f"{subject} is damaged or truncated, or no HDF5 file ({{reason}})."):
            yield
    except MemoryError:
        raise DataError(f"a value in {subject} does not fit in memory.") from None


def open_file(source: Any) -> Any:
    h5py = import_h5py()
    try:
        return h5py.File(source, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(source, "r")  # this process has it open already, and HDF5 wants the same settings


class Dataset:
    """`root` is the directory that holds all inputs. Ask for what is `unwritten` before trusting the values."""

    def __init__(self, name: str, dataset: Any, root: str) -> None:
        self._name, self.dataset, self._root = name, dataset, root
        try:
            self.shape: tuple[int, ...] = dataset.shape or ()
            self.dtype = dataset.dtype
        except ValueError as error:
            raise DataError(f"{name!r} has a type that NumPy cannot hold ({error}).") from error
        self._is_checked = False
        self._rows = dataset

    def __getitem__(self, steps: Any) -> Any:
        with as_data_errors():
            self.check()
            return (self._rows if isinstance(steps, slice) else self.dataset)[steps]

    def check(self) -> None:
        if self._is_checked:
            return
        dataset = self.dataset
        _check_sources(self._name, dataset, self._root, depth=0)
        if dataset.chunks:
            chunk_bytes = math.prod(dataset.chunks) * self.dtype.itemsize
            limits.check(f"The size in bytes of one chunk of {self._name!r}", chunk_bytes, limits.VALUE_BYTES)
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            if _load_filters(self._name, dataset) and dataset.chunks[0] * row_bytes <= _HELD_BYTES:
                self._rows = BlockReader(dataset.__getitem__, self.shape[0], dataset.chunks[0])
        self._is_checked = True

    def unwritten(self) -> range:
        """The steps from the first that was not wholly written. HDF5 gives the fill value in the place of such."""
        dataset, size, length = self.dataset, math.prod(self.dataset.shape or (0,)), (*self.shape, 1)[0]
        if dataset.is_virtual:
            is_whole = size <= sum(_selected(source.vspace, size) for source in dataset.virtual_sources())
        elif not dataset.chunks:
            is_whole = not size or dataset.external or dataset.id.get_storage_size()
        else:
            rows, *others = (-(-side // chunk) for side, chunk in zip(self.shape, dataset.chunks, strict=True))
            if not (is_whole := dataset.id.get_num_chunks() >= rows * math.prod(others)):
                counts, starts = self._chunks_by_step(), range(0, length, dataset.chunks[0])
                return range(next((step for step in starts if counts[step] < math.prod(others)), length), length)
        return range(0 if is_whole else length)

    def stored_steps(self) -> int:
        """How far the chunks that were written reach."""
        if not self.unwritten() or self.dataset.is_virtual:
            return self.shape[0]
        starts = self._chunks_by_step() if self.dataset.chunks else ()
        return min(max((step + self.dataset.chunks[0] for step in starts), default=0), self.shape[0])

    def _chunks_by_step(self) -> Counter[int]:
        starts: list[int] = []
        self.dataset.id.chunk_iter(lambda chunk: starts.append(chunk.chunk_offset[0]))
        return Counter(starts)


def _load_filters(name: str, dataset: Any) -> bool:
    """Makes the dataset's filters available, and says whether it has any."""
    properties, is_available = dataset.id.get_create_plist(), import_h5py().h5z.filter_avail
    filters = [properties.get_filter(place)[0] for place in range(properties.get_nfilters())]
    for number in filters:
        if not is_available(number):
            import_extra("hdf5plugin", "inputs", f"The HDF5 compression filter {number} of {name!r}")
        if not is_available(number):
            raise DataError(
                f"{name!r} is compressed with the HDF5 filter {number}, which hdf5plugin does not have. Put that "
                "filter on HDF5_PLUGIN_PATH, or repack the file with h5repack."
            )
    return bool(filters)


def _selected(space: Any, at_most: int) -> int:
    try:
        return int(space.get_select_npoints()) % 2**63
    except (ValueError, RuntimeError):  # a selection without an end
        return at_most


def _check_sources(name: str, dataset: Any, root: str, depth: int) -> None:
    limits.check(f"The nesting of the virtual dataset {name!r}", depth, limits.NESTING)
    for path, _, _ in dataset.external or ():
        _check_inside(name, os.path.abspath(path), root)
    if not dataset.is_virtual:
        return
    for file_name, key in {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}:
        path = _source_path(name, dataset.file.filename, file_name, root)
        with open_file(path) as file:
            if not hasattr(source := groups.child(file, key), "is_virtual"):
                raise DataError(f"{name!r} is a virtual dataset whose source {key!r} is missing from {path}.")
            _check_sources(name, source, root, depth + 1)
            _load_filters(name, source)


def _source_path(name: str, own: str, given: str, root: str) -> str:
    if given == ".":
        return own
    folder = os.path.dirname(own)
    places = (os.path.join(folder, given), os.path.join(folder, os.path.basename(given)))  # as HDF5 searches
    path = next(filter(os.path.isfile, places if os.path.isabs(given) else places[:1]), None)
    if path is None:
        raise DataError(f"{name!r} is a virtual dataset whose source {given} is missing. Put that file beside it.")
    _check_inside(name, os.path.abspath(path), root)
    return path


def _check_inside(name: str, path: str, root: str) -> None:
    if not path.startswith(os.path.join(root, "")):
        raise DataError(f"{name!r} takes its values from {path}, which lies outside the inputs. Copy the data in.")
