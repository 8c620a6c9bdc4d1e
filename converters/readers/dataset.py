"""Datasets of our own format. Episodes keep their ids, and encoded values their bytes."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from converters.model.episode import Episode, stretches
from converters.model.format import Description, Entry, Facts, Format, Item, Unit
from converters.model.inputs import Folder, Input
from converters.model.options import Options
from converters.readers import several
from converters.readers.units import shares, units_of
from converters.readers.view import StoredView, field_for_all
from pipeline.base import joints, kinds
from pipeline.base.errors import UsageError
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import CODECS, VIDEO, Contents, Field, StoredEpisodes, is_dataset

Stored = StoredEpisodes | StoredView


@dataclass(frozen=True, kw_only=True)
class _Datasets(Description):
    stored: Sequence[Stored]
    sizes: Sequence[list[int]]  # of each one's episodes


def _recognise(folder: Folder) -> Iterator[Input]:
    """One that lies among other inputs is likely their earlier output, so it counts only if it is named."""
    if not folder.has_named_files and is_dataset([*folder.files, *folder.folders, *folder.hidden]):
        contents = Contents(folder.location)
        size = contents.shard_bytes + contents.linked_bytes
        yield Input(folder.location, size, contents.checksum, folder.named, True, {}, not folder.named)


def _splits(inputs: Sequence[Input], options: Options) -> Mapping[str, Sequence[Input]]:
    """The datasets in a directory are its splits, whatever they are called."""
    if any(own.named for own in inputs):
        return {}
    names = sorted({own.location.name for own in inputs})
    return {name: [own for own in inputs if own.location.name == name] for name in names}


def _probe(inputs: Sequence[Input], options: Options, view: StoredView | None = None) -> _Datasets:
    stored: list[Stored] = [view] if view else [StoredEpisodes(own.location, None, own.links) for own in inputs]
    filled = {own: dataset for own, dataset in zip(inputs, stored, strict=False) if len(dataset.lengths)}
    filled = filled or {inputs[0]: stored[0]}
    names, options = several.shared_names(list(filled), [dataset.fields for dataset in filled.values()], options)
    fields = {}
    for name in filter(options.keeps, names):
        same = options.old_names(options.new_name(name))
        field = field_for_all([own.fields[old] for own in filled.values() for old in same if old in own.fields])
        declared = None if options.may_describe_result(name) else options.declared(name)
        fields[name] = replace(field, dtype=declared.dtype, shape=declared.shape or field.shape) if declared else field
    attributes, findings = several.shared_attributes([dataset.attributes for dataset in filled.values()])
    if any(joints.by_field(dataset.attributes) for dataset in filled.values()):
        attributes[joints.NAMES] = _joints(filled, options)
    return _Datasets(
        inputs=inputs,
        options=options,
        layout="a converted dataset",
        names=names,
        fields=fields,
        attributes=attributes,
        findings=findings,
        has_ids=True,
        lacks_parents=any(dataset.lacks_parents for dataset in stored),
        encoding=stored[0].encoding,
        stored=stored,
        sizes=[shares(own.size, dataset.lengths.tolist()) for own, dataset in zip(inputs, stored, strict=False)],
    )


def _joints(datasets: Mapping[Input, Stored], options: Options) -> dict[str, Any]:
    """The attribute that names vectors' dimensions, by the fields' new names."""
    stated: dict[str, list[tuple[str, Sequence[str]]]] = {}
    renamed = []
    for given, dataset in datasets.items():
        kept = {name: own for name, own in joints.by_field(dataset.attributes).items() if options.keeps(name)}
        renamed.append({joints.NAMES: {options.new_name(name): own for name, own in kept.items()}})
        for name in kept.keys() & dataset.fields.keys():
            own = joints.names_of(dataset.attributes, name, dataset.fields[name])
            stated.setdefault(options.new_name(name), []).append((str(given), own))
    if problem := next(filter(None, itertools.starmap(joints.disagreement, sorted(stated.items()))), None):
        raise UsageError(f"{problem} First convert one of them with a transform that reorders those dimensions.")
    return joints.agreed(renamed)


def _units(description: _Datasets, size: int) -> list[Unit]:
    return [unit for unit in units_of(description.sizes, size) if unit.stop]  # a dataset may be empty


def _read(description: _Datasets, unit: Unit) -> Iterator[Entry]:
    dataset, sizes = description.stored[unit.input], description.sizes[unit.input]
    try:
        for episode in range(len(sizes))[unit.start : unit.stop]:
            load = functools.partial(_items, dataset, episode, description.options)
            yield Entry(dataset.place_of(episode), load, sizes[episode], int(dataset.lengths[episode]))
    finally:
        dataset.close()


def _items(dataset: Stored, episode: int, options: Options) -> Iterator[Item]:
    padded = {name: int(counts[episode]) for name, counts in dataset.padded.items()}
    yield Facts(int(dataset.ids[episode]), int(dataset.parents[episode]), padded, origin=dataset.origins[episode])
    fields = {name: field for name, field in dataset.fields.items() if options.keeps(name)}
    recoded = [name for name, field in fields.items() if _needs_decoding(name, field, options)]
    per_step = [name for name, field in fields.items() if field.per_step]
    metadata = dataset.read(episode, [name for name in fields if name not in per_step], range(0), recoded)
    # Packets are small, and each cut between pieces repeats those from the keyframe before it.
    kept = [name for name in per_step if fields[name].coder.holds_video and name not in recoded]
    sizes = fields | {name: Field("uint8", [dataset.stored_step_bytes.get(name, 0)]) for name in kept}
    fps = None if np.isnan(dataset.fps[episode]) else float(dataset.fps[episode])
    if options.fps and not fps and "file_name" in dataset.fields and any(fields[n].codec == VIDEO.name for n in kept):
        raise UsageError(
            "Episodes from video files have no rate only if it varied, and their frames' times are not stored. "
            "Convert the video files again with --fps."
        )
    for start, stop in stretches(int(dataset.lengths[episode]), sizes):
        yield Episode(dataset.read(episode, per_step, range(start, stop), recoded), metadata, fps=fps)


def _needs_decoding(name: str, field: Field, options: Options) -> bool:
    """Files that already have the codec keep their bytes, unless a quality is asked for."""
    codec, named = options.asked_for(options.codecs, name), options.named_in(options.codecs, options.new_name(name))
    is_lossy = codec is not None and CODECS[codec].is_lossy
    is_spared = not named and (
        options.is_labels(options.new_name(name)) or not kinds.may_be_blended(name, field, field.kind)
    )
    if field.coder.holds_video:
        return options.recodes(name) and not (is_lossy and is_spared and not options.resize)
    return is_lossy and not is_spared and options.jpeg_quality is not None


DATASET = Format("converted datasets", _recognise, _probe, _read, units=_units, splits=_splits, is_self_contained=True)


def of_view(source: EpisodeSource) -> tuple[Format[Any], list[Input]]:
    view = StoredView(source)
    return replace(DATASET, probe=functools.partial(_probe, view=view)), view.inputs()


def is_stored(format: Format[Any]) -> bool:
    """Whether its inputs are datasets of our own."""
    return format.read is _read
