"""What a dataset knows about each of its fields."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base import arguments, limits
from pipeline.base.errors import DataError, UsageError, unknown

IMAGE_CODECS = ("jpeg", "png")
CODECS = ("raw", "lz4", "zstd", *IMAGE_CODECS)
TEXT, BYTES = np.dtype(str), np.dtype(bytes)
_DTYPES = {**{np.dtype(code).name: np.dtype(code) for code in "?bBhHiIlLefdgFDG"}, "text": TEXT, "bytes": BYTES}
DTYPE_NAMES = (*_DTYPES, "bfloat16")

Shape = tuple[int | None, ...]


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """One of the dtypes that can be stored, in native byte order."""
    if isinstance(dtype, str) and dtype in DTYPE_NAMES:
        name = dtype
    else:
        try:
            found = np.dtype(dtype)
        except (TypeError, ValueError, SyntaxError):
            raise unknown("dtype", dtype, DTYPE_NAMES) from None
        name = {"U": "text", "T": "text", "S": "bytes"}.get(found.kind, found.name)
    if name == "bfloat16":
        import ml_dtypes  # only now, since it takes longer to load than all else that a conversion needs

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if name not in _DTYPES:
        raise unknown("dtype", name, DTYPE_NAMES)
    return _DTYPES[name]


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == "bfloat16")


@dataclass(frozen=True, init=False)
class Field:
    """The dtype and shape of one step's value, or of the episode's if `per_step` is false.

    The dtype may be `str` or `bytes`. A dimension of `None` varies from value to value.
    """

    dtype: np.dtype[Any]
    shape: Shape
    per_step: bool
    codec: str

    def __init__(
        self, dtype: DTypeLike, shape: Iterable[int | None] = (), per_step: bool = True, codec: str = "raw"
    ) -> None:
        shape = shape if isinstance(shape, Iterable) else (shape,)
        sides = tuple(None if side is None else arguments.integer("A dimension", side, 0) for side in shape)
        arguments.choice("codec", codec, CODECS)
        vars(self).update(
            dtype=as_dtype(dtype), shape=sides, per_step=arguments.boolean("per_step", per_step), codec=codec
        )
        limits.check("The number of dimensions", len(sides), limits.NESTING)
        size = math.prod(side or 1 for side in sides) * max(self.dtype.itemsize, 1)
        limits.check(f"The size in bytes of one {self.type_name}", size, limits.VALUE_BYTES)
        if codec in IMAGE_CODECS:
            channels = {"uint8": (1, 2, 3, 4), "uint16": (1, 2, 3, 4), "float32": (1,)}.get(self.dtype.name, ())
            if len(sides) != 3 or sides[2] not in channels or 0 in sides:
                raise UsageError(
                    f"The {codec} codec holds images (height x width x 1 to 4 channels of uint8 or uint16, or one "
                    f"of float32), but the field is {self.type_name}. Use raw, lz4 or zstd."
                )
            limits.check("The number of pixels in an image", (sides[0] or 1) * (sides[1] or 1), limits.IMAGE_PIXELS)

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind not in "US"

    @property
    def is_fixed(self) -> bool:
        """Whether every value is a numeric array of the same shape."""
        return self.is_numeric and None not in self.shape

    @property
    def is_image(self) -> bool:
        pixels = self.dtype.name in ("uint8", "uint16") and len(self.shape) == 3 and self.shape[2] in (1, 2, 3, 4)
        return pixels or self.codec in IMAGE_CODECS

    @property
    def known_shape(self) -> tuple[int, ...]:
        """The shape, with 0 for each dimension that varies."""
        return tuple(side or 0 for side in self.shape)

    @property
    def nbytes(self) -> int:
        """The size of one value, or 0 if that varies."""
        return math.prod(self.known_shape) * self.dtype.itemsize

    @property
    def dtype_name(self) -> str:
        return {"U": "text", "S": "bytes"}.get(self.dtype.kind, self.dtype.name)

    @property
    def type_name(self) -> str:
        """The dtype and shape as `--field` takes them."""
        sides = "x".join("?" if side is None else str(side) for side in self.shape)
        return f"{self.dtype_name}:{sides}" if sides else self.dtype_name

    def fits(self, shape: tuple[int | None, ...]) -> bool:
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))

    def to_json(self) -> dict[str, Any]:
        return {"dtype": self.dtype_name, "shape": list(self.shape), "per_step": self.per_step, "codec": self.codec}

    def __str__(self) -> str:
        return f"{self.type_name} per {'step' if self.per_step else 'episode'} ({self.codec})"


def check_names(fields: Mapping[str, Field]) -> None:
    limits.check("The number of fields", len(fields), limits.FIELDS)
    for name in fields:
        if not isinstance(name, str) or not name or name.startswith("_"):
            raise DataError(
                f"{name!r} cannot name a field: names are non-empty strings, and those that start with '_' are kept "
                "for the loader's own keys. Rename the field."
            )
