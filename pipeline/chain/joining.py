"""Joins the rows of a mixture's sources into one batch, having checked that the sources agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.base import arguments, buffers
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.plan import Plan
from pipeline.chain.source_reader import SourceReader
from pipeline.ops.batch import MASK, Batch, mask_of
from pipeline.ops.user import PerSample


class Joiner:
    """`template` is a batch of no rows with the keys, shapes and dtypes that all sources share."""

    def __init__(self, readers: Sequence[SourceReader]) -> None:
        self._readers = readers
        self._trials = {reader.component.name: _try_out(reader) for reader in readers}
        self.template = Batch({}, np.zeros(0, np.int64), 0, {})
        for source, trial in self._trials.items():
            self._merge(source, trial)
        # What stands in for each key that a source lacks: a constant, or the name of another of its keys.
        self._fillers = [self._absences(reader) for reader in readers]
        for reader, fillers in zip(readers, self._fillers, strict=True):
            fillers |= self._missing_masks(reader.component.name, fillers)

    def _owner(self, name: str) -> str:
        return next(source for source, trial in self._trials.items() if name in trial)

    def _merge(self, source: str, trial: Batch) -> None:
        template = self.template
        template.purposes += trial.purposes  # the loader's own transforms must not repeat these draws
        template.per_step, template.blanks = trial.per_step | template.per_step, trial.blanks | template.blanks
        for name, value in trial.items():
            if not isinstance(value, np.ndarray):
                raise UsageError(f"Source {source!r} gives {name!r} as a {_type(value)}. Mixtures need flat batches.")
            template.setdefault(name, value[:0])
            if (ours := _kind(template, name, template)) != (theirs := _kind(trial, name, template)):
                raise UsageError(
                    f"The sources disagree on {name!r}: {self._owner(name)!r} gives {ours} and {source!r} gives "
                    f"{theirs}. Make them agree with Mixture(transforms=...), as with Resize, PadVector or Cast, or "
                    "leave the field out of `fields`."
                )

    def _absences(self, reader: SourceReader) -> dict[str, str | Array]:
        template, fillers = self.template, dict[str, str | Array]()
        known = {name for other in self._readers for name in other.component.source.fields} | template.keys()
        known |= {name for other in self._readers for name in other.component.schema}
        for name in arguments.names(reader.component.absent, known):
            if name in template:
                per_step = template.per_step[mask_of(name)] = template.per_step.get(name, False)
                template.setdefault(mask_of(name), np.zeros(template[name].shape[: 1 + per_step], bool))
                zero = np.zeros((), template[name].dtype)
                if zero.dtype == object:
                    zero.fill(template.blanks.get(name, ""))
                fillers |= {name: zero, mask_of(name): np.array(False)}
        return fillers

    def _missing_masks(self, source: str, absences: dict[str, str | Array]) -> dict[str, str | Array]:
        trial, masks = self._trials[source], dict[str, str | Array]()
        for name, like in self.template.items():
            if name in trial or name in absences:
                continue
            if not name.startswith(mask_of("")):
                raise UsageError(
                    f"Source {source!r} lacks {name!r}, which {self._owner(name)!r} has. Rename one of its fields to "
                    f"that, declare absent={{{source!r}: [{name!r}]}}, or leave the field out of `fields`."
                )
            masks[name] = MASK if MASK in trial and trial[MASK].shape[1:] == like.shape[1:] else np.array(True)
        return masks

    def read(self, plan: Plan) -> Batch:
        template, count = self.template, len(plan.sample)
        values = {name: buffers.empty((count, *like.shape[1:]), like.dtype) for name, like in template.items()}
        batch = Batch(values, plan.sample, plan.seed, template.per_step)
        batch.purposes, batch.blanks = template.purposes, template.blanks
        for number in np.unique(plan.source):
            reader, rows = self._readers[number], (plan.source == number).nonzero()[0]
            part = reader.read(plan.sample[rows], plan.episode[rows], plan.start[rows], plan.seed)
            batch.bytes_read += part.bytes_read
            for name, value in values.items():
                if name in self._fillers[number]:
                    filler = self._fillers[number][name]
                    value[rows] = part[filler] if isinstance(filler, str) else filler
                elif name in part and _type(part[name]) == _type(value):
                    value[rows] = part[name]
                else:
                    raise UsageError(
                        f"The transforms of {reader.component.name!r} gave {name!r} as {_type(part.get(name))}, but as "
                        f"{_type(value)} before. They must give every sample the same keys, shapes and dtypes."
                    )
        return batch


def _try_out(reader: SourceReader) -> Batch:
    """What a source's batches look like. Only a user's transform needs real data to tell."""
    source = reader.component.name
    zeros = np.zeros(int(any(isinstance(transform, PerSample) for transform in reader.transforms)), np.int64)
    try:
        batch = reader.read(zeros, zeros + reader.longest, zeros, 0)
    except UsageError as error:
        raise UsageError(f"Source {source!r}: {error}") from error
    for name in reader.window.offsets:
        if name in batch and mask_of(name) not in batch:
            raise UsageError(
                f"Source {source!r} makes {name!r} in a transform, so it was not read at its offsets. Use "
                f"Mixture(rename=...), or give its inputs those offsets and return {mask_of(name)!r} too."
            )
    if batch.time_major:
        raise UsageError("TimeMajor belongs in the loader's transforms, not in those of one source.")
    return batch


def _type(value: Any) -> str:
    return f"{value.dtype}{list(value.shape[1:])}" if isinstance(value, np.ndarray) else type(value).__name__


def _kind(batch: Batch, name: str, others: Batch) -> str:
    """A key's type, with what its dtype and shape do not show. Where a batch does not know, `others` is believed."""
    text, per_step = _type(batch[name]), batch.per_step.get(name, others.per_step.get(name))
    if batch[name].dtype == object and (item := batch.blanks.get(name, others.blanks.get(name))) is not None:
        text += f" of {item.dtype if isinstance(item, np.ndarray) else type(item).__name__}"
    return text + {True: " per step", False: " per episode", None: ""}[per_step]
