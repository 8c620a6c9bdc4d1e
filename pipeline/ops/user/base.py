"""What users' transforms of a sample and of a batch have in common."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.base.errors import DataWarning, UsageError
from pipeline.ops.batch import Batch
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.masks import MaskChange
from pipeline.ops.user.origins import Origin, leaves
from pipeline.ops.user.reused_memory import ReuseGuard


class UserTransform(BatchTransform):
    def __init__(self, transform: Any) -> None:
        self.fields, self.transform = (), transform
        self._guard = ReuseGuard()
        self._sources: dict[str, str | None] = {}
        self._types_given: dict[Any, Any] = {}
        self._warned: dict[str, object] = {}

    def _steadied(self, name: str, value: Any, origin: Origin | None, before: Batch) -> Origin | None:
        """A new key has the origin that it had at first, since a batch's keys must not follow its random draws."""
        if name in before:
            return origin
        source = self._sources.setdefault(name, origin and origin.key)
        if source is None or source not in before or origin:
            return origin if source else None
        return Origin(source) if np.shape(value)[:2] == np.shape(before[source])[:2] else None

    def _settle(self, before: Batch, after: Batch, origins: Mapping[str, Origin]) -> None:
        """Mends the masks of a result, and refuses it if it differs in kind from earlier ones."""
        if not before.spec.has_time_major and any(map(before.mask_key, before)):
            change = MaskChange(before, after, origins)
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


def _types(values: Mapping[str, Any]) -> frozenset[tuple[str, Any, Any]]:
    return frozenset((name, getattr(v, "dtype", type(v)), getattr(v, "shape", ())) for name, v in leaves(values))


def _describe(types: set[tuple[str, Any, Any]]) -> str:
    return ", ".join(sorted(f"{name!r} as {dtype}{list(shape)}" for name, dtype, shape in types)) or "no such key"
