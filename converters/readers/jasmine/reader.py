"""Jasmine's ArrayRecords: one pickled dict per episode, with `raw_video` and `sequence_length`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from converters.model.episode import Entry, Episode
from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers import alignment, wording
from converters.readers.base import Unit
from converters.readers.example import lists
from converters.readers.jasmine import unpickle
from converters.readers.records import arrayrecord
from converters.readers.records.reader import RecordReader
from converters.readers.records.record import Record
from pipeline.base.errors import DataError, UsageError


class JasmineReader(RecordReader):
    kinds = (arrayrecord.KIND,)
    subject = "pickled episodes"
    accepts = ("per_episode", "align")
    layout = "pickled ArrayRecord (Jasmine)"

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        samples = self.samples(_parse)
        where, (steps, first) = max(samples, key=lambda sample: sample[1][0] > 0)  # the first that has steps
        self.bind(list(first))
        video = self.options.declared("video")
        if video is None or not video.shape:
            raise _shape_question(where, len(first["video"]) // max(steps, 1))
        self.fields["video"] = self._video = video
        self._per_step = {"video"}
        parsed = [sample for _, sample in samples]
        for name in filter(self.options.reads, first.keys() - {"video"}):
            if not self.options.is_per_episode(name) and _is_per_step(where, name, parsed, bool(options.align)):
                self._per_step.add(name)

    def read(self, unit: Unit) -> Iterator[Entry]:
        for record in self.records(unit):
            self.consumed += record.size
            yield Entry(record.where, functools.partial(self._load, record, str(self.files[unit.file])))

    def _load(self, record: Record, file: str) -> list[Episode]:
        steps, values = _parse(record.take())
        values["video"] = lists.many("raw_video", [values["video"]], self._video, steps)
        episode = Episode({})
        for name in filter(self.options.reads, values):
            if name in self._per_step and not _is_sequence(values[name]):
                raise DataError(f"{name!r} has one value per step in other records, but not here.")
            (episode.steps if name in self._per_step else episode.metadata)[name] = values[name]
        return [alignment.aligned(episode, self.options.align, self.findings, file)]


def _shape_question(where: str, step_bytes: int) -> UsageError:
    side = math.isqrt(step_bytes // 3)
    oblong = "90x160x3" if step_bytes == 90 * 160 * 3 else "HxWxC"
    example = f"{side}x{side}x3" if 3 * side * side == step_bytes else oblong
    return UsageError(
        f"{where}: 'raw_video' has {step_bytes:,} bytes per step, but the record does not hold the frames' shape. "
        f"Give it with --field, for example --field video=uint8:{example}."
    )


def _is_per_step(where: str, name: str, samples: list[tuple[int, dict[str, Any]]], aligns: bool) -> bool:
    """Whether most samples have a value per step. It asks about a list that only seems to follow the steps."""
    sizes = [(len(values[name]), steps) for steps, values in samples if _is_sequence(values.get(name))]
    if not sizes:
        return False
    if 2 * sum(abs(count - steps) <= aligns for count, steps in sizes) > len(sizes):
        return True
    varies = len({count for count, _ in sizes}) > 1
    is_one_step_off = all(abs(count - steps) == 1 for count, steps in sizes)
    if name == "actions" or varies or is_one_step_off:
        count, steps = sizes[0]
        advice = wording.advice_for_odd(name, is_one_step_off)
        raise UsageError(f"{where}: {name!r} has {count} values for {steps} steps. {advice}")
    return False


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _parse(data: bytes | bytearray) -> tuple[int, dict[str, Any]]:
    try:
        values = unpickle.load_dict(data)
    except DataError as error:
        raise DataError(
            f"{error} ArrayRecord files hold episodes only as Jasmine's pickles, Examples or TFDS data."
        ) from error
    steps, video = values.pop("sequence_length", None), values.pop("raw_video", None)
    if not isinstance(steps, int | np.integer) or steps < 0 or not isinstance(video, bytes) or "video" in values:
        raise DataError(
            f"it is no episode: expected bytes in 'raw_video' and a 'sequence_length', beside {list(values)}."
        )
    return int(steps), {"video": video, **{name: value for name, value in values.items() if value is not None}}
