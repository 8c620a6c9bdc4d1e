"""What all batches of a mixture look like, having checked that its sources agree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.base.kinds import strictest
from pipeline.base.types import Array
from pipeline.chain.batch_reader import BatchReader
from pipeline.chain.combinations import goal_key
from pipeline.chain.windows import WindowOutliner
from pipeline.ops.batch import Batch
from pipeline.ops.nesting import flattened, key_of, paths_in
from pipeline.ops.spec import MASK, STRIDE, BatchSpec, KeySpec, dimensions_of, mask_of, zero_of
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.wrapping import as_batch_transforms

# What stands in for each key that a source lacks: a constant, or the name of another of its keys.
Fillers = dict[str, str | Array]


class MixtureSchema:
    """`template` is a batch of no rows with the keys, shapes and dtypes that all sources share.

    `trials` has each source's own, by name, and `fillers` what stands in for the keys that it lacks, by number. They
    are all flat, and `paths` says where those keys belong that a source gives in nested dicts.
    """

    def __init__(self, outliners: Sequence[WindowOutliner]) -> None:
        self._outliners = outliners
        given = {outliner.component.name: _try_out(outliner) for outliner in outliners}
        self.paths = {key_of(path): path for own in given.values() for path, _ in paths_in(own) if len(path) > 1}
        self.trials = {source: own.with_values(flattened(own), own.spec) for source, own in given.items()}
        unread = dict.fromkeys(name for trial in self.trials.values() for name in trial.spec.unread)
        pads_with_zeros = tuple(any(trial.spec.pads_with_zeros) for trial in self.trials.values())
        self.template = Batch({}, np.zeros(0, np.int64), 0, BatchSpec({}, tuple(unread), pads_with_zeros))
        for source, trial in self.trials.items():
            self._merge(source, trial)
        self.fillers = [self._absences(outliner) for outliner in outliners]
        for outliner, fillers in zip(outliners, self.fillers, strict=True):
            fillers |= self._missing_keys(outliner, fillers)
        for name in filter(lambda name: not name.startswith("_"), self.template):
            absent = tuple(name in fillers for fillers in self.fillers)
            self.template.declare(name, absent=absent if any(absent) else ())
            if any(trial.spec.of(name).pads_with_zeros for trial in self.trials.values()):
                self.template.declare(
                    name, pads_with_zeros=tuple(self._pads_with_zeros(name, own) for own in outliners)
                )
            if any(trial.spec.of(name).real_size for trial in self.trials.values()):
                self.template.declare(name, real_size=tuple(self._real_size(name, own) for own in self.trials.values()))

    def _pads_with_zeros(self, name: str, outliner: WindowOutliner) -> bool:
        trial = self.trials[outliner.component.name]
        if name not in trial:
            return outliner.settings.window.pad_of(name) == "zero"
        return any(trial.spec.of(name).pads_with_zeros or trial.spec.pads_with_zeros)

    def _real_size(self, name: str, trial: Batch) -> int:
        return int((trial.spec.of(name).real_size or self.template[name].shape[-1:])[0])

    def _owner(self, name: str) -> str:
        return next(source for source, trial in self.trials.items() if name in trial)

    def _merge(self, source: str, trial: Batch) -> None:
        template = self.template
        template.purposes += trial.purposes  # the loader's own transforms must not repeat these draws
        goals = dict(template.spec.goals)
        for key, link in trial.spec.goals.items():
            other = goals.get(key, link)
            link = link._replace(scalings=tuple(dict.fromkeys(other.scalings + link.scalings)))
            goals[key] = link._replace(followed=link.followed | other.followed, own=link.own | other.own)
        shapes = template.spec.step_shapes | trial.spec.step_shapes
        template.spec = template.spec._replace(goals=goals, step_shapes=shapes)
        for name, value in trial.items():
            if not isinstance(value, np.ndarray):
                raise UsageError(f"Source {source!r} gives {name!r} as a {describe(value)}. Return a NumPy array.")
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
        has_own_windows = any(outliner.component.window for outliner in self._outliners)
        steps_differ = self.template.spec.of(name).per_step and value.shape[1:2] != self.template[name].shape[1:2]
        axes_differ = len({isinstance(own.settings.window.offsets.get(name), int) for own in self._outliners}) > 1
        if has_own_windows and (steps_differ or axes_differ):
            return "Give their windows, in Mixture(windows=...) and the Loader, equal lengths and as many offsets."
        return (
            "Make them agree with Mixture(transforms=...), as with Resize, PadVector or Cast, or leave the field out "
            "of `fields`."
        )

    def _absences(self, outliner: WindowOutliner) -> Fillers:
        known = set(self.template)
        for other in self._outliners:
            known.update(other.component.source.fields, other.component.schema)
        fillers: Fillers = {}
        absent = arguments.names(outliner.component.absent, known)
        goals = outliner.settings.goals.items()
        for name in (
            *absent,
            *(goal_key(name, field) for name, goal in goals for field in goal.fields if field in absent),
        ):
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
        return zero_of(template[name].dtype, spec.blank)

    def _missing_keys(self, outliner: WindowOutliner, absences: Fillers) -> Fillers:
        """The loader's own keys that other sources need, and this one does not."""
        source, fillers = outliner.component.name, Fillers()
        trial = self.trials[source]
        for name, like in self.template.items():
            if name in trial or name in absences:
                continue
            if name == STRIDE:
                fillers[name] = np.array(0 if outliner.settings.window.fps else outliner.settings.window.stride)
            elif name.startswith(dimensions_of("")):
                sizes = trial.spec.of(name.removeprefix(dimensions_of(""))).real_size
                fillers[name] = np.arange(like.shape[-1]) < sizes[0] if sizes else np.array(True)
            elif name == MASK or name.startswith(mask_of("")):
                fillers[name] = MASK if MASK in trial and trial[MASK].shape[1:] == like.shape[1:] else np.array(True)
            else:
                raise UsageError(
                    f"Source {source!r} lacks {name!r}, which {self._owner(name)!r} has. Rename one of its fields to "
                    f"that, declare absent={{{source!r}: [{name!r}]}}, or leave the field out of `fields`."
                )
        return fillers


def _try_out(outliner: WindowOutliner) -> Batch:
    """What a source's batches look like. Only a user's transform needs real data to tell."""
    source = outliner.component.name
    try:
        transforms = as_batch_transforms(outliner.component.transforms)
        rows, alone = any(isinstance(each, UserTransform) for each in transforms), BatchReader(outliner, transforms)
        batch = alone.transformed(alone.trial(int(rows)))
    except UsageError as error:
        raise UsageError(f"Source {source!r}: {error}") from error
    for name in outliner.settings.window.offsets:
        is_reduced = name in outliner.fields and batch.spec.of(name).per_step is None  # as to an n-step return
        if name in batch and mask_of(name) not in batch and not is_reduced:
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
        has_added_steps=spec.has_added_steps or other.has_added_steps,
        lost_marks=tuple({*spec.lost_marks, *other.lost_marks}),
        blank=other.blank if spec.blank is None else spec.blank,
        channels_first=other.channels_first if spec.channels_first is None else spec.channels_first,
        from_files=spec.from_files or other.from_files,
        kind=strictest(spec.kind, other.kind),
    )


def describe(value: Any) -> str:
    return f"{value.dtype}{list(value.shape[1:])}" if isinstance(value, np.ndarray) else type(value).__name__


def _kind(value: Array, spec: KeySpec) -> str:
    """A key's type, with what its dtype and shape do not show."""
    text = describe(value)
    if value.dtype == object and spec.blank is not None:
        text += f" of {spec.blank.dtype if type(spec.blank) is np.ndarray else type(spec.blank).__name__}"
    return text + {True: " per step", False: " per episode", None: ""}[spec.per_step]
