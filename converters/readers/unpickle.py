"""Unpickles plain values and NumPy arrays, and nothing else.

NumPy's own constructors are not called with the file's arguments, since they can be made to read any memory. Stand-ins
collect the arguments, and the arrays are rebuilt from bytes.
"""

import io
import itertools
import pickle
import pickletools
import re
from typing import Any, NamedTuple

import numpy as np

from converters.model.refusals import BadInput, unknown_layout
from pipeline.base import limits
from pipeline.base.errors import DataError

_FAILURES = (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError, EOFError, OverflowError)
_ARGUMENT_BYTES = {ord(opcode.code): opcode.arg.n if opcode.arg else 0 for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_PUTS = frozenset(pickle.PUT + pickle.LONG_BINPUT)
_SHARING = 16  # steps often share a dict or a list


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


class _Objects(NamedTuple):
    """An array of objects, as nested lists, or its only item if it has no axis."""

    content: Any


def _are_strings(items: list[Any]) -> bool:
    return all(isinstance(item, str | bytes) for item in items)


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any, *rest: object) -> Any:
    if rest and rest != (None,):
        raise ValueError("arrays with permuted axes are not allowed")
    if dtype.dtype == object:
        if not isinstance(data, list):
            raise ValueError("an array of objects has no list of them")
        array = np.fromiter(data, object, len(data)).reshape(shape)
        return array if _are_strings(data) else _Objects(array.tolist())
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
    ("collections", "defaultdict"): lambda factory=None: {},
    **{(module, "list"): lambda: [] for module in ("builtins", "__builtin__")},  # only ever a defaultdict's factory
    ("__builtin__", "bytes"): lambda: b"",
    ("builtins", "bytearray"): lambda data=b"": b"" + data,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if re.fullmatch(r"numpy(\._?core\.(multiarray|numeric))?", module) and name in _NUMPY:
            return lambda *arguments: _NUMPY[name](*arguments)  # type: ignore[operator]
        if (module, name) in _OTHERS:
            return lambda *arguments: _OTHERS[module, name](*arguments)  # type: ignore[operator]
        problem = f"it refers to {module}.{name}, but only plain values and NumPy arrays are allowed."
        raise BadInput(problem, remedy=unknown_layout(problem).remedy)


def has_magic(start: bytes | bytearray) -> bool:
    return len(start) > 2 and start[0] == 0x80 and 2 <= start[1] <= 5 and start[2] in b"\x95]}(c\x8c"


def load(data: bytes | bytearray, objects: bool = False) -> Any:
    """Dicts, lists, arrays and scalars. With `objects`, an array of such values becomes a list."""
    # Shared references could make a small pickle unfold without end.
    return _plain(_with_stand_ins(data), objects, most_values=len(data) * (_SHARING if objects else 1))


def _check_numbers(data: bytes | bytearray) -> None:
    """The unpickler allocates whatever a length or a memo number asks for. `pickletools.genops` is too slow a guard."""
    at = 0
    while (code := data[at]) != pickle.STOP[0]:
        start, size = at + 1, _ARGUMENT_BYTES[code]
        if size >= 0:
            at = start + size
        elif width := _LENGTH_BYTES.get(size):
            at = start + width + int.from_bytes(data[start : start + width], "little")
        else:
            at = data.index(b"\n", data.index(b"\n", start) + 1 if code in pickle.GLOBAL + pickle.INST else start) + 1
        if code in _PUTS:
            number = int(data[start:at]) if size < 0 else int.from_bytes(data[start:at], "little")
            if number > len(data):
                raise ValueError("it is damaged")


def _with_stand_ins(data: bytes | bytearray) -> Any:
    try:
        _check_numbers(data)
        return _Unpickler(io.BytesIO(data)).load()
    except BadInput:
        raise
    except (IndexError, KeyError) as error:
        raise DataError(f"it is truncated, damaged or no pickle; it starts {bytes(data[:16])!r}.") from error
    except (*_FAILURES, MemoryError) as error:
        raise DataError(
            f"it is no pickled episode that can be read ({error}); it starts {bytes(data[:16])!r}."
        ) from error


def _plain(value: Any, objects: bool, most_values: int) -> Any:
    """The value with arrays in the place of their stand-ins."""
    seen = itertools.count(1)

    def plain(item: Any, depth: int) -> Any:
        if depth > limits.NESTING or next(seen) > most_values:
            raise DataError("it holds values that are nested too deeply.")
        item = item.value if isinstance(item, _Array) else item
        if isinstance(item, _Objects):
            if not objects:
                raise DataError("it holds an array of objects other than strings, which is not allowed.")
            return plain(item.content, depth + 1)
        if isinstance(item, dict):
            return {key: plain(inner, depth + 1) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [plain(inner, depth + 1) for inner in item]
        return bytes(item) if isinstance(item, bytearray) else item

    return plain(value, 0)


def load_dict(data: bytes | bytearray) -> dict[str, Any]:
    """A pickled dict, with nested dicts flattened to names joined by "/"."""
    value = load(data)
    if not isinstance(value, dict):
        raise DataError(f"it holds a pickled {type(value).__name__}, not the dict of an episode.")
    return _flattened(value, "")


def _flattened(items: dict[Any, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, item in items.items():
        flat |= _flattened(item, f"{prefix}{key}/") if isinstance(item, dict) else {f"{prefix}{key}": item}
    return flat
