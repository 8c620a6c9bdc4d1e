"""A batch's arrays as tensors, on the CPU or on a device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from pipeline.base.errors import UsageError
from pipeline.ops.batch import Batch

_ARRAYS = (np.ndarray, jax.Array)


def checked_device(given: Any) -> torch.device | None:
    """None for the CPU. A GPU gets its number now, since each thread has a current device of its own."""
    try:
        device = torch.empty(0, device="cpu" if given is None else given).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UsageError(
            f"PyTorch cannot use device={given!r}: {error}. Name one that it has, or leave `device` out for the CPU."
        ) from error
    return None if device.type == "cpu" else device


def on_cpu(batch: Batch) -> Batch:
    return _each(batch, _shared)


def on_device(device: torch.device, batch: Batch) -> Batch:
    """Returns when the tensors have arrived, so any stream may use them."""
    if device.type != "cuda":
        return _each_tensor(on_cpu(batch), lambda tensor: tensor.to(device))
    stream = _copy_stream(device)
    with torch.cuda.stream(stream):  # pinned, and on a stream of their own, the copies overlap the model's kernels
        moved = _each_tensor(on_cpu(batch), lambda tensor: _pinned(tensor).to(device, non_blocking=True))
    stream.synchronize()
    return moved


def handed_over(device: torch.device, batch: Batch) -> Batch:
    """In the thread that uses the batch. Otherwise a later copy could reuse memory that queued kernels still read."""

    def record(tensor: torch.Tensor) -> torch.Tensor:
        tensor.record_stream(torch.cuda.current_stream(device))
        return tensor

    return _each_tensor(batch, record) if device.type == "cuda" else batch


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    """Only one, since PyTorch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


def _each(batch: Batch, function: Callable[[Any], Any]) -> Batch:
    return batch.with_values(_mapped(batch, function), batch.spec)


def _mapped(values: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: _mapped(own, function) if isinstance(own, dict) else function(own) for name, own in values.items()}


def _each_tensor(batch: Batch, function: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    return _each(batch, lambda value: function(value) if isinstance(value, torch.Tensor) else value)


def _shared(value: Any) -> Any:
    """A tensor over the array's memory. What PyTorch has no dtype for, such as text, stays as it is."""
    if not isinstance(value, _ARRAYS) or (dtype := _torch_dtype(value.dtype)) is None:
        return value
    array = np.asarray(value)
    # Only a user's transform makes an array that PyTorch cannot share, such as a reversed view.
    if not (array.flags.behaved and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if array.dtype.isbuiltin == 2:  # one of ml_dtypes', such as bfloat16, which from_numpy does not know
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    found = getattr(torch, dtype.name, None)
    return found if isinstance(found, torch.dtype) else None
