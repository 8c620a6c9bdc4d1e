"""What new episodes must have in common with the dataset that they are appended to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.base import arguments, joints
from pipeline.base.errors import UsageError
from pipeline.store.format.fields import Field
from pipeline.store.format.layout import Layout
from pipeline.store.write.values import MismatchError


def with_stated_kinds(layout: Layout, fields: Mapping[str, Field]) -> Layout:
    """Where `layout` does not say what an image holds, these fields may."""
    unstated = {name: field.type_name for name, field in layout.fields.items() if not field.kind}
    kinds = {name: field.kind for name, field in fields.items() if field.kind and unstated.get(name) == field.type_name}
    return layout.with_kinds(kinds) if kinds else layout


def check_settings(layout: Layout, declared: Mapping[str, Field], codecs: Mapping[str, str]) -> None:
    """A writer's settings may repeat the dataset's, but not change them."""
    for name in arguments.names([*{**declared, **codecs}], layout.fields):
        stored = layout.fields[name]
        asked = declared.get(name, stored)
        # A Field's defaults ask for nothing.
        codec = codecs.get(name, asked.codec if asked.coder.compresses else stored.codec)
        asked = replace(asked, codec=codec, per_step=asked.per_step and stored.per_step)
        if not asked.kind and asked.type_name == stored.type_name:
            asked = replace(asked, kind=stored.kind)
        if asked != stored:
            raise UsageError(
                f"The dataset holds {name!r} as {stored}, so it cannot be appended as {asked}. Leave the setting out, "
                "or write another dataset."
            )


def check_joint_order(layout: Layout, stored: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
    """Refuses new `attributes` that list the joints of a field in `layout` in another order than the `stored` ones.

    check_joint_order(base.layout, base.attributes, {"names": {"state": ["elbow", "wrist"]}})
    """
    for name, field in layout.fields.items():
        owners = ("the dataset", stored), ("the new episodes", attributes)
        if problem := joints.disagreement(name, ((owner, joints.names_of(own, name, field)) for owner, own in owners)):
            raise UsageError(f"{problem} Put the values and the attribute 'names' into the dataset's order.")


def check_dtypes(layout: Layout, declared: Mapping[str, Field], given: Mapping[str, Any]) -> None:
    """Refuses arrays of another dtype, even if these values happen to fit, unless the field is declared."""
    for name, value in given.items():
        field, dtype = layout.fields.get(name), getattr(value, "dtype", None)
        if field is None or name in declared or not field.is_numeric or not getattr(value, "size", 0):
            continue
        if getattr(dtype, "kind", "O") not in "OS" and getattr(dtype, "name", None) != field.dtype.name:
            raise MismatchError(
                f"{name!r} holds {field.dtype} in the dataset, but found {dtype}.",
                name,
                advice="Cast it, or pass fields=source.fields to have values cast where none changes.",
            )
