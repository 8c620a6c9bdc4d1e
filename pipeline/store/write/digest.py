"""An episode's default id. It decides splits, so its values are frozen."""

from collections.abc import Collection, Mapping

import numpy as np
import xxhash

from pipeline.store.codecs import packing
from pipeline.store.codecs.encoded import EncodedImages
from pipeline.store.codecs.video.value import EncodedVideo
from pipeline.store.format.fields import Field
from pipeline.store.write.values import Values, flat_bytes


class Digest:
    """A hash of what was handed over for these `fields`, whatever the codecs and the cuts between pieces.

    digest = Digest(fields)
    digest.update("action", actions)
    id = digest.finish(len(actions))
    """

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = fields
        self._hashers = {name: xxhash.xxh3_64() for name in sorted(fields)}

    def update(self, name: str, values: Values) -> None:
        """Adds the next steps' conformed `values` of the field `name`."""
        hasher, spec = self._hashers[name], self._fields[name]
        if isinstance(values, EncodedImages):
            for file in values.files:
                hasher.update(file)
        elif isinstance(values, EncodedVideo) and spec.is_fixed:
            self._hashers[name] = _with_frames(hasher, values)
        elif isinstance(values, np.ndarray):
            hasher.update(flat_bytes(values).data)
        else:
            for value in values:
                hasher.update(packing.pack(value, spec))

    def finish(self, length: int, only: Collection[str] | None = None) -> int:
        """The id of the episode, which has `length` steps, as if it had `only` these fields."""
        hashers = {name: hasher for name, hasher in self._hashers.items() if only is None or name in only}
        parts = [f"{len(n)}:{n}:{self._fields[n].type_name}:{h.hexdigest()}" for n, h in hashers.items()]
        return xxhash.xxh3_64_intdigest(f"{length}|{'|'.join(parts)}".encode(errors="surrogatepass"))


def _with_frames(hasher: xxhash.xxh3_64, video: EncodedVideo) -> xxhash.xxh3_64:
    if video.known_hash and video.known_hash.before == hasher.intdigest():
        return video.known_hash.after.copy()
    for frame in video:
        hasher.update(flat_bytes(frame).data)
    return hasher
