"""`EncodedImages`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.store.codecs import imagefiles, orientation
from pipeline.store.codecs.registry import for_image_files


class EncodedImages:
    """Image files, one per step. Slicing keeps the bytes; an integer index or `np.asarray` decodes.

        writer.write({"image": pipeline.EncodedImages(path.read_bytes() for path in paths)})

    Args:
        files: The bytes of each JPEG or PNG file.
        dtype: What to decode to. The default is the widest that any of the files has.
        channels: How many to decode to. The default is the most that any of the files has.
        orientations: The EXIF orientation of all, or of each. The default is their own, and 1 turns nothing.
    """

    def __init__(
        self,
        files: Iterable[bytes],
        dtype: DTypeLike | None = None,
        channels: int | None = None,
        orientations: int | Sequence[int] | None = None,
    ) -> None:
        self.files = [bytes(file) for file in files]
        turns = [orientations] * len(self) if orientations is None or isinstance(orientations, int) else orientations
        if len(turns) != len(self) or not {None, *orientation.TURNS}.issuperset(turns):
            raise UsageError(
                f"orientations must be from 1 to 8, for all files or for each, but is {orientations!r:.80}."
            )
        self.headers = [imagefiles.probe(file, turn) for file, turn in zip(self.files, turns, strict=True)]
        self.orientations = [header.orientation for header in self.headers]
        widest = np.result_type(np.uint8, *{header.dtype for header in self.headers})
        self.dtype: np.dtype[Any] = widest if dtype is None else np.dtype(dtype)
        self.channels = channels or max((header.channels for header in self.headers), default=3)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """(steps, height, width, channels), with None for the height and width if the files differ."""
        sizes = {(header.height, header.width) for header in self.headers}
        return (len(self), *(sizes.pop() if len(sizes) == 1 else (None, None)), self.channels)

    @property
    def codec(self) -> str:
        """The codec that stores these files as they are."""
        return for_image_files(self.headers[0].format if self.headers else None).name

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Array]:
        return (imagefiles.decode(file, self.dtype, self.channels) for file in records_of(self))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        if isinstance(index, int | np.integer):
            record = orientation.record(self.orientations[index], self.files[index])
            return imagefiles.decode(record, self.dtype, self.channels)
        chosen = np.arange(len(self))[index]
        files, turns = [self.files[i] for i in chosen], [self.orientations[i] for i in chosen]
        return EncodedImages(files, self.dtype, self.channels, turns)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(list(self), dtype or self.dtype)


def records_of(images: EncodedImages) -> Iterator[bytes]:
    return map(orientation.record, images.orientations, images.files)


def from_records(records: Iterable[bytes], dtype: DTypeLike, channels: int | None) -> EncodedImages:
    parts = list(map(orientation.split, records))
    return EncodedImages([bytes(file) for _, file in parts], dtype, channels, [turn for turn, _ in parts])
