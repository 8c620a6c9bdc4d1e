"""One Example per episode. Each key is a flat list of all its steps, a serialized tensor or a whole video file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from converters.model.options import Options
from converters.readers.records import clock, inference, layout, lists, tensors
from converters.readers.records.clock import LENGTH, Clock, array_of, integer
from converters.readers.records.layout import (
    FeatureReader,
    Features,
    RecordLayout,
    by_name,
    commonest,
    fitted,
    mostly,
    readable,
)
from converters.readers.records.protos import Example, Flat
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field

_FRAME_KEYS = ("height", "width", "channels")


def split(example: Example, options: Options) -> tuple[Features, None]:
    found = lists.plain_features(example, options)
    return dict(sorted((name, found[key]) for key, name in lists.step_names(found).items())), None


def is_typed(flat: Flat) -> bool:
    """Whether the list holds values that bring their own shapes."""
    return lists.is_video(flat) or tensors.is_in(flat)


def fit(examples: Sequence[Example], options: Options) -> RecordLayout:
    typed = {
        name: any(len(flat) > 1 for flat in flats)
        for name, flats in by_name([split(example, options)[0] for example in examples]).items()
        if options.fields.get(name) != "bytes" and mostly(map(is_typed, filter(len, flats)))
    }
    samples = readable(lambda example: _opened(example, typed, options), examples)
    found, keys = by_name(samples), examples[0].features
    flats = [name for name in found if name not in typed]
    elements = fitted(flats, lambda name: inference.element(name, found[name], options), options)
    in_steps = {name for key, name in lists.step_names(keys).items() if key.startswith("steps/")}

    def clock_among(has_a_say: Callable[[str], bool]) -> Clock | None:
        own = {name: element for name, element in elements.items() if has_a_say(name)}
        return clock.find(samples, own, list(filter(has_a_say, typed)), "is_first" in in_steps, options)

    # A dropped camera may be all that counts the steps.
    if not (counter := clock_among(options.needs) or clock_among(bool)):
        raise clock.question(samples, keys, options)
    names = [name for name in found if name in elements or name in typed]
    columns = _columns(samples, names, elements, counter, in_steps, options)
    return RecordLayout(columns, options, partial(_counted, typed, counter))


def _opened(example: Example, typed: Mapping[str, bool], options: Options) -> Features:
    """With arrays and videos in place of their bytes. `typed` says of each whether it has a tensor per step."""
    found, _ = split(example, options)
    for name in typed.keys() & found.keys():
        flat = found[name]
        try:
            if lists.is_video(flat):
                found[name] = lists.video(name, flat)
            elif tensors.is_in(flat):
                found[name] = tensors.in_list(flat)[None] if typed[name] and len(flat) == 1 else tensors.in_list(flat)
            else:
                raise DataError(f"{name!r} holds a serialized tensor or a video in other records, but not here.")
        except DataError as error:
            layout.refuse({name: error}, options)
            del found[name]
    return found


def _counted(typed: Mapping[str, bool], counter: Clock, example: Example, options: Options) -> tuple[Features, int]:
    found = _opened(example, typed, options)
    return found, counter.steps(found)


class _Size(NamedTuple):
    """How many elements a list holds in an episode of so many steps."""

    elements: float
    steps: int


def _columns(
    samples: Sequence[Features],
    names: list[str],
    elements: Mapping[str, Field],
    counter: Clock,
    in_steps: set[str],
    options: Options,
) -> dict[str, FeatureReader]:
    """If any key lies under `steps/`, as in RLDS, only those can be per step."""
    timed = readable(lambda sample: (sample, counter.steps(sample)), samples)

    def column(name: str) -> FeatureReader:
        flats, lengths = zip(*((sample[name], steps) for sample, steps in timed if name in sample), strict=True)
        if name not in elements:
            arrays = list(map(array_of, flats))
            per_step = (name == counter.name and counter.element is not None) and not options.is_per_episode(name)
            per_step = per_step or inference.has_steps(name, arrays, lengths, options)
            return FeatureReader(inference.of_tensors(name, arrays, per_step, per_step, options), as_it_is)
        element = elements[name]
        if (name in in_steps or not in_steps) and not options.is_per_episode(name):
            sizes = [_Size(inference.count(flat, element), n) for flat, n in zip(flats, lengths, strict=True) if n]
            surplus = _surplus(sizes) if options.align else 0
            sizes = [_Size(count, steps + surplus) for count, steps in sizes if steps + surplus]
            width = _width(name, element, sizes) if sizes else 1 if element.shape or not any(map(len, flats)) else None
            if width is not None:
                field = element if width == 1 else Field(element.dtype, (width,))
                if not in_steps and name != counter.name and field.is_numeric and not element.shape:
                    inference.ask_if_chance(name, field, [n and n + surplus for n in lengths], options)
                return FeatureReader(field, partial(_divided, surplus))
        return FeatureReader(inference.whole(name, element, flats, False, options), lists.one)

    return fitted(names, column, options)


def as_it_is(name: str, feature: Any, field: Field, steps: int | None) -> Any:
    if field.per_step and not inference.has_axis(array_of(feature)):
        raise DataError(f"{name!r} has one value per step in other records, but not here.")
    return feature[()] if isinstance(feature, np.ndarray) else feature


def _divided(surplus: int, name: str, flat: Flat, field: Field, steps: int) -> Any:
    return lists.many(name, flat, field, max(0, steps + surplus), may_be_whole=not field.is_image)


def _surplus(sizes: list[_Size]) -> int:
    """0, 1 or -1: the first by which the list divides into the steps in most samples."""
    if max((size.elements for size in sizes), default=0) <= 1 or _ignores_length(sizes):
        return 0
    shifted = {more: [_Size(count, n + more) for count, n in sizes if n + more] for more in (0, 1, -1)}
    return next((more for more, own in shifted.items() if own and _usual_width(own)), 0)


def _ignores_length(sizes: list[_Size]) -> bool:
    return len({size.elements for size in sizes}) == 1 < len({size.steps for size in sizes})


def _width(name: str, element: Field, sizes: list[_Size]) -> int | None:
    """How many elements each step has, or None for a per-episode field."""
    counts = {size.elements for size in sizes}
    if (element.coder.holds_images or None in element.shape) and _ignores_length(sizes):
        return None
    if element.shape and counts != {1}:
        if not all(abs(size.elements - size.steps) == 1 for size in sizes):
            return 1
    elif counts == {0}:
        return 0
    elif _ignores_length(sizes):
        return None
    elif (width := _usual_width(sizes)) or not (len(counts) > 1 or _is_one_step_off(sizes[0])):
        return width
    seen = some((f"{size.elements:g} values for {size.steps} steps" for size in sizes), 3)
    raise inference.odd_length(f"{name!r} does not divide into the steps ({seen}).", name, bool(_surplus(sizes)))


def _usual_width(sizes: list[_Size]) -> int | None:
    """The whole number of elements per step that most samples have, if there is one."""
    widths = [size.elements / size.steps for size in sizes]
    width = commonest(widths)
    return int(width) if width and width == int(width) and mostly(own == width for own in widths) else None


def _is_one_step_off(size: _Size) -> bool:
    nearby = (size.steps - 1, size.steps + 1)
    if size.steps <= 4:  # too much divides by such small numbers
        return size.elements > 1 and size.elements in nearby
    return size.elements > 1 and any(size.elements % steps == 0 for steps in nearby)


def has_raw_video(example: Example) -> bool:
    return {"raw_video", LENGTH, *_FRAME_KEYS} <= example.features.keys()


def split_raw_video(example: Example, options: Options) -> tuple[Features, int]:
    """`raw_video` becomes `video`, which gets the whole record, and the keys that give its shape become no fields."""
    found: Features = lists.plain_features(example, options)
    if "video" in found:
        raise DataError("it has both 'raw_video' and 'video', which would get the same name.")
    if found.pop("raw_video", None) is not None:
        found["video"] = example
    return {name: found[name] for name in sorted(found.keys() - {LENGTH, *_FRAME_KEYS})}, integer(found, LENGTH)


def fit_raw_video(examples: Sequence[Example], options: Options) -> RecordLayout:
    samples = [split_raw_video(example, options)[0] | {LENGTH: example.features[LENGTH]} for example in examples]
    found = {name: own for name, own in by_name(samples).items() if name not in ("video", LENGTH)}
    elements = fitted(found, lambda name: inference.element(name, found[name], options), options)
    columns = _columns(samples, list(elements), elements, Clock(LENGTH), set(), options)
    video = options.declared("video") or commonest(readable(_frame_type, examples))
    return RecordLayout({**columns, "video": FeatureReader(video, _frames)}, options, split_raw_video)


def _frame_type(example: Example) -> Field:
    return Field("uint8", [integer(example.features, key) for key in _FRAME_KEYS])


def _frames(name: str, example: Example, field: Field, steps: int) -> Any:
    """In this record's own size, which is resized or refused later."""
    own = replace(field, shape=_frame_type(example).shape)
    return lists.many("raw_video", example.features["raw_video"], own, steps)
