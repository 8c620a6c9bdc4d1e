"""What users' transforms of a sample and of a batch have in common."""

import abc
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.blame import UserCall
from pipeline.ops.spec import VALID
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user import filler, masks, trials
from pipeline.ops.user.origins import Origin, leaves
from pipeline.ops.user.reused_memory import ReuseGuard


class UserTransform(BatchTransform):
    def __init__(self, transform: Any) -> None:
        self.fields, self.transform = (), transform
        self._guard = ReuseGuard()
        self._sources: dict[str, str | None] = {}
        self._types_given: dict[Any, Any] = {}
        self._examples: dict[Any, Batch] = {}  # by the types given: a result, cut down to no rows
        self._has_run = False
        self._in_place: dict[tuple[str, str], bool] = {}  # what `_has_steps_of` has found

    @abc.abstractmethod
    def _transformed(self, before: Batch) -> Batch:
        """Runs it on all of these rows."""

    @abc.abstractmethod
    def _on_rows(self, before: Batch, rows: Array) -> Batch:
        """The result for only these."""

    @abc.abstractmethod
    def _values(self, batch: Batch) -> Mapping[str, Any]:
        """Just what it returns."""

    def apply(self, batch: dict[str, Any]) -> None:
        after = self.planned(batch)
        before = after.with_values(after)
        given = None if self._has_run else masks.padded_copy(before)
        result = self._around_filler(before) if VALID in before and len(before.samples) else self._transformed(before)
        if not self._has_run and len(before.samples):
            self._check_first_run(given, before, result)
        after.clear()
        after.update(result)
        shapes = {before.rows_first(name).shape[1:] for name in before if _has_steps(before, name)}
        after.spec = result.spec._replace(step_shapes=before.spec.step_shapes | shapes)
        after.purposes = result.purposes

    def _check_first_run(self, given: Batch | None, before: Batch, result: Batch) -> None:
        for name in masks.overwritten(given, before, result) if given else ():
            self._has_steps_of(given or before, name, name)
        draws_in_stream = before.runs is not None and result.purposes != before.purposes
        if draws_in_stream and (key := trials.jumping_key(self._values, before)):
            raise UsageError(
                f"{self.transform!r} changes all steps of {key!r} by one draw for each window, so in a stream they "
                "would jump in mid-episode. Use a built-in transform, or draw for each step from its `_episode`, "
                "which provenance=True adds."
            )
        self._has_run = True

    def _around_filler(self, before: Batch) -> Batch:
        real, keys = np.flatnonzero(before[VALID]), _types(before.of_rows(slice(0)))
        if len(real):
            is_whole = len(real) == len(before.samples)
            result = self._transformed(before) if is_whole else self._on_rows(before, real)
            if keys not in self._examples:
                self._examples[keys] = result.of_rows(real[:0])
            return result if is_whole else filler.with_filler(before, result, real)
        if (example := self._examples.get(keys)) is None:  # outside a loader, only the zeros can show the shapes
            with np.errstate(all="ignore"):
                example = self._transformed(before).of_rows(real)
        return filler.with_filler(before, example, real)

    def _steadied(self, name: str, value: Any, origin: Origin | None, before: Batch) -> Origin | None:
        """A new key has the origin that it had at first, since a batch's keys must not follow its random draws."""
        if name in before:
            return origin
        source = self._sources.setdefault(name, origin and origin.key)
        if source is None or source not in before or origin:
            return origin if source else None
        return Origin(source) if np.shape(value)[:2] == np.shape(before[source])[:2] else None

    def _settle(self, before: Batch, after: Batch, origins: Mapping[str, Origin]) -> None:
        """Mends the masks of a result, and refuses it if it differs in kind from earlier ones."""
        if not before.spec.has_time_major:
            if any(map(before.mask_key, before)):
                for name in masks.carry_masks(self.transform, before, after, origins):
                    self._has_steps_of(before, name, name)
                for old, new in list(masks.successors(before, after, origins)):
                    if self._has_steps_of(before, old, new):
                        masks.hand_on(before, after, old, new)
            masks.note_lost_marks(before, after, origins)
        filler.clear_filler_steps(before, after)
        self._check_types(before, after)

    def _has_steps_of(self, before: Batch, old: str, new: str) -> bool:
        """Whether a computed key is made from another, step by step. It is refused if it has them in other places."""
        if (old, new) not in self._in_place:
            places = trials.places_of_steps(self._values, before, old, new)
            moved = sum(step != place for step, place in places.items())
            if moved > 1:  # of two steps, `x - x[0]` moves one
                raise masks.moved_steps(self.transform, old, str(before.mask_key(old)), new)
            self._in_place.setdefault((old, new), len(places) > moved)
        return self._in_place[old, new]

    def _check_types(self, before: Batch, after: Batch) -> None:
        types = _types(after)
        earlier = self._types_given.setdefault(_types(before), types)
        if earlier != types:
            now, then = (_describe(set(ours) - set(theirs)) for ours, theirs in ((types, earlier), (earlier, types)))
            raise UsageError(
                f"{self.transform!r} gave {now}, but {then} in another batch. It must give every sample the same keys, "
                "shapes and dtypes."
            )

    @contextlib.contextmanager
    def _explaining_errors(self, batch: Batch) -> Iterator[UserCall]:
        with UserCall(batch) as call:
            try:
                yield call
            except StopIteration as error:  # it would end the training loop without a word
                raise RuntimeError(f"{self.transform!r} raised StopIteration.") from error
            except KeyError as error:
                if advice := batch.spec.advice_for(error.args[0] if error.args else None):
                    error.add_note(advice)
                raise


def _has_steps(batch: Batch, name: str) -> bool:
    return bool(batch.spec.of(name).per_step) and len(getattr(batch[name], "shape", ())) > 1


def _types(values: Mapping[str, Any]) -> frozenset[tuple[str, Any, Any]]:
    return frozenset((name, getattr(v, "dtype", type(v)), getattr(v, "shape", ())) for name, v in leaves(values))


def _describe(types: set[tuple[str, Any, Any]]) -> str:
    return ", ".join(sorted(f"{name!r} as {dtype}{list(shape)}" for name, dtype, shape in types)) or "no such key"
