"""Where one episode ends and the next begins, by the key that the user named."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from converters.model.options import Options, flag
from pipeline.base.errors import UsageError
from pipeline.base.types import Array


class Cut:
    def __init__(self, options: Options) -> None:
        self.kind, self.keys = str(options.cut), options.cut_keys
        _, has_value, value = str(getattr(options, self.kind)).partition("=")
        self._value = value if has_value else None
        if self.kind in ("episode_id", "episode_counter") and (has_value or len(self.keys) > 1):
            raise UsageError(f"{flag(self.kind)} takes one key and no value.")

    def marks(self, steps: Mapping[str, Any]) -> Array:
        """For each step: its flag, id or counter. Several flags count as set if any is."""
        columns = []
        for key in self.keys:
            column = np.asarray(steps[key])
            if column.size != len(column) or (column.dtype.kind in "OUS" and self.kind == "episode_counter"):
                raise UsageError(
                    f"{flag(self.kind)} needs one number per step, but {key!r} is {column.dtype}{column.shape[1:]}."
                )
            columns.append(column.reshape(-1))
        if self.kind in ("episode_id", "episode_counter"):
            return columns[0]
        return np.asarray(
            np.any([self._is_set(key, column) for key, column in zip(self.keys, columns, strict=True)], axis=0)
        )

    def _is_set(self, key: str, column: Array) -> Any:
        if column.dtype.kind in "OUS":
            if self._value is None:
                raise UsageError(f"{key!r} holds strings. Give the value to look for: {flag(self.kind)} {key}=VALUE.")
            return [item in (self._value, self._value.encode()) for item in column.tolist()]
        if self._value is None:
            return column != 0
        try:
            return column == float({"true": "1", "false": "0"}.get(self._value.lower(), self._value))
        except ValueError:
            raise UsageError(f"{key!r} holds numbers, but {flag(self.kind)} looks for {self._value!r}.") from None

    def between(self, before: Any, after: Any) -> Any:
        """Whether an episode begins between steps with these marks. It takes single marks or arrays."""
        if self.kind == "episode_id":
            return before != after
        if self.kind == "episode_counter":
            return after <= before
        return after if self.kind == "episode_start" else before
