"""Ids for the episodes that a transform cuts from one. They are stored, so their values are frozen."""

from typing import Any

import numpy as np
import xxhash

from converters.model.episode import Episode
from pipeline.base.hashing import make_key
from pipeline.store.toolkit import EncodedImages


def clip_id(parent: int, number: int, clip: Episode) -> int:
    """Not of the content: two idle clips may be equal, and a model's output may vary from run to run."""
    steps = clip.input_steps
    place = (steps[0], steps[-1]) if steps else ()
    return int(make_key("clip", parent, number, len(clip), *place))


def content_id(episode: Episode) -> int:
    """Stands in for the id of an input that has none. It needs no fields, since only the result's are settled."""
    hasher = xxhash.xxh3_64()
    for name, value in sorted({**episode.metadata, **episode.steps}.items()):
        _feed(hasher, (name, value))
    return hasher.intdigest()


def _feed(hasher: xxhash.xxh3_64, value: Any) -> None:
    if isinstance(value, EncodedImages):
        value = value.files
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OUST":
        value = value.tolist()
    if isinstance(value, list | tuple):
        hasher.update(len(value).to_bytes(8, "little"))
        for item in value:
            _feed(hasher, item)
    elif isinstance(value, np.ndarray):
        hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    else:
        hasher.update(value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass"))
