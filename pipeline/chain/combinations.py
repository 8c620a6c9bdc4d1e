"""Refuses the ways of sampling that have no meaning together."""

from collections.abc import Collection, Mapping, Sequence

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.sampling.goals import Goal
from pipeline.sampling.order import MODES
from pipeline.sampling.streams import STREAM
from pipeline.sampling.window import Window
from pipeline.sources.mixture import Mixture, components_of
from pipeline.sources.source import EpisodeSource


def checked_goals(goals: Mapping[str, Goal] | None) -> dict[str, Goal]:
    checked = {} if goals is None else dict(arguments.mapping("goals", goals))
    for name, goal in checked.items():
        if not isinstance(name, str) or not isinstance(goal, Goal):
            raise UsageError(f"goals maps names to Goals, as in {{'goal': Goal('image')}}, but has {name!r}: {goal!r}.")
        if not name or name.startswith("_"):
            raise UsageError(f"A goal cannot be called {name!r}: names that start with '_' are the loader's own.")
    return checked


def goal_key(goal: str, field: str) -> str:
    return f"{goal}/{field}"


def check_goal_fields(goals: Mapping[str, Goal], known: Collection[str]) -> None:
    taken = set(known)
    for name, goal in goals.items():
        for field in goal.fields:
            arguments.choice("field for a goal", field, known)
            if (key := goal_key(name, field)) in taken:
                raise UsageError(f"The goal {name!r} would give {key!r}, a name that is taken. Rename the goal.")
            taken.add(key)


def check_combination(
    source: EpisodeSource | Mixture,
    windows: Sequence[Window],
    sampling: str,
    goals: Mapping[str, Goal],
    num_epochs: int | None = None,
) -> None:
    arguments.choice("sampling mode", sampling, (*MODES, STREAM))
    if isinstance(source, Mixture) and num_epochs is not None:
        raise UsageError("A mixture is endless, so num_epochs must be None. Evaluate its sources one by one.")
    if any(part.source.constraints.weights is not None for part in components_of(source)):
        _check_weights(sampling, num_epochs)
    if sampling == STREAM:
        _check_stream(source, windows[0], goals)
    if sampling == "tile" and any(window.draws_stride or window.fps for window in windows):
        raise UsageError(
            "Tiles cover the steps without overlap, which needs one stride: not a list of them, and not `fps`. Give "
            "the Window a number as its stride, or use sampling='window'."
        )


def _check_weights(sampling: str, num_epochs: int | None) -> None:
    if sampling in ("tile", STREAM):
        raise UsageError(
            f"sampling={sampling!r} serves each step once per epoch, so it cannot follow the weights of "
            "source.weighted. Use 'episode' or 'window', or the source without weights."
        )
    if num_epochs is not None:
        raise UsageError(
            "A weighted source repeats some episodes and passes over others, so it has no epochs to count. Leave "
            "num_epochs out, or use the source without weights."
        )


def _check_stream(source: EpisodeSource | Mixture, window: Window, goals: Mapping[str, Goal]) -> None:
    lead = "With sampling='stream' a row takes every step in turn, across episodes"
    if isinstance(source, Mixture):
        raise UsageError(f"{lead}, so it cannot follow a Mixture's weights. Use pipeline.concat for several sources.")
    plain = vars(Window(window.length))
    if settings := [name for name, value in vars(window).items() if value != plain[name]]:
        raise UsageError(f"{lead}, so its window has only a length. Leave out {' and '.join(settings)}.")
    if source.constraints.starts is not None:
        raise UsageError(f"{lead}, so it has no starts to select. Use the source without select_starts.")
    if goals:
        raise UsageError(f"{lead}, so no one episode could give it goals. Use sampling='window' with `goals`.")
