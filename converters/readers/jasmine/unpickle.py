"""Unpickles plain values and NumPy arrays, and nothing else.

NumPy's own constructors are not called with the file's arguments, since they can be made to read any memory. Stand-ins
collect the arguments, and the arrays are rebuilt from bytes.
"""

import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from pipeline.base import limits
from pipeline.base.errors import DataError

_FAILURES = (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError, EOFError, OverflowError)


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biufcSUO]\d{1,6}", code):
            raise ValueError(f"the dtype {code!r} is not allowed")
        self.dtype = np.dtype(object if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


class _Array:
    def __init__(self, *placeholders: object) -> None:
        self.value: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any, *rest: object) -> Any:
    if rest and rest != (None,):
        raise ValueError("arrays with permuted axes are not allowed")
    if dtype.dtype == object:
        if not isinstance(data, list) or not all(isinstance(item, str | bytes) for item in data):
            raise ValueError("arrays of objects other than strings are not allowed")
        return np.array(data, object).reshape(shape)
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


_NUMPY = {
    "ndarray": _Array,
    "_reconstruct": _Array,
    "dtype": _Dtype,
    "_frombuffer": _from_buffer,
    "scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C")[()],
}
_OTHERS = {
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),  # how protocol 2 writes bytes
    ("collections", "OrderedDict"): dict,
    ("__builtin__", "bytes"): lambda: b"",
    ("builtins", "bytearray"): lambda data=b"": b"" + data,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if re.fullmatch(r"numpy(\._?core\.(multiarray|numeric))?", module) and name in _NUMPY:
            return lambda *arguments: _NUMPY[name](*arguments)  # type: ignore[operator]
        if (module, name) in _OTHERS:
            return lambda *arguments: _OTHERS[module, name](*arguments)  # type: ignore[operator]
        raise pickle.UnpicklingError(
            f"it refers to {module}.{name}, but only plain values and NumPy arrays are allowed"
        )


def load_dict(data: bytes | bytearray) -> dict[str, Any]:
    """A pickled dict, with nested dicts flattened to names joined by "/"."""
    try:
        # A first pass, since the unpickler allocates whatever a length or a memo number asks for.
        for opcode, argument, _ in pickletools.genops(io.BytesIO(data)):
            if opcode.name.endswith("PUT") and int(str(argument)) > len(data):
                raise ValueError("it is damaged")
        value = _Unpickler(io.BytesIO(data)).load()
    except (*_FAILURES, MemoryError) as error:
        raise DataError(
            f"it is no pickled episode that can be read ({error}); it starts {bytes(data[:16])!r}."
        ) from error
    if not isinstance(value, dict):
        raise DataError(f"it holds a pickled {type(value).__name__}, not the dict of an episode.")
    flat: dict[str, Any] = {}
    budget = [len(data)]  # shared references could make a small pickle unfold without end

    def plain(item: Any, depth: int) -> Any:
        budget[0] -= 1
        if depth > limits.NESTING or budget[0] < 0:
            raise DataError("it holds values that are nested too deeply.")
        if isinstance(item, list | tuple):
            return [plain(inner, depth + 1) for inner in item]
        return item.value if isinstance(item, _Array) else bytes(item) if isinstance(item, bytearray) else item

    def flatten(items: dict[Any, Any], prefix: str, depth: int) -> None:
        for key, item in items.items():
            if isinstance(item := plain(item, depth), dict):
                flatten(item, f"{prefix}{key}/", depth + 1)
            else:
                flat[f"{prefix}{key}"] = item

    flatten(value, "", 0)
    return flat
