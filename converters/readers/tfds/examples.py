"""Records that TFDS wrote, read by their schema."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.readers import wording
from converters.readers.example import clock
from converters.readers.example.inference import Inference, commonest, is_utf8
from converters.readers.example.layouts import ExampleLayout, drop_advice, step_names, without_lists
from converters.readers.example.protos import Example
from converters.readers.tfds.leaves import (
    as_one,
    elements,
    outer_length,
    ragged,
    rows_key,
    stored_keys,
    stored_strings,
    tells_count,
)
from converters.readers.tfds.schema import Leaf
from pipeline.base.dtypes import BYTES, TEXT, Shape
from pipeline.base.errors import DataError, UsageError, some
from pipeline.store.toolkit import RAW, ZSTD, Field, for_image_files, probe_image, sniff_image


class Tfds(ExampleLayout):
    """With `single`, a record is one step and every leaf is one value."""

    description = "TFDS"

    def __init__(self, leaves: list[Leaf], single: bool) -> None:
        super().__init__()
        names = step_names([leaf.key for leaf in leaves])
        self._leaves = {names[leaf.key] or "value": leaf for leaf in leaves}
        self._single = single
        self._keys = {key: name for name, leaf in self._leaves.items() for key in stored_keys(leaf)}

    def names(self, example: Example) -> list[str]:
        return [*self._leaves, *sorted(example.features.keys() - self._keys.keys())]

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        wanted = filter(self.options.reads, self._leaves)
        self._leaves = {name: self._refined(name, self._leaves[name], samples) for name in wanted}
        timed = set() if self._single else self._timed(samples)
        for name, leaf in self._leaves.items():
            self.fields |= _fields_of(name, leaf, per_step=name in timed)

    def _refined(self, name: str, leaf: Leaf, samples: Sequence[Example]) -> Leaf:
        """Puts in what the schema leaves open: text or bytes, and an image's real format and size."""
        stored = [item for sample in samples for item in stored_strings(leaf, sample)]
        element, declared = leaf.element, self.options.declared(name)
        if element.dtype == TEXT and not all(map(is_utf8, stored)):
            element = replace(element, dtype=BYTES)
        if leaf.encoding == "image" and stored:
            element = replace(element, codec=for_image_files(commonest(map(sniff_image, stored))).name)
        if leaf.has_open_channels and (channels := _most_channels(stored)) and element.dtype != np.float32:
            element = replace(element, shape=(*element.shape[:2], channels))
        if declared and not declared.is_numeric and leaf.encoding == "image":
            return replace(leaf, element=declared, encoding="none")
        if declared:
            element = replace(element, dtype=declared.dtype, shape=declared.shape or element.shape)
        return replace(leaf, element=element)

    def _timed(self, samples: Sequence[Example]) -> set[str]:
        """The leaves whose outermost axis is time."""
        leaves = {name: leaf for name, leaf in self._leaves.items() if not self.options.is_per_episode(name)}
        in_steps = {name for name, leaf in leaves.items() if leaf.lengths and leaf.key.partition("/")[0] == "steps"}
        return in_steps or self._keeping_pace(self._outer_lengths(leaves, samples))

    def _outer_lengths(self, leaves: dict[str, Leaf], samples: Sequence[Example]) -> dict[str, list[int | None]]:
        """Each sample's length of the leaves that could be per step: videos, then other sequences, then tensors."""
        ordered = sorted(leaves.items(), key=lambda item: (not item[1].lengths, item[1].encoding != "image"))
        lengths = {
            name: [outer_length(name, leaf, sample) for sample in samples]
            for name, leaf in ordered
            if _may_be_timed(leaf) or name == self.options.steps_from
        }
        if not lengths:
            raise UsageError(
                "The TFDS schema has no sequence or video, so its records hold no episodes. "
                + clock.advice_for_steps(self._leaves)
            )
        return lengths

    def _keeping_pace(self, lengths: dict[str, list[int | None]]) -> set[str]:
        """The first leaf sets the pace, and whatever has its length in most samples is per step."""
        pace = lengths.get(self.options.steps_from or "") or next(iter(lengths.values()))
        timed = _within(lengths, pace, slack=1 if self.options.align else 0)
        if len(timed) < len(lengths) and not self.options.steps_from:
            seen = some(f"{name!r} has {own[0]}" for name, own in lengths.items())
            align = f"{wording.ALIGN_ADVICE} " if _within(lengths, pace, slack=1) != timed else ""
            raise UsageError(
                f"The sequences differ in length ({seen}). {align}Pass --steps-from {shlex.quote(next(iter(lengths)))} "
                "to keep those of another length whole."
            )
        return timed

    def decode(self, example: Example) -> Episode:
        if extra := [key for key in without_lists(example) if key not in self._keys and self.options.reads(key)]:
            drop = drop_advice(extra)
            raise DataError(f"it has {some(map(repr, extra))}, which the schema lacks. Check the schema. {drop}")
        episode, steps = Episode({}), None
        # A leaf of no or unknown width cannot tell the number of steps, so it waits for those that can.
        for name, leaf in sorted(self._leaves.items(), key=lambda item: not tells_count(item[1])):
            if self.fields[name].per_step:
                episode.steps |= self._values(name, leaf, example, steps)
                steps = len(episode.steps[name]) if steps is None else steps
            else:
                episode.metadata |= self._values(name, leaf, example, None)
        return episode

    def _values(self, name: str, leaf: Leaf, example: Example, steps: int | None) -> dict[str, Any]:
        """The values of the fields that a leaf becomes."""
        if len(leaf.lengths) > 1:
            return ragged(name, leaf, example, self.fields)
        if leaf.lengths:
            values = elements(name, leaf, example, None if tells_count(leaf) else steps)
            return {name: values if self.fields[name].per_step else as_one(name, values, leaf)}
        values = elements(name, leaf, example, 1)
        return {name: values if leaf.encoding == "image" else values[0]}


def _most_channels(files: list[bytes]) -> int:
    most = 0
    for file in files:
        with contextlib.suppress(DataError):  # reported with its record when that is read
            most = max(most, probe_image(file).channels)
    return most


def _within(lengths: dict[str, list[int | None]], pace: list[int | None], slack: int) -> set[str]:
    """The leaves whose length is at most `slack` steps from the pace in most samples."""

    def is_near(own: int | None, other: int | None) -> bool:
        return own == other if own is None or other is None else abs(own - other) <= slack

    return {name for name, own in lengths.items() if 2 * sum(map(is_near, own, pace)) > len(pace)}


def _may_be_timed(leaf: Leaf) -> bool:
    return bool(leaf.lengths) or (leaf.encoding != "image" and leaf.element.shape[:1] == (None,))


def _fields_of(name: str, leaf: Leaf, per_step: bool) -> dict[str, Field]:
    element = leaf.element
    if per_step and not leaf.lengths:  # a tensor whose first axis is time
        return {name: replace(element, shape=element.shape[1:])}
    fields = {}
    inner = leaf.lengths[1:] if per_step else leaf.lengths  # the sequences inside one value
    if None in inner[1:]:  # ragged twice: values and counts become fields of their own
        for level in range(int(per_step), len(leaf.lengths) - 1):
            fields[rows_key(name, level)] = Field("int64", (None,), per_step)
        inner = (None,)
    fields[name] = Field(element.dtype, (*inner, *element.shape), per_step, _codec(leaf, inner))
    return fields


def _codec(leaf: Leaf, inner: Shape) -> str:
    """What was compressed stays so. Images inside a sequence are stored decoded."""
    is_large_zlib = leaf.encoding == "zlib" and leaf.element.nbytes > 1024
    if is_large_zlib or (inner and leaf.encoding == "image"):
        return ZSTD.name
    return RAW.name if inner else leaf.element.codec
