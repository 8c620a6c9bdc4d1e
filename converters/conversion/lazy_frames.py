"""Video in a transform: it is decoded when the frames are looked at, and unchanged frames keep their packets."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.lib.mixins import NDArrayOperatorsMixin

from pipeline.base.types import Array
from pipeline.store.toolkit.video import EncodedVideo


class _Buffer:
    """Some steps of a video, as an array that slices share."""

    def __init__(self, video: EncodedVideo, steps: Array, videos: "Videos") -> None:
        self.video, self.steps, self.videos = video, steps, videos
        self.frames: Array | None = None

    def decoded(self) -> Array:
        if self.frames is None:
            self.frames = np.asarray(_taken(self.video, self.steps))
            self.videos.seen.append((self, list(map(_digest, self.frames))))
        return self.frames


class LazyFrames(NDArrayOperatorsMixin):
    """Behaves as the array of a video's frames. Its shape, and choosing steps, decode nothing."""

    def __init__(self, buffer: _Buffer, slices: tuple[slice, ...] = ()) -> None:
        self._buffer, self._slices = buffer, slices
        self._steps = _sliced(buffer.steps, slices)
        self.dtype, self.shape = buffer.video.dtype, (len(self._steps), *buffer.video.clips[0].stream.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._steps)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return (np.array if copy else np.asarray)(_sliced(self._buffer.decoded(), self._slices), dtype)

    def __getitem__(self, index: Any) -> Any:
        buffer = self._buffer
        if buffer.frames is None and isinstance(index, slice):
            return LazyFrames(buffer, (*self._slices, index))
        if buffer.frames is None and isinstance(index, list | np.ndarray) and np.ndim(index) == 1:
            return LazyFrames(_Buffer(buffer.video, self._steps[index], buffer.videos))  # a copy, as in NumPy
        return np.asarray(self)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        np.asarray(self)[index] = value

    def __iter__(self) -> Iterator[Array]:
        return iter(np.asarray(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            keywords["out"] = tuple(map(_plain, keywords["out"]))
        return getattr(ufunc, method)(*map(_plain, inputs), **keywords)

    def copy(self, *ignored: Any) -> Any:
        return self[np.arange(len(self))]

    __deepcopy__ = copy

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


class Videos:
    """Those of one episode, before and after its transform."""

    def __init__(self) -> None:
        self.seen: list[tuple[_Buffer, list[int]]] = []  # what was decoded, and a digest of each frame

    def wrapped(self, steps: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._wrapped(own) if isinstance(own, EncodedVideo) else own for name, own in steps.items()}

    def _wrapped(self, video: EncodedVideo) -> Any:
        if None in video.shape:  # no one array holds them
            return list(map(np.array, video))
        return LazyFrames(_Buffer(video, np.arange(len(video)), self))

    def restored(self, steps: Mapping[str, Any]) -> tuple[dict[str, Any], set[int]]:
        """The steps, with packets for the frames that are known, and the strides between those."""
        restored, strides = {}, set()
        for name, value in steps.items():
            if isinstance(value, LazyFrames) and value._buffer.frames is None:
                restored[name] = _taken(value._buffer.video, value._steps)
                strides |= set(np.diff(value._steps).tolist())
            elif found := self._find(_plain(value)):
                buffer, places, known = found
                restored[name] = _taken(buffer.video, buffer.steps[places])
                strides |= _strides(places, known, buffer.steps)
            else:
                restored[name] = _plain(value)
        return restored, strides

    def _find(self, value: Any) -> tuple[_Buffer, Array, list[int]] | None:
        if not isinstance(value, np.ndarray) or value.ndim != 4 or not len(value):
            return None
        alike = [
            own for own in self.seen if (own[0].video.dtype, own[0].video.shape[1:]) == (value.dtype, value.shape[1:])
        ]
        digests = list(map(_digest, value)) if alike else []
        for buffer, known in alike:
            if set(digests) <= set(known):
                return buffer, _places(digests, known), known
        return None


def _sliced(values: Array, slices: tuple[slice, ...]) -> Array:
    return _sliced(values[slices[0]], slices[1:]) if slices else values


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, LazyFrames) else value


def _taken(video: EncodedVideo, steps: Array) -> Any:
    return video if np.array_equal(steps, np.arange(len(video))) else video[steps]


def _strides(places: Array, known: list[int], steps: Array) -> set[int]:
    """Between neighbours whose places are certain, which those of equal frames are not."""
    counts = Counter(known)
    pairs = itertools.pairwise(places.tolist())
    return {int(steps[b] - steps[a]) for a, b in pairs if counts[known[a]] == counts[known[b]] == 1}


def _places(digests: list[int], known: list[int]) -> Array:
    """Where each frame lies. Among equal frames, the one that follows the last is taken."""
    first = {digest: place for place, digest in reversed(list(enumerate(known)))}
    places: list[int] = []
    for digest in digests:
        following = places[-1] + 1 if places else len(known)
        places.append(following if known[following : following + 1] == [digest] else first[digest])
    return np.array(places)


def _digest(frame: Array) -> int:
    return xxhash.xxh3_128_intdigest(np.ascontiguousarray(frame).data)
