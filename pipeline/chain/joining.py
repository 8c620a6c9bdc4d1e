"""Joins the rows of a mixture's sources into one batch, having checked that the sources agree."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.base import arguments, buffers
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.plan import Plan
from pipeline.chain.source_reader import PreparedRead, SourceReader
from pipeline.ops.batch import Batch
from pipeline.ops.frames.grouping import FramePass, grouped
from pipeline.ops.spec import MASK, STRIDE, BatchSpec, KeySpec, dimensions_of, mask_of
from pipeline.ops.transform import BatchTransform

# What stands in for each key that a source lacks: a constant, or the name of another of its keys.
Fillers = dict[str, str | Array]


class Joiner:
    """`template` is a batch of no rows with the keys, shapes and dtypes that all sources share."""

    def __init__(self, readers: Sequence[SourceReader]) -> None:
        self._readers = readers
        self._trials = {reader.component.name: _try_out(reader) for reader in readers}
        unread = dict.fromkeys(name for trial in self._trials.values() for name in trial.spec.unread)
        self.template = Batch({}, np.zeros(0, np.int64), 0, BatchSpec({}, tuple(unread)))
        for source, trial in self._trials.items():
            self._merge(source, trial)
        self._fillers = [self._absences(reader) for reader in readers]
        for reader, fillers in zip(readers, self._fillers, strict=True):
            fillers |= self._missing_keys(reader, fillers)
        self._spec = self.template.spec.plus({"_source": KeySpec(per_step=False)})

    def _owner(self, name: str) -> str:
        return next(source for source, trial in self._trials.items() if name in trial)

    def _merge(self, source: str, trial: Batch) -> None:
        template = self.template
        template.purposes += trial.purposes  # the loader's own transforms must not repeat these draws
        for name, value in trial.items():
            if not isinstance(value, np.ndarray):
                raise UsageError(f"Source {source!r} gives {name!r} as a {_type(value)}. Mixtures need flat batches.")
            template.setdefault(name, value[:0])
            earlier, own = template.spec.of(name), trial.spec.of(name)
            template.spec = template.spec.plus({name: _completed(earlier, own)})
            ours, theirs = _kind(template[name], _completed(earlier, own)), _kind(value, _completed(own, earlier))
            if ours != theirs:
                raise UsageError(
                    f"The sources disagree on {name!r}: {self._owner(name)!r} gives {ours} and {source!r} gives "
                    f"{theirs}. {self._way_to_agree(name, value)}"
                )

    def _way_to_agree(self, name: str, value: Array) -> str:
        has_own_windows = any(reader.component.window for reader in self._readers)
        steps_differ = self.template.spec.of(name).per_step and value.shape[1:2] != self.template[name].shape[1:2]
        if has_own_windows and steps_differ:
            return "Give their windows, in Mixture(windows=...) and the Loader, equal lengths and as many offsets."
        return (
            "Make them agree with Mixture(transforms=...), as with Resize, PadVector or Cast, or leave the field out "
            "of `fields`."
        )

    def _absences(self, reader: SourceReader) -> Fillers:
        known = set(self.template)
        for other in self._readers:
            known.update(other.component.source.fields, other.component.schema)
        fillers: Fillers = {}
        absent = arguments.names(reader.component.absent, known)
        for name in (*absent, *(key for goal in reader.goals for key in goal.keys_of(absent))):
            if name in self.template:
                fillers |= {name: self._make_optional(name), mask_of(name): np.array(False)}
                fillers[dimensions_of(name)] = np.array(False)
        return fillers

    def _make_optional(self, name: str) -> Array:
        """Gives a key a mask of its own, and returns its zero."""
        template, spec = self.template, self.template.spec.of(name)
        template.setdefault(mask_of(name), np.zeros(template[name].shape[: 2 if spec.per_step else 1], bool))
        template.declare(mask_of(name), per_step=bool(spec.per_step))
        template.declare(name, mask=mask_of(name), padded=True)
        zero = np.zeros((), template[name].dtype)
        if zero.dtype == object:
            zero.fill("" if spec.blank is None else spec.blank)
        return zero

    def _missing_keys(self, reader: SourceReader, absences: Fillers) -> Fillers:
        """The loader's own keys that other sources need, and this one does not."""
        source, fillers = reader.component.name, Fillers()
        trial = self._trials[source]
        for name, like in self.template.items():
            if name in trial or name in absences:
                continue
            if name == STRIDE:
                fillers[name] = np.array(0 if reader.window.fps else reader.window.stride)
            elif name.startswith(dimensions_of("")):
                fillers[name] = np.array(True)
            elif name == MASK or name.startswith(mask_of("")):
                fillers[name] = MASK if MASK in trial and trial[MASK].shape[1:] == like.shape[1:] else np.array(True)
            else:
                raise UsageError(
                    f"Source {source!r} lacks {name!r}, which {self._owner(name)!r} has. Rename one of its fields to "
                    f"that, declare absent={{{source!r}: [{name!r}]}}, or leave the field out of `fields`."
                )
        return fillers

    def absorb(self, transforms: Sequence[BatchTransform]) -> list[BatchTransform]:
        """Has the sources' readers do the first pass of image transforms, for the fields that all of them give."""
        steps = grouped(transforms)
        first = steps[0] if steps else None
        # A source's own draws would make its rows draw otherwise here than in the joined batch.
        if not isinstance(first, FramePass) or self.template.purposes:
            return steps
        shared = [name for name in first.fields if all(name in trial for trial in self._trials.values())]
        if not shared:
            return steps
        handed, left = first.only(shared), first.without(shared)
        for reader in self._readers:
            reader.transforms += [handed] if reader.transforms else reader.absorb([handed])
        self.template = handed.map(self.template)
        self._spec = self._spec.plus(self.template.spec.declared)
        if left:  # it must get the same draws
            self.template.purposes = ()
        return [*left, *steps[1:]]

    def prepare(self, plan: Plan) -> PreparedRead:
        rows = {number: (plan.source == number).nonzero()[0] for number in np.unique(plan.source).tolist()}
        reads = {number: self._readers[number].prepare(plan.of_rows(own)) for number, own in rows.items()}
        return functools.partial(self._read, plan, rows, reads)

    def _read(self, plan: Plan, rows: dict[int, Array], reads: dict[int, PreparedRead]) -> Batch:
        count = len(plan.sample)
        values = {name: buffers.empty((count, *like.shape[1:]), like.dtype) for name, like in self.template.items()}
        batch = Batch({**values, "_source": plan.source.astype(np.int32)}, plan.sample, plan.seed, self._spec)
        batch.purposes = self.template.purposes
        for number, read in reads.items():
            part = read()
            batch.bytes_read += part.bytes_read
            for name, value in values.items():
                value[rows[number]] = self._rows_of(number, part, name)
        return batch

    def _rows_of(self, number: int, part: Batch, name: str) -> Any:
        if (filler := self._fillers[number].get(name)) is not None:
            return part[filler] if isinstance(filler, str) else filler
        found, expected = part.get(name), self.template[name]
        if not isinstance(found, np.ndarray) or (found.dtype, found.shape[1:]) != (expected.dtype, expected.shape[1:]):
            raise UsageError(
                f"The transforms of {self._readers[number].component.name!r} gave {name!r} as {_type(found)}, but as "
                f"{_type(expected)} before. They must give every sample the same keys, shapes and dtypes."
            )
        return found


def _try_out(reader: SourceReader) -> Batch:
    """What a source's batches look like. Only a user's transform needs real data to tell."""
    source = reader.component.name
    try:
        batch = reader.prepare(reader.sample_plan(int(reader.runs_users_code), finite=False))()
    except UsageError as error:
        raise UsageError(f"Source {source!r}: {error}") from error
    for name in reader.window.offsets:
        if name in batch and mask_of(name) not in batch:
            raise UsageError(
                f"Source {source!r} makes {name!r} in a transform, so it was not read at its offsets. Use "
                f"Mixture(rename=...), or give its inputs those offsets and return {mask_of(name)!r} too."
            )
    if batch.spec.has_time_major:
        raise UsageError("TimeMajor belongs in the loader's transforms, not in those of one source.")
    return batch


def _completed(spec: KeySpec, other: KeySpec) -> KeySpec:
    """Where one source does not know, the other is believed."""
    return KeySpec(
        per_step=other.per_step if spec.per_step is None else spec.per_step,
        mask=spec.mask or other.mask,
        padded=spec.padded or other.padded,
        blank=other.blank if spec.blank is None else spec.blank,
        channels_first=other.channels_first if spec.channels_first is None else spec.channels_first,
    )


def _type(value: Any) -> str:
    return f"{value.dtype}{list(value.shape[1:])}" if isinstance(value, np.ndarray) else type(value).__name__


def _kind(value: Array, spec: KeySpec) -> str:
    """A key's type, with what its dtype and shape do not show."""
    text = _type(value)
    if value.dtype == object and spec.blank is not None:
        text += f" of {spec.blank.dtype if isinstance(spec.blank, np.ndarray) else type(spec.blank).__name__}"
    return text + {True: " per step", False: " per episode", None: ""}[spec.per_step]
