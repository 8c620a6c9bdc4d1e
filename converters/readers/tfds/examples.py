"""Records that TFDS wrote, read by their schema."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.readers.example import lists
from converters.readers.example.inference import Inference, commonest, is_utf8
from converters.readers.example.layouts import ExampleLayout, check_lengths, step_names, without_lists
from converters.readers.example.protos import Example, Flat
from converters.readers.tfds.schema import Leaf
from pipeline.base import limits
from pipeline.base.dtypes import BYTES, TEXT
from pipeline.base.errors import DataError, UsageError, some
from pipeline.store.toolkit import RAW, ZSTD, EncodedImages, Field, for_image_files, sniff_image

_VALUES, _ROWS = "/ragged_flat_values", "/ragged_row_lengths_"


class Tfds(ExampleLayout):
    """With `single`, a record is one step and every leaf is one value."""

    description = "TFDS"

    def __init__(self, leaves: list[Leaf], single: bool) -> None:
        super().__init__()
        names = step_names([leaf.key for leaf in leaves])
        self._leaves = {names[leaf.key] or "value": leaf for leaf in leaves}
        self._single = single
        self._keys = {key: name for name, leaf in self._leaves.items() for key in _stored_keys(leaf)}

    def names(self, example: Example) -> list[str]:
        return [*self._leaves, *sorted(example.features.keys() - self._keys.keys())]

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        leaves = {n: self._refined(n, leaf, samples) for n, leaf in self._leaves.items() if self.options.reads(n)}
        self._leaves = leaves
        timed = set() if self._single else self._timed(samples)
        for name, leaf in leaves.items():
            if not leaf.lengths and name in timed:  # a tensor whose first axis is time
                self.fields[name] = replace(leaf.element, shape=leaf.element.shape[1:])
                continue
            inner = leaf.lengths[name in timed :]
            if len(inner) > 1 and None in inner[1:]:  # ragged twice: values and counts become fields of their own
                for level in range(len(leaf.lengths) - len(inner) + 1, len(leaf.lengths)):
                    self.fields[f"{name}{_ROWS}{level - 1}"] = Field("int64", (None,), name in timed)
                inner = (None,)
            codec = leaf.element.codec if not inner else RAW.name
            if (leaf.encoding == "zlib" and leaf.element.nbytes > 1024) or (inner and leaf.encoding == "image"):
                codec = ZSTD.name
            self.fields[name] = Field(leaf.element.dtype, (*inner, *leaf.element.shape), name in timed, codec)

    def _refined(self, name: str, leaf: Leaf, samples: Sequence[Example]) -> Leaf:
        """Puts in what the schema leaves open: text or bytes, and an image's real format and size."""
        stored = [item for sample in samples for item in _strings(sample.features.get(_stored_keys(leaf)[0], []))]
        element, declared = leaf.element, self.options.declared(name)
        if element.dtype == TEXT and not all(map(is_utf8, stored)):
            element = replace(element, dtype=BYTES)
        if leaf.encoding == "image" and stored:
            element = replace(element, codec=for_image_files(commonest(map(sniff_image, stored))).name)
        if declared and not declared.is_numeric and leaf.encoding == "image":
            return replace(leaf, element=declared, encoding="none")
        if declared:
            element = replace(element, dtype=declared.dtype, shape=declared.shape or element.shape)
        return replace(leaf, element=element)

    def _timed(self, samples: Sequence[Example]) -> set[str]:
        """The leaves whose outermost axis is time."""
        leaves = {name: leaf for name, leaf in self._leaves.items() if not self.options.is_per_episode(name)}
        if steps := {name for name, leaf in leaves.items() if leaf.lengths and leaf.key.partition("/")[0] == "steps"}:
            return steps
        # Without `steps`, a video or the first sequence sets the pace, and whatever keeps pace with it is per step.
        found = {
            name: [self._outer_length(name, sample) for sample in samples]
            for name, leaf in sorted(
                leaves.items(), key=lambda item: (not item[1].lengths, item[1].encoding != "image")
            )
            if leaf.lengths
            or (leaf.encoding != "image" and leaf.element.shape[:1] == (None,))
            or name == self.options.steps_from
        }
        if not found:
            raise UsageError(
                "The TFDS schema has no sequence or video, so its records hold no episodes. If each record is "
                "one step, say where episodes end, as with --episode-start KEY or --episode-id KEY."
            )
        pace = found.get(self.options.steps_from or "") or next(iter(found.values()))
        timed = {n for n, own in found.items() if 2 * sum(a == b for a, b in zip(own, pace, strict=True)) > len(pace)}
        if len(timed) < len(found) and not self.options.steps_from:
            seen = some(f"{name!r} has {own[0]}" for name, own in found.items())
            raise UsageError(
                f"The sequences differ in length ({seen}). Name one with a value per step in --steps-from; those of "
                "another length are then kept whole, as one value per episode."
            )
        return timed

    def _outer_length(self, name: str, example: Example) -> int | None:
        leaf = self._leaves[name]
        with contextlib.suppress(DataError):  # reported with its record when that is read
            if len(leaf.lengths) > 1:
                return len(_get(example, f"{leaf.key}{_ROWS}0"))
            elements = _elements(name, leaf, example, None if leaf.lengths else 1)
            return len(elements if leaf.lengths else elements[0])
        return None

    def decode(self, example: Example) -> Episode:
        if extra := [key for key in without_lists(example) if key not in self._keys and self.options.reads(key)]:
            raise DataError(
                f"it has {some(map(repr, extra))}, which the schema lacks. Check the schema, or use --drop."
            )
        episode, steps = Episode({}), None
        # A leaf of no or unknown width cannot tell the number of steps, so it waits for those that can.
        for name, leaf in sorted(self._leaves.items(), key=lambda item: not _tells_count(item[1])):
            per_step = self.fields[name].per_step
            target = episode.steps if per_step else episode.metadata
            if len(leaf.lengths) > 1:
                target.update(self._ragged(name, leaf, example, per_step))
            elif leaf.lengths:
                values = _elements(name, leaf, example, steps if per_step and not _tells_count(leaf) else None)
                target[name] = values if per_step else _as_one(name, values, leaf)
            else:
                values = _elements(name, leaf, example, 1)
                target[name] = values if leaf.encoding == "image" else values[0]
            steps = len(target[name]) if per_step and steps is None else steps
        check_lengths(episode)
        return episode

    def _ragged(self, name: str, leaf: Leaf, example: Example, per_step: bool) -> dict[str, Any]:
        counts = [np.asarray(_get(example, f"{leaf.key}{_ROWS}{level}")) for level in range(len(leaf.lengths) - 1)]
        if any(len(level) and (level.dtype != np.int64 or level.min() < 0 or level.max() >> 31) for level in counts):
            raise DataError(f"the row lengths of {name!r} are no counts.")
        values = _elements(name, leaf, example, None if _tells_count(leaf) else int(counts[-1].sum()))
        if any(level.sum() != len(below) for level, below in zip(counts, [*counts[1:], values], strict=True)):
            raise DataError(f"the row lengths of {name!r} do not add up to its values.")
        # Follow each step's edges down through the levels.
        edges = np.arange(len(counts[0]) + 1) if per_step else np.array([0, len(counts[0])])
        result: dict[str, list[Any]] = {}
        for level, rows in enumerate(counts):
            if f"{name}{_ROWS}{level}" in self.fields:
                result[f"{name}{_ROWS}{level}"] = np.split(rows.astype(np.int64), edges[1:])[:-1]
            edges = np.append(0, rows.cumsum()).astype(np.int64)[edges]
        inner = self.fields[name].shape[: len(self.fields[name].shape) - len(leaf.element.shape)]
        result[name] = []
        for begin, end in itertools.pairwise(edges.tolist()):
            value = _as_one(name, values[begin:end], leaf)
            if len(inner) > 1 and len(value) % (block := math.prod(side or 1 for side in inner[1:])) == 0:
                value = value.reshape(len(value) // block, *inner[1:], *value.shape[1:])
            result[name].append(value)
        return result if per_step else {key: value[0] for key, value in result.items()}


def _strings(flat: Flat) -> list[bytes]:
    return flat if isinstance(flat, list) else []


def _has_shape_key(leaf: Leaf) -> bool:
    return leaf.encoding in ("bytes", "zlib") and leaf.element.shape.count(None) > 1


def _stored_keys(leaf: Leaf) -> list[str]:
    """The record's keys for a leaf; the first holds the values."""
    stems = [f"{leaf.key}/value", f"{leaf.key}/shape"] if _has_shape_key(leaf) else [leaf.key]
    if len(leaf.lengths) < 2:
        return stems
    rows = [f"{stem}{_ROWS}{level}" for stem in stems for level in range(len(leaf.lengths) - 1)]
    return [*(stem + _VALUES for stem in stems), *rows]


def _get(example: Example, key: str) -> Flat:
    for candidate in (key, key.replace(_ROWS, f"/value{_ROWS}")):
        if candidate in example.features:
            return example.features[candidate]
    raise DataError(f"it lacks {key!r}, which the schema has. Check the schema, or use --drop.")


def _tells_count(leaf: Leaf) -> bool:
    return leaf.encoding != "none" or bool(math.prod(leaf.element.known_shape))


def _elements(name: str, leaf: Leaf, example: Example, count: int | None) -> Any:
    """All of a leaf's tensors or images, along a first axis."""
    keys, element = _stored_keys(leaf), leaf.element
    if leaf.optional and not len(example.features.get(keys[0], [])) and not leaf.lengths:
        return _missing(element)
    flat = _get(example, keys[0])
    if leaf.encoding == "none":
        if element.is_numeric and _strings(flat):
            raise DataError(f"{name!r} holds byte strings, but the schema says plain {element.dtype_name}.")
        if count is None:
            count = len(flat) // max(math.prod(element.known_shape), 1) if len(flat) else 0
        return lists.many(name, flat, element, count)
    if len(_strings(flat)) != (len(flat) if count is None else count):
        raise DataError(f"{name!r} should hold one byte string per value, but has {len(flat):,} other values.")
    if leaf.encoding == "image":
        return lists.image_files(name, _strings(flat), element.dtype, element.shape[2])
    fields = [element] * len(flat)
    if _has_shape_key(leaf):
        shapes = lists.many(f"{name}/shape", _get(example, keys[1]), Field("int64", (len(element.shape),)), len(flat))
        if (shapes < 0).any():
            raise DataError(f"{name!r} has a negative dimension.")
        fields = [replace(element, shape=shape) for shape in shapes.tolist()]
    values = [
        lists.one(name, [_inflate(name, data, field) if leaf.encoding == "zlib" else data], field)
        for data, field in zip(_strings(flat), fields, strict=True)
    ]
    return np.stack(values) if element.is_fixed and values else values


def _missing(element: Field) -> Any:
    """What TFDS's own reader gives for an optional feature that was left out."""
    if not element.is_numeric:
        return np.full((1, *element.known_shape), "" if element.dtype == TEXT else b"", object)
    if element.dtype.kind not in "iuf":
        return np.zeros((1, *element.known_shape), element.dtype)
    info: Any = np.finfo if element.dtype.kind == "f" else np.iinfo
    return np.full((1, *element.known_shape), info(element.dtype).min, element.dtype)


def _as_one(name: str, values: Any, leaf: Leaf) -> Any:
    """A sequence of tensors or images as one array."""
    if not len(values):
        return np.zeros((0, *leaf.element.known_shape), leaf.element.dtype if leaf.element.is_numeric else object)
    if isinstance(values, EncodedImages):
        size = sum(header.height * header.width for header in values.headers) * values.channels
        limits.check(f"The decoded size in bytes of {name!r}", size * values.dtype.itemsize, limits.VALUE_BYTES)
    try:
        return np.asarray(values)
    except DataError:
        raise
    except ValueError:
        raise DataError(
            f"{name!r} is a nested sequence of unlike shapes. Pass --field {name}=bytes, or --drop."
        ) from None


def _inflate(name: str, data: bytes, field: Field) -> bytes:
    limit = field.nbytes if field.is_fixed else limits.VALUE_BYTES
    try:
        if not field.is_fixed and len(data) > limit >> 11:  # zlib expands at most 1,032-fold
            stream, total = zlib.decompressobj(), 0
            while block := stream.decompress(stream.unconsumed_tail if total else data, 1 << 24):
                limits.check(f"The decompressed size in bytes of {name!r}", total := total + len(block), limit)
        stream = zlib.decompressobj()
        result = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise DataError(f"{name!r} holds a damaged zlib stream ({error}).") from error
    if not stream.eof:
        raise DataError(f"{name!r} holds a zlib stream that is cut short, or expands past the {limit:,} bytes allowed.")
    return result
