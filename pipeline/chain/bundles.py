"""Reads a few training steps as one, since a read costs the same Python whatever its number of rows."""

from collections.abc import Callable, Sequence

from pipeline.base.dtypes import TEXT
from pipeline.base.errors import DataError, OutageError, UsageError
from pipeline.chain.steps import Chain
from pipeline.chain.streams import StreamOutliner
from pipeline.chain.windows import WindowOutliner
from pipeline.ops.batch import Batch

_MOST_STEPS, _MOST_BYTES = 4, 48 << 20


def useful_steps(chain: Chain, row_bytes: int) -> int:
    """How many to read as one, if a row takes so many bytes in a batch."""
    sources = chain.read.sources
    if any(source.component.transforms for source in sources):  # they run in the read, and might mix its rows
        return 1
    fields = [key.field for source in sources for key in source.keys.values() if key.field]
    if not all(field.is_fixed or field.dtype == TEXT for field in fields):  # texts are short
        return 1
    batch_bytes = len(chain.shard.rows) * max(1, row_bytes, *map(_bytes_fetched_for_a_row, sources))
    return max(1, min(_MOST_STEPS, _MOST_BYTES // batch_bytes))


def _bytes_fetched_for_a_row(source: WindowOutliner | StreamOutliner) -> int:
    """Far more than the row holds, if its frames shrink while they are read."""
    outline = source.outline(source.sample_plan(int(source.component.source.lengths.any()), finite=False), {})
    return int(sum(read.row_bytes().sum() for fill in outline.fills for read in fill.reads))


class Bundle:
    """The batches that start at `samples`, whose rows `read` gives end to end. One thread asks for them in order."""

    def __init__(self, chain: Chain, samples: Sequence[int], read: Callable[[], Batch]) -> None:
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
        """After bad data there are no parts. Each batch is then read alone, so that those before the fault come out."""
        try:
            whole = self._read()
        except (OutageError, InterruptedError):  # it has waited long enough, or was called off
            raise
        except (DataError, UsageError, OSError):
            return
        self._parts = dict(zip(self._samples, _split(whole, len(self._samples)), strict=True))


def _split(whole: Batch, count: int) -> list[Batch]:
    rows, parts = len(whole.samples) // count, []
    for number in range(count):
        part = whole.of_rows(slice(number * rows, (number + 1) * rows))
        part.cost = whole.cost.share(number, count)
        parts.append(part)
    return parts
