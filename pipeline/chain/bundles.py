"""Reads a few training steps as one, since a read costs the same Python whatever its number of rows."""

from collections.abc import Sequence

from pipeline.chain.source_reader import PreparedRead
from pipeline.chain.steps import Chain
from pipeline.ops.batch import Batch

_MOST_STEPS, _MOST_BYTES = 4, 48 << 20


def useful_steps(chain: Chain, batch_bytes: int) -> int:
    """How many to read as one."""
    if not chain.read.treats_rows_apart:
        return 1
    return max(1, min(_MOST_STEPS, _MOST_BYTES // max(batch_bytes, 1)))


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
