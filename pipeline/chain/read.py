"""`ReadWindows`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grain

from pipeline.base import arguments
from pipeline.base.errors import DataWarning, UsageError, some
from pipeline.chain.caching import reader_for
from pipeline.chain.combinations import check_combination, check_goal_fields, checked_goals
from pipeline.chain.mixtures import MixtureOutliner
from pipeline.chain.outline import Outliner
from pipeline.chain.plan import Plan
from pipeline.chain.streams import StreamOutliner
from pipeline.chain.windows import WindowOutliner, WindowSettings, chosen_fields
from pipeline.ops.batch import Batch
from pipeline.sampling.goals import Goal
from pipeline.sampling.streams import STREAM
from pipeline.sampling.window import OTHER_FIELDS, Window, as_window
from pipeline.sources.exclusion import Ids, excluding
from pipeline.sources.mixture import Component, Mixture, components_of
from pipeline.sources.source import EpisodeSource
from pipeline.store.format.fields import Field


class ReadWindows(grain.transforms.Map):
    """Maps a `Plan` to a `Batch`. It is the third link of a loader's chain, which the transforms follow.

        batches = plans.map(pipeline.ReadWindows(source, 16, ["video"]))

    Args:
        source: The source that `SliceWindows` was given.
        window: Its window.
        fields: What to read. The default is every numeric and image field of a fixed shape.
        provenance: Adds `_episode`, `_start` and `_length`, which say where each row comes from.
        sampling: The sampling mode that `SliceWindows` was given.
        goals: Its goals.
        exclude: Its excluded episodes, so that none of them is read to try a mixture's transforms.
    """

    def __init__(
        self,
        source: EpisodeSource | Mixture,
        window: int | Window,
        fields: str | Iterable[str] | None = None,
        *,
        provenance: bool = False,
        sampling: str = "episode",
        goals: Mapping[str, Goal] | None = None,
        exclude: Ids | None = None,
    ) -> None:
        source = excluding(source, exclude)
        components, mixed, goals = components_of(source), isinstance(source, Mixture), checked_goals(goals)
        windows = [part.window or as_window(window) for part in components]
        check_combination(source, windows, sampling, goals)
        known = {name: field for part in components for name, field in part.schema.items()}
        for own in windows:
            _check_some_source_has(own.offsets, components, known)
            _check_offsets(own, known)
        check_goal_fields(goals, known)
        names = None if fields is None else arguments.names(fields, None if mixed else known)
        _check_some_source_has(names or (), components, known)
        self.goals, self.is_stream = goals, sampling == STREAM
        self._arguments: dict[str, Any] = {
            "window": window,
            "fields": names,
            "provenance": provenance,
            "sampling": sampling,
        }
        self.sources: Sequence[WindowOutliner | StreamOutliner]  # each source alone
        if self.is_stream:
            self.sources = [StreamOutliner(components[0], windows[0].length, names, provenance)]
        else:
            self.sources = alone = [
                WindowOutliner([part], WindowSettings(own, chosen_fields(part, names), provenance, goals))
                for part, own in zip(components, windows, strict=True)
            ]
            for each in alone:
                _check_pad(each.settings, known)
        self.outliner: Outliner = MixtureOutliner(alone) if mixed else self.sources[0]
        self._reader, _ = reader_for(self.outliner, self.sources, ())
        if names is None:
            self._report_varying_fields()
        elif isinstance(self.outliner, MixtureOutliner):
            self._check_all_are_given(names, known, self.outliner.template)

    def _report_varying_fields(self) -> None:
        left_out = {
            name: field
            for source in self.sources
            for name, field in source.component.schema.items()
            if source.component.fields is None and field.per_step and field.is_numeric and not field.is_fixed
        }
        if left_out:
            listed = some(f"{name!r} ({field.type_name})" for name, field in left_out.items())
            message = (
                f"Leaving out {listed}, whose shape varies. To get it, or to do without, say what to read in fields=."
            )
            warnings.warn(message, DataWarning, stacklevel=4)

    def _check_all_are_given(self, names: Sequence[str], known: Mapping[str, Field], template: Batch) -> None:
        for name in arguments.names(names, {**known, **template}):
            if name not in template and not any(name in source.fields for source in self.sources):
                raise UsageError(f"No source gives {name!r}: Mixture's `fields` or `absent` leave it out everywhere.")

    def over(self, source: EpisodeSource | Mixture) -> "ReadWindows":
        """The same reads, from another source with the same episodes."""
        return type(self)(source, goals=self.goals, **self._arguments)

    def map(self, element: Plan) -> Batch:
        """Reads the windows of one plan.

            batch = pipeline.ReadWindows(source, 16).map(plan)

        Args:
            element: What `SliceWindows` gave.
        """
        if not 0 <= element.source.min(initial=0) <= element.source.max(initial=0) < len(self.sources):
            raise UsageError("The plan is of another mixture. Give SliceWindows and ReadWindows one source.")
        if (element.stream is not None) != self.is_stream:
            raise UsageError("Only one of SliceWindows and ReadWindows has sampling='stream'. Give it to both.")
        self.outliner.check_fit(element)
        return self._reader.read(self._reader.prepare(element))


def _check_pad(settings: WindowSettings, known: Mapping[str, Field]) -> None:
    window = settings.window
    if isinstance(window.pad, Mapping):
        for name in window.pad:
            arguments.choice("field in pad", name, [*known, OTHER_FIELDS])
        if left := [name for name, field in settings.fields.items() if field.per_step and not window.pad_of(name)]:
            raise UsageError(f"pad does not say how to fill {some(map(repr, left))}. Add '*': 'edge' or '*': 'zero'.")


def _check_some_source_has(names: Iterable[str], components: Sequence[Component], known: Mapping[str, Field]) -> None:
    for name in names:
        if name not in known and all(name in part.absent for part in components):
            raise UsageError(
                f"No source gives {name!r}, so its shape is unknown. Leave it out of `absent`, `fields`, the offsets "
                "and the transforms. If the model needs it, add zeros and a false mask to each batch."
            )


def _check_offsets(window: Window, known: Mapping[str, Field]) -> None:
    for name in window.offsets:
        arguments.choice("field in offsets", name, known)
        if not known[name].per_step:
            raise UsageError(f"{name!r} has one value per episode, so it takes no offsets. Remove them.")
