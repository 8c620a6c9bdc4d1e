"""Plan to batch: reads the planned steps, pads them, and joins the sources of a mixture."""

from collections.abc import Iterable, Sequence
from typing import Any

import grain
import numpy as np

from pipeline import arguments, buffers
from pipeline.errors import UsageError
from pipeline.hashing import Array
from pipeline.mixture import Component, Mixture, components_of
from pipeline.sampling.window import Window, as_window
from pipeline.source import EpisodeSource
from pipeline.store.codecs import blank
from pipeline.store.fields import Field
from pipeline.transforms.batch import MASK, Batch, mask_of
from pipeline.transforms.plan import Plan
from pipeline.transforms.user import PerSample, as_batch_transforms

_NO_ROWS = np.zeros(0, np.int64)


class ReadWindows(grain.transforms.Map):
    """Maps a `Plan` to a `Batch`. `fields` defaults to every numeric field of a fixed shape."""

    def __init__(
        self,
        source: EpisodeSource | Mixture,
        window: int | Window,
        fields: str | Iterable[str] | None = None,
        *,
        provenance: bool = False,
    ) -> None:
        window, components = as_window(window), components_of(source)
        self._provenance, self._mixed = provenance, isinstance(source, Mixture)
        schemas = [part.schema for part in components]
        known = {name: field for schema in schemas for name, field in schema.items()}
        for name in window.offsets:
            arguments.choice("field in offsets", name, known)
            if not known[name].per_step:
                raise UsageError(f"{name!r} has one value per episode, so it takes no offsets. Remove them.")
        names = None if fields is None else arguments.names(fields, None if self._mixed else known)
        self._readers = [_SourceReader(part, window, names) for part in components]
        if self._mixed:
            self._template = _agree(self._readers)
            for name in arguments.names(names or (), {**known, **self._template}):
                if name not in self._template and not any(name in reader.fields for reader in self._readers):
                    raise UsageError(
                        f"No source gives {name!r}: Mixture's `fields` or `absent` leave it out everywhere."
                    )

    def map(self, element: Plan) -> Batch:
        if self._mixed:
            batch = self._join(element)
        else:
            batch = self._readers[0].read(element.sample, element.episode, element.start, element.seed)
        extra = {"_valid": element.valid} if element.finite else {}
        if self._mixed:
            extra["_source"] = element.source.astype(np.int32)
        if self._provenance:
            lengths = np.zeros_like(element.episode)
            for number, reader in enumerate(self._readers):
                rows = element.valid & (element.source == number)
                lengths[rows] = reader.component.source.lengths[element.episode[rows]]
            extra |= {"_episode": element.episode, "_start": element.start, "_length": lengths}
        batch.update(extra)
        batch.per_step.update(dict.fromkeys(extra, False))
        return batch

    def _join(self, plan: Plan) -> Batch:
        template, count = self._template, len(plan.sample)
        values = {name: buffers.empty((count, *like.shape[1:]), like.dtype) for name, like in template.items()}
        batch = Batch(values, plan.sample, plan.seed, template.per_step)
        batch.purposes, batch.blanks = template.purposes, template.blanks
        for number in np.unique(plan.source):
            reader, rows = self._readers[number], (plan.source == number).nonzero()[0]
            part = reader.read(plan.sample[rows], plan.episode[rows], plan.start[rows], plan.seed)
            batch.bytes_read += part.bytes_read
            for name, value in values.items():
                if name in reader.fillers:
                    source = reader.fillers[name]
                    value[rows] = part[source] if isinstance(source, str) else source
                elif name in part and _type(part[name]) == _type(value):
                    value[rows] = part[name]
                else:
                    raise UsageError(
                        f"The transforms of {reader.component.name!r} gave {name!r} as {_type(part.get(name))}, but as "
                        f"{_type(value)} before. They must give every sample the same keys, shapes and dtypes."
                    )
        return batch

    def sample_plan(self, rows: int, seed: int, finite: bool) -> Plan:
        """A plan of no rows or one, to try transforms on."""
        zeros = np.zeros(rows, np.int64)
        return Plan(zeros, zeros, zeros + (rows and self._readers[0].longest), zeros, seed, finite)


class _SourceReader:
    def __init__(self, component: Component, window: Window, fields: Sequence[str] | None) -> None:
        self.component, self._window = component, window
        self._stored, schema = component.stored_names, component.schema
        if component.fields is not None:
            fields = arguments.names([name for name in component.fields if name not in component.absent], schema)
        elif fields is None:
            fields = [name for name, field in schema.items() if field.is_fixed]
        self.fields = {name: schema[name] for name in fields if name in schema}
        if not self.fields:
            raise UsageError(
                f"There is nothing to read from {component.source.path}. Name its fields in `fields`: {list(schema)}."
            )
        self._steps = {key: window.steps(key) for key in (None, *window.offsets) if key is None or key in self.fields}
        self._blanks = {name: blank((1,), field).flat[0] for name, field in self.fields.items() if _has_objects(field)}
        self._transforms = as_batch_transforms(component.transforms)
        self.fillers: dict[str, str | Array] = {}  # what stands in for the keys that only other sources have

    @property
    def longest(self) -> int:
        if not self.component.source.lengths.any():
            raise UsageError(f"{self.component.source.path} gives no step to read. Check its filter or split.")
        return int(self.component.source.lengths.argmax())

    def read(self, samples: Array, episodes: Array, starts: Array, seed: int) -> Batch:
        source, pad, real = self.component.source, self._window.pad, episodes >= 0
        if has_filler := not real.all():
            episodes, starts = episodes[real], starts[real]
        last = source.lengths[episodes][:, None] - 1
        wanted = {key: starts[:, None] + offsets for key, offsets in self._steps.items()}
        steps = {key: np.minimum(np.maximum(value, 0), last) for key, value in wanted.items()}
        key_of = {name: name if name in steps else None for name in self.fields}
        request = {self._stored[n]: steps[key_of[n]] if field.per_step else None for n, field in self.fields.items()}
        stored, bytes_read = source.gather(episodes, request)
        values = {name: stored[self._stored[name]] for name in self.fields}
        masks = {key: steps[key] == wanted[key] for key in steps if pad or key}
        for name, field in self.fields.items():
            if pad == "zero" and field.per_step:
                values[name][~masks[key_of[name]]] = blank((1,), field)
        values |= {mask_of(key) if key else MASK: mask for key, mask in masks.items()}
        if has_filler:
            for name, value in values.items():
                if name in self.fields:
                    values[name] = blank(
                        (len(real), *value.shape[1 : 1 + self.fields[name].per_step]), self.fields[name]
                    )
                else:
                    values[name] = np.zeros((len(real), value.shape[1]), bool)
                values[name][real] = value
        per_step = {name: name not in self.fields or self.fields[name].per_step for name in values}
        batch = Batch(values, samples, seed, per_step)
        batch.bytes_read, batch.blanks = bytes_read, self._blanks
        for transform in self._transforms:
            batch = transform.map(batch)
        return batch

    def try_out(self) -> Batch:
        """What this source's batches look like. Only a user's transform needs real data to tell."""
        rows = np.zeros(1, np.int64) if any(isinstance(t, PerSample) for t in self._transforms) else _NO_ROWS
        try:
            batch = self.read(rows, rows + self.longest, rows, 0)
        except UsageError as error:
            raise UsageError(f"Source {self.component.name!r}: {error}") from error
        for name in self._window.offsets:
            if name in batch and mask_of(name) not in batch:
                raise UsageError(
                    f"Source {self.component.name!r} makes {name!r} in a transform, so it was not read at its offsets. "
                    f"Use Mixture(rename=...), or give its inputs those offsets and return {mask_of(name)!r} too."
                )
        if batch.time_major:
            raise UsageError("TimeMajor belongs in the loader's transforms, not in those of one source.")
        return batch


def _has_objects(field: Field) -> bool:
    return not field.is_fixed and 0 not in field.shape


def _type(value: Any) -> str:
    return f"{value.dtype}{list(value.shape[1:])}" if isinstance(value, np.ndarray) else type(value).__name__


def _kind(batch: Batch, name: str, others: Batch) -> str:
    """A key's type, with what its dtype and shape do not show. Where a batch does not know, `others` is believed."""
    text, per_step = _type(batch[name]), batch.per_step.get(name, others.per_step.get(name))
    if batch[name].dtype == object and (item := batch.blanks.get(name, others.blanks.get(name))) is not None:
        text += f" of {item.dtype if isinstance(item, np.ndarray) else type(item).__name__}"
    return text + {True: " per step", False: " per episode", None: ""}[per_step]


def _agree(readers: Sequence[_SourceReader]) -> Batch:
    """Finds the keys, shapes and dtypes that all sources share, and tells each reader how to fill its gaps."""
    trials = {reader.component.name: reader.try_out() for reader in readers}
    template = Batch({}, _NO_ROWS, 0, {})
    for source, trial in trials.items():
        template.purposes += trial.purposes  # the loader's own transforms must not repeat these draws
        for name, value in trial.items():
            if not isinstance(value, np.ndarray):
                raise UsageError(f"Source {source!r} gives {name!r} as a {_type(value)}. Mixtures need flat batches.")
            template.setdefault(name, value[:0])
            if name in trial.per_step:
                template.per_step.setdefault(name, trial.per_step[name])
            if name in trial.blanks:
                template.blanks.setdefault(name, trial.blanks[name])
            ours, theirs = _kind(template, name, template), _kind(trial, name, template)
            if ours != theirs:
                other = next(other for other in trials if name in trials[other])
                raise UsageError(
                    f"The sources disagree on {name!r}: {other!r} gives {ours} and {source!r} gives "
                    f"{theirs}. Make them agree with Mixture(transforms=...), as with Resize, PadVector or Cast, "
                    "or leave the field out of `fields`."
                )
    known = {name for reader in readers for name in reader.component.schema} | template.keys()
    for reader in readers:
        for name in arguments.names(reader.component.absent, known):
            if name in template:
                per_step = template.per_step.get(name, False)
                template.setdefault(mask_of(name), np.zeros(template[name].shape[: 1 + per_step], bool))
                template.per_step[mask_of(name)] = per_step
                reader.fillers[name] = zero = np.zeros((), template[name].dtype)
                if zero.dtype == object:
                    zero.fill(template.blanks.get(name, ""))
                reader.fillers[mask_of(name)] = np.array(False)
    for reader, (source, trial) in zip(readers, trials.items(), strict=True):
        for name in sorted(template.keys() - trial.keys() - reader.fillers.keys(), key=lambda key: key.startswith("_")):
            if not name.startswith(mask_of("")):
                other = next(other for other in trials if name in trials[other])
                raise UsageError(
                    f"Source {source!r} lacks {name!r}, which {other!r} has. Rename one of its fields to that, declare "
                    f"absent={{{source!r}: [{name!r}]}}, or leave the field out of `fields`."
                )
            padded = MASK in trial and trial[MASK].shape[1:] == template[name].shape[1:]
            reader.fillers[name] = MASK if padded else np.array(True)
    return template
