"""Makes masks follow the keys that a user's transform has renamed or sliced, and says where they cannot."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.ops.batch import Batch
from pipeline.ops.spec import MASK, KeySpec, mask_of
from pipeline.ops.user.origins import Origin, leaves


class MaskChange:
    """One transform's work on a batch. `origins` has (rows, steps) in `steps`, and lacks all computed keys."""

    def __init__(self, before: Batch, after: Batch, origins: Mapping[str, Origin]) -> None:
        self._before, self._after, self._origins = before, after, origins
        self._data = [name for name in after if not _is_mask(name)]
        self._reordered: list[str] = []

    def carry_masks(self) -> None:
        """Gives each key whose origin is known that origin's mask, unless the transform has made one."""
        if self._window_was_sliced():
            self._set_mask(MASK, self._mask_for(self._windowed()[0]))
            others = [name for name in self._data if name not in self._windowed()]
        else:
            others = self._data
        for name in others:
            origin = self._origins.get(name)
            if origin is None or (origin.key == name and origin.steps is None) or self._was_made(mask_of(name)):
                continue
            mask_key = self._before.mask_key(origin.key)
            if mask_key is None or (mask_key == MASK and not self._needs_own_mask(name)):
                self._after.pop(mask_of(name), None)  # it was that of the value which had this name
            else:
                self._set_mask(mask_of(name), self._mask_for(name))
                self._after.declare(name, mask=mask_of(name))

    def _needs_own_mask(self, name: str) -> bool:
        """Of a key from the window. Only its length decides, since the order of its steps may be a random draw."""
        steps = self._origins[name].steps
        if steps is None or self._was_made(MASK):
            return False
        if steps.shape == self._before[MASK].shape:
            self._reordered.append(name)
        return bool(steps.shape != self._before[MASK].shape)

    def problems(self) -> Iterator[str]:
        computed = [name for name in self._data if name not in self._origins]
        stale = [name for name in computed if self._is_stale(name)]
        for name in (*self._reordered, *stale):
            yield (
                f"changes the steps of {name!r}, so {self._before.mask_key(name) or MASK!r} no longer fits it. Return "
                f"a {mask_of(name)!r} that does."
            )
        added = [name for name in computed if name not in self._before and mask_of(name) not in self._after]
        for name in self._before if added else ():
            if self._loses_its_mask(name, added):
                yield (
                    f"drops {name!r} and its mask, and adds {added[0]!r} without one. If that is made from {name!r}, "
                    f"its padding now looks real. Return {mask_of(added[0])!r} too."
                )

    def _was_made(self, mask_key: str) -> bool:
        origin = self._origins.get(mask_key)
        return mask_key in self._after and (origin is None or origin.key != mask_key or origin.steps is not None)

    def _windowed(self) -> list[str]:
        return [name for name in self._data if self._before.mask_key(name) == MASK]

    def _window_was_sliced(self) -> bool:
        """Whether all that the window's mask covers has kept the same steps, and every key its name."""
        windowed = self._windowed()
        if not windowed or self._was_made(MASK) or any(self._was_made(mask_of(name)) for name in windowed):
            return False
        steps = self._origins.get(windowed[0], Origin("")).steps
        for name in self._data:
            origin = self._origins.get(name)
            if origin is None or origin.key != name or (name in windowed and not _same(origin.steps, steps)):
                return False
        return steps is not None

    def _mask_for(self, name: str) -> Any:
        key, steps = self._origins[name]
        mask = self._before[str(self._before.mask_key(key))]
        return mask if steps is None or mask.ndim < 2 else np.take_along_axis(mask, steps, axis=1)

    def _set_mask(self, key: str, mask: Any) -> None:
        self._after[key] = mask
        self._after.spec = self._after.spec.plus({key: KeySpec(per_step=mask.ndim > 1)})

    def _is_stale(self, name: str) -> bool:
        mask_key = self._before.mask_key(name)
        if name not in self._before or mask_key is None or mask_key not in self._after or self._was_made(mask_key):
            return False
        old, new, mask = (_shape(value) for value in (self._before[name], self._after[name], self._after[mask_key]))
        if self._was_made(mask_of(name)) or old[:2] != mask or new[:2] == mask:
            return False
        if mask_key == MASK and new[1:] == old[2:]:  # the time axis is gone, and the window's mask is still true of it
            return False
        return self._before.spec.of(name).padded or len(new) == len(old)

    def _loses_its_mask(self, name: str, added: list[str]) -> bool:
        own = mask_of(name)
        is_used = any(origin.key in (name, own) for origin in self._origins.values())
        if own in self._after or is_used or not self._before.spec.of(name).padded:
            return False
        if own in self._before:
            return True
        # The window's mask stays. It is lost to a key of the same rank with other steps.
        old, new = _shape(self._before[name]), [_shape(v) for _, v in leaves({key: self._after[key] for key in added})]
        resampled = any(len(shape) == len(old) and shape[1] != old[1] and shape[2:] == old[2:] for shape in new)
        is_dense = getattr(self._before[name], "dtype", object) != np.dtype(object)
        return name not in self._after and is_dense and resampled and not self._was_made(MASK)


def _is_mask(name: object) -> bool:
    return name == MASK or str(name).startswith(mask_of(""))


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _same(first: Any, second: Any) -> bool:
    return first is second or (first is not None and second is not None and np.array_equal(first, second))
