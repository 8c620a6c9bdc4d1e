"""Tells a feature's type from samples of it, and collects what only the user can tell."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from converters.model.options import Options
from converters.readers.example import lists, tensors
from converters.readers.example.protos import Flat
from pipeline.base.errors import DataError, UsageError, some
from pipeline.store.toolkit import Field, for_image_files, probe_image, sniff_image

T = TypeVar("T", bound=Hashable)

_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f\x7f]")
_LONGEST_UNIFORM_TEXT = 1024


def commonest(values: Iterable[T]) -> T:
    """A majority decides, so that one bad sample is reported as bad and does not set the rule."""
    return Counter(values).most_common(1)[0][0]


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


class Inference:
    """All open questions are asked at once, so that one more run is enough."""

    def __init__(self, where: str, options: Options) -> None:
        self.where, self.options = where, options
        self.questions: list[str] = []
        self.unclear: set[str] = set()

    def element(self, name: str, samples: Sequence[Flat]) -> Field:
        """The type of one element: a number, a string, an image file, or the value that --field declares."""
        declared = self.options.declared(name)
        filled = [flat for flat in samples if len(flat)] or samples
        strings = [item for flat in filled if isinstance(flat, list) for item in flat]
        if _are_image_files(strings, declared):
            return self._image(name, strings, declared)
        if declared:
            return declared
        if not strings:
            return Field(commonest(map(_dtype_of, filled or [[]])))
        return self._string(name, strings, longest_list=max(map(len, filled)))

    def _string(self, name: str, strings: list[bytes], longest_list: int) -> Field:
        if not _may_be_pixels(strings, longest_list) and all(map(_is_text, strings)):
            return Field(str)
        self.unclear.add(name)
        self.questions.append(_raw_question(name, strings, longest_list))
        return Field(bytes)

    def _image(self, name: str, strings: list[bytes], declared: Field | None) -> Field:
        headers = []
        for item in strings:
            try:
                headers.append(probe_image(item))
            except DataError:  # reported with its record when that is read
                continue
        if not headers:
            lists.image_files(f"{self.where}: {name}", strings[:1])
        codec = for_image_files(commonest(header.format for header in headers)).name
        if declared:
            return replace(declared, codec=codec)
        size = commonest((header.height, header.width) for header in headers)
        channels = max(header.channels for header in headers)
        return Field(commonest(header.dtype for header in headers), (*size, channels), codec=codec)

    def single(self, name: str, samples: Sequence[Flat], per_step: bool) -> Field:
        """The field of a feature whose whole list is one value."""
        declared = self.options.declared(name)
        if samples and (not declared or declared.is_numeric) and tensors.in_list(samples[0]) is not None:
            found = [tensor for flat in samples if (tensor := tensors.in_list(flat)) is not None]
            return self.of_tensors(name, [tensor.shape for tensor in found], found[0].dtype, per_step)
        return self.whole(name, self.element(name, samples), samples, per_step)

    def of_tensors(self, name: str, shapes: Sequence[tuple[int, ...]], dtype: np.dtype[Any], per_step: bool) -> Field:
        """The field of values that bring their own types, unless --field says more."""
        rank = commonest(map(len, shapes))
        sides = [set(own) for own in zip(*(shape for shape in shapes if len(shape) == rank), strict=True)]
        shape = [own.pop() if len(own) == 1 else None for own in sides]
        if shape and self.options.is_per_episode(name):
            shape[0] = None
        declared = self.options.declared(name)
        return Field(declared.dtype, declared.shape or shape, per_step) if declared else Field(dtype, shape, per_step)

    def whole(self, name: str, element: Field, samples: Sequence[Flat], per_step: bool) -> Field:
        counts = {count(flat, element) for flat in samples}
        if counts <= {1} or (name in self.options.fields and element.shape):
            return replace(element, per_step=per_step)
        if element.coder.holds_images:  # several files in one value
            element = Field(bytes)
        constant = len(counts) == 1 and not self.options.is_per_episode(name) and element.is_numeric
        return Field(element.dtype, (int(counts.pop()) if constant else None,), per_step)

    def finish(self) -> None:
        if self.questions:
            self.ask()

    def ask(self) -> NoReturn:
        points = "".join(f"\n  - {question}" for question in self.questions)
        raise UsageError(f"{self.where}: the data does not say how to read it.{points}")


def _dtype_of(flat: Flat) -> np.dtype[Any]:
    return np.dtype(str) if isinstance(flat, list) else flat.dtype


def _are_image_files(strings: list[bytes], declared: Field | None) -> bool:
    if declared:
        may_be_image = declared.is_numeric and len(declared.shape) == 3
        if not may_be_image or (declared.nbytes and all(len(item) % declared.nbytes == 0 for item in strings)):
            return False  # raw values may begin like an image file
    return 2 * sum(bool(sniff_image(item)) for item in strings) > len(strings)


def _is_text(data: bytes) -> bool:
    return is_utf8(data) and not _CONTROL.search(data)


def _may_be_pixels(strings: list[bytes], longest_list: int) -> bool:
    """Pixels can pass for text: a flat frame of one printable value, or a picture stored byte by byte."""
    sizes = {len(item) for item in strings}
    is_flat_frame = len(sizes) == 1 and min(sizes) > _LONGEST_UNIFORM_TEXT and len(set(strings[0])) < 8
    is_bytewise = sizes == {1} and longest_list >= 64
    return is_flat_frame or is_bytewise


def count(flat: Flat, element: Field) -> float:
    """How many elements the list holds; a fraction if it does not divide."""
    if element.coder.holds_images or not element.is_numeric or not len(flat):
        return len(flat)
    if isinstance(flat, list):
        return sum(map(len, flat)) / element.nbytes if element.nbytes else len(flat)
    return len(flat) / max(math.prod(element.known_shape), 1)


def field_flag(name: str, spec: str) -> str:
    return f"--field {shlex.quote(f'{name}={spec}')}"


def _raw_question(name: str, strings: list[bytes], most: int) -> str:
    sizes = sorted({len(item) for item in strings})
    seen = (
        f"{name!r} holds raw bytes ({most:,} per list, of {some(sizes, 3)} bytes each, starting "
        f"{strings[0][:8].hex()})."
    )
    others = f"{field_flag(name, 'bytes')} to keep them as they are, or --drop {shlex.quote(name)}"
    if all(item[:1] == b"\x78" and int.from_bytes(item[:2]) % 31 == 0 for item in strings):
        return f"{seen} They look like the zlib tensors of TFDS. Pass --schema features.json, or {others}."
    if sizes == [1]:
        seen += " Single bytes are the pixels of one picture, not steps, so these records may hold no episodes."
    shared = math.gcd(*sizes) * (most if sizes == [1] else 1)
    side = math.isqrt(shared // 3)
    frame = f"{side}x{side}x3" if 3 * side * side == shared else "HxWxC"
    example = {4: "int32", 8: "int64"}.get(shared, f"uint8:{frame}")
    return f"{seen} Give one step's type, for example {field_flag(name, example)}; or {others}."
