"""Datasets of our own format. Episodes keep their ids, and encoded values their bytes."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from converters.model.episode import Entry, Episode, stretches
from converters.model.inputs import Catalogue, FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from converters.readers.units import shares, units_of
from pipeline.base.errors import UsageError
from pipeline.files.location import Location
from pipeline.store.toolkit import CODECS, PNG, VIDEO, Contents, Field, StoredEpisodes

KIND = FileKind("dataset", lambda start: False, is_directory=True)


def as_input(directory: Location, named: bool) -> InputFile:
    contents = Contents(directory)
    return InputFile(directory, contents.shard_bytes, contents.checksum, KIND, named)


def _for_all(fields: list[Field]) -> Field:
    """The first, unless its codec would spoil the others' frames. `video` and `png` keep encoded ones as they are."""
    first = fields[0]
    if not first.coder.is_lossy or all(field.codec == first.codec for field in fields):
        return first
    return replace(first, codec=(VIDEO if first.coder.holds_video else PNG).name)


class DatasetReader(Reader):
    kinds = (KIND,)
    subject = "converted datasets"
    layout = "a converted dataset"
    has_codecs = True

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self._datasets = [StoredEpisodes(file.location) for file in self.files]
        self.bind(list(dict.fromkeys(name for dataset in self._datasets for name in dataset.fields)))
        self.fields = {name: self._as_declared(name, field) for name, field in self._shared_fields().items()}
        self._recoded = [name for name in self.fields if self._needs_decoding(name)]
        self.encoding = self._datasets[0].encoding
        self.adopt_attributes([dataset.attributes for dataset in self._datasets])

    @classmethod
    def catalogue(cls, files: Sequence[InputFile]) -> Catalogue | None:
        """The datasets in a directory are its splits, whatever they are called."""
        if any(file.named for file in files):
            return None
        return Catalogue({}, "", "the inputs", {str(file): file.location.name for file in files})

    def _shared_fields(self) -> dict[str, Field]:
        filled = [(file, d.fields) for file, d in zip(self.files, self._datasets, strict=True) if len(d.lengths)]
        shared: dict[str, Field] = {}
        for name in filter(self.options.keeps, self.names):
            if lacking := [file for file, fields in filled if name not in fields]:
                raise UsageError(f"{lacking[0]} lacks {name!r}, which other inputs have. Leave it out with --drop.")
            if filled:
                shared[name] = _for_all([fields[name] for _, fields in filled])
        return shared

    def _as_declared(self, name: str, field: Field) -> Field:
        if (declared := self.options.declared(name)) is None:
            return field
        return replace(field, dtype=declared.dtype, shape=declared.shape or field.shape)

    def _needs_decoding(self, name: str) -> bool:
        """Files that already have the codec keep their bytes, unless a quality is asked for."""
        options = self.options
        if self.fields[name].coder.holds_video:
            return options.recodes(name)
        codec = None if options.is_labels(name) else options.asked_for(options.codecs, name)
        return codec is not None and CODECS[codec].is_lossy and options.jpeg_quality is not None

    def has_changed(self, file: InputFile) -> bool:
        return False  # an append does no harm, and reading refuses a dataset that was replaced

    def units(self, size: int) -> list[Unit]:
        units = units_of(map(self._sizes, range(len(self.files))), size)
        return [unit for unit in units if unit.stop]  # a dataset may be empty

    def _sizes(self, number: int) -> list[int]:
        return shares(self.files[number].size, self._datasets[number].lengths.tolist())

    def read(self, unit: Unit) -> Iterator[Entry]:
        dataset, sizes = self._datasets[unit.file], self._sizes(unit.file)
        try:
            for episode in range(len(sizes))[unit.start : unit.stop]:
                self.consumed += sizes[episode]
                where = f"{self.files[unit.file]}, episode {episode}"
                load = functools.partial(self._pieces, dataset, episode)
                yield Entry(where, load, int(dataset.lengths[episode]), id=int(dataset.ids[episode]))
        finally:
            dataset.close()

    def _pieces(self, dataset: StoredEpisodes, episode: int) -> Iterator[Episode]:
        fields = {name: dataset.fields[name] for name in self.fields}
        per_step = [name for name, field in fields.items() if field.per_step]
        per_episode = [name for name in fields if name not in per_step]
        metadata = dataset.read(episode, per_episode, range(0), self._recoded)
        # Packets are small, and each cut between pieces repeats those from the keyframe before it.
        kept = [name for name in per_step if fields[name].coder.holds_video and name not in self._recoded]
        sizes = fields | {name: Field("uint8", [dataset.stored_step_bytes.get(name, 0)]) for name in kept}
        fps = None if np.isnan(dataset.fps[episode]) else float(dataset.fps[episode])
        for start, stop in stretches(int(dataset.lengths[episode]), sizes):
            yield Episode(dataset.read(episode, per_step, range(start, stop), self._recoded), metadata, fps=fps)
