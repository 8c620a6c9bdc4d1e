"""What the index knows of each episode beside its fields. A dataset has a section only for a fact that it needs."""

import numpy as np

from pipeline.base.types import Array
from pipeline.store.format.fields import Field
from pipeline.store.format.manifest import FPS, PADDED, PARENTS, SIZES, Manifest


def field_of(fact: str) -> Field:
    if fact.startswith(SIZES):
        return Field("uint32", (2,), per_step=False)
    return Field({FPS: "float64", PARENTS: "uint64"}.get(fact, "int64"), per_step=False)


def names_in(manifest: Manifest) -> list[str]:
    stored = [name for name in manifest.columns if name in (FPS, PARENTS) or name.startswith((PADDED, SIZES))]
    return [*stored, *(PADDED + name for name in manifest.implied_padding)]


def default(fact: str, table: Array) -> Array:
    """Its values for episodes that state none: no rate, each its own parent, no padding and no frame size."""
    if fact == PARENTS:
        return np.array(table["id"])
    field = field_of(fact)
    return np.full((len(table), *field.known_shape), np.nan if fact == FPS else 0, field.dtype)


def without_section(fact: str, table: Array, manifest: Manifest) -> Array:
    """Its values in a dataset that has no section for it."""
    values = default(fact, table)
    if fact.startswith(SIZES) and (field := manifest.layout.fields.get(fact.removeprefix(SIZES))) and field.is_image:
        values[:] = field.known_shape[:2] if field.is_fixed else 0
    for episodes in manifest.implied_padding.get(fact.removeprefix(PADDED), ()):
        values[episodes.start : episodes.stop] = table["length"][episodes.start : episodes.stop].clip(max=1)
    return values
