"""An id says which recording an episode is, whatever is stored of it. Ids decide splits, so their values are frozen."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.model.format import Description, Facts, Gap, Item
from converters.model.text import as_text
from pipeline.base.dtypes import TEXT
from pipeline.base.errors import DataError, UsageError
from pipeline.base.hashing import make_key
from pipeline.store.toolkit import Digest, EncodedImages, Field, conform, infer

RULES = 2  # in manifests. Without it, ids were digests of what was stored


def identified(
    items: Iterable[Item], description: Description, types: Mapping[str, Field], where: str
) -> Iterator[Item]:
    """Ends each episode with one `Facts` that says all. A `Gap` follows if another is cut from the same entry.

    Args:
        types: From `types_of`.
        where: The entry's.
    """
    facts, content, cuts, start, stop = Facts(origin=where), _Content(description, types), 0, 0, 0
    for item in itertools.chain(items, [None]):
        if isinstance(item, Facts):
            facts = merged(facts, item._replace(size=0))
            yield from [Facts(size=item.size)] if item.size else []  # planning looks no further than the first piece
        elif item is None or isinstance(item, Gap):
            own = facts.id if description.has_ids else content.id()
            blank = dict.fromkeys(facts.unrecorded, stop - start)
            if item is None and not cuts:
                yield facts._replace(id=own, padded={**facts.padded, **blank})
                return
            facts = facts._replace(parent=own if facts.parent is None else facts.parent)
            id, origin = int(make_key("cut", own, cuts)), f"{facts.origin}, steps {start} to {stop}"
            yield Facts(id, facts.parent, blank if item else {**facts.padded, **blank}, origin=origin)
            yield from [item] if item else []
            content, cuts, start = _Content(description, types), cuts + 1, stop
        else:
            if isinstance(item, Episode) and not description.has_ids:
                content.add(item)
            stop += len(item) if isinstance(item, Episode) else 0
            yield item


def merged(facts: Facts, more: Facts) -> Facts:
    id, parent = (old if new is None else new for old, new in zip(facts[:2], more[:2], strict=True))
    padded, unrecorded = {**facts.padded, **more.padded}, facts.unrecorded | more.unrecorded
    return Facts(id, parent, padded, facts.size + more.size, more.origin or facts.origin, unrecorded)


def of_clip(facts: Facts, number: int, clip: Episode) -> Facts:
    """Not by the content: two idle clips may be equal, and a model's output may vary from run to run."""
    steps = clip.input_steps
    id = int(make_key("clip", facts.id, number, len(clip), *((steps[0], steps[-1]) if steps else ())))
    return facts._replace(id=id, parent=facts.id if facts.parent is None else facts.parent)


def types_of(description: Description, first: Episode) -> dict[str, Field]:
    """The types that fields have in digests: those that the `first` episode gives them if no option says otherwise."""
    types = {}
    for name, value, per_step in _values(first):
        if not description.options.is_per_episode(name):
            with contextlib.suppress(DataError, UsageError):
                types[name] = description.fields.get(name) or infer(name, value, per_step)
    return types


class _Content:
    """The digest of an episode's pieces. A field that could not be stored without options has no part in it."""

    def __init__(self, description: Description, types: Mapping[str, Field]) -> None:
        self._description, self._usual = description, types
        self._types: dict[str, Field] = {}
        self._digest: Digest | None = None
        self._length = 0

    def add(self, piece: Episode) -> None:
        is_first = self._digest is None
        given = {name: (value, per_step) for name, value, per_step in _values(piece) if is_first or per_step}
        conformed = {}
        for name, (value, per_step) in given.items():
            with contextlib.suppress(DataError, UsageError):
                if is_first:
                    self._types[name], conformed[name] = self._typed(name, value, per_step)
                elif name in self._types:
                    conformed[name] = _fitted(name, value, per_step, self._types[name])
        self._digest = self._digest or Digest(dict(self._types))
        for name, values in conformed.items():
            self._digest.update(name, values)
        for name in [name for name in self._types if name not in conformed and name not in piece.metadata]:
            del self._types[name]
        self._length += len(piece)

    def _typed(self, name: str, value: Any, per_step: bool) -> tuple[Field, Any]:
        if name in self._description.outside_id:
            raise DataError
        if usual := self._usual.get(name):
            with contextlib.suppress(DataError):
                return usual, _fitted(name, value, per_step, usual)
        if self._description.options.is_per_episode(name):  # as if it were dropped, which is the other way with it
            raise DataError
        own = infer(name, value, per_step)
        return own, conform(name, value, own)

    def id(self) -> int:
        assert self._digest, "An entry gives at least one piece."
        return self._digest.finish(self._length, only=self._types)


def _fitted(name: str, value: Any, per_step: bool, field: Field) -> Any:
    """Undoes what --field and --per-episode have done to the shape, and to text."""
    if isinstance(value, EncodedImages) and value.channels == 4 and field.shape[2:] == (3,):
        value = EncodedImages(value.files, value.dtype, 3, value.orientations)
    if isinstance(value, np.ndarray) and field.is_fixed and field.nbytes and value.dtype.kind in "biuf":
        shape = (len(value) if per_step else -1, *field.known_shape) if field.per_step else field.known_shape
        with contextlib.suppress(ValueError):
            value = value.reshape(shape)
    return conform(name, _texts(value) if field.dtype == TEXT else value, field)


def _texts(value: Any) -> Any:
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim)
    return as_text(value) if isinstance(value, bytes) else list(map(_texts, value)) if is_list else value


def _values(piece: Episode) -> Iterator[tuple[str, Any, bool]]:
    yield from ((name, value, True) for name, value in piece.steps.items())
    yield from ((name, value, False) for name, value in piece.metadata.items())
