"""Files of tf.train.Example or SequenceExample records, in whichever layout their content shows."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from converters.model.episode import Entry, Episode
from converters.model.inputs import Members
from converters.model.options import CUTS, Options
from converters.readers.base import Unit
from converters.readers.cuts import Cut
from converters.readers.example import protos, steps
from converters.readers.example.flat import FlatLists, RawVideo
from converters.readers.example.inference import Inference, commonest
from converters.readers.example.layouts import ExampleLayout, Numbered, Sequences, Single
from converters.readers.example.protos import Example
from converters.readers.records.reader import RecordReader
from converters.readers.records.record import Record
from converters.readers.tfds import schema as tfds_schema
from converters.readers.tfds.examples import Tfds
from pipeline.base import limits
from pipeline.base.errors import DataError


class ExampleReader(RecordReader):
    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        options.refuse("TFRecords", "fps", "group")
        self._by_step = bool(options.cut or options.episode_per_file)
        if self._by_step:
            options.refuse("records of one step", "per_episode", "steps_from")
        leaves = None if members.schema is None else tfds_schema.leaves(members.schema, members.schema_file)
        samples = self.samples(protos.parse)
        places = {bool(sample.lists): where for where, sample in reversed(samples)}
        if len(places) > 1 and not options.skips_errors:
            raise DataError(
                f"{places[True]} is a SequenceExample, but {places[False]} is a plain Example. Convert the two kinds "
                "separately."
            )
        kind = commonest(_layout_class(sample) for _, sample in samples)
        if leaves is not None:
            self._layout: ExampleLayout = Tfds(leaves, self._by_step)
        elif kind is Numbered and options.steps_from:
            self._layout = FlatLists()
        elif kind is FlatLists and self._by_step:
            self._layout = Single()
        else:
            options.refuse(f"records that hold whole episodes ({kind.description})", *CUTS, "episode_per_file")
            self._layout = kind()
        self._fit([(where, sample) for where, sample in samples if leaves or _layout_class(sample) is kind])

    def _fit(self, samples: list[tuple[str, Example]]) -> None:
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
        return steps.episodes(units, first, stop, self.records, lambda r: self._decode(r).metadata, cut, self._tally)

    def _tally(self, size: int) -> None:
        self.consumed += size


def _layout_class(example: Example) -> type[ExampleLayout]:
    if example.lists:
        return Sequences
    return RawVideo if RawVideo.matches(example) else Numbered if Numbered.matches(example) else FlatLists
