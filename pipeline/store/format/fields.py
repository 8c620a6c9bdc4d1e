"""What a dataset knows about each of its fields."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import DTypeLike

from pipeline.base import arguments, kinds, limits
from pipeline.base.dtypes import ValueType, as_dtype
from pipeline.base.errors import DataError, UsageError
from pipeline.store.codecs.base import Codec
from pipeline.store.codecs.registry import CODECS


@dataclass(frozen=True, init=False)
class Field(ValueType):
    """The type of one of a dataset's fields, and how it is stored. `source.fields` has one by name.

        pipeline.Field("uint8", (64, 64, 3), codec="png")  # a frame per step
        pipeline.Field("float32", (None, 4))  # any number of boxes per step
        pipeline.Field(str, per_step=False)  # a text per episode

    Args:
        dtype: A NumPy numeric dtype, bool, bfloat16, `str` or `bytes`.
        shape: The shape of one value, without the time axis. A dimension of `None` varies from value to value.
        per_step: Whether there is a value for each step, or one for the whole episode.
        codec: "raw", "lz4", "zstd", "png", "jpeg", "video", "h264" or "av1".
        kind: What an image holds: "picture", or "labels" or "depth", which resizing never blends. By default that
            follows from the field's name and type.
    """

    per_step: bool
    codec: str
    kind: str | None

    def __init__(
        self,
        dtype: DTypeLike,
        shape: Iterable[int | None] = (),
        per_step: bool = True,
        codec: str = "raw",
        *,
        kind: str | None = None,
    ) -> None:
        shape = shape if isinstance(shape, Iterable) else (shape,)
        sides = tuple(None if side is None else arguments.integer("A dimension", side, 0) for side in shape)
        arguments.choice("codec", codec, CODECS)
        vars(self).update(
            dtype=as_dtype(dtype), shape=sides, per_step=arguments.boolean("per_step", per_step), codec=codec, kind=kind
        )
        if kind is not None:
            arguments.choice("kind", kind, kinds.KINDS)
            if not self.is_numeric or len(sides) < 2:
                raise UsageError(f"Only images have a kind, but this field is {self.type_name}. Leave kind out.")
        limits.check("The number of dimensions", len(sides), limits.NESTING)
        size = math.prod(side or 1 for side in sides) * max(self.dtype.itemsize, 1)
        limits.check(f"The size in bytes of one {self.type_name}", size, limits.VALUE_BYTES)
        self.coder.check(self)
        if self.coder.holds_video and not self.per_step:
            raise UsageError(f"The {codec} codec holds a frame per step, not one per episode. Use png, jpeg or zstd.")

    @property
    def coder(self) -> Codec:
        """The object behind the name in `codec`."""
        return CODECS[self.codec]

    @property
    def is_image(self) -> bool:
        """Whether a value is a picture, by its codec or its type, as in `Field("uint8", (8, 8, 3)).is_image`."""
        pixels = len(self.shape) == 3 and self.dtype_name in ("uint8", "uint16") and self.shape[2] in (1, 2, 3, 4)
        return pixels or self.coder.holds_images

    def to_json(self) -> dict[str, Any]:
        """The field as the manifest lists it.

        Field("int8", (3,)).to_json()  # {"dtype": "int8", "shape": [3], "per_step": True, "codec": "raw"}
        """
        stored = {"dtype": self.dtype_name, "shape": list(self.shape), "per_step": self.per_step, "codec": self.codec}
        return stored | ({"kind": self.kind} if self.kind else {})

    @classmethod
    def from_json(cls, listed: Mapping[str, Any]) -> "Field":
        """The reverse of `to_json`: `Field.from_json(field.to_json()) == field`."""
        return cls(listed["dtype"], listed["shape"], listed["per_step"], listed["codec"], kind=listed.get("kind"))

    def __str__(self) -> str:
        how = f"{self.codec}, {self.kind}" if self.kind else self.codec
        return f"{self.type_name} per {'step' if self.per_step else 'episode'} ({how})"


def with_any_size(field: Field) -> Field:
    """An image `field` whose height and width vary: `with_any_size(Field("uint8", (8, 8, 3)))`."""
    return replace(field, shape=(None, None, *field.shape[2:]))


def can_vary_later(field: Field) -> bool:
    """Whether the records of a `field` say their own size, and so are also those of `with_any_size(field)`."""
    return field.coder.holds_images or field.coder.holds_video


def check_names(fields: Mapping[str, Field]) -> None:
    """Raises `DataError` if `fields` has too many names, or one that is not allowed: `check_names({"_x": field})`."""
    limits.check("The number of fields", len(fields), limits.FIELDS)
    for name in fields:
        if not isinstance(name, str) or not name or name.startswith("_"):
            raise DataError(
                f"{name!r} cannot name a field: names are non-empty strings, and those that start with '_' are kept "
                "for the loader's own keys. Rename the field."
            )
