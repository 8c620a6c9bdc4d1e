"""A transform gets a video's frames as an array. Those that it gives back unchanged keep their packets."""

import itertools
from collections import Counter
from typing import Any

import numpy as np
import xxhash

from converters.model.episode import Episode
from pipeline.base.types import Array
from pipeline.store.toolkit import video


class Originals:
    """Decodes an episode's videos in place, and remembers their frames."""

    def __init__(self, episode: Episode) -> None:
        self._length, self._fps = len(episode), episode.fps
        self._videos: list[tuple[video.EncodedVideo, list[int]]] = []
        for name, value in episode.steps.items():
            if isinstance(value, video.EncodedVideo):
                frames = episode.steps[name] = list(map(np.array, value)) if None in value.shape else np.asarray(value)
                self._videos.append((value, list(map(_digest, frames))))

    def restore(self, result: Episode) -> Episode:
        """The result, with packets for the frames that are known, and with the frame rate if that can be told."""
        steps, strides = dict(result.steps), set()
        for name, value in result.steps.items():
            if found := self._find(value):
                original, numbers, known = found
                steps[name] = original[numbers]
                strides |= _strides(numbers, known)
        return Episode(steps, result.metadata, result.file_name, self._fps_of(result, strides))

    def _fps_of(self, result: Episode, strides: set[int]) -> float | None:
        """An episode that was shortened by hand may have been trimmed or thinned out. Only a video shows which."""
        is_own = result.fps is not None and (result.lineage is None or result.fps != result.lineage.fps)
        if is_own or (result.input_steps is not None and result.fps is not None):
            return result.fps
        if self._fps and len(strides) == 1 and min(strides) > 0:
            return self._fps / min(strides)
        return self._fps if len(result) == self._length else None

    def _find(self, value: Any) -> tuple[video.EncodedVideo, Array, list[int]] | None:
        if not isinstance(value, np.ndarray) or value.ndim != 4 or not len(value):
            return None
        alike = [(v, known) for v, known in self._videos if (v.dtype, v.shape[1:]) == (value.dtype, value.shape[1:])]
        digests = list(map(_digest, value)) if alike else []
        for original, known in alike:
            if set(digests) <= set(known):
                return original, _places(digests, known), known
        return None


def _strides(places: Array, known: list[int]) -> set[int]:
    """Between neighbours whose places are certain, which those of equal frames are not."""
    counts = Counter(known)
    pairs = itertools.pairwise(places.tolist())
    return {second - first for first, second in pairs if counts[known[first]] == counts[known[second]] == 1}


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
