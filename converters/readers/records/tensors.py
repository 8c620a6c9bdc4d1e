"""The bytes of `tf.io.serialize_tensor`, which hold their own dtype and shape."""

import math

import numpy as np
from google.protobuf import message

from converters.readers.records.protos import Flat, record_class
from pipeline.base import limits
from pipeline.base.dtypes import as_dtype
from pipeline.base.errors import DataError
from pipeline.base.types import Array

_STRING = 7
_DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64",
    10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64",
}  # fmt: skip


def parse(data: bytes) -> Array | None:
    """None for any other bytes. Raw values cannot pass for a tensor, since its sizes must add up."""
    if data[:1] != b"\x08" or data[2:3] != b"\x12":
        return None
    try:
        tensor = record_class("Tensor").FromString(data)
    except message.DecodeError:
        return None
    shape = [side.size for side in tensor.shape.sides]
    if (
        min(shape, default=0) < 0
        or len(shape) > limits.NESTING
        or math.prod(s or 1 for s in shape) > limits.RECORD_BYTES
    ):
        return None
    if tensor.dtype == _STRING and len(tensor.strings) == math.prod(shape):
        return np.array(list(tensor.strings), object).reshape(shape)
    if tensor.dtype not in _DTYPES:
        return None
    dtype, content = as_dtype(_DTYPES[tensor.dtype]), tensor.content
    return np.frombuffer(content, dtype).reshape(shape) if len(content) == math.prod(shape) * dtype.itemsize else None


def is_in(flat: Flat) -> bool:
    return isinstance(flat, list) and bool(flat) and parse(flat[0]) is not None


def in_list(flat: Flat) -> Array:
    """A list's only tensor, or its several ones stacked. See `is_in`."""
    first = parse(flat[0])
    assert first is not None
    rest = [parse(item) for item in flat[1:]]
    alike = [own for own in rest if own is not None and (own.shape, own.dtype) == (first.shape, first.dtype)]
    if len(alike) < len(rest):
        raise DataError("the values of tf.io.serialize_tensor in one list are damaged, or differ in type or shape.")
    return np.stack([first, *alike]) if rest else first


def without_string_tensors(flat: Flat) -> Flat:
    """A tensor of strings says no more than a list of them."""
    if isinstance(flat, list) and flat and flat[0][:3] == b"\x08\x07\x12":
        found = [parse(item) for item in flat]
        if all(tensor is not None for tensor in found):
            return [item for tensor in found if tensor is not None for item in tensor.ravel().tolist()]
    return flat
