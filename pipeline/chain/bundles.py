"""Reads a few training steps as one, since a read costs the same Python whatever its number of rows."""

from collections.abc import Iterable, Sequence

from pipeline.base.dtypes import TEXT
from pipeline.base.errors import OutageError
from pipeline.chain.source_reader import PreparedRead, SourceReader
from pipeline.chain.steps import Chain
from pipeline.chain.stream_reader import StreamReader
from pipeline.ops.batch import Batch
from pipeline.sampling.goals import Goal
from pipeline.store.read import coming

_MOST_STEPS, _MOST_BYTES = 4, 48 << 20


def useful_steps(chain: Chain, row_bytes: int) -> int:
    """How many to read as one, if a row takes so many bytes in a batch."""
    readers = chain.read.readers
    if any(reader.component.transforms for reader in readers):  # they run in the read, and might mix its rows
        return 1
    if not all(_sizes_are_known(reader, chain.read.goals.values()) for reader in readers):
        return 1
    batch_bytes = len(chain.shard.rows) * max(1, row_bytes, *map(_bytes_fetched_for_a_row, readers))
    return max(1, min(_MOST_STEPS, _MOST_BYTES // batch_bytes))


def _sizes_are_known(reader: SourceReader | StreamReader, goals: Iterable[Goal]) -> bool:
    names = set(reader.fields).union(*(goal.fields for goal in goals))
    fields = [field for name, field in reader.component.schema.items() if name in names]
    return all(field.is_fixed or field.dtype == TEXT for field in fields)  # texts are short


def _bytes_fetched_for_a_row(reader: SourceReader | StreamReader) -> int:
    """Far more than the row holds, if its frames shrink while they are read."""
    with coming.collecting() as reads:
        reader.prepare(reader.sample_plan(int(reader.component.source.lengths.any()), finite=False))
    return sum(read.guess() for read in reads)


class Bundle:
    """The batches that start at `samples`, whose rows `read` gives end to end. One thread asks for them in order."""

    def __init__(self, chain: Chain, samples: Sequence[int], read: PreparedRead) -> None:
        self._chain, self._samples, self._read = chain, samples, read
        self._parts: dict[int, Batch] = {}  # by first sample

    def batch(self, sample: int) -> Batch:
        if len(self._samples) == 1:
            return self._chain.finish(sample, self._read)
        if sample == self._samples[0]:
            self._read_together()
        if sample not in self._parts:
            return self._chain.batch(sample)
        return self._chain.finish(sample, lambda: self._parts.pop(sample))

    def _read_together(self) -> None:
        """After a fault there are no parts. Each batch is then read alone, so that those before the fault come out."""
        try:
            whole = self._read()
        except (OutageError, InterruptedError):  # it has waited long enough, or was called off
            raise
        except Exception:
            return
        self._parts = dict(zip(self._samples, _split(whole, len(self._samples)), strict=True))


def _split(whole: Batch, count: int) -> list[Batch]:
    rows, parts = len(whole.samples) // count, []
    for number in range(count):
        own = slice(number * rows, (number + 1) * rows)
        part = Batch({name: values[own] for name, values in whole.items()}, whole.samples[own], whole.seed, whole.spec)
        part.purposes, part.bytes_read = whole.purposes, (whole.bytes_read + number) // count
        parts.append(part)
    return parts
