"""Jasmine's records: one pickled dict per episode, with `raw_video` and `sequence_length`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.model.options import Options
from converters.model.refusals import Question
from converters.readers import unpickle
from converters.readers.records import flat, inference, lists
from converters.readers.records.layout import FeatureReader, Features, RecordLayout, by_name, commonest, fitted
from pipeline.base.errors import DataError
from pipeline.store.toolkit import Field


class Pickled(NamedTuple):
    values: Features
    steps: int


def parse(data: bytes | bytearray) -> Pickled:
    values = unpickle.load_dict(data)
    steps, video = values.pop("sequence_length", None), values.pop("raw_video", None)
    if not isinstance(steps, int | np.integer) or steps < 0 or not isinstance(video, bytes) or "video" in values:
        raise DataError(
            f"it is no episode: expected bytes in 'raw_video' and a 'sequence_length', beside {list(values)}."
        )
    others = {name: value for name, value in values.items() if value is not None}
    return Pickled({"video": [video], **others}, int(steps))


def split(record: Pickled, options: Options) -> Pickled:
    return record


def fit(samples: Sequence[Pickled], options: Options) -> RecordLayout:
    samples = [sample for sample in samples if sample.steps] or samples

    def column(name: str) -> FeatureReader:
        values, steps = zip(*((own[name], steps) for own, steps in samples if name in own), strict=True)
        if name != "video":
            return FeatureReader(
                Field(bytes, (), inference.has_steps(name, values, steps, options)), flat.as_it_is, False
            )
        if (field := options.declared(name)) and field.shape:
            return FeatureReader(field, _frames)
        size = commonest(len(video) // max(count, 1) for (video,), count in zip(values, steps, strict=True))
        problem = f"'raw_video' has {size:,} bytes per step, but the record does not hold the frames' shape."
        raise Question(problem, fixes=[inference.type_fix(name, size)])

    return RecordLayout(fitted(by_name([sample.values for sample in samples]), column, options), options, split)


def _frames(name: str, video: list[bytes], field: Field, steps: int) -> Any:
    return lists.many("raw_video", video, field, steps)
