"""One Example per episode, each key a flat list of all its steps. The number of steps must be found first."""

import contextlib
import math
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from converters.model.episode import Episode
from converters.readers.example import lists
from converters.readers.example.inference import Inference, commonest, count, field_flag
from converters.readers.example.layouts import ExampleLayout, without_lists
from converters.readers.example.protos import Example, Flat
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field, MismatchError

_SIZE_KEYS = ("height", "width", "channels")
_LENGTH_KEYS = ("sequence_length", "steps/is_first")
_CUT_HINTS = {
    "step_type": "--episode-start step_type=0",
    "is_first": "--episode-start is_first",
    "frame_number": "--episode-counter frame_number",
    "episode_id": "--episode-id episode_id",
    "is_last": "--episode-end is_last",
}


def step_names(keys: Collection[str]) -> dict[str, str]:
    """Field names by key: RLDS loses its `steps/`, unless that would give two keys one name."""
    return {key: key if key.removeprefix("steps/") in keys else key.removeprefix("steps/") for key in keys}


class FlatLists(ExampleLayout):
    description = "Example with flat lists"

    def features(self, example: Example) -> dict[str, Flat]:
        features = without_lists(example)
        names = step_names(features)
        return {names[key]: flat for key, flat in features.items()}

    def names(self, example: Example) -> list[str]:
        return sorted(self.features(example))

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        found = [self.features(sample) for sample in samples]
        columns = {
            name: [features[name] for features in found] for name in sorted(found[0]) if self.options.reads(name)
        }
        elements = {name: self.element(name, flats, inference) for name, flats in columns.items()}
        self.find_clock(samples, elements, inference)
        lengths = [self._length_or_none(sample) for sample in samples]
        names = step_names(samples[0].features)
        in_steps = {name for key, name in names.items() if key.startswith("steps/")}
        for name, element in elements.items():
            width = None
            if not self.options.is_per_episode(name) and (name in in_steps or not in_steps):
                width = self._width(name, element, columns[name], lengths, inference)
            if width is None:
                self.fields[name] = inference.whole(name, element, columns[name], per_step=False)
            else:
                self.fields[name] = element if width == 1 else Field(element.dtype, (width,))
        guessed = [
            name for name, field in self.fields.items() if field.per_step and field.shape != elements[name].shape
        ]
        if guessed and not in_steps and len(set(lengths)) == 1:
            self.notes.append(
                f"All sampled episodes have {lengths[0]} steps, so {some(map(repr, guessed), 20)} are taken to be per "
                "step only because their sizes divide by that. Pass --per-episode NAME for one that is not."
            )

    def element(self, name: str, flats: list[Flat], inference: Inference) -> Field:
        return inference.element(name, flats)

    def find_clock(self, samples: Sequence[Example], elements: dict[str, Field], inference: Inference) -> None:
        """Finds the key that tells the number of steps: by its value, or by how many elements it holds."""
        keys = {name: key for key, name in step_names(samples[0].features).items()}
        named = self.options.steps_from or next((n for n, key in keys.items() if key in _LENGTH_KEYS), None)
        if named is None:
            named = self._clock_by_shape([self.features(sample) for sample in samples], elements)
        single_steps = named == "is_first" and all(len(sample.features[keys[named]]) == 1 for sample in samples)
        if named is None or (single_steps and not self.options.steps_from):
            _ask_for_steps([dict(sample.features) for sample in samples], inference)
        flats = [sample.features[keys[named]] for sample in samples]
        by_value = all(isinstance(f, np.ndarray) and f.dtype == np.int64 and len(f) == 1 for f in flats)
        self._clock = keys[named], None if by_value and named != "is_first" else elements.get(named, Field("int64"))

    def _clock_by_shape(self, samples: list[dict[str, Flat]], elements: dict[str, Field]) -> str | None:
        """Only image files and values of a declared shape show where one step ends."""
        flags = [key for key in _CUT_HINTS if key in samples[0] and key != "episode_id"]
        if flags and all(len(sample[key]) == 1 for sample in samples for key in flags):
            return None  # the flags of a single step, whose images may come from several cameras
        counts = {
            name: [count(sample[name], element) for sample in samples]
            for name, element in elements.items()
            if (element.coder.holds_images or element.shape) and not self.options.is_per_episode(name)
        }
        named = max(counts, key=lambda name: sum(counts[name]), default=None)
        if named is None or sum(counts[named]) <= len(samples):
            return None
        others_vary = any(
            len({len(s[name]) for s in samples}) > 1 for name in elements if not self.options.is_per_episode(name)
        )
        return None if others_vary and len(set(counts[named])) == 1 and named not in self.options.fields else named

    def length(self, example: Example) -> int:
        key, element = self._clock
        if element is None:
            return _integer(example, key)
        if key not in example.features:
            raise DataError(f"it lacks {key!r}, which tells the number of steps.")
        steps = count(example.features[key], element)
        if steps != int(steps):
            raise DataError(f"{key!r} holds {steps:,.2f} values of {element.type_name}. Check the shape in --field.")
        return int(steps)

    def _length_or_none(self, example: Example) -> int | None:
        try:
            return self.length(example)
        except DataError:  # reported with its record when that is read
            return None

    def _width(
        self, name: str, element: Field, flats: list[Flat], lengths: list[int | None], inference: Inference
    ) -> int | None:
        """How many elements each step has, or None for a per-episode field."""
        pairs = [(count(flat, element), steps) for flat, steps in zip(flats, lengths, strict=True) if steps]
        counts = {number for number, _ in pairs}
        if element.coder.holds_images and len(counts) == 1 and len({steps for _, steps in pairs}) > 1:
            return None
        if not pairs or (element.shape and counts != {1}):
            return 1 if element.shape or not any(map(len, flats)) else None
        if counts == {0}:
            return 0
        if len(counts) == 1 and len({steps for _, steps in pairs}) > 1:
            return None
        widths = [number / steps for number, steps in pairs]
        width = commonest(widths)
        if width == int(width) and width and 2 * widths.count(width) > len(widths):
            return int(width)
        number, steps = pairs[0]
        off_by_one = number > 1 and any(number == n or (steps > 4 and number % n == 0) for n in (steps - 1, steps + 1))
        if (len(counts) > 1 or off_by_one) and name not in inference.unclear:
            seen = some((f"{number:g} values for {steps} steps" for number, steps in pairs), 3)
            inference.questions.append(
                f"{name!r} does not divide into the steps ({seen}). Pass --per-episode {shlex.quote(name)} to keep it "
                f"whole as one value, or --drop {shlex.quote(name)}."
            )
        return None

    def decode(self, example: Example) -> Episode:
        features = self.features(example)
        self.check_names(features)
        episode = Episode({})
        for name, field in self.fields.items():
            if field.per_step:
                episode.steps[name] = self.values(name, features[name], example)
            else:
                episode.metadata[name] = lists.one(name, features[name], field)
        return episode

    def values(self, name: str, flat: Flat, example: Example) -> Any:
        steps = self.length(example)
        try:
            return lists.many(name, flat, self.fields[name], steps)
        except DataError as error:
            if self.fields[name].is_image or isinstance(error, MismatchError):
                raise
            raise DataError(f"{error} If it is not per step, pass --per-episode {shlex.quote(name)}.") from error


class RawVideo(FlatLists):
    """`raw_video` with its `height`, `width`, `channels` and `sequence_length`, which become the shape of `video`."""

    description = "Example with raw_video"

    @staticmethod
    def matches(example: Example) -> bool:
        return {"raw_video", "sequence_length", *_SIZE_KEYS} <= example.features.keys()

    def features(self, example: Example) -> dict[str, Flat]:
        features = without_lists(example)
        if "video" in features:
            raise DataError("it has both 'raw_video' and 'video', which would get the same name.")
        shape = ("sequence_length", *_SIZE_KEYS)
        return {"video" if key == "raw_video" else key: flat for key, flat in features.items() if key not in shape}

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        shapes = []
        for sample in samples:
            with contextlib.suppress(DataError):  # reported with its record when that is read
                shapes.append(Field("uint8", _frame_shape(sample)))
        self._video = self.options.declared("video") or commonest(shapes or [Field("uint8", (None,) * 3)])
        super().fit(samples, inference)
        if "video" in self.fields:
            self.fields["video"] = self._video

    def element(self, name: str, flats: list[Flat], inference: Inference) -> Field:
        return self._video if name == "video" else inference.element(name, flats)

    def find_clock(self, samples: Sequence[Example], elements: dict[str, Field], inference: Inference) -> None:
        self._clock = "sequence_length", None

    def values(self, name: str, flat: Flat, example: Example) -> Any:
        if name != "video":
            return super().values(name, flat, example)
        # In this record's own size, which is resized or refused later.
        field = replace(self._video, shape=_frame_shape(example))
        return lists.many("raw_video", flat, field, self.length(example))


def _frame_shape(example: Example) -> tuple[int, ...]:
    return tuple(_integer(example, key) for key in _SIZE_KEYS)


def _integer(example: Example, key: str) -> int:
    flat = example.features.get(key, [])
    if isinstance(flat, list) or flat.dtype != np.int64 or len(flat) != 1 or not 0 <= flat[0] < 2**40:
        raise DataError(f"{key!r} must be one integer from 0 up, but is {flat[:4]!r:.80}.")
    return int(flat[0])


def _ask_for_steps(samples: list[dict[str, Flat]], inference: Inference) -> NoReturn:
    sizes = {name: [len(sample[name]) for sample in samples] for name in sorted(samples[0])}
    seen = some((f"{name!r} {min(n):,}" + (f"-{max(n):,}" if max(n) > min(n) else "") for name, n in sizes.items()), 10)
    varying = [name for name, n in sizes.items() if len(set(n)) > 1]
    shortest = min(varying, key=lambda name: sum(sizes[name]), default="KEY")
    # Sizes with a common divisor may be that many values per step.
    scalar = shlex.quote(shortest) if math.gcd(*sizes.get(shortest, [0])) == 1 else "KEY"
    as_episodes = (
        f"If a record is an episode, name a key with one value per step in --steps-from {scalar}, or give one step's "
        f"shape, as in {field_flag('KEY', 'float32:7')}."
    )
    hint = next((f" Here that may be {flag}." for key, flag in _CUT_HINTS.items() if key in sizes), "")
    as_steps = (
        "If a record is one step, say where episodes end with --episode-start KEY[=VALUE], --episode-end KEY[=VALUE], "
        f"--episode-id KEY, --episode-counter KEY or --episode-per-file.{hint} If the records are unrelated, the "
        "input holds no episodes."
    )
    advice = as_episodes if varying else f"{as_steps} {as_episodes}"
    inference.questions.append(f"Nothing shows a time axis (values per record: {seen}). {advice}")
    inference.ask()
