"""Tells a feature's type from samples of it, or asks."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.options import Options
from converters.model.refusals import ALIGN, Fix, Question, per_episode_or_drop
from converters.model.text import as_text
from converters.readers import timeline
from converters.readers.records import lists, tensors
from converters.readers.records.layout import commonest, mostly, readable
from converters.readers.records.protos import Flat
from pipeline.base.errors import some
from pipeline.store.toolkit import Field, for_image_files, sniff_image

_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f\x7f]")
_LONGEST_UNIFORM_TEXT = 1024
_OF_THE_EPISODE = re.compile(r"(?i)goal|embed")
_EMBEDDING_SIZES = (128, 256, 384, 512, 768, 1024, 1536, 2048, 4096)


def element(name: str, samples: Sequence[Flat], options: Options) -> Field:
    """The type of one element: a number, a string, an image file, or the value that --field declares."""
    declared = options.declared(name)
    filled = [flat for flat in samples if len(flat)] or samples
    strings = [item for flat in filled if isinstance(flat, list) for item in flat]
    if _are_image_files(strings, declared):
        return _image(name, strings, declared)
    if declared:
        return declared
    if not strings or not mostly(isinstance(flat, list) for flat in filled):
        return Field(commonest(str if isinstance(flat, list) else flat.dtype for flat in filled or [[]]))
    longest = max(map(len, filled))
    if _may_be_pixels(strings, longest) or not is_text(strings):
        raise _raw_question(name, strings, longest)
    return Field(str)


def _are_image_files(strings: list[bytes], declared: Field | None) -> bool:
    if declared:
        may_be_image = declared.is_numeric and len(declared.shape) == 3
        if not may_be_image or (declared.nbytes and all(len(item) % declared.nbytes == 0 for item in strings)):
            return False  # raw values may begin like an image file
    return mostly(sniff_image(item) for item in strings if item)


def _image(name: str, strings: list[bytes], declared: Field | None) -> Field:
    headers = readable(lambda file: lists.image_files(name, [file]).headers[0], list(filter(None, strings)))
    codec = for_image_files(commonest(header.format for header in headers)).name
    if declared:
        return replace(declared, codec=codec)
    size = commonest((header.height, header.width) for header in headers)
    channels = max(header.channels for header in headers)
    return Field(commonest(header.dtype for header in headers), (*size, channels), codec=codec)


def is_text(strings: Sequence[bytes]) -> bool:
    """Whether they are text, though a few may be in another encoding. Those are refused when they are read."""
    filled = list(filter(None, strings))
    return not any(map(_CONTROL.search, filled)) and (not filled or mostly(map(as_text, filled)))


def _may_be_pixels(strings: list[bytes], longest_list: int) -> bool:
    """Pixels can pass for text: a flat frame of one printable value, or a picture stored byte by byte."""
    sizes = {len(item) for item in strings}
    is_flat_frame = len(sizes) == 1 and min(sizes) > _LONGEST_UNIFORM_TEXT and len(set(strings[0])) < 8
    return is_flat_frame or (sizes == {1} and longest_list >= 64)


def _raw_question(name: str, strings: list[bytes], most: int) -> Question:
    strings = list(filter(None, strings))
    sizes = sorted({len(item) for item in strings})
    problem = (
        f"{name!r} holds raw bytes ({most:,} per list, of {some(sizes, 3)} bytes each, starting "
        f"{strings[0][:8].hex()})."
    )
    others = [Fix("to keep the bytes as they are", fields={name: "bytes"}), Fix("to leave that out", drop=[name])]
    if all(item[:1] == b"\x78" and int.from_bytes(item[:2]) % 31 == 0 for item in strings):
        schema = Fix("to decode the zlib tensors of TFDS", True, schema="features.json")
        return Question(problem, fixes=[schema, *others])
    if sizes == [1]:
        problem += " Single bytes are the pixels of one picture, not steps, so these records may hold no episodes."
    size = math.gcd(*sizes) * (most if sizes == [1] else 1)
    return Question(problem, fixes=[type_fix(name, size), *others])


def type_fix(name: str, size: int) -> Fix:
    """The likeliest type of a step of so many raw bytes."""
    side = math.isqrt(size // 3)
    usual = {4: "int32", 8: "int64", 90 * 160 * 3: "uint8:90x160x3", 3 * side * side: f"uint8:{side}x{side}x3"}
    return Fix("if that is one step's type", size not in usual, fields={name: usual.get(size, "uint8:HxWxC")})


def single(name: str, samples: Sequence[Flat], per_step: bool, options: Options) -> Field:
    """The field of a feature whose whole list is one value."""
    declared = options.declared(name)
    if (not declared or declared.is_numeric) and mostly(map(tensors.is_in, filter(len, samples))):
        return of_tensors(name, readable(tensors.in_list, list(filter(tensors.is_in, samples))), per_step, 0, options)
    return whole(name, element(name, samples, options), samples, per_step, options)


def of_tensors(name: str, values: Sequence[Any], per_step: bool, time_axes: int, options: Options) -> Field:
    """The field of values that bring their own types, unless --field says more."""
    rank = commonest(len(value.shape) for value in values)
    shapes = [value.shape[time_axes:] for value in values if len(value.shape) == rank]
    shape = [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=True)]
    if shape and options.is_per_episode(name):
        shape[0] = None
    if declared := options.declared(name):
        return Field(declared.dtype, declared.shape or shape, per_step)
    return Field(commonest(value.dtype for value in values), shape, per_step)


def whole(name: str, element: Field, samples: Sequence[Flat], per_step: bool, options: Options) -> Field:
    counts = {count(flat, element) for flat in samples}
    if counts <= {1} or (name in options.fields and element.shape):
        return replace(element, per_step=per_step)
    if element.coder.holds_images and mostly(len(flat) == 1 for flat in samples) and counts == {0, 1}:
        return replace(element, per_step=per_step)  # a camera that gave nothing
    if element.coder.holds_images:  # several files in one value
        element = Field(bytes)
    constant = len(counts) == 1 and not options.is_per_episode(name) and element.is_numeric
    return Field(element.dtype, (int(counts.pop()) if constant else None,), per_step)


def count(flat: Flat, element: Field) -> float:
    """How many elements the list holds; a fraction if it does not divide."""
    if element.coder.holds_images or not element.is_numeric or not len(flat):
        return len(flat)
    if isinstance(flat, list):
        return sum(map(len, flat)) / element.nbytes if element.nbytes else len(flat)
    return len(flat) / max(math.prod(element.known_shape), 1)


def has_steps(name: str, values: Sequence[Any], steps: Sequence[int], options: Options) -> bool:
    """Whether the first axis of these arrays is time. It asks about one that only seems to follow the steps."""
    timed = [(value, own) for value, own in zip(values, steps, strict=True) if has_axis(value)]
    if options.is_per_episode(name) or not timed:
        return False
    distances = [abs(len(value) - own) for value, own in timed]
    first, length = timed[0]
    rank = len(getattr(first, "shape", [0]))
    if mostly(distance <= bool(options.align) for distance in distances):
        if rank == 1 and isinstance(first, np.ndarray) and first.dtype.kind in "biuf":
            ask_if_chance(name, Field(first.dtype), steps, options)
        return True
    is_like_steps = rank > 3 or (len(first) > 1 and timeline.is_named_like_steps(name))
    if is_like_steps or set(distances) == {1} or len({len(value) for value, _ in timed}) > 1:
        raise odd_length(f"{name!r} has {len(first):,} entries for {length:,} steps.", name, set(distances) == {1})
    return False


def has_axis(value: Any) -> bool:
    return isinstance(value, list) or bool(getattr(value, "shape", ()))


def odd_length(problem: str, name: str, is_one_step_off: bool) -> Question:
    return Question(problem, fixes=[*ALIGN * is_one_step_off, *per_episode_or_drop([name])])


def ask_if_chance(name: str, field: Field, lengths: Sequence[int | None], options: Options) -> None:
    """Where all episodes are equally long, a vector for the whole episode can divide into the steps by chance."""
    steps = lengths[0] or 0
    if len(set(lengths)) > 1 or steps < 2 or name in options.fields or name == options.steps_from:
        return
    size = steps * math.prod(field.known_shape)
    is_like_embedding = size > steps and size in _EMBEDDING_SIZES and not timeline.is_named_like_steps(name)
    if size and (_OF_THE_EPISODE.search(name) or is_like_embedding or timeline.may_be_vector(name, size)):
        raise Question(
            f"All sampled episodes have {steps:,} steps, so the {size:,} values of {name!r} may be per step, or one "
            "vector for the episode.",
            fixes=[
                Fix("if that is one vector", per_episode=[name]),
                Fix("if that is per step", fields={name: field.type_name}),
            ][:: 1 if _OF_THE_EPISODE.search(name) else -1],
        )
