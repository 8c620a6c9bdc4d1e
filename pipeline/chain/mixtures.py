"""Outlines a mixture's batches. Its sources write straight into their rows, and those that are alike share one read."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.batch_reader import BatchReader
from pipeline.chain.fusion import changes_only_its_fields
from pipeline.chain.joint_order import check_joint_order
from pipeline.chain.mixture_schema import Fillers, MixtureSchema, describe
from pipeline.chain.outline import Fill, Key, Outline, Outliner, Outputs
from pipeline.chain.plan import Plan
from pipeline.chain.windows import WindowOutliner
from pipeline.ops.batch import Batch
from pipeline.ops.frames.program import Program
from pipeline.ops.goals import with_goals
from pipeline.ops.nesting import flattened
from pipeline.ops.spec import KeySpec, zero_of
from pipeline.ops.user.wrapping import as_batch_transforms
from pipeline.sources.mixture import Component
from pipeline.store.read.cost import Cost
from pipeline.store.read.fetcher import Fetcher


class _Direct(NamedTuple):
    """Sources that are read straight into the batch. With `fillers`, they also give the masks of their rows."""

    outliner: WindowOutliner
    has_source: Array  # by the source's number
    fillers: Fillers | None


class _Nested(NamedTuple):
    """A source whose own transforms need a batch of its rows alone."""

    name: str
    reader: BatchReader
    fillers: Fillers
    keys: Sequence[str]  # of data, that it gives


class MixtureOutliner(Outliner):
    """`sources` has an outliner of each source alone."""

    def __init__(self, sources: Sequence[WindowOutliner]) -> None:
        self._sources, self._schema = sources, MixtureSchema(sources)
        check_joint_order(sources)
        self.template = template = self._schema.template
        self._spec = template.spec.plus({"_source": KeySpec(per_step=False)})
        self.goals, self.paths = template.spec.goals, self._schema.paths
        self._own_keys = [name for name in template if name.startswith("_")]  # masks and the like
        data = [name for name in template if not name.startswith("_")]
        self._absent = {name: np.array([name in fillers for fillers in self._schema.fillers]) for name in data}
        self._absent = {name: lacks for name, lacks in self._absent.items() if lacks.any()}
        self._nested: dict[int, _Nested] = {}
        alike: dict[Hashable, list[int]] = {}
        direct_keys = [_left_alone(source) for source in sources]
        for number, (source, direct) in enumerate(zip(sources, direct_keys, strict=True)):
            if source.component.transforms:
                self._nested[number] = self._nest(number, direct, data)
            if direct:
                alike.setdefault(_likeness(source, direct), []).append(number)
        self._direct = [self._group(numbers, direct_keys[numbers[0]]) for numbers in alike.values()]
        self.keys = {name: self._key(name) for name in data}

    def _nest(self, number: int, direct: Sequence[str], data: Sequence[str]) -> _Nested:
        source, fillers = self._sources[number], self._schema.fillers[number]
        outliner = WindowOutliner([source.component], source.settings, source.keys.keys() - direct)
        reader = BatchReader(outliner, as_batch_transforms(source.component.transforms))
        return _Nested(source.component.name, reader, fillers, [n for n in data if n not in (*direct, *fillers)])

    def _group(self, numbers: list[int], keys: Sequence[str]) -> _Direct:
        has_source, first = np.isin(np.arange(len(self._sources)), numbers), numbers[0]
        members = [source.component if is_in else None for source, is_in in zip(self._sources, has_source, strict=True)]
        outliner = WindowOutliner(members, self._sources[first].settings, keys)
        return _Direct(outliner, has_source, None if first in self._nested else self._schema.fillers[first])

    def _key(self, name: str) -> Key:
        like, spec = self.template[name], self.template.spec.of(name)
        direct = [group.outliner.keys[name] for group in self._direct if name in group.outliner.keys]
        nested = [self._schema.trials[part.name].spec.of(name) for part in self._nested.values() if name in part.keys]
        if like.dtype == object:  # frames that vary must do so in the same way
            takes_sink = (
                not nested and direct[0].takes_sink and len({key.field and key.field.shape for key in direct}) == 1
            )
        else:
            axes = like.ndim - 1 - bool(spec.per_step)
            is_frame = axes == 3 or (axes == 2 and not any(own.is_reshaped for own in nested))
            takes_sink = is_frame and spec.per_step is not None and 0 not in like.shape[1:]
        scales = not nested and all(key.scales for key in direct)
        takes_sink = takes_sink and name not in self.paths  # no built-in transform finds it there
        field = direct[0].field if direct else None
        is_decoded_early = any(own.from_files for own in nested) or any(key.is_decoded_early for key in direct)
        return Key(like, zero_of(like.dtype, spec.blank), field, scales, takes_sink, is_decoded_early)

    def gives(self, source: int, key: str) -> bool:
        return key not in self._schema.fillers[source]

    def outline(self, plan: Plan, scalings: Mapping[str, Array]) -> Outline:
        count, first_fills, fills = len(plan.sample), list[Fill](), list[Fill]()
        values: dict[str, Any] = dict.fromkeys(self.template)
        for name in self._own_keys:
            values[name] = np.empty((count, *self.template[name].shape[1:]), self.template[name].dtype)
        for outliner, has_source, fillers in self._direct:
            if (rows := has_source[plan.source]).any():
                own, own_fills, _ = outliner.outline(plan, scalings)
                fills += own_fills
                for name in self._own_keys if fillers is not None else ():
                    given = _or_filler(own, name, fillers or {})
                    values[name][rows] = given[rows] if given.ndim == values[name].ndim else given
        for number, nested in self._nested.items():
            if len(rows := (plan.source == number).nonzero()[0]):
                first_fills.append(_NestedFill(nested, plan.of_rows(rows), rows, self.template))
        batch = Batch({**values, "_source": plan.source.astype(np.int32)}, plan.sample, plan.seed, self._spec)
        batch.purposes, batch.sources = self.template.purposes, plan.source
        blank_rows = {name: lacks[plan.source].nonzero()[0] for name, lacks in self._absent.items()}
        return Outline(batch, first_fills + fills, blank_rows)  # in the order in which their bytes are needed

    def component_of(self, source: int) -> Component:
        return self._sources[source].component

    def sample_plan(self, rows: int, finite: bool) -> Plan:
        return self._sources[0].sample_plan(rows, finite)

    def check_fit(self, plan: Plan) -> None:
        for number, source in enumerate(self._sources):
            source.check_fit(plan.of_rows(plan.source == number))


def _left_alone(source: WindowOutliner) -> list[str]:
    """The keys that need not pass through the source's own transforms. Small ones do, since they share records."""
    transforms, _ = with_goals(as_batch_transforms(source.component.transforms), source.goals)
    if not transforms:
        return list(source.keys)
    if not all(map(changes_only_its_fields, transforms)):
        return []
    named = {name for transform in transforms for name in transform.fields}
    return [name for name, key in source.keys.items() if name not in named and key.field and key.field.is_image]


def _likeness(source: WindowOutliner, keys: Sequence[str]) -> Hashable:
    component, origins = source.component, [source.origins[name] for name in keys]
    kinds = [(stored, field.type_name, field.per_step) for stored, field, *_ in origins]
    cached = [(name, own.cache, own.recipe.identity) for name, own in source.settings.cached.items() if name in keys]
    return (
        *keys,
        *cached,
        *kinds,
        tuple(source.fields),
        tuple(source.padded),
        id(component.window),
        component.absent,
        bool(component.transforms),
    )


def _or_filler(batch: Batch, name: str, fillers: Fillers) -> Any:
    filler = fillers.get(name, name)
    return batch.get(filler) if isinstance(filler, str) else filler


class _NestedFill(Fill):
    """Makes a batch of one source's rows, and copies it into the mixture's."""

    is_nested = True

    def __init__(self, source: _Nested, plan: Plan, rows: Array, template: Batch) -> None:
        self._source, self._job, self._rows, self._template = source, source.reader.prepare(plan), rows, template
        super().__init__(self._job.reads, {})
        self._made: list[Batch] = []

    def run_first(self, batch: Batch, fetcher: Fetcher) -> None:
        reader = self._source.reader
        own = reader.transformed(reader.finish(self._job, fetcher))
        self._made.append(own := own.with_values(flattened(own), own.spec))
        for name in filter(lambda name: name.startswith("_"), self._template):
            batch[name][self._rows] = self._checked(own, name)

    def run(self, keys: Mapping[str, Key], outputs: Outputs, fetcher: Fetcher) -> Cost:
        own = self._made.pop()
        for name in self._source.keys:
            if isinstance(outputs[name], Program):
                outputs[name].put_rows(self._rows.tolist(), self._checked(own, name))
            else:
                outputs[name][self._rows] = self._checked(own, name)
        return own.cost

    def _checked(self, own: Batch, name: str) -> Any:
        found, expected = _or_filler(own, name, self._source.fillers), self._template[name]
        is_alike = isinstance(found, np.ndarray) and (found.dtype, found.shape[1:]) == (
            expected.dtype,
            expected.shape[1:],
        )
        if not is_alike and name not in self._source.fillers:
            raise UsageError(
                f"The transforms of {self._source.name!r} gave {name!r} as {describe(found)}, but as "
                f"{describe(expected)} before. They must give every sample the same keys, shapes and dtypes."
            )
        return found
