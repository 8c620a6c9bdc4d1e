"""Finds the feature that tells how many steps an Example of flat lists holds, or asks."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.model.options import Options
from converters.model.refusals import Fix, Question, unknown_layout
from converters.readers import timeline
from converters.readers.media.embedded import Embedded
from converters.readers.records.inference import count
from converters.readers.records.layout import Features, by_name, commonest, mostly
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field, sniff_image

LENGTH = "sequence_length"
_ITEM = Field(bytes)  # makes a clock count a list's items, whatever they are
_STEP_FLAGS = ("step_type", "is_first", "frame_number", "is_last")
_SCALARS = re.compile(r"(?i)reward|discount|done|termin|is_(first|last)|step_type|time")
_CUTS = (  # the option, the last part of a key that may serve it, and the value to look for
    ("episode_start", r"step_type", "=0"),
    ("episode_start", r"(is_)?first", ""),
    ("episode_counter", r"(frame|step|time_?step)(_(number|index|idx|id))?", ""),
    ("episode_id", r"(ep|episode|traj|trajectory|demo)(_(number|index|idx|id))?", ""),
    ("episode_end", r"(is_)?(last|done|terminal)s?", ""),
)
_MOST_CANDIDATES = 3


class Clock(NamedTuple):
    """The steps are as many as the `element`s in that feature. Without an element, the feature is their number."""

    name: str
    element: Field | None = None

    def steps(self, features: Features) -> int:
        if self.element is None:
            return integer(features, self.name)
        value = array_of(features.get(self.name))
        if not isinstance(value, list) and not getattr(value, "shape", ()):
            raise DataError(f"it lacks the list {self.name!r}, which tells the number of steps.")
        steps = count(value, self.element)
        if steps != int(steps):
            raise DataError(f"{self.name!r} holds {steps:,.2f} values of the declared {self.element.type_name}.")
        return int(steps)


def array_of(feature: Any) -> Any:
    return feature.frames if isinstance(feature, Embedded) else feature


def integer(features: Features, key: str) -> int:
    flat = features.get(key, [])
    if not _is_one_integer(flat) or not 0 <= flat.item() < 2**40:
        raise DataError(f"{key!r} must be one integer from 0 up, but is {flat!r:.80}.")
    return int(flat.item())


def _is_one_integer(flat: Any) -> bool:
    return isinstance(flat, np.ndarray) and flat.dtype.kind in "iu" and flat.size == 1


def _size(feature: Any) -> int:
    value = array_of(feature)
    return len(value) if isinstance(value, list) or value.shape else 1


def find(
    samples: Sequence[Features], elements: Mapping[str, Field], typed: Collection[str], is_rlds: bool, options: Options
) -> Clock | None:
    """The feature that the user named, a well-known one, or one whose values have a shape.

    `elements` are the types of the flat lists that have a say, and `typed` names such tensors and videos.
    """
    found, name = by_name(samples), options.steps_from
    if not name and any(_shapes(sample, elements, typed, options) for sample in samples if typed):
        return None if _has_flags_of_one_step(found) else _by_vote(samples, elements, typed, options)
    if not name and LENGTH in found:
        name = LENGTH
    elif not name and is_rlds and "is_first" in found:
        name = None if {_size(flat) for flat in found["is_first"]} == {1} else "is_first"  # or a record is a step
    elif not name and not _has_flags_of_one_step(found):  # the several images of one step come from several cameras
        name = _by_shape(found, elements, options)
    if name is None or name not in found:
        return None
    is_count = (any if name == LENGTH else all)(map(_is_one_integer, found[name])) and name != "is_first"
    return Clock(name) if is_count else Clock(name, elements.get(name, _ITEM))


def _by_shape(found: Mapping[str, list[Any]], elements: Mapping[str, Field], options: Options) -> str | None:
    """Only image files and values of a declared shape show where one step ends."""
    candidates = {name: element for name, element in elements.items() if not options.is_per_episode(name)}
    counts = {
        name: [count(flat, element) for flat in found[name]]
        for name, element in candidates.items()
        if element.coder.holds_images or element.shape
    }
    longest = max(counts, key=lambda name: sum(counts[name]), default=None)
    if longest is None or sum(counts[longest]) <= len(counts[longest]):
        return None
    # A list that stays the same while others vary does not follow the steps.
    stays_the_same = len(set(counts[longest])) == 1 and longest not in options.fields
    return None if stays_the_same and any(_varies(found[name]) for name in candidates) else longest


def _varies(features: list[Any]) -> bool:
    return len(set(map(_size, features))) > 1


def _has_flags_of_one_step(found: Mapping[str, list[Any]]) -> bool:
    return {_size(flat) for name in _STEP_FLAGS for flat in found.get(name, [])} == {1}


def _shapes(
    sample: Features, elements: Collection[str], typed: Collection[str], options: Options
) -> dict[str, timeline.ArrayInfo]:
    """Of a sample's tensors, videos and lists of image files."""
    columns = {}
    for name, feature in sample.items():
        if options.is_per_episode(name):
            continue
        if name in typed and array_of(feature).shape:
            columns[name] = timeline.ArrayInfo.of(array_of(feature))
        elif name in elements and isinstance(feature, list) and len(feature) > 1 and any(map(sniff_image, feature)):
            columns[name] = timeline.ArrayInfo((len(feature),), holds_frames=True)
    return columns


def _by_vote(
    samples: Sequence[Features], elements: Collection[str], typed: Collection[str], options: Options
) -> Clock | None:
    def strongest(columns: dict[str, timeline.ArrayInfo]) -> str:
        length = timeline.ranked_lengths(columns)[0]
        agreeing = [name for name, column in columns.items() if column.shape[0] == length]
        return max(agreeing, key=lambda name: (timeline.is_named_like_steps(name), columns[name].holds_frames))

    each = [(sample, columns) for sample in samples if (columns := _shapes(sample, elements, typed, options))]
    is_constant = len({tuple(column.shape[0] for column in columns.values()) for _, columns in each}) == 1
    if is_constant and _is_one_step(*each[0]):
        return None
    return Clock(commonest(strongest(columns) for _, columns in each), _ITEM)


def _is_one_step(sample: Features, columns: dict[str, timeline.ArrayInfo]) -> bool:
    scalars = {name for name, flat in sample.items() if isinstance(flat, np.ndarray) and flat.size == 1}
    return timeline.is_one_step(columns, scalars - set(columns))


def question(samples: Sequence[Features], keys: Collection[str], options: Options) -> Question:
    """For records in which `find` has found nothing. `keys` are the names that they have as records of one step."""
    found = by_name(samples)
    sizes = {name: list(map(_size, own)) for name, own in found.items()}
    spans = (f"{name!r} {min(own):,}" + f"-{max(own):,}" * _varies(found[name]) for name, own in sizes.items())
    problem = f"Nothing shows a time axis (values per record: {some(spans, 10)})."
    if _has_flags_of_one_step(found):
        return ask_for_cut(problem, keys)
    wanted = {name: own for name, own in found.items() if options.keeps(name) and len(own) == len(samples)}
    counters = _counters(wanted)
    if any(map(_varies, wanted.values())):
        return unknown_layout(problem, fixes=counters)
    return ask_for_cut(problem, keys, counters)


def _counters(found: Mapping[str, list[Any]]) -> list[Fix]:
    """For the features by whose counts the most lists divide evenly, those with the fewest values first."""
    sizes = {name: list(map(_size, own)) for name, own in found.items()}
    counts = {
        name: [flat.item() for flat in own] if all(map(_is_one_integer, own)) else sizes[name]
        for name, own in found.items()
    }

    def divides(own: list[int], steps: list[int]) -> bool:
        widths = [size / count for size, count in zip(own, steps, strict=True) if count > 0]
        usual = commonest(widths)
        return usual >= 1 and usual.is_integer() and mostly(width == usual for width in widths)

    scores = {name: sum(divides(own, n) for own in sizes.values()) for name, n in counts.items() if max(n) > 1}
    best = [name for name, score in scores.items() if score == max(1, *scores.values())]
    best.sort(key=lambda name: (not _SCALARS.search(name), sum(counts[name]), counts[name] != sizes[name]))
    fixes = []
    for name in best[:_MOST_CANDIDATES]:
        width, flat = math.gcd(*sizes[name]), max(found[name], key=_size)
        if width > 1 and _varies(found[name]) and not _SCALARS.search(name) and getattr(flat, "ndim", 0) == 1:
            fixes.append(Fix("if that is one step's shape", fields={name: Field(flat.dtype, (width,)).type_name}))
        purpose = "has one value per step" if counts[name] == sizes[name] else "is the number of steps"
        fixes.append(Fix(f"if that {purpose}", steps_from=name))
    return fixes


def ask_for_cut(problem: str, keys: Collection[str], others: Sequence[Fix] = ()) -> Question:
    cuts = [
        Fix("if a record is one step", False, **{option: key + value})
        for option, pattern, value in _CUTS
        for key in keys
        if re.fullmatch(f"(?i)(.*/)?{pattern}", key)
    ]
    fixes = [*cuts[:_MOST_CANDIDATES], Fix("if a record is one step and a file one episode", episode_per_file=True)]
    if not cuts:
        fixes.append(Fix("if a record is one step, and that key marks the first", True, episode_start="KEY"))
    problem += " If a record is one step, nothing says where episodes end. Unrelated records hold no episodes."
    return unknown_layout(problem, fixes=[*fixes, *others])
