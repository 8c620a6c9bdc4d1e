"""The rule for masks after a user's transform.

A mask that the transform makes is believed. Otherwise a value that it passes on or slices takes its mask along, and one
that it computes in place of a key has that key's mask, and so must leave every step where it was.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.spec import MASK, KeySpec, dimensions_of, mask_of
from pipeline.ops.user.origins import Origin, leaves


def moved_steps(transform: object, name: str, mask: str, new: str | None = None) -> UsageError:
    return UsageError(
        f"{transform!r} changes the steps of {name!r}, so {mask!r} no longer fits it. Return a "
        f"{mask_of(new or name)!r} that does, by doing the same to sample[{mask!r}]."
    )


def carry_masks(transform: object, before: Batch, after: Batch, origins: Mapping[str, Origin]) -> list[str]:
    """Returns the computed keys that have kept a mask with padding. `origins` has (rows, steps) in `steps`."""
    made = {key for key in after if _is_mask(key) and after[key] is not before.get(key)}
    data, computed = [name for name in after if not _is_mask(name)], []
    windowed = [name for name in data if before.mask_key(name) == MASK]
    if MASK not in made and not made.intersection(map(mask_of, windowed)) and _sliced_alike(windowed, data, origins):
        _set_mask(after, MASK, _sliced(before[MASK], origins[windowed[0]]))
        made.add(MASK)
    for name in data:
        own, origin = mask_of(name), origins.get(name)
        key = before.mask_key(origin.key if origin else name)
        if own in made:
            after.declare(name, mask=own, padded=True)
        elif origin and (origin.key != name or origin.steps is not None):
            if key and (key != MASK or (MASK not in made and origin.steps is not None)):
                # An own mask for the window's steps in another order would make the keys follow random draws.
                if key == MASK and np.shape(after[name])[:2] == before[MASK].shape:
                    raise moved_steps(transform, name, key)
                _set_mask(after, own, _sliced(before[key], origin))
                after.declare(name, mask=own)
            else:
                after.pop(own, None)  # it was that of the value which had this name
        elif key and key in after and key not in made and after[name] is not before.get(name):
            computed += [name] * _keeps_mask(transform, before, after, name, key)
    return computed


def _keeps_mask(transform: object, before: Batch, after: Batch, name: str, key: str) -> bool:
    old, new, mask = _shape(before.get(name)), _shape(after[name]), before[key].shape
    is_padded = before.spec.of(name).padded
    if old[: len(mask)] != mask or new[: len(mask)] == mask:
        return is_padded and new[:2] == old[:2] == mask
    if is_padded and len(new) >= len(old):
        raise moved_steps(transform, name, key)
    if key != MASK and (is_padded or len(new) >= len(old)):
        del after[key]  # with fewer axes, the steps were summed up or picked from
    after.declare(name, mask=None)
    return False


def padded_copy(batch: Batch) -> Batch | None:
    """To find out later what a transform has written to, if that could matter."""
    has_padding = any(spec.padded for spec in batch.spec.declared.values()) and not batch.spec.has_time_major
    return batch.of_rows(np.arange(len(batch.samples))) if has_padding else None


def overwritten(copy: Batch, before: Batch, after: Batch) -> list[str]:
    """The padded keys that were computed in place, under a mask that is as it was."""

    def is_same(key: str) -> bool:
        return bool(copy[key].tobytes() == before[key].tobytes())

    kept = {name for name, value in before.items() if after.get(name) is value and isinstance(value, np.ndarray)}
    masks = {name: str(before.mask_key(name)) for name in kept if before.spec.of(name).padded}
    return [name for name, key in masks.items() if key in kept and is_same(key) and not is_same(name)]


def successors(before: Batch, after: Batch, origins: Mapping[str, Origin]) -> Iterator[tuple[str, str]]:
    """Each padded key that is gone with its mask, and each computed new key that has as many steps and no mask."""
    for old in before:
        if before.spec.of(old).padded and (key := before.mask_key(old)) and old not in after and key not in after:
            for new, value in after.items():
                if not (new in before or new in origins or mask_of(new) in after or _is_mask(new)):
                    yield from [(old, new)] * (getattr(value, "shape", ())[:2] == before[key].shape)


def hand_on(before: Batch, after: Batch, old: str, new: str) -> None:
    _set_mask(after, mask_of(new), before[str(before.mask_key(old))] & after.get(mask_of(new), True))
    after.declare(new, mask=mask_of(new), padded=True, absent=before.spec.of(old).absent)


def note_lost_marks(before: Batch, after: Batch, origins: Mapping[str, Origin]) -> None:
    """Records which computed keys may hold padding that nothing marks, so that statistics can refuse them."""
    dropped = {
        before[key].shape
        for name in before
        if before.spec.of(name).padded and (key := before.mask_key(name)) and key not in after
    }
    vectors = {_shape(before[n])[-1:] for n in before if before.spec.of(n).real_size or dimensions_of(n) in before}
    for name, value in after.items() if dropped or vectors else ():
        parent = origins[name].key if name in origins else name
        if value is before.get(parent) or str(name).startswith("_"):
            continue
        old, lost, shape = before.spec.of(parent), [], _shape(value)
        is_as_long = parent in before and shape[-1:] == _shape(before[parent])[-1:]
        if parent not in before and (shape[:2] in dropped or shape[:1] in dropped):
            lost.append(mask_of(name))
        if not is_as_long and (old.real_size or shape[-1:] in vectors):
            lost.append(dimensions_of(name))
        after.declare(name, real_size=old.real_size if is_as_long else (), lost_marks=(*old.lost_marks, *lost))


def _sliced_alike(windowed: list[str], data: list[str], origins: Mapping[str, Origin]) -> bool:
    """Whether all that the window's mask covers has kept the same steps, and every key its name."""
    if not windowed or any(name not in origins or origins[name].key != name for name in data):
        return False
    first, *others = (origins[name].steps for name in windowed)
    return first is not None and all(steps is not None and np.array_equal(steps, first) for steps in others)


def _sliced(mask: Array, origin: Origin) -> Array:
    return mask if origin.steps is None or mask.ndim < 2 else np.take_along_axis(mask, origin.steps, axis=1)


def _set_mask(batch: Batch, key: str, mask: Array) -> None:
    batch[key] = mask
    batch.spec = batch.spec.plus({key: KeySpec(per_step=mask.ndim > 1)})


def _is_mask(name: object) -> bool:
    return name == MASK or str(name).startswith(mask_of(""))


def _shape(value: Any) -> tuple[int, ...]:
    """Of a dict, that of its first value."""
    return tuple(getattr(next(leaves({"": value}), ("", None))[1], "shape", ()))
