"""Records that hold a list for each step: SequenceExamples, and Examples with keys such as `0/action`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from converters.model.options import Options
from converters.readers.records import inference, lists
from converters.readers.records.layout import FeatureReader, Features, RecordLayout, by_name, fitted, mostly, readable
from converters.readers.records.protos import Example, Flat
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.store.toolkit import Field, sniff_image

_NUMBERED = re.compile(r"(?P<step>[0-9]{1,9})/(?P<name>.+)", re.DOTALL)  # further in, a number may count cameras


class _FeatureList(NamedTuple):
    flats: list[Flat]
    missing_step: int | None = None


def split(example: Example, options: Options) -> tuple[Features, None]:
    if not example.lists:
        raise DataError("it is a plain Example, but others are SequenceExamples. Convert the kinds separately.")
    steps = {
        key: _FeatureList([lists.opened(key, flat, options) for flat in own]) for key, own in example.lists.items()
    }
    return _with_context(steps, lists.plain_features(Example(example.features, {}), options))


def _with_context(steps: dict[str, _FeatureList], context: dict[str, Flat]) -> tuple[Features, None]:
    named = {f"context/{key}" if key in steps else key: flat for key, flat in context.items()}
    return dict([*sorted(steps.items()), *sorted(named.items())]), None


def is_numbered(example: Example) -> bool:
    numbered = [flat for key, flat in example.features.items() if _NUMBERED.fullmatch(key)]
    # A number before a whole list of images counts cameras.
    return bool(numbered) and not any(isinstance(f, list) and len(f) > 1 and sniff_image(f[0]) for f in numbered)


def split_numbered(example: Example, options: Options) -> tuple[Features, None]:
    context: dict[str, Flat] = {}
    by_step: dict[str, dict[int, Flat]] = {}
    for key, flat in lists.plain_features(example, options).items():
        if not (match := _NUMBERED.fullmatch(key)):
            context[key] = flat
        elif by_step.setdefault(match["name"], {}).setdefault(int(match["step"]), flat) is not flat:
            raise DataError(f"two keys name step {int(match['step'])} of {match['name']!r}.")
    limits.check("The number of fields", len(by_step), limits.FIELDS)
    timed = [own for name, own in by_step.items() if options.needs(name) and not options.is_per_episode(name)]
    first = min(map(min, timed), default=0)

    def listed(own: dict[int, Flat]) -> _FeatureList:
        missing = (step for step in range(first, first + len(own)) if step not in own)
        return _FeatureList([own[step] for step in sorted(own)], next(missing, None))

    return _with_context({name: listed(own) for name, own in by_step.items()}, context)


def fit(examples: Sequence[Example], options: Options) -> RecordLayout:
    own = split if examples[0].lists else split_numbered
    found = by_name([own(example, options)[0] for example in examples])
    return RecordLayout(fitted(found, lambda name: _column(name, found[name], options), options), options, own)


def _column(name: str, samples: list[Any], options: Options) -> FeatureReader:
    per_step = not options.is_per_episode(name)
    listed = [own for own in samples if isinstance(own, _FeatureList)]
    if 2 * len(listed) >= len(samples):
        field = inference.single(name, [flat for own in listed for flat in own.flats], True, options)
        if not per_step:
            is_file = field.coder.holds_images
            field = Field(bytes, (None,), False) if is_file else Field(field.dtype, (None, *field.shape), False)
        return FeatureReader(field, _steps)
    flats = [own for own in samples if not isinstance(own, _FeatureList)]
    if options.fields.get(name) != "bytes" and mostly(map(lists.is_video, filter(len, flats))):
        frames = readable(lambda flat: lists.video(name, flat).frames, flats[:3])  # it has steps like a list
        return FeatureReader(inference.of_tensors(name, frames, per_step, per_step, options), lists.video)
    return FeatureReader(inference.single(name, flats, False, options), _context)


def _steps(name: str, feature: Any, field: Field, steps: int | None) -> Any:
    if not isinstance(feature, _FeatureList):
        raise DataError(f"{name!r} has one value per step in other records, but not here.")
    if not field.per_step:
        values = lists.stacked(name, feature.flats, replace(field, shape=field.shape[1:]))
        return values if field.is_numeric else np.array(values, object)
    if feature.missing_step is not None:
        raise DataError(f"{name!r} has no step {feature.missing_step}.")
    return lists.stacked(name, feature.flats, field)


def _context(name: str, feature: Any, field: Field, steps: int | None) -> Any:
    if isinstance(feature, _FeatureList):
        raise DataError(f"{name!r} has one value per step here, but not in other records.")
    return lists.one(name, feature, field)
