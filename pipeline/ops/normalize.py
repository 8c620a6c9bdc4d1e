"""`Normalize`."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pipeline.base import arguments
from pipeline.base.dtypes import ValueType, as_dtype, is_float
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops import padding, scaling_in_jax
from pipeline.ops.batch import leading_axes
from pipeline.ops.goals import FieldTransform, Links
from pipeline.ops.scaling import METHODS, Scaling, scaling_for, used_stats
from pipeline.statistics.results import FieldStats
from pipeline.store.read.plan import SCALING_PERIOD, scaling_table

_LARGEST_FLOAT16 = 65504


class Normalize(FieldTransform):
    """Scales fields to floats. List it in a loader, or call it on an array or a dict, also inside `jax.jit`.

        pipeline.Normalize("video", range=(-1, 1))
        pipeline.Normalize("action", source.stats("action"), "percentile", clip=True, skip=[-1])

    Args:
        fields: The name of a field, or several.
        stats: `Statistics`, a `FieldStats`, or plain dicts, in which `q01` and `q99` stand for `p01` and `p99`.
            Padding with zeros, absent fields and filler rows then stay 0. Without it, the fields are uint8 pixels.
        method: With `stats`, "mean_std" (the default), or "min_max" or "percentile", which map two values to `range`.
        range: The ends to scale to. The default is (0, 1) for pixels and (-1, 1) with `stats`.
        mean: Standardizes pixels, in place of `range`. It is given for pixels in [0, 1], as ImageNet's is.
        std: Goes with `mean`.
        clip: True clips to `range`, and a number bounds the magnitude.
        skip: Dimensions along the last axis that pass unchanged, such as a gripper's.
        dtype: That of the result: float32, float16 or bfloat16.
    """

    needs_rows_first = False
    family = "scaling"

    def __init__(
        self,
        fields: str | Iterable[str] = "video",
        stats: Mapping[str, Any] | FieldStats | None = None,
        method: str | None = None,
        *,
        range: tuple[float, float] | None = None,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        clip: bool | float = False,
        skip: Sequence[int] = (),
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(fields)
        self.dtype, self._pixels = as_dtype(dtype), stats is None
        arguments.choice("output dtype", self.dtype.name, ("float32", "float16", "bfloat16"))
        if method is not None:
            arguments.choice("method", method, METHODS)
        given: dict[str, Any] = {"method": method, "range": range, "mean": mean, "std": std, "clip": clip}
        if stats is None:
            pixels, method = _pixel_stats(method, mean, std)
            stats = dict.fromkeys(self.fields, pixels)
        elif mean is not None or std is not None:
            raise UsageError("Normalize takes `stats`, or `mean` and `std`, but not both.")
        method = method or "mean_std"
        if method == "mean_std" and (range is not None or clip is True):
            raise UsageError("Scaling by mean and std has no range. Leave `range` out, and give `clip` a number.")
        usual_ends = (0, 1) if self._pixels else (-1, 1)
        ends = arguments.interval("range", usual_ends if range is None else range)
        bound = np.inf if isinstance(clip, bool) else arguments.positive("clip", clip)
        limits = ends if clip is True else (-bound, bound)
        skipped = _dimensions(skip)
        self._scalings = {name: scaling_for(name, stats, method, ends, limits, skipped) for name in self.fields}
        used = None if self._pixels else {name: used_stats(name, stats, method) for name in self.fields}
        self.settings = copy.deepcopy({**given, "stats": used, "skip": skipped})  # to save it, as it is now
        if self.dtype == np.float16 and not self._pixels:  # an outlier must not become infinite
            self._scalings = {name: scaling.within(_LARGEST_FLOAT16) for name, scaling in self._scalings.items()}

    def scalings_of(self, name: str) -> tuple[Scaling, ...]:
        return (self._scalings[name],)

    def followed_by(self, followers: Links) -> Self:
        result = super().followed_by(followers)
        result._scalings = self._scalings | {key: self._scalings[link.field] for key, link in followers.items()}
        return result

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self.fields:
            result = self._forward(name, batch[name], leading_axes(batch, name))
            if _holds_frames(result):  # padding is an empty frame, and stays one
                batch[name] = result
                continue
            if self.keeps_padding:
                result = padding.with_padding_kept(batch, name, result)
            batch[name] = padding.with_dimensions_kept(batch, name, result)

    @property
    def keeps_padding(self) -> bool:
        """By statistics, a zero may lie any number of deviations out. Without them it is just a black pixel."""
        return not self._pixels

    def __call__(self, values: Any) -> Any:
        """Normalizes a dict's fields, or one field's array."""
        return self.map(values) if isinstance(values, Mapping) else self._forward(self._only_field(), values, 0)

    def inverse(self, values: Any) -> Any:
        """Undoes the scaling, also inside `jax.jit`. Integers are rounded and clipped.

            actions = normalize.inverse(predictions)

        A vector may be longer than its statistics, as after `PadVector`. The further dimensions pass unchanged.

        Args:
            values: A dict that has the fields, and any goals of them, or, if there is only one, its array.
        """
        if not isinstance(values, Mapping):
            return self._backward(self._only_field(), values)
        arguments.names(self.fields, values)
        own, _ = self._for(values)
        return {**values, **{name: own._backward(name, values[name]) for name in own.fields}}

    def _only_field(self) -> str:
        if len(self.fields) > 1:
            raise UsageError(f"{self!r} has several fields, so it needs a dict, not a bare array.")
        return self.fields[0]

    def only(self, names: Sequence[str]) -> "Normalize":
        """The same scaling, of some of its fields."""
        part = copy.copy(self)
        part.fields = arguments.names(names, self.fields)
        return part

    def shape_of(self, name: str) -> tuple[int, ...]:
        """That of a field's statistics."""
        return self._scalings[name].centre.shape

    def is_per_channel(self, name: str) -> bool:
        """Whether a value's scaling depends on nothing but its place on the last axis."""
        return self._scalings[name].centre.ndim <= 1

    def as_scaling_table(self, name: str, kind: ValueType) -> Array | None:
        """This scaling of a field for the executor, which gives `scaled` to the last bit; None if it cannot."""
        shape = self._scalings[name].centre.shape
        if kind.dtype != np.uint8 or not kind.is_fixed or kind.shape[len(kind.shape) - len(shape) :] != shape:
            return None
        terms = self._scalings[name].terms(np.float32)
        if not math.prod(shape) or SCALING_PERIOD % math.prod(shape) or not np.isfinite(terms[:4]).all():
            return None
        return scaling_table(terms)

    def _checked(self, name: str, x: Any, leading: int, may_be_padded: bool = False) -> tuple[Any, Scaling]:
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        scaling = self._scalings[name]
        may_be_padded &= not scaling.channels_first
        if may_be_padded and not self._pixels and scaling.centre.ndim and x.shape[-1:] > scaling.centre.shape[-1:]:
            scaling = scaling.widened(x.shape[-1])
        shape = scaling.centre.shape
        if x.dtype.kind not in "biu" and not is_float(x.dtype):
            raise UsageError(f"Normalize needs real numbers of one shape, but {name!r} holds {x.dtype}.")
        found = (*x.shape[leading:][:-2], 1, 1) if scaling.channels_first else x.shape[leading:]
        if shape and found[-len(shape) :] != shape:
            raise UsageError(
                f"The statistics of {name!r} have the shape {shape}, but its values have {x.shape[leading:]}. Use the "
                "statistics of this field, and normalize before changing its shape."
            )
        return x, scaling

    def scaled(self, name: str, x: Any, leading: int = 0) -> Any:
        """One field's values, before they are cast to `dtype`. The `leading` axes are rows and steps."""
        x, scaling = self._checked(name, x, leading)
        if self._pixels and x.dtype != np.uint8:
            raise UsageError(
                f"Without `stats`, Normalize scales uint8 pixels, but {name!r} is {x.dtype}. Give it uint8 from 0 to "
                "255, or pass stats=."
            )
        return scaling_in_jax.forward(name, scaling, x) if isinstance(x, jax.Array) else scaling.forward(x)

    def _forward(self, name: str, x: Any, leading: int) -> Any:
        if _holds_frames(x):
            return _each(lambda frame: self._forward(name, frame, 0), x)
        y = self.scaled(name, x, leading)
        return y.astype(self.dtype) if y.dtype != self.dtype else y

    def _backward(self, name: str, y: Any) -> Any:
        if _holds_frames(y):
            return _each(lambda frame: self._backward(name, frame), y)
        y, scaling = self._checked(name, y, 0, may_be_padded=True)
        return scaling_in_jax.backward(name, scaling, y) if isinstance(y, jax.Array) else scaling.backward(y)


def _holds_frames(values: Any) -> bool:
    """As a field whose size varies does."""
    is_ragged = isinstance(values, np.ndarray) and values.dtype == object
    return is_ragged and all(isinstance(own, np.ndarray) for own in values.flat)


def _each(change: Callable[[Array], Array], frames: Array) -> Array:
    result = np.empty(frames.shape, object)
    for place, frame in np.ndenumerate(frames):
        result[place] = change(frame)
    return result


def _dimensions(skip: Any) -> list[int]:
    if not isinstance(skip, Iterable):
        raise UsageError(f"skip must list dimensions, as in [-1], but is {skip!r}.")
    return [arguments.integer("A dimension in skip", dimension) for dimension in skip]


def _pixel_stats(method: str | None, mean: ArrayLike | None, std: ArrayLike | None) -> tuple[dict[str, Any], str]:
    if mean is None and std is None:
        if method is not None:
            raise UsageError(f"method={method!r} needs statistics. Pass stats=source.stats(...).")
        return {"min": 0, "max": 255, "dtype": "uint8"}, "min_max"
    given = [np.asarray(np.nan if value is None else value, np.float64) for value in (mean, std)]
    if method not in (None, "mean_std") or not all(((value >= 0) & (value <= 1)).all() for value in given):
        raise UsageError(
            f"`mean` and `std` go together and are for pixels in [0, 1], but are {mean!r} and {std!r}. For values in "
            "stored units, pass stats={'mean': ..., 'std': ...}."
        )
    return {"mean": given[0] * 255, "std": given[1] * 255, "dtype": "uint8"}, "mean_std"
