"""Files of tf.train.Example or SequenceExample records, in whichever layout their content shows."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from converters.model.episode import Entry, Episode
from converters.model.inputs import FileKind, InputFile, Members
from converters.model.options import BOUNDARIES, Options
from converters.readers import alignment
from converters.readers.base import Unit
from converters.readers.cuts import Cut
from converters.readers.example import protos, steps, tensors
from converters.readers.example.flat import FlatLists
from converters.readers.example.inference import Inference, commonest
from converters.readers.example.layouts import ExampleLayout, Numbered, Sequences, Single
from converters.readers.example.protos import Example, Flat
from converters.readers.example.raw_video import RawVideo
from converters.readers.example.typed import Typed
from converters.readers.records import arrayrecord, tfrecord
from converters.readers.records.reader import RecordReader
from converters.readers.records.record import Record
from pipeline.base import limits
from pipeline.base.errors import DataError

Samples = list[tuple[str, Example]]  # each with its place


class ExampleReader(RecordReader):
    kinds: ClassVar[tuple[FileKind, ...]] = (tfrecord.KIND, arrayrecord.KIND)
    subject = "TFRecords"
    accepts: ClassVar[tuple[str, ...]] = (*BOUNDARIES, "per_episode", "steps_from", "align")

    @classmethod
    def claims(cls, members: Members) -> bool:
        """ArrayRecords may hold pickles instead."""
        return super().claims(members) and (members.kind != arrayrecord.KIND or _holds_examples(members.files))

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self._by_step = bool(options.cut or options.episode_per_file)
        if self._by_step:
            options.refuse("records of one step", "per_episode", "steps_from", "align")
        self._layout, samples = self._choose_layout(members)
        self._fit(samples)

    def _parse(self, data: bytes | bytearray) -> Example:
        example = protos.parse(data)

        def opened(key: str, flat: Flat) -> Flat:
            stays = self.options.fields.get(key) == "bytes"
            return flat if stays else tensors.without_string_tensors(flat)

        features = {key: opened(key, flat) for key, flat in example.features.items()}
        return Example(features, {key: [opened(key, flat) for flat in own] for key, own in example.lists.items()})

    def _sampled_examples(self) -> Samples:
        samples = self.samples(self._parse)
        first_with_lists = {bool(sample.lists): where for where, sample in reversed(samples)}
        if len(first_with_lists) > 1 and not self.options.skips_errors:
            raise DataError(
                f"{first_with_lists[True]} is a SequenceExample, but {first_with_lists[False]} is a plain Example. "
                "Convert the two kinds separately."
            )
        return samples

    def _choose_layout(self, members: Members) -> tuple[ExampleLayout, Samples]:
        """The layout that most samples have, and those samples."""
        samples = self._sampled_examples()
        usual = commonest(_layout_class(sample) for _, sample in samples)
        samples = [(where, sample) for where, sample in samples if _layout_class(sample) is usual]
        if usual is Numbered and self.options.steps_from:
            return FlatLists(), samples
        if usual in (FlatLists, Typed) and self._by_step:
            return Single(), samples
        self.options.refuse(f"records that hold whole episodes ({usual.description})", *BOUNDARIES)
        return usual(), samples

    def _fit(self, samples: Samples) -> None:
        layout, names = self._layout, []
        for where, sample in samples:
            try:
                names.append(layout.names(sample))
                limits.check("The number of fields", len(names[-1]), limits.FIELDS)
            except DataError as error:
                raise DataError(f"{where}: {error}") from error
        self.bind(list(dict.fromkeys(name for found in names for name in found)))
        layout.options = self.options
        wanted = [tuple(filter(self.options.reads, found)) for found in names]
        usual = commonest(wanted)
        samples = [sample for sample, found in zip(samples, wanted, strict=True) if found == usual]
        inference = Inference(samples[0][0], self.options)
        layout.fit([sample for _, sample in samples], inference)
        inference.finish()
        self.layout, self.fields = layout.description, layout.fields
        self.notes += layout.notes
        if self._by_step:
            self.fields = {name: replace(field, per_step=True) for name, field in layout.fields.items()}

    def _decode(self, record: Record) -> Episode:
        return self._layout.decode(self._parse(record.take()))

    def _load(self, record: Record, file: InputFile) -> list[Episode]:
        self._layout.remarks = []
        episode = self._decode(record)
        for remark in self._layout.remarks:
            self.findings.add(remark, file, is_loss=True)
        return [alignment.aligned(episode, self.options.align, self.findings, file)]

    def read(self, unit: Unit) -> Iterator[Entry]:
        for record in self.records(unit):
            self._tally(record.size)
            yield Entry(record.where, functools.partial(self._load, record, self.files[unit.file]))

    def entries(self, units: Sequence[Unit], first: int, stop: int) -> Iterator[Entry]:
        if not self._by_step:
            return super().entries(units, first, stop)
        cut = Cut(self.options) if self.options.cut else None
        return steps.episodes(
            units, first, stop, self.files, self.records, lambda r: self._decode(r).metadata, cut, self._tally
        )

    def _tally(self, size: int) -> None:
        self.consumed += size


def _layout_class(example: Example) -> type[ExampleLayout]:
    if example.lists:
        return Sequences
    return next((layout for layout in (RawVideo, Numbered, Typed) if layout.matches(example)), FlatLists)


def _holds_examples(files: Sequence[InputFile]) -> bool:
    """By the first record that can be read."""
    for file in files[:8]:
        for record in arrayrecord.records(file.location, file.size, 0, 1, None):
            if record.data:
                with contextlib.suppress(DataError):
                    protos.parse(record.data)
                    return True
                return False
    return False
