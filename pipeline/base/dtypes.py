"""The dtypes that can be stored, the type of a value, and casts that change no value."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base import buffers
from pipeline.base.errors import unknown
from pipeline.base.types import Array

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


def exact_cast(array: Array, dtype: np.dtype[Any], rounds: bool = False) -> Array | None:
    """Casts, or returns None if a value would change. With `rounds`, only an overflow counts as a change."""
    if (array.dtype.kind == "c") != (dtype.kind == "c"):
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if rounds:
            same = np.isfinite(cast) == np.isfinite(array)
        else:
            same = (cast.astype(array.dtype) == array) | ((cast != cast) & (array != array))
            if array.dtype.kind in "iu" and dtype.kind in "iu":
                same &= (cast < 0) == (array < 0)
            elif np.float16 in (array.dtype, dtype):  # its -inf and the least integer turn into each other
                same &= np.isfinite(cast) == np.isfinite(array)
    return cast if np.all(same) else None


@functools.cache  # NumPy works a name out anew each time, which short episodes feel
def _name_of(dtype: np.dtype[Any]) -> str:
    return {"U": "text", "S": "bytes"}.get(dtype.kind, dtype.name)


@dataclass(frozen=True)
class ValueType:
    """The dtype and shape of one value. The dtype may be `TEXT` or `BYTES`, and a dimension of None varies."""

    dtype: np.dtype[Any]
    shape: Shape

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind not in "US"

    @property
    def is_fixed(self) -> bool:
        """Whether every value is a numeric array of the same shape."""
        return self.is_numeric and None not in self.shape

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
        return _name_of(self.dtype)

    @property
    def type_name(self) -> str:
        """The dtype and shape as `--field` takes them."""
        sides = "x".join("?" if side is None else str(side) for side in self.shape)
        return f"{self.dtype_name}:{sides}" if sides else self.dtype_name

    def fits(self, shape: Shape) -> bool:
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))

    def empty(self, leading: tuple[int, ...]) -> Array:
        """An array to read values of this type into."""
        return buffers.empty(leading + self.known_shape, self.dtype) if self.is_fixed else self.blank(leading)

    def blank(self, leading: tuple[int, ...]) -> Array:
        """An array of this type's zero: 0, the empty string, or the empty array where the shape varies."""
        if self.is_fixed:
            return np.zeros((*leading, *self.known_shape), self.dtype)
        if None not in self.shape:
            return np.full((*leading, *self.known_shape), "" if self.dtype == TEXT else b"", object)
        result = np.empty(leading, object)
        result.fill(np.zeros(self.known_shape, self.dtype if self.is_numeric else object))
        return result


def frame_axes(value: ValueType) -> tuple[int, int] | None:
    """Those of the height and the width: the first two, or the last two if only these vary, as in 16x?x?."""
    if not value.is_numeric or len(shape := value.shape) < 2:
        return None
    return (len(shape) - 2, len(shape) - 1) if shape[-1] is None and None not in shape[:-2] else (0, 1)
