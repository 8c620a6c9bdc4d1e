"""Finds the key that tells how many steps an Example of flat lists holds."""

import math
import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from converters.model.options import Options
from converters.readers.example.inference import Inference, count, field_flag
from converters.readers.example.layouts import named_features, step_names
from converters.readers.example.protos import Example, Flat
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field

_LENGTH_KEYS = ("sequence_length", "steps/is_first")
_CUT_HINTS = {
    "step_type": "--episode-start step_type=0",
    "is_first": "--episode-start is_first",
    "frame_number": "--episode-counter frame_number",
    "episode_id": "--episode-id episode_id",
    "is_last": "--episode-end is_last",
}


_Features = dict[str, Flat]


class Clock(NamedTuple):
    """The steps are as many as the `element`s in the key's list. Without an element, the key holds their number."""

    key: str
    element: Field | None = None

    def steps(self, example: Example) -> int:
        if self.element is None:
            return integer(example, self.key)
        if self.key not in example.features:
            raise DataError(f"it lacks {self.key!r}, which tells the number of steps.")
        steps = count(example.features[self.key], self.element)
        if steps != int(steps):
            raise DataError(
                f"{self.key!r} holds {steps:,.2f} values of {self.element.type_name}. Check the shape in --field."
            )
        return int(steps)

    def steps_or_none(self, example: Example) -> int | None:
        try:
            return self.steps(example)
        except DataError:  # reported with its record when that is read
            return None


def integer(example: Example, key: str) -> int:
    flat = example.features.get(key, [])
    if isinstance(flat, np.ndarray) and not flat.shape and flat.dtype.kind in "iu":  # a serialized scalar
        flat = flat.astype(np.int64)[None]
    if isinstance(flat, list) or flat.dtype != np.int64 or len(flat) != 1 or not 0 <= flat[0] < 2**40:
        raise DataError(f"{key!r} must be one integer from 0 up, but is {flat[:4]!r:.80}.")
    return int(flat[0])


def find(samples: Sequence[Example], elements: dict[str, Field], inference: Inference) -> Clock:
    """Takes the key that the user named, a well-known one, or one whose values have a shape. Otherwise it asks."""
    options = inference.options
    key_of = {name: key for key, name in step_names(samples[0].features).items()}
    name = options.steps_from or next((name for name, key in key_of.items() if key in _LENGTH_KEYS), None)
    if name is None:
        name = _by_shape([named_features(sample) for sample in samples], elements, options)
    if name is None:
        ask_for_steps(samples, inference)
    key = key_of[name]
    flats = [sample.features[key] for sample in samples]
    if name == "is_first":
        if not options.steps_from and all(len(flat) == 1 for flat in flats):  # each record is a single step
            ask_for_steps(samples, inference)
    elif all(map(_is_one_integer, flats)):
        return Clock(key)
    return Clock(key, elements.get(name, Field("int64")))


def _is_one_integer(flat: Flat) -> bool:
    return isinstance(flat, np.ndarray) and flat.dtype == np.int64 and len(flat) == 1


def _by_shape(samples: list[_Features], elements: dict[str, Field], options: Options) -> str | None:
    """Only image files and values of a declared shape show where one step ends."""
    if has_flags_of_one_step(samples):
        return None  # its several images may come from several cameras
    candidates = {name: element for name, element in elements.items() if not options.is_per_episode(name)}
    counts = {
        name: [count(sample[name], element) for sample in samples]
        for name, element in candidates.items()
        if element.coder.holds_images or element.shape
    }
    longest = max(counts, key=lambda name: sum(counts[name]), default=None)
    if longest is None or sum(counts[longest]) <= len(samples):
        return None
    # A list that stays the same while others vary does not follow the steps.
    stays_the_same = len(set(counts[longest])) == 1 and longest not in options.fields
    return None if stays_the_same and _any_size_varies(samples, candidates) else longest


def has_flags_of_one_step(samples: list[_Features]) -> bool:
    flags = [key for key in _CUT_HINTS if key in samples[0] and key != "episode_id"]
    return bool(flags) and all(_size(sample[key]) == 1 for sample in samples for key in flags)


def _any_size_varies(samples: list[_Features], names: Collection[str]) -> bool:
    return any(len({len(sample[name]) for sample in samples}) > 1 for name in names)


def ask_for_steps(samples: Sequence[Example], inference: Inference) -> NoReturn:
    sizes = {key: [_size(sample.features[key]) for sample in samples] for key in sorted(samples[0].features)}
    seen = some((f"{key!r} {_span(own)}" for key, own in sizes.items()), 10)
    varying = {key: own for key, own in sizes.items() if len(set(own)) > 1}
    advice = _advice_for_episodes(varying)
    if not varying:
        advice = f"{advice_for_steps(sizes)} {advice}"
    inference.questions.append(f"Nothing shows a time axis (values per record: {seen}). {advice}")
    inference.ask()


def _size(flat: Flat) -> int:
    return len(flat) if isinstance(flat, list) or flat.shape else 1


def _span(sizes: list[int]) -> str:
    low, high = min(sizes), max(sizes)
    return f"{low:,}-{high:,}" if high > low else f"{low:,}"


def _advice_for_episodes(varying: dict[str, list[int]]) -> str:
    shortest = min(varying, key=lambda key: sum(varying[key]), default=None)
    # Sizes with a common divisor may be that many values per step.
    is_scalar = shortest is not None and math.gcd(*varying[shortest]) == 1
    hint = f"Pass --steps-from {shlex.quote(str(shortest))} if that has one value per step. " if is_scalar else ""
    return (
        f"{hint}If a record is an episode, name a key with one value per step in --steps-from KEY, or give "
        f"one step's shape, as in {field_flag('KEY', 'float32:7')}."
    )


def advice_for_steps(keys: Collection[str]) -> str:
    hint = next((f"Pass {flag} if a record is one step. " for key, flag in _CUT_HINTS.items() if key in keys), "")
    return (
        f"{hint}If a record is one step, say where episodes end with --episode-start KEY[=VALUE], "
        "--episode-end KEY[=VALUE], --episode-id KEY, --episode-counter KEY, --episode-per-file. If the records are "
        "unrelated, the input holds no episodes."
    )
