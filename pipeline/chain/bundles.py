"""Reads a few training steps as one, since a read costs the same Python whatever its number of rows."""

from collections.abc import Sequence

from pipeline.chain.source_reader import PreparedRead, SourceReader
from pipeline.chain.steps import Chain
from pipeline.chain.stream_reader import StreamReader
from pipeline.ops.batch import Batch
from pipeline.store.format.fields import Field
from pipeline.store.read import coming

_MOST_STEPS, _MOST_BYTES = 4, 48 << 20


def useful_steps(chain: Chain, row_bytes: int) -> int:
    """How many to read as one, if a row takes so many bytes in a batch."""
    readers = chain.read.readers
    if any(reader.component.transforms for reader in readers):  # they run in the read, and might mix its rows
        return 1
    if any(_has_no_known_size(field) for reader in readers for field in reader.fields.values()):
        return 1
    batch_bytes = len(chain.shard.rows) * max(1, row_bytes, *map(_bytes_fetched_for_a_row, readers))
    return max(1, min(_MOST_STEPS, _MOST_BYTES // batch_bytes))


def _has_no_known_size(field: Field) -> bool:
    return not field.is_fixed and field.dtype.kind != "U"  # texts are short


def _bytes_fetched_for_a_row(reader: SourceReader | StreamReader) -> int:
    """Far more than the row holds, if its frames shrink while they are read."""
    with coming.collecting() as reads:
        reader.prepare(reader.sample_plan(int(reader.component.source.lengths.any()), finite=False))
    return sum(read.guess() for read in reads)


class Bundle:
    """The batches that start at `samples`, whose rows `read` gives end to end. One thread asks for them in order."""

    def __init__(self, chain: Chain, samples: Sequence[int], read: PreparedRead) -> None:
        self._chain, self._samples, self._read = chain, samples, read
        self._parts: list[Batch] = []

    def batch(self, sample: int) -> Batch:
        if len(self._samples) == 1:
            return self._chain.finish(sample, self._read)
        if sample == self._samples[0]:
            self._parts = self._read_together()
        return self._chain.finish(sample, self._parts.pop) if self._parts else self._chain.batch(sample)

    def _read_together(self) -> list[Batch]:
        """Last to first. If one has a fault it gives none, so that each is read alone and those before it come out."""
        try:
            return _split(self._read(), len(self._samples))[::-1]
        except OSError:  # an outage has been waited out once already
            raise
        except Exception:
            return []


def _split(whole: Batch, count: int) -> list[Batch]:
    rows, parts = len(whole.samples) // count, []
    for number in range(count):
        own = slice(number * rows, (number + 1) * rows)
        part = Batch({name: values[own] for name, values in whole.items()}, whole.samples[own], whole.seed, whole.spec)
        part.purposes, part.bytes_read = whole.purposes, (whole.bytes_read + number) // count
        parts.append(part)
    return parts
