"""What users' transforms of a sample and of a batch have in common."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.base.errors import DataWarning, UsageError
from pipeline.base.locks import PortableLock
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.masks import Change
from pipeline.ops.user.origins import Origin, owner


class UserTransform(BatchTransform):
    def __init__(self, transform: Any) -> None:
        self.fields, self.transform = (), transform
        # Whether it returns memory that it will use again, such as a scratch array. None until it has been called.
        self._reuses_memory: bool | None = None
        self._turns = PortableLock()
        self._types_given: dict[Any, Any] = {}
        self._warned: dict[str, object] = {}

    def _turn(self) -> contextlib.AbstractContextManager[Any]:
        """Held from a call until its result is copied, or threads would overwrite each other's in reused memory."""
        return contextlib.nullcontext() if self._reuses_memory is False else self._turns.held

    def _settle(self, before: Batch, after: Batch, origins: Mapping[str, Origin]) -> None:
        """Mends the masks of a result, and refuses it if it differs in kind from earlier ones."""
        if not before.spec.has_time_major and any(map(before.mask_key, before)):
            change = Change(before, after, origins)
            change.carry_masks()
            for problem in change.problems():
                if self._warned.setdefault(problem, change) is change:  # once, whatever the number of threads
                    self._warned[problem] = None
                    warnings.warn(f"{self.transform!r} {problem}", DataWarning, stacklevel=1)
        self._check_types(before, after)

    def _check_types(self, before: Batch, after: Batch) -> None:
        types = _types(after)
        earlier = self._types_given.setdefault(_types(before), types)
        if earlier != types:
            now, then = (_describe(set(ours) - set(theirs)) for ours, theirs in ((types, earlier), (earlier, types)))
            raise UsageError(
                f"{self.transform!r} gave {now}, but {then} in another batch. It must give every sample the same keys, "
                "shapes and dtypes."
            )

    @contextlib.contextmanager
    def _explaining_errors(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except StopIteration as error:  # it would end the training loop without a word
            raise RuntimeError(f"{self.transform!r} raised StopIteration.") from error
        except KeyError as error:
            if advice := batch.spec.advice_for(error.args[0] if error.args else None):
                error.add_note(advice)
            raise


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from leaves(value, f"{prefix}{name}/") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]


def new_memory(result: Mapping[str, Any], given: Mapping[str, Any]) -> "list[weakref.ref[Array]]":
    """Watches the memory that a result brings. What outlives the result is kept by the transform."""
    known = {id(owner(value)) for _, value in leaves(given) if isinstance(value, np.ndarray)}
    owners = [owner(value) for _, value in leaves(result) if isinstance(value, np.ndarray)]
    return [weakref.ref(array) for array in owners if id(array) not in known and array.flags.writeable]


def _types(values: Mapping[str, Any]) -> frozenset[tuple[str, Any, Any]]:
    return frozenset((name, getattr(v, "dtype", type(v)), getattr(v, "shape", ())) for name, v in leaves(values))


def _describe(types: set[tuple[str, Any, Any]]) -> str:
    return ", ".join(sorted(f"{name!r} as {dtype}{list(shape)}" for name, dtype, shape in types)) or "no such key"
