"""Reads chosen steps of chosen episodes from a finished dataset."""

import copy
import itertools
from collections.abc import Mapping

import numpy as np

from pipeline.base import buffers, limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.store.codecs.base import PayloadError, Payloads, Wanted
from pipeline.store.format import container, index, manifest
from pipeline.store.format.layout import ENTRY_BYTES, OFFSETS, Group
from pipeline.store.read import records
from pipeline.store.read.ranges import ShardFiles
from pipeline.store.read.records import Records, Rows

_SCRATCH_BYTES = 32 << 20
_ROW_SHIFT = limits.STEPS.bit_length() + 1
_MAX_ROWS = 1 << (62 - _ROW_SHIFT)


class Store:
    """An open dataset. Opening reads the manifest and the episode table, and no shard. Threads may share it."""

    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self.manifest = manifest.read_dataset(directory)
        self.layout = self.manifest.layout
        self.table = index.read_table(directory / manifest.INDEX, self.manifest)
        shards = self.manifest.shards
        self.files = ShardFiles(directory, [shard.name for shard in shards])
        self.shard_ends = np.cumsum([shard.episodes for shard in shards], dtype=np.int64)
        self.shard_sizes = np.array([shard.size for shard in shards], np.int64)
        self._columns: dict[str, Array] = {}

    def column(self, name: str) -> Array:
        if name not in self._columns:
            file, section = self.directory / manifest.INDEX, self.manifest.columns[name]
            self._columns[name] = index.read_column(file, section, self.layout.fields[name], len(self.table))
        return self._columns[name]

    def read(self, episodes: Array, steps: Mapping[str, Array | None]) -> tuple[dict[str, Array], int]:
        """Reads `steps[name][row]` of `episodes[row]`; a per-episode field takes None. Also counts the bytes read."""
        read = _Read(self, episodes)
        single = np.zeros((len(episodes), 1), np.int64)
        stored = {n: single if s is None else s for n, s in steps.items() if n in self.layout.group_of}
        found = read.fields({name: wanted for name, wanted in stored.items() if wanted.size})
        result = {}
        for name, wanted in steps.items():
            field = self.layout.fields[name]
            if name in found:
                result[name] = found[name] if field.per_step else found[name][:, 0]
            elif name in self.manifest.columns:
                result[name] = _own_copy(self.column(name)[episodes], None in field.shape)
            else:
                result[name] = field.blank((len(episodes),) if wanted is None else wanted.shape)
        return result, read.bytes_read


class _Read:
    """One call of `Store.read`."""

    def __init__(self, store: Store, episodes: Array) -> None:
        self.store, self.bytes_read = store, 0
        entries = store.table[episodes]
        shards = store.shard_ends.searchsorted(episodes, side="right")
        self.rows = Rows(episodes, shards, entries["length"], entries["seal"], entries["offset"])

    def fields(self, steps: Mapping[str, Array]) -> dict[str, Array]:
        layout = self.store.layout
        result: dict[str, Array] = {}
        entries: dict[str, Array] = {}
        begins, passed = self.rows.offset, 0
        for number, group in enumerate(layout.groups):
            wanted = {name: steps[name] for name in group.fields if name in steps}
            if not wanted:
                continue
            if group.is_listed:
                name = group.fields[0]
                result[name] = self._group(group, steps[name], self.rows.offset, entries[name])
                continue
            for earlier in layout.groups[passed:number]:
                begins = begins + earlier.extent(self.rows.length)
            passed = number
            (entries if group.codec == OFFSETS else result).update(self._interleaved(group, wanted, begins))
        for name, values in result.items():
            if (field := layout.fields[name]).is_fixed:
                result[name] = values.view(field.dtype).reshape(*steps[name].shape, *field.known_shape)
        return result

    def _interleaved(self, group: Group, wanted: Mapping[str, Array], begins: Array) -> dict[str, Array]:
        """Reads an unlisted group once for all its wanted fields, whichever steps each of them needs."""
        distinct = {id(steps): steps for steps in wanted.values()}
        widths = [steps.shape[1] for steps in distinct.values()]
        column_of = dict(zip(distinct, itertools.accumulate(widths, initial=0), strict=False))
        data = self._group(group, np.hstack(list(distinct.values())), begins, None)
        result, at = {}, 0
        for name in group.fields:
            size = ENTRY_BYTES if group.codec == OFFSETS else self.store.layout.fields[name].nbytes
            if name in wanted:
                column = column_of[id(wanted[name])]
                part = data[:, column : column + wanted[name].shape[1], at : at + size]
                # As one item per step, the copy is a tight loop.
                result[name] = np.require(part.view(f"V{size}"), requirements="C").view(np.uint8)
                if len(group.fields) > 1 and result[name].base is data.base:
                    result[name] = result[name].copy()  # aligned, and independent of the other fields
            at += size
        return result

    def _group(self, group: Group, steps: Array, begins: Array, entries: Array | None) -> Array:
        """Returns (rows, steps, bytes), or objects for values whose size varies."""
        count, width = steps.shape
        if group.step_bytes:
            out = buffers.empty((count * width, group.step_bytes), np.uint8)
        else:
            out = self.store.layout.fields[group.fields[0]].blank((count * width,))
        direct = not group.is_listed and group.steps_per_record == 1
        per_row = (width + 2 * group.steps_per_record) * group.step_bytes
        at_once = _MAX_ROWS if direct else min(_MAX_ROWS, max(1, _SCRATCH_BYTES // max(per_row, 1)))
        for row in range(0, count, at_once):
            part = slice(row, row + at_once)
            listed = None if entries is None else entries[part].view(np.int64).reshape(-1, 2)
            target = out[row * width : (row + at_once) * width]
            self._rows(group, self.rows.part(part), steps[part], begins[part], listed, target)
        return out.reshape(count, width, *out.shape[1:])

    def _rows(self, group: Group, rows: Rows, steps: Array, begins: Array, listed: Array | None, out: Array) -> None:
        per_record, step_bytes = group.steps_per_record, group.step_bytes
        numbers = steps if per_record == 1 else steps // per_record
        keys, first, inverse = _distinct((numbers + (np.arange(len(steps)) << _ROW_SHIFT)[:, None]).ravel())
        row, number = keys >> _ROW_SHIFT, keys & limits.STEPS
        plain = np.full(len(keys), step_bytes)
        if per_record > 1:
            plain *= np.minimum(per_record, rows.length[row] - number * per_record) if group.per_step else 1
        if listed is None:
            sizes = plain
            starts = begins[row] + number * container.chunk_size(per_record * step_bytes) + container.lead(sizes)
        else:
            starts, sizes = begins[row] + listed[first, 0], listed[first, 1]
            outside = (sizes <= 0) | (starts <= 0) | (sizes > self.store.shard_sizes[rows.shard[row]] - starts)
            if outside.any():
                raise self._error(group, rows, row[outside.argmax()], "A record lies outside its shard.")
        follows = np.zeros(len(keys), bool)
        follows[1:] = keys[1:] - keys[:-1] == 1
        found = Records(row, starts, sizes, follows)

        places = first if per_record == 1 else np.arange(len(keys)) * per_record
        target = out if per_record == 1 else buffers.scratch((len(keys) * per_record, step_bytes))
        if listed is None:
            self.bytes_read += records.read(self.store.files, rows, found, places * step_bytes, target.reshape(-1))
        else:
            self._decode(group, rows, found, plain, places, target)
        if per_record > 1:
            record = places if inverse is None else places[inverse]
            target.take(record + (steps - numbers * per_record).ravel(), axis=0, out=out, mode="clip")
        elif inverse is not None:
            for repeat in (first[inverse] != np.arange(len(inverse))).nonzero()[0].tolist():
                value = out[first[inverse[repeat]]]
                out[repeat] = (
                    copy.deepcopy(value) if out.dtype == object else value
                )  # so that editing one leaves the rest

    def _decode(self, group: Group, rows: Rows, found: Records, plain: Array, places: Array, out: Array) -> None:
        field = self.store.layout.fields[group.fields[0]]
        ends = found.size.cumsum()
        slots = ends - found.size
        stored = np.empty(ends[-1], np.uint8)
        self.bytes_read += records.read(self.store.files, rows, found, slots, stored)
        counts = plain // group.step_bytes if group.step_bytes else np.ones_like(plain)
        steps = np.arange(counts.sum())
        wanted = Wanted(steps, steps + (places - (counts.cumsum() - counts)).repeat(counts))
        values = out.view(field.dtype).reshape(-1, *field.known_shape) if field.is_fixed else out
        try:
            field.coder.decode(field, Payloads(stored.data, np.append(slots, len(stored)), counts), wanted, values)
        except PayloadError as error:
            raise self._error(group, rows, found.row[error.record], str(error)) from error

    def _error(self, group: Group, rows: Rows, row: int, problem: str) -> DataError:
        return DataError(
            f"{self.store.files.location(rows.shard[row])}, episode {rows.episode[row]}, field {group.fields[0]!r}: "
            f"{problem} It was stored that way; leave the episode out with source.select."
        )


def _distinct(keys: Array) -> tuple[Array, Array, Array | None]:
    """Like np.unique with indices and inverse, but quick for sorted keys. The inverse is None if nothing moves."""
    rises = keys[1:] - keys[:-1]
    least = rises.min(initial=1)
    if least > 0:
        return keys, np.arange(len(keys)), None
    if least < 0:
        return np.unique(keys, return_index=True, return_inverse=True)
    opens = np.append(True, rises > 0)
    return keys[opens], opens.nonzero()[0], opens.cumsum() - 1


def _own_copy(values: Array, nested: bool) -> Array:
    """Keeps a caller's edits out of the cached column."""
    if nested:
        for i, value in enumerate(values):
            values[i] = value.copy()
    return values
