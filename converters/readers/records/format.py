"""The format of TFRecord and ArrayRecord files. Their first records tell in which layout they hold episodes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from converters.model.episode import Episode
from converters.model.findings import Finding
from converters.model.format import Description, Entry, Format, Item, Unit, unit_per_input
from converters.model.inputs import Folder, Input
from converters.model.options import BOUNDARIES, Options
from converters.model.refusals import BadInput, Refusal, bad_input, unknown_layout
from converters.readers import alignment
from converters.readers.records import arrayrecord, files, flat, jasmine, protos, sequences, steps, tfrecord
from converters.readers.records.layout import Features, RecordLayout, commonest, readable
from converters.readers.records.record import Record
from converters.readers.records.tfds import catalogue, schema
from converters.readers.records.tfds import layout as tfds
from pipeline.base import limits
from pipeline.base.errors import DataError

_SAMPLED_FILES = 8
_SAMPLED_RECORDS = 32
_SAMPLED_BYTES = 32 << 20
_MAJORITY = 3  # records, for which the sample may be three times as large


class _Decoding(NamedTuple):
    title: str
    split: Callable[[Any, Options], tuple[Features, object]]
    fit: Callable[[Sequence[Any], Options], RecordLayout]


_SEQUENCES = _Decoding("SequenceExample", sequences.split, sequences.fit)
_NUMBERED = _Decoding("Example with numbered keys", sequences.split_numbered, sequences.fit)
_RAW_VIDEO = _Decoding("Example with raw_video", flat.split_raw_video, flat.fit_raw_video)
_TYPED = _Decoding("Example with tensors or video files", flat.split, flat.fit)
_FLAT = _Decoding("Example with flat lists", flat.split, flat.fit)
_STEPS = _Decoding("one step per record", steps.split, steps.fit)
_JASMINE = _Decoding("pickled ArrayRecord (Jasmine)", jasmine.split, jasmine.fit)


@dataclass(frozen=True, kw_only=True)
class RecordFiles(Description):
    decoder: RecordLayout


def _recognise(folder: Folder) -> list[Input]:
    names = folder.with_magic(lambda start: tfrecord.is_tfrecord(start) or arrayrecord.has_magic(start))
    return catalogue.shards(folder, set(names))


def _parse(data: bytes | bytearray) -> protos.Example | jasmine.Pickled:
    return jasmine.parse(data) if data[:1] in (b"\x80", b"(", b"}") else protos.parse(data)


def _sample(inputs: Sequence[Input], options: Options) -> dict[str, Any]:
    """The first good records of a few files from across the input, parsed, by their places."""
    found: dict[str, Any] = {}
    size, bad, problem = 0, 0, None

    def is_enough(share: float) -> bool:
        allowance = _SAMPLED_BYTES * (_MAJORITY if len(found) < _MAJORITY else 1)
        if not found:  # a terabyte of some other kind of record need not be read to be refused
            return bad >= _SAMPLED_RECORDS and not options.skips_errors
        return len(found) >= share * _SAMPLED_RECORDS or size >= share * allowance

    spread = range(0, len(inputs), -(-len(inputs) // _SAMPLED_FILES))
    reserve = (number for number in range(len(inputs)) if number not in spread)  # if those have no good record
    for turn, number in enumerate(itertools.chain(spread, reserve), 1):
        if is_enough(1) or (found and turn > len(spread)):
            break
        for record in files.records(inputs[number]):
            size += len(record.data or b"")
            try:
                found[record.where] = _parse(record.take())
            except DataError as error:  # reported when the record is read, unless there is no good one
                problem = problem or (BadInput if record.problem else unknown_layout)(str(error), record.where)
                bad += 1
            if is_enough(turn / len(spread)):
                break
    if not found:
        raise problem or BadInput("it has no records, so the input holds no episodes.", inputs[0])
    return found


def _decoding_of(record: Any) -> _Decoding:
    if isinstance(record, jasmine.Pickled):
        return _JASMINE
    if record.lists:
        return _SEQUENCES
    if flat.has_raw_video(record):
        return _RAW_VIDEO
    if sequences.is_numbered(record):
        return _NUMBERED
    return _TYPED if any(map(flat.is_typed, record.features.values())) else _FLAT


def _chosen(inputs: Sequence[Input], samples: dict[str, Any], options: Options) -> tuple[_Decoding, dict[str, Any]]:
    """The decoding that a schema or most samples ask for, and those samples."""
    each = {where: _decoding_of(record) for where, record in samples.items()}
    usual = commonest(sorted(each.values(), key=lambda own: own is _FLAT))  # an empty episode looks like flat lists
    directory = catalogue.directory_of(inputs)
    if usual is _JASMINE:
        options.refuse("pickled episodes", *BOUNDARIES, "steps_from", "schema")
    elif directory or options.schema is not None:
        file = directory / catalogue.SCHEMA if directory and options.schema is None else None
        leaves = tfds.named(schema.leaves(file.read_json() if file else options.schema, str(file or "--schema")))
        examples = {where: record for where, record in samples.items() if each[where] is not _JASMINE}
        return _Decoding("TFDS", partial(tfds.split, leaves), partial(tfds.fit, leaves)), examples
    samples = {where: record for where, record in samples.items() if each[where] is usual}
    if usual is _NUMBERED and options.steps_from:
        return _FLAT, samples
    if usual in (_FLAT, _TYPED) and options.has_boundary:
        return _STEPS, samples
    options.refuse(f"records that hold whole episodes ({usual.title})", *BOUNDARIES)
    return usual, samples


def _probe(inputs: Sequence[Input], options: Options) -> RecordFiles:
    if options.has_boundary:
        options.refuse("records of one step", "per_episode", "steps_from", "align")
    decoding, samples = _chosen(inputs, _sample(inputs, options), options)
    where = next(iter(samples))
    try:
        each = readable(lambda record: (record, list(decoding.split(record, options)[0])), list(samples.values()))
        limits.check("The number of fields", max(len(own) for _, own in each), limits.FIELDS)
        names = list(dict.fromkeys(name for _, own in each for name in own))
        options = options.bound(names)
        usual = commonest(frozenset(filter(options.needs, own)) for _, own in each)
        alike = [record for record, own in each if usual == set(filter(options.needs, own))]
        layout = decoding.fit(alike, options)
    except Refusal as refusal:
        raise refusal.at(where) from refusal.__cause__
    except DataError as error:
        raise bad_input(error, where) from error
    fields = {name: column.field for name, column in layout.columns.items() if column.is_typed}
    return RecordFiles(
        inputs=inputs,
        options=layout.options,
        layout=decoding.title,
        names=list(dict.fromkeys([*names, *layout.columns])),
        fields={name: replace(own, per_step=True) if options.has_boundary else own for name, own in fields.items()},
        problems=catalogue.problems(inputs),
        compressed=files.is_compressed(inputs[0]),
        decoder=layout,
        rounds_floats=True,
    )


def _units(records: RecordFiles, size: int) -> list[Unit]:
    if records.options.episode_per_file:
        return unit_per_input(records, size)
    units = files.units(records.inputs, size)
    return steps.grouped(units, size) if records.options.cut else list(units)


def _read(records: RecordFiles, unit: Unit) -> Iterator[Entry]:
    def decode(record: Record) -> tuple[Episode, list[Finding]]:
        parsed = _parse(record.take())
        if isinstance(parsed, jasmine.Pickled) != (records.layout == _JASMINE.title):
            raise DataError("it is of the rarer kind, of pickles and Examples. Convert the kinds separately.")
        return records.decoder.decode(parsed)

    def load(record: Record) -> list[Item]:
        episode, findings = decode(record)
        return [*findings, *alignment.aligned(episode, records.options)]

    if records.options.has_boundary:
        yield from steps.entries(records, unit, lambda record: decode(record)[0].metadata)
        return
    for record in files.records(records.inputs[unit.input], unit.start, unit.stop, unit.first):
        yield Entry(record.where, partial(load, record), record.size)


RECORDS = Format(
    "TFRecord or ArrayRecord files",
    _recognise,
    _probe,
    _read,
    accepts=(*BOUNDARIES, "per_episode", "steps_from", "align", "schema"),
    units=_units,
    splits=catalogue.splits,
    name_hint=f"tfrec|{arrayrecord.NAME_HINT}",
    is_self_contained=True,
)
