"""Runs a conversion on a sample of its input, without writing, and says what it gives."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from converters.conversion import reading, sampling
from converters.conversion.stages import Output
from converters.conversion.terminal import counted
from converters.discovery import datasets
from converters.discovery.search import Found
from converters.model.episode import PIECE_BYTES, Transform
from converters.model.format import Entry
from converters.model.options import Options
from converters.model.refusals import BadInput, Refusal
from pipeline.base.errors import DataError
from pipeline.files.location import Location
from pipeline.store.toolkit import APPEND, Change, conform_all

_MOST_EPISODES = 4096
_MOST_BYTES = 4 * PIECE_BYTES  # decoded
_SPLITS = 4


@dataclass
class Outcome:
    lengths: list[int] = field(default_factory=list)
    skipped: int = 0
    dropped: set[str] = field(default_factory=set)  # the input's fields
    is_whole: bool = True  # whether the sample was all of the input

    def __str__(self) -> str:
        count, low, high = len(self.lengths), min(self.lengths), max(self.lengths)
        steps = f"{low:,} to {high:,} steps" if low < high else counted(low, "step")
        skips = f" and skips {self.skipped:,}" if self.skipped and self.is_whole else ""
        return f"{counted(count, 'episode')} of {steps}{'' if self.is_whole else ' from a sample'}{skips}"


def run(
    found: Found, transform: Transform | None, appended_to: Location | None, options: Options, blamed: Refusal
) -> Outcome:
    """Raises what the conversion would. The sample includes the episode that was `blamed`."""
    splits, outcome = datasets.sort(found, options).splits, Outcome()
    for split, members in itertools.islice(splits.items(), _SPLITS):
        out = appended_to / split if appended_to and split else appended_to
        change = Change.of(out, APPEND) if out else None
        stored = change.base.layout.fields if change and change.base else None
        recipe = sampling.recipe_for(members, options, transform, stored)
        units = recipe.all_units()
        sample = sampling.sample(recipe, units, change)
        outcome.skipped += len(recipe.description.problems)
        outcome.dropped.update(recipe.description.dropped)
        with reading.entries(sample.recipe, units) as entries:
            last = _count(sample, entries, outcome)
        if last:
            outcome.is_whole, rest = False, Outcome()
            own = [unit for unit in units if str(recipe.description.inputs[unit.input]) == blamed.file]
            with reading.entries(sample.recipe, own) as entries:
                numbered = enumerate(entries)
                _count(sample, (entry for at, entry in numbered if not at or entry.where == blamed.where), rest)
            outcome.skipped += rest.skipped
    outcome.is_whole &= len(splits) <= _SPLITS
    if not outcome.lengths:  # the first steps, which planning looks at, may be sound
        raise DataError("No episode is left.")
    return outcome


def _count(sample: sampling.Sample, entries: Iterable[Entry], outcome: Outcome) -> Entry | None:
    """Checks episodes against the schema, up to a budget. Gives the entry at which that ran out."""
    recipe, spent = sample.recipe, 0
    step_bytes = sum(own.nbytes if own.is_fixed else 1024 for own in recipe.fields.values() if own.per_step)

    def length(output: Output) -> int:
        nonlocal spent
        steps = 0
        for piece in output.pieces:
            conform_all(piece.steps, recipe.accepted, per_step=True)
            if not steps:
                conform_all(piece.metadata, recipe.fields, per_step=False)
            steps, spent = steps + len(piece), spent + len(piece) * step_bytes
            if spent > _MOST_BYTES and steps < (entry.steps or 0) and not (recipe.transform or recipe.options.gaps):
                outcome.is_whole = False
                return entry.steps or 0
        return steps

    for number, entry in enumerate(entries):
        if spent > _MOST_BYTES or number >= _MOST_EPISODES:
            return entry
        for result in reading.results(recipe, entry, length, lambda finding: None):
            if isinstance(result, BadInput):
                reading.raise_unless_skipped(recipe, result)
                outcome.skipped += 1
            else:
                outcome.lengths.append(result)
    return None
