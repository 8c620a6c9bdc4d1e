"""`audit`: compares what one pass has seen of each episode with what it has seen of the others."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from converters.conversion.terminal import progress_bar
from converters.inspection.audit import survey, vectors
from converters.inspection.audit.survey import Survey
from pipeline.base import joints
from pipeline.base.errors import UsageError, some
from pipeline.files.paths import PathLike, Paths, locate
from pipeline.sources.mixture import Mixture
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import datasets_in

KINDS = ("damaged", "not_finite", "scale", "frozen", "blank", "jump", "copy", "length")  # the worst first
_COMMAND = re.compile("(?i)(?<![a-z])(acs|acts?|actions?|commands?|cmd)(?![a-z])")
_ABRUPT = re.compile("(?i)grip|finger|claw|force|wrench|contact|tactile|touch")
_SHORTEST_FREEZE, _FREEZE = 5, 4  # steps, and times the camera's usual run, since it may be slower than the robot
_MOVING = 0.3  # of the usual pace
_OUT_OF_SIGHT = 3  # times the stretch for which the camera misses the robot in most episodes
_LENGTH, _LENGTH_SPREADS = 4, 3


@dataclass(frozen=True)
class Anomaly:
    """Something that `audit` found in one episode.

        bad = {anomaly.id for anomaly in converters.audit("data/robot") if anomaly.kind != "length"}

    Args:
        dataset: Where the episode is stored.
        episode: Its number there, whatever view was audited.
        id: Its id, as `Loader(exclude=)` takes it.
        origin: Its input file and its place there.
        kind: "damaged", "not_finite", "scale", "frozen", "blank", "jump", "copy" or "length".
        field: None if it concerns all fields.
        steps: Those that it concerns; none if it concerns the episode as a whole.
        text: What was found, in words.
    """

    dataset: str
    episode: int
    id: int
    origin: str
    kind: str
    field: str | None
    steps: list[int]
    text: str


class Audited(NamedTuple):
    source: EpisodeSource
    episode: int  # in the source
    kind: str
    field: str | None
    steps: list[int]
    text: str
    weight: float  # orders those of one kind
    is_everywhere: bool = False  # then no episode is worse than the others, and it comes last

    def anomaly(self) -> Anomaly:
        source, episode = self.source, self.episode
        (store, number), id = source.table.stored(episode), int(source.ids[episode])
        return Anomaly(str(store.directory), number, id, source.origins[episode], *self[2:6])


def audit(
    source: EpisodeSource | PathLike,
    *,
    progress: bool | None = None,
    linked_root: Paths | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Anomaly]:
    """Reads all episodes once, and returns what looks wrong with them, the worst first. Nothing is changed.

        for anomaly in converters.audit("data/robot"):
            print(anomaly.episode, anomaly.kind, anomaly.origin)

    Args:
        source: A source, a dataset, or a directory with one for each split.
        progress: Whether to show a progress bar. The default is to show one on a terminal.
        linked_root: If it is a linked dataset whose inputs have moved: where they are now.
        storage_options: The object store's settings, such as an endpoint or keys.
    """
    return [own.anomaly() for own in find(source, progress, linked_root, storage_options)]


def find(
    given: EpisodeSource | PathLike, progress: bool | None, linked_root: Paths | None, options: Mapping[str, Any] | None
) -> list[Audited]:
    if isinstance(given, Mixture):
        raise UsageError("audit compares the episodes of one source, and a Mixture has several. Audit each of them.")
    if not isinstance(given, EpisodeSource):
        folders = datasets_in(locate(given, options))
        sources = [EpisodeSource(own, linked_root=linked_root, storage_options=options) for own in folders]
    elif linked_root is None:
        sources = [given]
    else:
        raise UsageError("The source is open already. Pass linked_root to EpisodeSource instead.")
    with progress_bar("Auditing", sum(int(own.lengths.sum()) for own in sources), progress, "steps") as advance:
        surveys = [(source, survey.of(source, advance)) for source in sources]
    for source in () if isinstance(given, EpisodeSource) else sources:
        source.close()
    found = [own for source, seen in surveys for own in _of_episodes(source, seen)]
    found += [*_of_vectors(surveys), *_frozen(surveys), *_copies(surveys), *_lengths(sources)]
    return sorted(found, key=lambda own: (own.is_everywhere, KINDS.index(own.kind), -own.weight, own.episode))


Surveys = Sequence[tuple[EpisodeSource, Survey]]


def _of_episodes(source: EpisodeSource, seen: Survey) -> Iterator[Audited]:
    yield from (Audited(source, episode, "damaged", None, [], text, 0) for episode, text in seen.damage.items())
    for kind, listed, text in (("not_finite", seen.not_finite, "NaN or infinite"), ("blank", seen.blank, "one colour")):
        counts: dict[str, int] = defaultdict(int)
        for _, name, _ in listed:
            counts[name] += 1
        for episode, name, steps in listed:
            share = len(steps) / max(int(source.lengths[episode]), 1)
            yield Audited(source, episode, kind, name, steps, text, share, counts[name] == len(source) > 1)


def _pooled(
    surveys: Surveys,
) -> Iterator[tuple[str, list[tuple[EpisodeSource, int]], vectors.Summary, list[vectors.Leap]]]:
    """Each field of numbers, with all splits that have it in that shape."""
    parts = defaultdict(list)
    for source, seen in surveys:
        for name, episodes, summary, leaps in seen.summaries:
            parts[name, summary.size.shape[1]].append((source, episodes, summary, leaps))
    for (name, _), own in parts.items():
        rows: list[tuple[EpisodeSource, int]] = []
        all_leaps = []
        for source, episodes, _, leaps in own:
            all_leaps += [leap._replace(row=leap.row + len(rows)) for leap in leaps]
            rows += [(source, episode) for episode in episodes.tolist()]
        columns = zip(*(summary for _, _, summary, _ in own), strict=True)
        yield name, rows, vectors.Summary(*map(np.concatenate, columns)), all_leaps


def _of_vectors(surveys: Surveys) -> Iterator[Audited]:
    for name, rows, summary, leaps in _pooled(surveys):
        first = rows[0][0]
        names = joints.names_of(first.attributes, name, first.fields[name]) or range(summary.size.shape[1])
        scaled = set()
        for row, dimensions, factor in vectors.scales(summary):
            which = f", in dimension {some(names[own] for own in dimensions)}" if dimensions else ""
            text = f"{factor:.3g} times the other episodes' values{which}"
            yield Audited(*rows[row], "scale", name, [], text, abs(math.log(factor)))
            scaled.add(row)
        jumps = defaultdict(list)
        for leap, factor in vectors.jumps(summary, leaps, is_command=bool(_COMMAND.search(name))):
            if leap.row not in scaled and not _ABRUPT.search(f"{name.rpartition('/')[2]} {names[leap.dimension]}"):
                jumps[leap.row].append((factor, leap))
        for row, own in jumps.items():
            factor, worst = max(own)
            text = f"dimension {names[worst.dimension]} changes by {worst.size:.3g}, {factor:.0f} times the usual most"
            yield Audited(*rows[row], "jump", name, sorted({leap.step for _, leap in own}), text, factor)


def _frozen(surveys: Surveys) -> Iterator[Audited]:
    summaries = {name: summary for name, _, summary, _ in _pooled(surveys)}
    paces = {name: float(np.median(own.pace.sum(axis=1))) for name, own in summaries.items()}
    # A command may change while the robot stands, and so may noise. So a measured state that is smooth is asked first.
    smooth = [name for name, own in summaries.items() if vectors.is_smooth(paces[name], vectors.usual_span(own).sum())]
    witnesses = [name for name in smooth if not _COMMAND.search(name)] or smooth or list(paces)
    witnesses = [
        name for name in witnesses if summaries[name].pace.shape[1] > 1
    ] or witnesses  # one number may be a clock
    run_lengths = defaultdict(list)
    for name, length in (pair for _, seen in surveys for pair in seen.run_lengths):
        run_lengths[name].append(length)
    shortest = {
        name: max(_SHORTEST_FREEZE, _FREEZE * np.quantile(own, 0.5, method="lower"))
        for name, own in run_lengths.items()
    }
    stalls: dict[str, dict[tuple[EpisodeSource, int], list[range]]] = defaultdict(lambda: defaultdict(list))
    for source, seen in surveys:
        for episode, name, (steps, motion) in seen.still:
            is_moving = any(motion.get(own, 0) > _MOVING * paces[own] > 0 for own in witnesses)
            if is_moving and len(steps) >= shortest[name]:
                stalls[name][source, episode].append(steps)
    for name, episodes in stalls.items():
        longest = sorted((max(map(len, runs)) for runs in episodes.values()), reverse=True)
        half = len(run_lengths[name]) // 2
        usual = longest[half] if len(longest) > half and len(run_lengths[name]) > 2 else 0
        for (source, episode), runs in episodes.items():
            if own := [step for run in runs if len(run) >= _OUT_OF_SIGHT * usual for step in run[1:]]:
                share = len(own) / int(source.lengths[episode])
                yield Audited(source, episode, "frozen", name, own, "the same frame while the robot moves", share)


def _copies(surveys: Surveys) -> Iterator[Audited]:
    """Clips of one recording count as copies only across splits."""
    by_content: dict[int, tuple[EpisodeSource, int]] = {}
    by_parent: dict[int, tuple[EpisodeSource, int]] = {}
    for source, seen in surveys:
        for episode, digest in sorted(seen.digests.items()):
            own = source, episode
            same, related = by_content.setdefault(digest, own), by_parent.setdefault(int(source.parents[episode]), own)
            if same != own or related[0] is not source:
                (other, number), text = (same, "the same steps as") if same != own else (related, "the recording of")
                store, stored = other.table.stored(number)
                place = "" if store is source.table.stored(episode)[0] else f"{store.directory}, "
                yield Audited(*own, "copy", None, [], f"{text} {place}{store.name_of(stored)}", other is not source)


def _lengths(sources: Sequence[EpisodeSource]) -> Iterator[Audited]:
    logs = np.sort(np.log(np.concatenate([source.lengths for source in sources]).clip(1)))
    middle, quarter = float(np.median(logs)) if len(logs) else 0, (len(logs) + 2) // 4
    spread = logs[-1 - quarter] - logs[quarter] if len(logs) > 2 else math.inf
    limit = max(math.log(_LENGTH), _LENGTH_SPREADS * spread)
    for source in sources:
        distances = np.abs(np.log(source.lengths.clip(1)) - middle)
        for episode in ((distances > limit) | (source.lengths == 0)).nonzero()[0].tolist():
            text = f"{source.lengths[episode]:,} steps, where the median is {math.exp(middle):,.0f}"
            yield Audited(source, episode, "length", None, [], text, float(distances[episode]))
