"""Where the rows of a plan come from, as records for `explain` and in words for messages. No step is read."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from pipeline.base.types import Array
from pipeline.chain.plan import Plan
from pipeline.sources.mixture import Component
from pipeline.sources.source import EpisodeSource

ComponentOf = Callable[[int], Component]  # by a plan's `source`

_NAMED = 3


@dataclass(frozen=True)
class Excerpt:
    """Consecutive steps of one episode: a goal, or a part of a stream's row.

        for piece in loader.explain(7)[0].pieces:
            print(piece.origin, piece.start, piece.stop)

    Args:
        dataset: Where the episode's dataset lies.
        episode: Its number there, whatever view the loader has.
        id: Its id.
        start: The first step.
        stop: The step after the last.
        origin: Its input file and its place there, or "".
    """

    dataset: str
    episode: int
    id: int
    start: int
    stop: int
    origin: str


@dataclass(frozen=True)
class ExplainedRow:
    """Where one row of a global batch comes from. In a stream, it describes the row's first real step.

        row = loader.explain(7)[0]
        print(row.origin, row.start)

    Args:
        row: Its place in the batch, or among the samples that were asked for.
        sample: Its sample number.
        source: Its source's name in a mixture, and otherwise "".
        dataset: Where its episode's dataset lies.
        episode: The episode's number there, whatever view the loader has. It is -1 for filler.
        id: The episode's id, as `exclude` takes it, or None for filler.
        start: The window's start.
        origin: The episode's input file and its place there, or "".
        stride: The row's stride, if a window draws it.
        goals: An `Excerpt` of one step for each goal, by name.
        pieces: In a stream, an `Excerpt` for each stretch of real steps, in turn.
    """

    row: int
    sample: int
    source: str
    dataset: str = ""
    episode: int = -1
    id: int | None = None
    start: int = 0
    origin: str = ""
    stride: int | None = None
    goals: Mapping[str, Excerpt] = field(default_factory=dict, hash=False)
    pieces: tuple[Excerpt, ...] = ()


class Explanation(tuple[ExplainedRow, ...]):
    """A tuple of `ExplainedRow`s that prints as a table.

        print(loader.explain(7))

    Args:
        rows: The records.
        title: What to print above them.
    """

    title: str

    def __new__(cls, rows: Iterable[ExplainedRow], title: str = "") -> Self:
        explanation = super().__new__(cls, rows)
        explanation.title = title
        return explanation

    def __repr__(self) -> str:
        lines = [line for row in self for line in _lines(row)]
        shown = [name for name in _COLUMNS if any(line.get(name, "") != "" for line in lines)]
        if len({line["dataset"] for line in lines if line.get("dataset")}) == 1:
            shown.remove("dataset")
        columns = []
        for name in shown:
            cells = [name, *(_printable(line.get(name, "")) for line in lines)]
            align, width = str.ljust if name in _TEXTS else str.rjust, max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
        return "\n".join(
            filter(None, [self.title, *("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))])
        )


_COLUMNS = ("row", "sample", "source", "goal", "dataset", "episode", "id", "start", "stop", "stride", "origin")
_TEXTS = ("source", "goal", "dataset", "origin")


def _lines(row: ExplainedRow) -> list[dict[str, Any]]:
    """A further piece or a goal has a line below its row's."""
    own = {"row": row.row, "sample": row.sample, "source": row.source}
    if row.id is None:
        return [own | {"episode": "filler"}]
    first, *more = [vars(piece) for piece in row.pieces] or [{**vars(row), "stride": row.stride or ""}]
    return [first | own, *more, *({**vars(goal), "goal": name, "stop": ""} for name, goal in row.goals.items())]


def _printable(value: object) -> str:
    """A file's name may hold a line break, or a byte that is no character."""
    return text if (text := str(value)).isprintable() else repr(text)


class _Span(NamedTuple):
    """`episode` is the number in the row's source."""

    episode: int
    start: int
    stop: int


def _pieces(plan: Plan, row: int) -> list[_Span]:
    if plan.stream is None:
        return []
    block, batch, _ = plan.stream
    episodes, steps = block.episodes[batch, row], block.steps[batch, row]
    edges = [0, *(block.is_first[batch, row, 1:].nonzero()[0] + 1).tolist(), len(steps)]
    spans = (_Span(int(episodes[a]), int(steps[a]), int(steps[a]) + b - a) for a, b in itertools.pairwise(edges))
    return [span for span in spans if span.episode >= 0]


def _goals(plan: Plan, row: int) -> dict[str, _Span]:
    return {
        name: _Span(int(own.episode[row]), int(own.step[row]), int(own.step[row]) + 1)
        for name, own in plan.goals.items()
    }


def explained_row(component_of: ComponentOf, plan: Plan, row: int, place: int) -> ExplainedRow:
    part, sample = component_of(int(plan.source[row])), int(plan.sample[row])
    if plan.episode[row] < 0:
        return ExplainedRow(place, sample, part.name)

    def excerpt(span: _Span) -> Excerpt:
        source, (store, number) = part.source, part.source.table.stored(span.episode)
        own_id, origin = int(source.ids[span.episode]), source.origins[span.episode]
        return Excerpt(str(store.directory), number, own_id, span.start, span.stop, origin)

    first = excerpt(_Span(int(plan.episode[row]), int(plan.start[row]), 0))
    stride = None if plan.stride is None else int(plan.stride[row]) or None  # a window with `fps` has none
    goals = {name: excerpt(span) for name, span in _goals(plan, row).items()}
    where = first.dataset, first.episode, first.id, first.start, first.origin
    return ExplainedRow(place, sample, part.name, *where, stride, goals, tuple(map(excerpt, _pieces(plan, row))))


def name_episode(source: EpisodeSource, episode: int) -> str:
    return f"{source.table.name_of(episode)}, id {source.ids[episode]}"


def name_samples(component_of: ComponentOf, plan: Plan, samples: Array, *, is_trial: bool = False) -> str:
    """Of the plan's rows that have these samples. A trial's rows are no sample of the loader's."""
    rows = (np.isin(plan.sample, samples) & plan.valid).nonzero()[0].tolist()
    names = [_name_row(component_of, plan, row, is_trial) for row in rows[:_NAMED]]
    if len(rows) <= 1:
        return names[0] if names else "filler"
    if len(rows) > _NAMED:
        names.append(f"loader.explain(samples={_as_code(plan.sample[rows].tolist())}) lists all")
    return f"a batch of {len(rows):,} rows: {'; '.join(names)}"


def _name_row(component_of: ComponentOf, plan: Plan, row: int, is_trial: bool) -> str:
    part, episode = component_of(int(plan.source[row])), int(plan.episode[row])
    pieces = [f"{name_episode(part.source, e)}, steps {start} to {stop - 1}" for e, start, stop in _pieces(plan, row)]
    window = " and ".join(pieces) or f"{name_episode(part.source, episode)}, from step {plan.start[row]}"
    goals = [
        f", with {name!r} from {name_episode(part.source, goal.episode)}, step {goal.start}"
        for name, goal in _goals(plan, row).items()
        if goal.episode != episode
    ]
    sample = "a trial, when the loader was built" if is_trial else f"sample {plan.sample[row]}"
    return f"{window}{''.join(goals)} ({sample}{f', in source {part.name!r}' if part.name else ''})"


def _as_code(samples: Sequence[int]) -> str:
    return f"range({min(samples)}, {max(samples) + 1})"
