"""Files of tf.train.Example or SequenceExample records, in whichever layout their content shows."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from converters.model.episode import Entry, Episode
from converters.model.inputs import FileKind, Members
from converters.model.options import BOUNDARIES, Options
from converters.readers.base import Unit
from converters.readers.cuts import Cut
from converters.readers.example import protos, steps
from converters.readers.example.flat import FlatLists
from converters.readers.example.inference import Inference, commonest
from converters.readers.example.layouts import ExampleLayout, Numbered, Sequences, Single
from converters.readers.example.protos import Example
from converters.readers.example.raw_video import RawVideo
from converters.readers.records import tfrecord
from converters.readers.records.reader import RecordReader
from converters.readers.records.record import Record
from pipeline.base import limits
from pipeline.base.errors import DataError

Samples = list[tuple[str, Example]]  # each with its place


class ExampleReader(RecordReader):
    kinds: ClassVar[tuple[FileKind, ...]] = (tfrecord.KIND,)
    subject = "TFRecords"
    accepts: ClassVar[tuple[str, ...]] = (*BOUNDARIES, "per_episode", "steps_from")

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self._by_step = bool(options.cut or options.episode_per_file)
        if self._by_step:
            options.refuse("records of one step", "per_episode", "steps_from")
        self._layout, samples = self._choose_layout(members)
        self._fit(samples)

    def _sampled_examples(self) -> Samples:
        samples = self.samples(protos.parse)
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
        if usual is FlatLists and self._by_step:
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
        self.layout, self.fields, self.notes = layout.description, layout.fields, layout.notes
        if self._by_step:
            self.fields = {name: replace(field, per_step=True) for name, field in layout.fields.items()}

    def _decode(self, record: Record) -> Episode:
        return self._layout.decode(protos.parse(record.take()))

    def read(self, unit: Unit) -> Iterator[Entry]:
        for record in self.records(unit):
            self._tally(record.size)
            yield Entry(record.where, functools.partial(lambda record: [self._decode(record)], record))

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
    return RawVideo if RawVideo.matches(example) else Numbered if Numbered.matches(example) else FlatLists
