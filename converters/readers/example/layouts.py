"""The ways in which a record without a schema holds an episode."""

import abc
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.model.options import Options
from converters.readers.example import lists
from converters.readers.example.inference import Inference
from converters.readers.example.protos import Example, Flat
from converters.readers.media import embedded
from converters.readers.wording import drop_flags
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field, sniff_image

_NUMBERED = re.compile(r"(?P<step>[0-9]{1,9})/(?P<name>.+)", re.DOTALL)  # further in, a number may count cameras


class ExampleLayout(abc.ABC):
    """Made from sample records. `names` comes first, so that the options can be bound before `fit` consults them."""

    description: str

    def __init__(self) -> None:
        self.fields: dict[str, Field] = {}
        self.options = Options()
        self.notes: list[str] = []
        self.remarks: list[str] = []  # on the record that was decoded last; the reader takes them

    @abc.abstractmethod
    def names(self, example: Example) -> list[str]: ...

    @abc.abstractmethod
    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        """Fills `fields`."""

    @abc.abstractmethod
    def decode(self, example: Example) -> Episode: ...

    def check_names(self, found: Collection[str]) -> None:
        if missing := [name for name in self.fields if name not in found]:
            raise DataError(f"it lacks {some(map(repr, missing))}, which other records have. {drop_advice(missing)}")
        if extra := [name for name in found if name not in self.fields and self.options.reads(name)]:
            raise DataError(f"it has {some(map(repr, extra))}, which other records lack. {drop_advice(extra)}")


def drop_advice(names: Sequence[str]) -> str:
    return f"Pass {drop_flags(names[:8])} to do without."


def without_lists(example: Example) -> dict[str, Flat]:
    if example.lists:
        raise DataError("it is a SequenceExample, but other records are plain Examples. Convert the kinds separately.")
    return example.features


def step_names(keys: Collection[str]) -> dict[str, str]:
    """Field names by key: RLDS loses its `steps/`, unless that would give two keys one name."""
    return {key: key if key.removeprefix("steps/") in keys else key.removeprefix("steps/") for key in keys}


def named_features(example: Example) -> dict[str, Flat]:
    features = without_lists(example)
    return {name: features[key] for key, name in step_names(features).items()}


class Single(ExampleLayout):
    """Every key is one value. The reader of step records stacks them."""

    description = "one step per record"

    def names(self, example: Example) -> list[str]:
        return sorted(example.features)

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        for name in filter(self.options.reads, self.names(samples[0])):
            self.fields[name] = inference.single(name, [sample.features[name] for sample in samples], per_step=False)

    def decode(self, example: Example) -> Episode:
        self.check_names(without_lists(example))
        return Episode({}, {name: lists.one(name, example.features[name], f) for name, f in self.fields.items()})


class Sequences(ExampleLayout):
    """A whole video file in the context has steps like a list."""

    description = "SequenceExample"

    def __init__(self) -> None:
        super().__init__()
        self._videos: set[str] = set()

    def split(self, example: Example) -> Example:
        """The per-episode features and the per-step lists, by field name."""
        if not example.lists:
            raise DataError("it is a plain Example, but others are SequenceExamples. Convert the kinds separately.")
        return example

    def _parts(self, example: Example) -> Example:
        features, steps = self.split(example)
        return Example({f"context/{key}" if key in steps else key: flat for key, flat in features.items()}, steps)

    def names(self, example: Example) -> list[str]:
        features, steps = self._parts(example)
        return [*sorted(steps), *sorted(features)]

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        parts = [self._parts(sample) for sample in samples]
        for name in filter(self.options.reads, self.names(samples[0])):
            if lists.is_video(parts[0].features.get(name, [])) and self.options.fields.get(name) != "bytes":
                self._videos.add(name)
                self.fields[name] = self._video_field(name, [part.features[name] for part in parts], inference)
                continue
            if name in parts[0].features:
                self.fields[name] = inference.single(name, [part.features[name] for part in parts], per_step=False)
                continue
            field = inference.single(name, [flat for part in parts for flat in part.lists[name]], per_step=True)
            if self.options.is_per_episode(name):
                field = (
                    Field(field.dtype, (None, *field.shape), False)
                    if not field.coder.holds_images
                    else Field(bytes, (None,), False)
                )
            self.fields[name] = field

    def _video_field(self, name: str, files: list[Flat], inference: Inference) -> Field:
        per_step, problems = not self.options.is_per_episode(name), []
        for flat in files:
            try:
                frames: Any = _video(name, flat).frames
            except DataError as error:  # reported with its record when that is read
                problems.append(error)
            else:
                return inference.of_tensors(name, [frames.shape[per_step:]], frames.dtype, per_step)
        raise DataError(f"{inference.where}: {problems[0]}")

    def _add_video(self, episode: Episode, name: str, flat: Flat) -> set[float | None]:
        """Returns the video's frame rate if its frames are the steps."""
        frames, fps, losses = _video(name, flat)
        self.remarks += [f"in {name!r}, {loss}" for loss in losses]
        if not self.fields[name].per_step:
            episode.metadata[name] = np.asarray(frames)
            return set()
        episode.steps[name] = np.asarray(frames) if self.options.recodes(name) else frames
        return {fps}

    def decode(self, example: Example) -> Episode:
        features, steps = self._parts(example)
        self.check_names(features.keys() | steps.keys())
        episode, rates = Episode({}), set()
        for name, field in self.fields.items():
            if name in self._videos:
                rates |= self._add_video(episode, name, features.get(name, []))
            elif name in features:
                episode.metadata[name] = lists.one(name, features[name], field)
            elif field.per_step:
                episode.steps[name] = lists.stacked(name, steps[name], field)
            else:
                values = lists.stacked(name, steps[name], replace(field, shape=field.shape[1:]))
                episode.metadata[name] = values if field.is_numeric else np.array(values, object)
        return replace(episode, fps=rates.pop() if len(rates) == 1 else None)


def _video(name: str, flat: Flat) -> embedded.Embedded:
    if not lists.is_video(flat):
        raise DataError(f"{name!r} holds a video file in other records, but not here.")
    return embedded.load(flat[0])


class Numbered(Sequences):
    description = "Example with numbered keys"

    @staticmethod
    def matches(example: Example) -> bool:
        numbered = [flat for key, flat in example.features.items() if _NUMBERED.fullmatch(key)]
        # A number before a whole list of images counts cameras.
        return bool(numbered) and not any(isinstance(f, list) and len(f) > 1 and sniff_image(f[0]) for f in numbered)

    def split(self, example: Example) -> Example:
        features: dict[str, Flat] = {}
        by_step: dict[str, dict[int, Flat]] = {}
        for key, flat in without_lists(example).items():
            if match := _NUMBERED.fullmatch(key):
                name = match["name"]
                if by_step.setdefault(name, {}).setdefault(int(match["step"]), flat) is not flat:
                    raise DataError(f"two keys name step {int(match['step'])} of {name!r}.")
            else:
                features[key] = flat
        limits.check("The number of fields", len(by_step), limits.FIELDS)
        return Example(features, {name: [steps[step] for step in sorted(steps)] for name, steps in by_step.items()})

    def decode(self, example: Example) -> Episode:
        numbers: dict[str, list[int]] = {}
        for match in filter(None, map(_NUMBERED.fullmatch, example.features)):
            if match["name"] in self.fields and self.fields[match["name"]].per_step:
                numbers.setdefault(match["name"], []).append(int(match["step"]))
        first = min(map(min, numbers.values()), default=0)
        for name, steps in numbers.items():
            if gaps := [first + place for place, step in enumerate(sorted(steps)) if step > first + place]:
                raise DataError(f"{name!r} has no step {gaps[0]}. {drop_advice([name])}")
        return super().decode(example)
