"""`EncodedVideo`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from pipeline.base.types import Array
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.codecs.video.codec import Video


class KnownHash(NamedTuple):
    """A hasher whose digest was `before` is like `after` once it has had the frames. This saves decoding them again."""

    before: int
    after: xxhash.xxh3_64


class EncodedVideo:
    """Steps of video, as at least one clip. Slicing keeps the packets; an integer index or `np.asarray` decodes."""

    def __init__(self, clips: Iterable[Clip], known_hash: KnownHash | None = None, codec: str = Video.name) -> None:
        self.clips, self.known_hash, self.codec = list(clips), known_hash, codec
        self.dtype = self.clips[0].stream.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """(steps, height, width, channels), with None for the height and width if the clips differ."""
        shapes = {clip.stream.shape for clip in self.clips}
        return (len(self), *(shapes.pop() if len(shapes) == 1 else (None, None, self.clips[0].stream.shape[2])))

    def __len__(self) -> int:
        return sum(map(len, self.clips))

    def __iter__(self) -> Iterator[Array]:
        return itertools.chain.from_iterable(self.clips)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        steps = np.arange(len(self))[index]
        if not steps.ndim:
            return np.asarray(self[steps[None]])[0]
        if not len(steps):
            return np.empty((0, *self.clips[0].stream.shape), self.dtype)
        firsts = np.cumsum([0, *map(len, self.clips)])
        owners = firsts.searchsorted(steps, side="right") - 1
        cuts = [0, *(np.diff(owners).nonzero()[0] + 1).tolist(), len(steps)]
        parts = ((owners[first], steps[first:stop]) for first, stop in itertools.pairwise(cuts))
        return EncodedVideo((self.clips[owner].of_steps(own - firsts[owner]) for owner, own in parts), codec=self.codec)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        frames = np.empty((len(self), *self.clips[0].stream.shape), dtype or self.dtype)
        for step, frame in enumerate(self):
            frames[step] = frame
        return frames
