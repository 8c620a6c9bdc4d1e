"""One Example per episode, in which some keys hold a serialized tensor or a whole video file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.readers import timeline, wording
from converters.readers.example import clock, lists, tensors
from converters.readers.example.clock import Clock
from converters.readers.example.flat import FlatLists
from converters.readers.example.inference import Inference
from converters.readers.example.layouts import step_names
from converters.readers.example.protos import Example, Flat
from converters.readers.media import embedded
from pipeline.base.dtypes import BYTES
from pipeline.base.errors import DataError
from pipeline.store.toolkit import Field, sniff_image

_BY_LENGTH = Field(bytes)  # makes a clock count a list's items, whatever they are


def _is_typed(flat: Flat) -> bool:
    return lists.is_video(flat) or (isinstance(flat, list) and bool(flat) and tensors.parse(flat[0]) is not None)


class Typed(FlatLists):
    """Such values bring their own shapes. The other keys are flat lists, which are divided by the steps."""

    description = "Example with tensors or video files"

    def __init__(self) -> None:
        super().__init__()
        self._typed: dict[str, str] = {}  # each one's key
        self._listed: set[str] = set()  # those with a tensor per step, even in an episode of one step

    @staticmethod
    def matches(example: Example) -> bool:
        return any(map(_is_typed, example.features.values()))

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        for key, name in step_names(samples[0].features).items():
            declared = self.options.declared(name)
            stays_bytes = declared is not None and declared.dtype == BYTES
            if self.options.reads(name) and not stays_bytes and _is_typed(samples[0].features[key]):
                self._typed[name] = key
                if any(len(sample.features[key]) > 1 for sample in samples):
                    self._listed.add(name)
        opened = self._good_samples(samples, inference)
        super().fit(opened, inference)
        steps = [self._clock.steps_or_none(sample) or 0 for sample in opened]
        for name, key in self._typed.items():
            self.fields[name] = self._field(name, [sample.features[key] for sample in opened], steps, inference)

    def _good_samples(self, samples: Sequence[Example], inference: Inference) -> list[Example]:
        opened, problems = [], []
        for sample in samples:
            try:
                opened.append(self._opened(sample)[0])
            except DataError as error:  # reported with its record when that is read
                problems.append(error)
        if not opened:
            raise DataError(f"{inference.where}: {problems[0]}")
        return opened

    def _columns(self, samples: Sequence[Example]) -> dict[str, list[Flat]]:
        return {name: flats for name, flats in super()._columns(samples).items() if name not in self._typed}

    def _opened(self, example: Example) -> tuple[Example, float | None]:
        """The example with arrays and videos in place of their bytes, and the videos' frame rate."""
        features: dict[str, Any] = dict(example.features)
        rates = set()
        for name, key in self._typed.items():
            flat = features.get(key, [])
            if lists.is_video(flat):
                features[key], rate, losses = embedded.load(flat[0])
                rates.add(rate)
                self.remarks += [f"in {name!r}, {loss}" for loss in losses]
            elif (tensor := tensors.in_list(flat)) is not None:
                features[key] = tensor[None] if name in self._listed and len(flat) == 1 else tensor
            else:
                raise DataError(f"{name!r} holds a serialized tensor or a video in other records, but not here.")
        return Example(features, example.lists), rates.pop() if len(rates) == 1 else None

    def find_clock(self, samples: Sequence[Example], elements: dict[str, Field], inference: Inference) -> Clock:
        named, features = self.options.steps_from, samples[0].features
        if named in self._typed and features[self._typed[named]].shape:  # type: ignore[union-attr]
            return Clock(self._typed[named], _BY_LENGTH)
        if named in self._typed:
            return Clock(self._typed[named])
        columns = self._timed_columns(features)
        if named or not columns:
            return super().find_clock(samples, elements, inference)
        if clock.has_flags_of_one_step([sample.features for sample in samples]) or _is_one_step(columns, samples):
            clock.ask_for_steps(samples, inference)
        length = timeline.ranked_lengths(columns)[0]
        agreeing = [key for key, column in columns.items() if column.shape[0] == length]
        strongest = max(agreeing, key=lambda key: (timeline.is_named_like_steps(key), columns[key].holds_frames))
        return Clock(strongest, _BY_LENGTH)

    def _timed_columns(self, features: dict[str, Any]) -> dict[str, timeline.Column]:
        columns = {}
        for key, name in step_names(features).items():
            value = features[key]
            if self.options.is_per_episode(name) or not self.options.reads(name):
                continue
            if name in self._typed and value.shape:
                columns[key] = timeline.Column.of(value)
            elif isinstance(value, list) and len(value) > 1 and sniff_image(value[0]):
                columns[key] = timeline.Column((len(value),), holds_frames=True)
        return columns

    def _field(self, name: str, values: list[Any], steps: list[int], inference: Inference) -> Field:
        counts = [len(value) if value.shape else -2 for value in values]
        distances = [abs(count - own) for count, own in zip(counts, steps, strict=True)]
        follows = 2 * sum(distance <= bool(self.options.align) for distance in distances) > len(steps)
        per_step = follows and not self.options.is_per_episode(name)
        is_like_steps = len(values[0].shape) > 3 or (counts[0] > 1 and timeline.is_named_like_steps(name))
        is_doubtful = len(set(counts)) > 1 or set(distances) == {1} or is_like_steps
        if not per_step and not self.options.is_per_episode(name) and is_doubtful:
            advice = wording.advice_for_odd(name, set(distances) == {1})
            inference.questions.append(f"{name!r} has {counts[0]:,} entries for {steps[0]:,} steps. {advice}")
        if per_step and len(set(steps)) == 1 and len(values[0].shape) == 1 and timeline.may_be_vector(name, steps[0]):
            self.notes.append(wording.chance_note([name], steps[0]))
        return inference.of_tensors(name, [value.shape[per_step:] for value in values], values[0].dtype, per_step)

    def decode(self, example: Example) -> Episode:
        example, fps = self._opened(example)
        return replace(super().decode(example), fps=fps)

    def values(self, name: str, flat: Flat, example: Example) -> Any:
        if name not in self._typed:
            return super().values(name, flat, example)
        if isinstance(flat, np.ndarray) and not flat.ndim:
            raise DataError(f"{name!r} has one value per step in other records, but not here.")
        return np.asarray(flat) if self.options.recodes(name) else flat

    def value(self, name: str, flat: Flat) -> Any:
        return np.asarray(flat)[()] if name in self._typed else super().value(name, flat)


def _is_one_step(columns: dict[str, timeline.Column], samples: Sequence[Example]) -> bool:
    """Whether a record holds a picture or vectors of one step, whose entries would otherwise be taken for steps."""
    if any(len({len(sample.features[key]) for sample in samples}) > 1 for key in columns):
        return False
    if any(column.holds_frames and not column.is_one_picture for column in columns.values()):
        return False
    of_steps = {key: column for key, column in columns.items() if timeline.is_named_like_steps(key)}
    if any(len(column.shape) == 2 for column in of_steps.values()):
        return False
    scalars = [key for key, flat in samples[0].features.items() if isinstance(flat, np.ndarray) and flat.size == 1]
    lengths = [column.shape[0] for column in of_steps.values()] or [0]
    has_picture = any(column.is_one_picture for column in columns.values())
    return (
        has_picture
        or max(lengths) - min(lengths) > 1
        or any(map(timeline.is_named_like_steps, set(scalars) - set(columns)))
    )
