"""Runs a conversion on a sample of its input, without writing, and says what it gives."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from converters.conversion.job import estimator_for
from converters.conversion.rewrite import Output, Rewriter
from converters.conversion.terminal import counted
from converters.discovery import datasets
from converters.discovery.search import Found
from converters.model.episode import PIECE_BYTES, Entry, Transform
from converters.model.options import Options
from converters.readers.base import closing
from converters.readers.registry import reader_for
from pipeline.base.errors import DataError
from pipeline.files.location import Location
from pipeline.store.toolkit import APPEND, Change, SizeEstimator

_ENCODED_EPISODES = 64
_ENCODED_BYTES = 2 * PIECE_BYTES
_COUNTED_EPISODES = 4096
_SPLITS = 4


@dataclass
class Outcome:
    lengths: list[int] = field(default_factory=list)
    is_whole: bool = True  # whether the sample was all of the input

    def __str__(self) -> str:
        count, low, high = len(self.lengths), min(self.lengths), max(self.lengths)
        steps = f"{low:,} to {high:,} steps" if low < high else counted(low, "step")
        return f"{counted(count, 'episode')} of {steps}{'' if self.is_whole else ' from a sample'}"


def run(
    found: Found, transform: Transform | None, appended_to: Location | None, options: Options, blamed: str
) -> Outcome:
    """Raises what the conversion would. The sample includes the file that the text `blamed` names."""
    splits, outcome = datasets.sort(found, options)[0], Outcome()
    for split, members in itertools.islice(splits.items(), _SPLITS):
        out = appended_to / split if appended_to and split else appended_to
        append = Change.of(out, APPEND) if out else None
        _Trial(Rewriter(reader_for(members, options), transform), append, outcome).run(blamed)
    outcome.is_whole &= len(splits) <= _SPLITS
    if not outcome.lengths:
        raise DataError("No episode is left.")
    return outcome


class _Trial:
    def __init__(self, rewriter: Rewriter, append: Change | None, outcome: Outcome) -> None:
        self._rewriter, self._reader = rewriter, rewriter.reader
        self._append, self._outcome = append, outcome
        self._estimator: SizeEstimator | None = None
        self._encoded = 0.0

    def run(self, blamed: str) -> None:
        reader, units = self._reader, self._reader.units(1 << 62)
        if self._take(reader.entries(units, 0, len(units))):
            return
        self._outcome.is_whole = False
        known = len(self._outcome.lengths)
        for number, unit in enumerate(units):
            file = reader.files[unit.file]
            if number and (file.location.parent.path if file.may_be_frame else str(file)) in blamed:
                self._take(reader.entries(units, number, number + 1))
                break
        del self._outcome.lengths[known:]  # they may have been counted already

    def _take(self, entries: Iterator[Entry]) -> bool:
        """Encodes the first episodes and counts some more. Says whether that was all of them."""
        self._encoded = self._reader.consumed = 0
        file = None
        with closing(entries):
            for number, entry in enumerate(entries):
                if number < _ENCODED_EPISODES and self._encoded < _ENCODED_BYTES:
                    self._encode(entry)
                    file = entry.file
                    continue
                is_too_far = entry.file != file or number > _COUNTED_EPISODES
                if is_too_far or entry.steps is None or self._rewriter.transform:
                    return False
                self._outcome.lengths.append(entry.steps)
        return True

    def _encode(self, entry: Entry) -> None:
        self._rewriter.settled = self._estimator.fields if self._estimator else {}
        try:
            self._outcome.lengths += [self._length(entry, output) for output in self._rewriter.outputs(entry)]
        except DataError as error:
            if not self._reader.options.skips_errors:
                raise self._rewriter.refusal(entry, error) from error

    def _length(self, entry: Entry, output: Output) -> int:
        """Encodes an episode's first piece. The rest is read only if nothing else tells its length."""
        first = next(output.pieces)
        estimator = self._estimator or estimator_for(self._rewriter, first, self._append)
        self._encoded += estimator.stored_bytes(first.steps, first.metadata, len(first))
        self._estimator = estimator
        if (second := next(output.pieces, None)) is None:
            return len(first)
        self._encoded += PIECE_BYTES
        return entry.steps or len(first) + len(second) + sum(map(len, output.pieces))
