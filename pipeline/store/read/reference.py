"""Executes a read plan in plain Python and NumPy. It stands in for a missing kernel, and defines its work."""

import errno

import numpy as np
from crc32c import crc32c

from pipeline.base.types import Array
from pipeline.files.storage.extents import Extents
from pipeline.store.format import container
from pipeline.store.format.container import BLOCK_DATA, BLOCK_HEADER, CHECK
from pipeline.store.read.plan import (
    CUT_SHORT,
    FAILS_CHECKSUM,
    SCALING_PERIOD,
    Failure,
    Outputs,
    ReadPlan,
    RecordRead,
    StepRead,
    Target,
)

_FAR = 2**61  # past the end of any file


def execute(plan: ReadPlan, extents: Extents, out: Outputs) -> tuple[int, list[Failure]]:
    """Returns the bytes of the records read, and the first failure of each row that has one."""
    rows = {row: _Row(plan, extents, row) for row in (plan.shards >= 0).nonzero()[0].tolist()}
    for read in plan.reads:
        if isinstance(read, RecordRead):
            _read_records(rows, read, out[read.key])
        elif rows and read.steps.size:
            _read_steps(rows, read, out, len(plan.shards))
    return sum(row.bytes_read for row in rows.values()), [row.failure for row in rows.values() if row.failure]


class _Row:
    def __init__(self, plan: ReadPlan, extents: Extents, number: int) -> None:
        self._groups, self._extents, self._number = plan.groups.tolist(), extents, number
        self._shard = int(plan.shards[number])
        self._length, _, self._seal, self._offset = plan.entries[number].item()
        if min(self._length, self._offset) < 0:
            self._length, self._offset = max(self._length, 1), _FAR
        self.bytes_read = 0
        self.failure: Failure | None = None

    def steps(self, read: StepRead) -> Array:
        """The bytes of this row's steps, as (steps, step_bytes)."""
        begin = self._offset
        for step_bytes, per_record, per_step in self._groups[: read.group]:
            whole, rest = divmod(self._length if per_step else 1, per_record)
            begin += whole * _chunk_size(per_record * step_bytes) + (rest and _chunk_size(rest * step_bytes))
        step_bytes, per_record, per_step = self._groups[read.group]
        length, held = self._length if per_step else 1, -1
        chunk_size = _chunk_size(per_record * step_bytes)
        result = np.zeros((read.steps.shape[1], step_bytes), np.uint8)
        for column, step in enumerate(read.steps[self._number].tolist()):
            if not length or (read.zero_pad and not 0 <= step < length):
                continue
            number, place = divmod(min(max(step, 0), length - 1), per_record)
            if number != held:
                size = min(per_record, length - number * per_record) * step_bytes
                start = begin + number * chunk_size + container.lead_of(size)
                payload, held = self.load(start, size), number
            if payload is None:
                break
            result[column] = payload[place * step_bytes :][:step_bytes]
        return result

    def load(self, start: int, size: int) -> Array | None:
        """The checked payload at a logical offset, or None once the row has failed."""
        if self.failure or not CHECK <= start < _FAR:
            return self.fail(CUT_SHORT, 0)
        first, last = start - CHECK, start + size + CHECK - 1
        position = container.position(first)
        span = container.position(last) + 1 - position
        self.bytes_read += size + 2 * CHECK
        try:
            stored = self._extents.read(self._shard, position, span)
        except OSError as error:
            return self.fail(-(error.errno or errno.EIO), position)
        if len(stored) < span:
            return self.fail(CUT_SHORT, position)
        block_starts = range(-(first % BLOCK_DATA), span, BLOCK_DATA + BLOCK_HEADER)
        record = b"".join(stored[max(at, 0) : at + BLOCK_DATA] for at in block_starts)
        before = int.from_bytes(record[:CHECK], "little") ^ container.mask_of(self._seal, first)
        after = int.from_bytes(record[-CHECK:], "little") ^ container.mask_of(self._seal, start + size)
        payload = np.frombuffer(record, np.uint8, size, CHECK)
        return payload if crc32c(payload.data, before) == after else self.fail(FAILS_CHECKSUM, position)

    def fail(self, code: int, position: int) -> Array | None:
        self.failure = self.failure or (self._number, code, position)
        return None


def _read_steps(rows: dict[int, _Row], read: StepRead, out: Outputs, count: int) -> None:
    by_row = [out[target.key].view(np.uint8).reshape(count, read.steps.shape[1], -1) for target in read.targets]
    for number, row in rows.items():
        steps = row.steps(read)
        for target, values in zip(read.targets, by_row, strict=True):
            values[number] = _cut_out(steps, target)


def _read_records(rows: dict[int, _Row], read: RecordRead, out: Array) -> None:
    for number, start, size, slot in read.records.tolist():
        if row := rows.get(number):
            fits = 0 <= slot <= slot + size <= len(out)
            if (payload := row.load(start, size) if fits else row.fail(CUT_SHORT, 0)) is not None:
                out[slot : slot + size] = payload


def _cut_out(steps: Array, target: Target) -> Array:
    """One field's bytes, from (steps, step_bytes)."""
    values = steps[..., target.offset : target.offset + target.size]
    if target.scaling is None:
        return values
    coarse, fine, scale, shift, low, high = target.scaling[:, np.arange(target.size) % SCALING_PERIOD]
    scaled = np.clip((values - coarse - fine) / scale + shift, low, high)
    return np.ascontiguousarray(scaled).view(np.uint8)


def _chunk_size(size: int) -> int:
    return container.lead_of(size) + size + CHECK
