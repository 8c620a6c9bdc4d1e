"""Rows that go on from batch to batch, and from episode to episode.

Think of all epochs' steps as *slots* that are dealt to the rows in turn: slot `n` goes to row `n % rows` and belongs to
epoch `n // steps`. A row's slots in one epoch are its *lane*, a stretch of that epoch's episodes laid end to end. Lanes
differ by at most a step, and the longer ones take turns, so no row ever gets ahead of the others.
"""

from typing import NamedTuple

import numpy as np

from pipeline.base import hashing, limits
from pipeline.base.errors import RangeError, UsageError
from pipeline.base.types import Array
from pipeline.sampling.exclusion import UniformSteps

STREAM = "stream"


class Pieces(NamedTuple):
    """Windows cut where they leave an episode or a lane. An entry per piece, in order.

    A piece is `size` steps of `episode` from `start` on, and begins at the `position` `row * length + column`.
    `is_first` is true unless its first step follows the one before it in the row. Filler has the episode -1.
    `run` is the slot of the row's latest step for which that is true, which may lie in an earlier window.
    """

    position: Array
    size: Array
    episode: Array
    start: Array
    is_first: Array
    run: Array


class _Tape(NamedTuple):
    """The episodes of some epochs, end to end."""

    epochs: range
    episodes: Array
    ends: Array


class Streams:
    """Threads may share it. It keeps the order of the epochs that it was last asked about."""

    def __init__(
        self, lengths: Array, length: int, shuffle: bool, seed: int, num_epochs: int | None, excluded: Array | None
    ) -> None:
        self._lengths, self._length, self._shuffle = lengths, length, shuffle
        self._key = hashing.make_key(seed, "stream")
        self.episodes, self.steps = lengths.nonzero()[0], int(lengths.sum())
        self._end = min(num_epochs * self.steps, 2 * limits.SAMPLES - 1) if num_epochs else None
        self._excluded, self._replacement_key = excluded, hashing.make_key(seed, "stream", "exclude")
        self._replacements = None if excluded is None or num_epochs else UniformSteps(lengths, excluded)
        self._tape = _Tape(range(0), np.zeros(0, np.int64), np.zeros(0, np.int64))

    def check(self, rows: int, sample: int) -> None:
        """Refuses a batch of this many rows that starts at this sample, if there is none."""
        if rows > self.steps:
            raise UsageError(
                f"A stream cuts the source's {self.steps:,} steps into a lane for each row, so it cannot fill {rows:,} "
                "rows. Use a smaller global_batch_size."
            )
        if sample % rows:
            raise UsageError(
                f"In a stream each row keeps to its lane, so a batch cannot start at sample {sample:,}. Use a multiple "
                f"of the global_batch_size, {rows:,}."
            )
        if sample * self._length > limits.SAMPLES:
            raise RangeError(f"Sample {sample:,} is past the last of this stream that can be numbered.")

    def pieces(self, samples: Array, rows: int) -> Pieces:
        """The windows of these samples, in batches of `rows` rows."""
        row = samples % rows
        slots = (samples - row) * self._length + row
        earliest, latest = int(slots.min()), int(slots.max()) + (self._length - 1) * rows
        tape = self._tape_of(range(earliest // self.steps, latest // self.steps + 1))
        positions, missing = np.arange(len(samples)) * self._length, np.full(len(samples), self._length)
        rounds = []
        while len(slots):  # each round takes the next piece of every window that is not full yet
            pieces = self._pieces_from(tape, slots, rows, positions, missing)
            rounds.append(pieces)
            going_on = (pieces.size < missing).nonzero()[0]
            done = pieces.size[going_on]
            slots, positions, missing = (
                slots[going_on] + done * rows,
                positions[going_on] + done,
                missing[going_on] - done,
            )
        table = np.concatenate([np.array(pieces) for pieces in rounds], axis=1)
        return Pieces(*table.take(table[0].argsort(kind="stable"), axis=1))

    def _pieces_from(self, tape: _Tape, slots: Array, rows: int, positions: Array, most: Array) -> Pieces:
        places, walked, ahead = self._on_tape(tape, slots, rows)
        episodes, starts = self._steps_at(tape, places)
        counts = np.minimum(np.minimum(self._lengths[episodes] - starts, ahead), most)
        runs = self._runs(slots, rows, episodes, starts, walked)
        if self._excluded is not None and (hit := self._excluded[episodes]).any():
            # Each piece is a run of its own, so that a state which a restored row carries never meets other steps.
            episodes[hit], starts[hit], runs[hit] = -1, 0, slots[hit]
            if self._replacements:
                episodes[hit], starts[hit] = self._replacements.draw(self._replacement_key, slots[hit])
                counts[hit] = np.minimum(counts, self._lengths[episodes] - starts)[hit]
        is_first = runs == slots
        if self._end is not None:
            filler = slots >= self._end
            episodes[filler], starts[filler], counts[filler], is_first[filler] = -1, 0, most[filler], True
            runs[filler] = slots[filler]
        return Pieces(positions, counts, episodes, starts, is_first, runs)

    def _runs(self, slots: Array, rows: int, episodes: Array, steps: Array, walked: Array) -> Array:
        """The slot since which each row has gone from one step of its episode to the next."""
        runs: Array = slots - np.minimum(steps, walked) * rows
        # A lane mostly begins far from where the one before it ended, but not always.
        some = ((walked < steps) & (runs >= rows)).nonzero()[0]
        steps = (steps - walked)[some]
        while len(some):
            before = runs[some] - rows
            tape = self._tape_of(range(int(before.min()) // self.steps, int(slots.max()) // self.steps + 1))
            places, walked, _ = self._on_tape(tape, before, rows)
            earlier, last = self._steps_at(tape, places)
            follows = (earlier == episodes[some]) & (last + 1 == steps)
            runs[some[follows]] = (before - np.minimum(last, walked) * rows)[follows]
            goes_back = follows & (walked < last) & (runs[some] >= rows)
            some, steps = some[goes_back], (last - walked)[goes_back]
        return runs

    def _on_tape(self, tape: _Tape, slots: Array, rows: int) -> tuple[Array, Array, Array]:
        """Each slot's place on the tape, the steps of its lane before it, and those from it on."""
        epochs, dealt = np.divmod(slots, self.steps)
        row, (short, spare) = slots % rows, divmod(self.steps, rows)
        # The `spare` rows from the one that got the epoch's first slot have a step more, wrapping round to row 0.
        first_long = (slots - dealt) % rows
        long_before = (row - first_long).clip(0, spare) + np.minimum(row, (first_long + spare - rows).clip(0))
        walked, ahead = dealt // rows, (self.steps - 1 - dealt) // rows + 1
        return (epochs - tape.epochs.start) * self.steps + row * short + long_before + walked, walked, ahead

    def _steps_at(self, tape: _Tape, places: Array) -> tuple[Array, Array]:
        which = tape.ends.searchsorted(places, side="right")
        episodes = tape.episodes[which]
        return episodes, places - tape.ends[which] + self._lengths[episodes]

    def _tape_of(self, epochs: range) -> _Tape:
        tape = self._tape
        if epochs[0] in tape.epochs and epochs[-1] in tape.epochs:
            return tape
        kept = range(epochs.start, tape.epochs.stop if epochs.start in tape.epochs else epochs.start)
        known = tape.episodes[len(tape.episodes) - len(kept) * len(self.episodes) :]
        episodes = np.append(known, self._orders(np.arange(kept.stop, epochs.stop)))
        self._tape = tape = _Tape(epochs, episodes, self._lengths[episodes].cumsum())
        return tape

    def _orders(self, epochs: Array) -> Array:
        """The (epochs, episodes) order of the episodes."""
        if not self._shuffle:
            return np.tile(self.episodes, (len(epochs), 1))
        # Every host needs the whole order, and sorting random keys gives that several times faster than `permute`.
        # Each key ends in its episode's number, so no two are equal and any way of sorting gives the same result.
        number = np.uint64((1 << len(self._lengths).bit_length()) - 1)
        keys = hashing.draw(hashing.draw(self._key, epochs)[:, None], self.episodes)
        keys &= ~number
        keys |= self.episodes.view(np.uint64)
        keys.sort(axis=1)
        keys &= number
        return keys.view(np.int64)
