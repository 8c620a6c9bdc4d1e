"""One Example per episode, each key a flat list of all its steps. The number of steps must be found first."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from converters.model.episode import Episode
from converters.readers import timeline, wording
from converters.readers.example import clock, lists
from converters.readers.example.clock import Clock
from converters.readers.example.inference import Inference, commonest, count
from converters.readers.example.layouts import ExampleLayout, named_features, step_names
from converters.readers.example.protos import Example, Flat
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field, MismatchError


class FlatLists(ExampleLayout):
    description = "Example with flat lists"

    def __init__(self) -> None:
        super().__init__()
        self._surplus: dict[str, int] = {}  # for --align: how many more steps than the clock a field has

    def features(self, example: Example) -> dict[str, Flat]:
        return named_features(example)

    def names(self, example: Example) -> list[str]:
        return sorted(self.features(example))

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        columns = self._columns(samples)
        elements = {name: self.element(name, flats, inference) for name, flats in columns.items()}
        self._clock = self.find_clock(samples, elements, inference)
        lengths = [self._clock.steps_or_none(sample) for sample in samples]
        in_steps = _names_in_steps(samples[0])
        for name, element in elements.items():
            may_be_per_step = (name in in_steps or not in_steps) and not self.options.is_per_episode(name)
            if may_be_per_step and self.options.align:
                self._surplus[name] = _surplus(_sizes(element, columns[name], lengths))
            own = [steps and steps + self._surplus.get(name, 0) for steps in lengths]
            width = _width(name, element, columns[name], own, inference) if may_be_per_step else None
            if width is None:
                self.fields[name] = inference.whole(name, element, columns[name], per_step=False)
            else:
                self.fields[name] = element if width == 1 else Field(element.dtype, (width,))
        if not in_steps and len(set(lengths)) == 1:
            self._note_guesses(elements, lengths[0])

    def _columns(self, samples: Sequence[Example]) -> dict[str, list[Flat]]:
        """Each field's list in every sample."""
        found = [self.features(sample) for sample in samples]
        names = filter(self.options.reads, sorted(found[0]))
        return {name: [features[name] for features in found] for name in names}

    def _note_guesses(self, elements: dict[str, Field], length: int | None) -> None:
        def is_guess(name: str, field: Field) -> bool:
            is_told = name in self.options.fields or name == self._clock.key
            is_list = field.is_numeric and not field.shape and not is_told
            return field.shape != elements[name].shape or (is_list and timeline.may_be_vector(name, length or 0))

        if vectors := [name for name, field in self.fields.items() if field.per_step and is_guess(name, field)]:
            self.notes.append(wording.chance_note(vectors, length))

    def element(self, name: str, flats: list[Flat], inference: Inference) -> Field:
        return inference.element(name, flats)

    def find_clock(self, samples: Sequence[Example], elements: dict[str, Field], inference: Inference) -> Clock:
        return clock.find(samples, elements, inference)

    def decode(self, example: Example) -> Episode:
        features = self.features(example)
        self.check_names(features)
        episode = Episode({})
        for name, field in self.fields.items():
            if field.per_step:
                episode.steps[name] = self.values(name, features[name], example)
            else:
                episode.metadata[name] = self.value(name, features[name])
        return episode

    def value(self, name: str, flat: Flat) -> Any:
        return lists.one(name, flat, self.fields[name])

    def values(self, name: str, flat: Flat, example: Example) -> Any:
        steps = max(0, self._clock.steps(example) + self._surplus.get(name, 0))
        try:
            return lists.many(name, flat, self.fields[name], steps)
        except DataError as error:
            if self.fields[name].is_image or isinstance(error, MismatchError):
                raise
            raise DataError(f"{error} Pass --per-episode {shlex.quote(name)} if it is not per step.") from error


def _names_in_steps(example: Example) -> set[str]:
    """If any key lies under `steps/`, as in RLDS, only those can be per step."""
    return {name for key, name in step_names(example.features).items() if key.startswith("steps/")}


class _Size(NamedTuple):
    """How many elements a list holds in an episode of so many steps."""

    elements: float
    steps: int


def _sizes(element: Field, flats: list[Flat], lengths: list[int | None]) -> list[_Size]:
    return [_Size(count(flat, element), steps) for flat, steps in zip(flats, lengths, strict=True) if steps]


def _surplus(sizes: list[_Size]) -> int:
    """0, 1 or -1: the first by which the list divides into the steps in every sample."""
    if max((size.elements for size in sizes), default=0) <= 1:
        return 0
    for surplus in (0, 1, -1):
        widths = {size.elements / (size.steps + surplus) for size in sizes if size.steps + surplus}
        if len(widths) == 1 and widths.pop().is_integer():
            return surplus
    return 0


def _width(name: str, element: Field, flats: list[Flat], lengths: list[int | None], inference: Inference) -> int | None:
    """How many elements each step has, or None for a per-episode field."""
    sizes = _sizes(element, flats, lengths)
    if not sizes:
        return 1 if element.shape or not any(map(len, flats)) else None
    return _width_from_sizes(name, element, sizes, inference)


def _width_from_sizes(name: str, element: Field, sizes: list[_Size], inference: Inference) -> int | None:
    counts = {size.elements for size in sizes}
    ignores_length = len(counts) == 1 and len({size.steps for size in sizes}) > 1
    if element.coder.holds_images and ignores_length:
        return None
    if element.shape and counts != {1}:
        if all(abs(size.elements - size.steps) == 1 for size in sizes):
            _ask_if_doubtful(name, sizes, inference)
        return 1
    if counts == {0}:
        return 0
    if ignores_length:
        return None
    width = _usual_width(sizes)
    if width is None:
        _ask_if_doubtful(name, sizes, inference)
    return width


def _usual_width(sizes: list[_Size]) -> int | None:
    """The whole number of elements per step that most samples have, if there is one."""
    widths = [size.elements / size.steps for size in sizes]
    width = commonest(widths)
    is_majority = 2 * widths.count(width) > len(widths)
    return int(width) if is_majority and width and width == int(width) else None


def _ask_if_doubtful(name: str, sizes: list[_Size], inference: Inference) -> None:
    """A list that does not divide into the steps is per episode, unless it seems to follow them all the same."""
    varies = len({size.elements for size in sizes}) > 1
    if name not in inference.unclear and (varies or _is_one_step_off(sizes[0])):
        seen = some((f"{size.elements:g} values for {size.steps} steps" for size in sizes), 3)
        advice = wording.advice_for_odd(name, bool(_surplus(sizes)))
        inference.questions.append(f"{name!r} does not divide into the steps ({seen}). {advice}")


def _is_one_step_off(size: _Size) -> bool:
    if size.elements <= 1:
        return False
    nearby = (size.steps - 1, size.steps + 1)
    if size.steps <= 4:  # too much divides by such small numbers
        return size.elements in nearby
    return any(size.elements % steps == 0 for steps in nearby)
