"""One Example per episode, each key a flat list of all its steps. The number of steps must be found first."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from converters.model.episode import Episode
from converters.readers.example import clock, lists
from converters.readers.example.clock import Clock
from converters.readers.example.inference import Inference, commonest, count
from converters.readers.example.layouts import ExampleLayout, named_features, step_names
from converters.readers.example.protos import Example, Flat
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field, MismatchError


class FlatLists(ExampleLayout):
    description = "Example with flat lists"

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
            width = _width(name, element, columns[name], lengths, inference) if may_be_per_step else None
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
        vectors = [
            name for name, field in self.fields.items() if field.per_step and field.shape != elements[name].shape
        ]
        if vectors:
            self.notes.append(
                f"All sampled episodes have {length} steps, so {some(map(repr, vectors), 20)} are taken to be per "
                "step only because their sizes divide by that. Pass --per-episode NAME for one that is not."
            )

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
                episode.metadata[name] = lists.one(name, features[name], field)
        return episode

    def values(self, name: str, flat: Flat, example: Example) -> Any:
        steps = self._clock.steps(example)
        try:
            return lists.many(name, flat, self.fields[name], steps)
        except DataError as error:
            if self.fields[name].is_image or isinstance(error, MismatchError):
                raise
            raise DataError(f"{error} If it is not per step, pass --per-episode {shlex.quote(name)}.") from error


def _names_in_steps(example: Example) -> set[str]:
    """If any key lies under `steps/`, as in RLDS, only those can be per step."""
    return {name for key, name in step_names(example.features).items() if key.startswith("steps/")}


class _Size(NamedTuple):
    """How many elements a list holds in an episode of so many steps."""

    elements: float
    steps: int


def _width(name: str, element: Field, flats: list[Flat], lengths: list[int | None], inference: Inference) -> int | None:
    """How many elements each step has, or None for a per-episode field."""
    sizes = [_Size(count(flat, element), steps) for flat, steps in zip(flats, lengths, strict=True) if steps]
    if not sizes:
        return 1 if element.shape or not any(map(len, flats)) else None
    return _width_from_sizes(name, element, sizes, inference)


def _width_from_sizes(name: str, element: Field, sizes: list[_Size], inference: Inference) -> int | None:
    counts = {size.elements for size in sizes}
    ignores_length = len(counts) == 1 and len({size.steps for size in sizes}) > 1
    if element.coder.holds_images and ignores_length:
        return None
    if element.shape and counts != {1}:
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
        inference.questions.append(
            f"{name!r} does not divide into the steps ({seen}). Pass --per-episode {shlex.quote(name)} to keep it "
            f"whole as one value, or --drop {shlex.quote(name)}."
        )


def _is_one_step_off(size: _Size) -> bool:
    if size.elements <= 1:
        return False
    nearby = (size.steps - 1, size.steps + 1)
    if size.steps <= 4:  # too much divides by such small numbers
        return size.elements in nearby
    return any(size.elements % steps == 0 for steps in nearby)
