"""`EncodedImages`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base.types import Array
from pipeline.store.codecs import imagefiles
from pipeline.store.codecs.registry import for_image_files


class EncodedImages:
    """Image files, one per step. Slicing keeps the bytes; an integer index or `np.asarray` decodes.

        writer.write({"image": pipeline.EncodedImages(path.read_bytes() for path in paths)})

    Args:
        files: The bytes of each JPEG or PNG file.
        dtype: What to decode to. The default is the widest that any of the files has.
        channels: How many to decode to. The default is the most that any of the files has.
    """

    def __init__(self, files: Iterable[bytes], dtype: DTypeLike | None = None, channels: int | None = None) -> None:
        self.files = [bytes(file) for file in files]
        self.headers = [imagefiles.probe(file) for file in self.files]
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
        return (imagefiles.decode(file, self.dtype, self.channels) for file in self.files)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        if isinstance(index, int | np.integer):
            return imagefiles.decode(self.files[index], self.dtype, self.channels)
        return EncodedImages((self.files[i] for i in np.arange(len(self))[index]), self.dtype, self.channels)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(list(self), dtype or self.dtype)
