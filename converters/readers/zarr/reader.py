"""Zarr replay buffers, as folders or zips."""

import functools
import itertools
from collections.abc import Iterator

from converters.model.episode import PIECE_BYTES, Entry, Episode
from converters.model.inputs import FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from converters.readers.tables.table import plain
from converters.readers.units import shares, units_of
from converters.readers.whole.folder import Children, as_input, listing
from converters.readers.whole.reader import Claim, WholeReader, described
from converters.readers.zarr import store
from converters.readers.zarr.array import Chunked
from converters.readers.zarr.buffer import ENDS, Buffer
from converters.readers.zarr.description import Description
from pipeline.base.errors import DataError, some
from pipeline.files.location import Location

KIND = FileKind("Zarr", lambda start: False)
_FOLDERS = ("data", "meta")


def _has_ends(directory: Location) -> bool:
    return any((directory / ENDS / name).exists() for name in (".zarray", "zarr.json"))


class ZarrReader(WholeReader):
    kinds = (KIND,)
    subject = "Zarr replay buffers"
    accepts = ("absent_chunks",)
    layout = "a Zarr replay buffer"
    compressed = True

    @classmethod
    def claim_directory(cls, directory: Location, children: Children, named: bool) -> Claim | None:
        is_group = any(name in children for name in store.GROUP_FILES)
        if not (is_group or ("meta" in children and _has_ends(directory))):
            return None
        if "meta" not in children and any(_has_ends(directory / name) for name in children):
            return None  # a group of buffers
        if cls.owns(directory.parent, directory.name) or cls.owns(directory.parent.parent, directory.parent.name):
            return None  # a part, which is refused as such
        return Claim([as_input(directory, listing(directory, _FOLDERS), KIND, named)], [])

    @classmethod
    def claim_file(cls, file: Location, named: bool) -> Claim | None:
        name = file.name.lower()
        if not (name.endswith(".zarr.zip") or (name.endswith((".zip", ".zarr")) and store.is_zipped_store(file))):
            return None
        stat = file.stat()
        return Claim([InputFile(file, stat.size, stat.stamp, KIND, named)], []) if stat else None

    @classmethod
    def owns(cls, directory: Location, name: str) -> bool:
        return name in _FOLDERS and _has_ends(directory)

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self._buffers: list[Buffer] = []
        for file in self.files:
            with described(f"The Zarr store {file}"), store.opened(file.location) as opened:
                self._buffers.append(Buffer(opened))
        self.bind_shared([buffer.names for buffer in self._buffers])
        self._sizes = []
        for file, buffer in zip(self.files, self._buffers, strict=True):
            with described(f"The Zarr store {file}"):
                buffer.choose(self.options)
            if buffer.unread:
                self.losses.append(
                    f"{file}: not converted, being neither per step nor per episode: {some(buffer.unread)}."
                )
            if buffer.rows > buffer.ends[-1]:
                self.losses.append(f"{file}: the last {buffer.rows - buffer.ends[-1]:,} rows belong to no episode.")
            lengths = [stop - start for start, stop in itertools.pairwise([0, *buffer.ends])]
            if empty := [episode for episode, length in enumerate(lengths) if not length]:
                self.notes.append(f"{file}: episode {some(empty)} has no steps.")
            self._sizes.append(shares(file.size, lengths))
        self.share_attributes([buffer.attributes for buffer in self._buffers])

    def has_changed(self, file: InputFile) -> bool:
        """A buffer that grows or shrinks changes its ends."""
        stat = file.location.stat()
        if stat is None or not stat.is_dir:
            return Reader.has_changed(self, file)
        with store.opened(file.location) as opened:
            return self._buffers[self.files.index(file)].has_other_ends(opened)

    def units(self, size: int) -> list[Unit]:
        return units_of(self._sizes, size)

    def read(self, unit: Unit) -> Iterator[Entry]:
        file, buffer = self.files[unit.file], self._buffers[unit.file]
        absent: dict[str, Description] = {}
        with store.opened(file.location) as opened:
            kept = buffer.steps | buffer.metadata
            arrays = {name: self._chunked(opened, about, absent) for name, about in kept.items()}
            for episode in range(len(buffer.ends))[unit.start : unit.stop]:
                self.consumed += self._sizes[unit.file][episode]
                steps = range(buffer.ends[episode - 1] if episode else 0, buffer.ends[episode])
                where = f"{file}, episode {episode}"
                absent.clear()
                yield Entry(where, functools.partial(_pieces, buffer, arrays, episode, steps), len(steps))
                self._report(where, absent)

    def _chunked(self, opened: store.Store, about: Description, absent: dict[str, Description]) -> Chunked:
        """A reward may well be zero for a whole chunk, but a camera is seldom black."""
        policy = self.options.absent_chunks or ("fail" if about.holds_images else "fill")
        return Chunked(opened, about, (lambda key: absent.update({key: about})) if policy == "fill" else None)

    def _report(self, where: str, absent: dict[str, Description]) -> None:
        for about, key in {about.path: (about, key) for key, about in absent.items()}.values():
            text = (
                f"chunks of {about.path} are absent, and were read as {about.fill!r}. Zarr leaves out chunks that hold "
                "only that value, but so does an unfinished copy"
            )
            self.findings.add(text, f"{where} ({key})", is_loss=True)


def _pieces(buffer: Buffer, arrays: dict[str, Chunked], episode: int, steps: range) -> Iterator[Episode]:
    if steps.stop > buffer.rows:
        raise DataError(f"it ends at row {steps.stop:,}, but the arrays have only {buffer.rows:,}.")
    metadata = {name: plain(arrays[name].rows(episode, episode + 1))[0] for name in buffer.metadata}
    at_once = max(1, PIECE_BYTES // max(sum(about.row_bytes for about in buffer.steps.values()), 1))
    for start in steps[::at_once] or [steps.start]:
        stop = min(start + at_once, steps.stop)
        yield Episode({name: plain(arrays[name].rows(start, stop)) for name in buffer.steps}, metadata)
