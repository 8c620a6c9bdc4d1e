"""Packed values, by netCDF's CF conventions: an array's value is stored * scale_factor + add_offset."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from converters.model.findings import Finding
from converters.model.options import Options
from converters.model.refusals import Fix, Question
from pipeline.base.types import Array

_MISSING = ("_FillValue", "missing_value")
ATTRIBUTES = ("scale_factor", "add_offset", *_MISSING)  # spent once the values are unpacked


class Packing(NamedTuple):
    scale: float
    offset: float
    missing: tuple[Any, ...]
    dtype: np.dtype[Any]

    def unpacked(self, stored: Any) -> Array:
        values = np.asarray(stored, np.float64) * self.scale + self.offset
        return np.where(np.isin(stored, self.missing), np.nan, values).astype(self.dtype)

    def finding(self, name: str) -> Finding:
        return Finding(f"{name!r} is unpacked by its scale_factor and add_offset", is_harmless=True)


def of(name: str, array: Any, attributes: Mapping[str, Any], options: Options) -> Packing | None:
    """How to unpack an array, of which only the dtype and shape are looked at. None if it is to stay as stored."""
    given = {key: np.ravel(attributes[key]) for key in ATTRIBUTES if key in attributes}
    numbers = {key: value[0] for key, value in given.items() if value.size == 1 and value.dtype.kind in "iuf"}
    scale, offset = numbers.get("scale_factor", 1), numbers.get("add_offset", 0)
    is_usable = array.dtype.kind in "iuf" and not {"scale_factor", "add_offset"} & (given.keys() - numbers.keys())
    if not is_usable or (scale, offset) == (1, 0) or options.packed == "keep":
        return None
    # Floats may have been scaled already, and a frame's scale may be that of its size.
    if not options.packed and (array.dtype.kind == "f" or (array.dtype.kind == "u" and len(array.shape) > 2)):
        if not options.needs(name):
            return None
        raise Question(
            f"{name!r} holds {array.dtype.name}, and has scale_factor {scale:g} and add_offset {offset:g}, "
            "which may or may not be meant for its values.",
            fixes=[Fix("to store the values as they are", packed="keep"), Fix("to apply those", packed="unpack")],
        )
    missing = tuple(numbers[key] for key in _MISSING if key in numbers)
    # By their types: NumPy 1 would go by the numbers' values, and so give other ids.
    dtypes = [numbers[key].dtype for key in numbers.keys() - _MISSING]
    return Packing(float(scale), float(offset), missing, np.result_type(array.dtype, np.float32, *dtypes))
