"""Records that TFDS wrote, read by their schema."""

import contextlib
import glob
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from converters.model.options import Options
from converters.model.refusals import ALIGN, Fix, Question
from converters.model.text import as_text
from converters.readers.records import clock, inference, lists
from converters.readers.records.layout import FeatureReader, Features, RecordLayout, commonest, mostly
from converters.readers.records.protos import Example
from converters.readers.records.tfds import leaves as stored
from converters.readers.records.tfds.schema import Leaf
from pipeline.base.dtypes import BYTES, TEXT, Shape
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import RAW, ZSTD, Field, for_image_files, probe_image, sniff_image

Leaves = Mapping[str, Leaf]  # by field name


def named(leaves: Sequence[Leaf]) -> Leaves:
    names = lists.step_names([leaf.key for leaf in leaves])
    return {names[leaf.key] or "value": leaf for leaf in leaves}


def split(leaves: Leaves, example: Example, options: Options) -> tuple[Features, None]:
    return _split(list(leaves), _keys(leaves), example, options)


def _keys(leaves: Leaves) -> set[str]:
    return {key for leaf in leaves.values() for key in stored.stored_keys(leaf)}


def _split(names: Sequence[str], keys: set[str], example: Example, options: Options) -> tuple[Features, None]:
    """A leaf may lie under several keys, so each gets the whole record. Keys that no leaf has follow."""
    example = Example(lists.plain_features(example, options), {})
    return dict.fromkeys([*names, *sorted(example.features.keys() - keys)], example), None


def fit(leaves: Leaves, samples: Sequence[Example], options: Options) -> RecordLayout:
    """With a cut, a record is one step and every leaf is one value."""
    refined = {name: _refined(name, leaf, samples, options) for name, leaf in leaves.items()}
    timed = set() if options.has_boundary else _timed(refined, samples, options)
    columns: dict[str, FeatureReader] = {}
    # A leaf of no or unknown width cannot tell the number of steps, so it waits for those that can.
    for name in sorted(refined, key=lambda name: (not stored.tells_count(refined[name]), not options.needs(name))):
        fields = _fields_of(name, refined[name], name in timed)
        read = partial(_values, name, refined[name], fields)
        columns |= {own: FeatureReader(_as_declared(own, field, options), read) for own, field in fields.items()}
        counts = [glob.escape(own) for own in fields if own != name]  # they are kept or dropped with their values
        if not options.keeps(name):
            options = replace(options, drop=[*options.drop, *counts])
        elif options.keep:
            options = replace(options, keep=[*options.keep, *counts])
    return RecordLayout(columns, options, partial(_split, list(columns), _keys(leaves)), "the schema lacks")


def _refined(name: str, leaf: Leaf, samples: Sequence[Example], options: Options) -> Leaf:
    """Puts in what the schema leaves open: text or bytes, and an image's real format and size."""
    strings = [item for sample in samples for item in stored.stored_strings(leaf, sample) if item]
    element, declared = leaf.element, options.declared(name)
    if element.dtype == TEXT and not all(map(as_text, strings)) and not inference.is_text(strings):
        element = replace(element, dtype=BYTES)
    if leaf.encoding == "image" and strings:
        element = replace(element, codec=for_image_files(commonest(map(sniff_image, strings))).name)
    if leaf.has_open_channels and (channels := _most_channels(strings)) and element.dtype != np.float32:
        element = replace(element, shape=(*element.shape[:2], channels))
    if declared and not declared.is_numeric and leaf.encoding == "image":
        return replace(leaf, element=declared, encoding="none")
    if declared:
        is_memory = leaf.encoding in ("bytes", "zlib") and declared.is_numeric  # cast it, do not read it as another
        dtype = element.dtype if is_memory else declared.dtype
        element = replace(element, dtype=dtype, shape=declared.shape or element.shape)
    return replace(leaf, element=element)


def _as_declared(name: str, field: Field, options: Options) -> Field:
    declared = options.declared(name)
    return replace(field, dtype=declared.dtype) if declared else field


def _timed(leaves: Leaves, samples: Sequence[Example], options: Options) -> set[str]:
    """The leaves whose outermost axis is time. Without `steps`, those that keep pace with the first."""
    leaves = {name: leaf for name, leaf in leaves.items() if not options.is_per_episode(name)}
    if in_steps := {name for name, leaf in leaves.items() if leaf.lengths and leaf.key.partition("/")[0] == "steps"}:
        return in_steps
    # Videos come first, then other sequences, then tensors.
    order = sorted(leaves, key=lambda n: (not options.needs(n), not leaves[n].lengths, leaves[n].encoding != "image"))
    lengths = {
        name: [stored.outer_length(name, leaves[name], sample) for sample in samples]
        for name in order
        if _may_be_timed(leaves[name]) or name == options.steps_from
    }
    if not lengths:
        raise clock.ask_for_cut("The TFDS schema has no sequence or video.", list(leaves))
    pace = lengths.get(options.steps_from or "") or next(iter(lengths.values()))
    timed = _within(lengths, pace, slack=1 if options.align else 0)
    needed = {name: own for name, own in lengths.items() if options.needs(name)}
    if needed.keys() <= timed or options.steps_from:
        return timed
    seen = some(f"{name!r} has {commonest(own)}" for name, own in needed.items())
    paces = {tuple(own): name for name, own in reversed(needed.items())}.values()
    fixes = [Fix("to keep those of another length whole", steps_from=name) for name in needed if name in paces]
    may_align = _within(lengths, pace, slack=1) != timed
    raise Question(f"The sequences differ in length ({seen}).", fixes=[*ALIGN * may_align, *fixes[:4]])


def _values(
    own: str, leaf: Leaf, fields: Mapping[str, Field], name: str, example: Example, field: Field, steps: int | None
) -> Any:
    """Those of `name`, one of the `fields` that the leaf `own` becomes."""
    if len(leaf.lengths) > 1:
        return stored.ragged(own, leaf, example, fields)[name]
    if not leaf.lengths:
        values = stored.elements(name, leaf, example, 1)
        return values if leaf.encoding == "image" else values[0]
    values = stored.elements(name, leaf, example, steps if field.per_step and not stored.tells_count(leaf) else None)
    return values if field.per_step else stored.as_one(name, values, leaf)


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

    return {name for name, own in lengths.items() if mostly(map(is_near, own, pace))}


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
            fields[stored.rows_key(name, level)] = Field("int64", (None,), per_step)
        inner = (None,)
    fields[name] = Field(element.dtype, (*inner, *element.shape), per_step, _codec(leaf, inner))
    return fields


def _codec(leaf: Leaf, inner: Shape) -> str:
    """What was compressed stays so. Images inside a sequence are stored decoded."""
    is_large_zlib = leaf.encoding == "zlib" and leaf.element.nbytes > 1024
    if is_large_zlib or (inner and leaf.encoding == "image"):
        return ZSTD.name
    return RAW.name if inner else leaf.element.codec
