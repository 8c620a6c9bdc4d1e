"""`EpisodeSource`, and the calls that make sources of others."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pipeline.base import arguments, hashing
from pipeline.base.errors import RangeError, UsageError
from pipeline.base.lazy import cached_property
from pipeline.base.types import Array
from pipeline.files import hub
from pipeline.files.cache import Cache
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, Paths, locate
from pipeline.sampling import splits
from pipeline.sources import constraints
from pipeline.sources.columns import with_columns
from pipeline.sources.concatenation import check_joint_order, concatenated
from pipeline.sources.constraints import SamplingConstraints
from pipeline.sources.frame_sizes import frame_sizes
from pipeline.sources.join import joined, matches
from pipeline.sources.reduction import reduced
from pipeline.sources.start_ranges import starts_of
from pipeline.sources.table import EpisodeTable
from pipeline.statistics import compute
from pipeline.statistics.results import Statistics
from pipeline.store.format.fields import Field
from pipeline.store.format.links import LinkSettings
from pipeline.store.read.fetcher import run_all
from pipeline.store.read.request import Request
from pipeline.store.read.store import Store


class EpisodeSource:
    """Random access to the episodes of a dataset. It is a Grain data source, with `len(source)` and `source[i]`.

        source = pipeline.EpisodeSource("data/robot")
        remote = pipeline.EpisodeSource("s3://lab/robot", cache="/scratch/episodes", cache_size="200GiB")

    Args:
        path: The dataset's directory or URL.
        storage_options: A URL's credentials and endpoint, under fsspec's names.
        cache: A local directory that keeps what is read. The processes of a host can share it.
        cache_size: The most that it may hold, in bytes or as text. The default is half of the disk's free space.
        linked_root: For a dataset made with `--link`: where its inputs are now, if they have not moved with it.
    """

    constraints = SamplingConstraints()
    split_history = splits.SplitHistory()
    excluded: Array | None = None  # a mask, only in the copy that a loader with `exclude` makes for itself

    def __init__(
        self,
        path: PathLike | Location,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
        cache_size: int | str | None = None,
        linked_root: Paths | None = None,
    ) -> None:
        directory, links = locate(path, storage_options), LinkSettings.of(linked_root, storage_options)
        with hub.advising(path):
            self.table = EpisodeTable.of(Store(directory, None, Cache.from_arguments(cache, cache_size), links))

    def _over(self, table: EpisodeTable, constraints: SamplingConstraints) -> Self:
        source = object.__new__(type(self))
        source.table, source.constraints, source.split_history = table, constraints, self.split_history
        return source

    @property
    def path(self) -> str:
        """Where the dataset lies, without a URL's password or query."""
        return self.table.path

    @property
    def fields(self) -> dict[str, Field]:
        """A `Field` by name."""
        return dict(self.table.fields)

    @property
    def attributes(self) -> dict[str, Any]:
        """What the writer was given as `attributes`."""
        return copy.deepcopy(self.table.attributes)

    @cached_property
    def lengths(self) -> Array:
        """Each episode's number of steps."""
        return _read_only(self.table.lengths())

    @cached_property
    def ids(self) -> Array:
        """Each episode's uint64 id."""
        return _read_only(self.table.ids())

    @cached_property
    def parents(self) -> Array:
        """The ids that decide splits: for a clip that of the recording which it was cut from, and else its own."""
        return _read_only(self.table.parents())

    @cached_property
    def origins(self) -> Array:
        """Each episode's input file and its place there, as text; "" where that is unknown."""
        return _read_only(self.table.origins())

    @cached_property
    def fps(self) -> Array:
        """Each episode's steps per second, or NaN where that is unknown."""
        return _read_only(self.table.fps())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the ids and lengths in order. The path and the codecs play no part."""
        return hashing.digest(self.ids, self.lengths)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        # grain.DataLoader compares this text when it restores a state.
        return f"EpisodeSource(episodes={len(self)}, fingerprint={self.fingerprint})"

    def __getitem__(self, episode: int) -> dict[str, Any]:
        return self.read(episode)

    def read(
        self, episode: int, start: int = 0, stop: int | None = None, fields: str | Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Some steps of an episode, with its per-episode fields, as a dict. No other step is read.

            clip = source.read(3, start=10, stop=26, fields=["video"])["video"]

        Args:
            episode: Its number. A negative one counts from the end.
            start: The first step.
            stop: The step after the last. The default is the episode's length.
            fields: The name of a field, or several. The default is all.
        """
        episode = arguments.integer("The episode's number", episode)
        if not -len(self) <= episode < len(self):
            raise RangeError(f"There is no episode {episode}: the source has {len(self):,}.")
        length = int(self.lengths[episode])
        start = arguments.integer("start", start)
        stop = length if stop is None else arguments.integer("stop", stop)
        if not 0 <= start <= stop <= length:
            name = self.table.name_of(episode % len(self))
            raise RangeError(f"Cannot read steps {start} to {stop} of {name}, which has {length:,}.")
        known, steps = self.table.fields, np.arange(start, stop)[None]
        names = known if fields is None else arguments.names(fields, known)
        wanted = {name: steps if known[name].per_step else None for name in names}
        values, _ = self.gather(np.array([episode % len(self)]), wanted)
        return {name: value[0] for name, value in values.items()}

    def gather(self, episodes: ArrayLike, steps: Mapping[str, ArrayLike | None]) -> tuple[dict[str, Array], int]:
        """Reads many windows at once. Returns their values by field, and the number of bytes that took.

            values, _ = source.gather([3, 7], {"action": [[0, 1], [4, 5]], "level": None})

        Args:
            episodes: Each window's episode.
            steps: By field, a row of step numbers for each window, or None for a per-episode field.
        """
        numbers = _integers("episodes", episodes, ndim=1)
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < len(self):
            raise RangeError(f"Episode numbers must lie in range({len(self)}).")
        checked = self._checked_steps(numbers, dict(arguments.mapping("steps", steps)))
        values = {}
        for name, wanted in checked.items():
            values[name] = self.table.fields[name].empty(numbers.shape if wanted is None else wanted.shape)
        return values, run_all(self.table.plan(Request(numbers, checked)), values)

    def _checked_steps(self, episodes: Array, steps: dict[str, ArrayLike | None]) -> dict[str, Array | None]:
        known, lengths = self.table.fields, self.lengths[episodes][:, None]
        arrays: dict[int, Array] = {}  # fields that were given the same steps keep sharing them, and so a read
        for name in arguments.names(steps, known):
            given = steps[name]
            if known[name].per_step == (given is None):
                per, advice = ("step", "a row of steps for each episode") if given is None else ("episode", "None")
                raise UsageError(f"{name!r} has a value per {per}. Give it {advice}.")
            if given is not None and id(given) not in arrays:
                wanted = arrays[id(given)] = _integers(f"The steps of {name!r}", given, ndim=2)
                if len(wanted) != len(episodes):
                    raise UsageError(f"The steps of {name!r} have {len(wanted)} rows, for {len(episodes)} episodes.")
                if ((wanted < 0) | (wanted >= lengths)).any():
                    raise RangeError(f"The steps of {name!r} must lie inside their episodes.")
        return {name: arrays.get(id(given)) for name, given in steps.items()}

    def column(self, field: str) -> Array:
        """A per-episode field for all episodes at once. No step is read.

            levels = source.column("level")

        Args:
            field: Its name.
        """
        known = self.table.fields
        arguments.choice("field", field, known)
        if known[field].per_step:
            raise UsageError(f"{field!r} has a value per step. Only per-episode fields are columns; use source.read.")
        return self.gather(np.arange(len(self)), {field: None})[0][field]

    def reduce(self, field: str, how: str) -> Array:
        """A value for each episode, from a per-step field. No other field is read, and padded steps do not count.

            returns = source.reduce("reward", "sum")

        A vector gives a vector. An episode without steps has NaN for a mean, a least, a most, a first or a last.

        Args:
            field: Its name.
            how: "sum", "mean", "min", "max", "any", "all", "first" or "last".
        """
        arguments.choice("field", field, self.table.fields)
        return reduced(self, field, how, self.lengths - self.table.padded(field), self.table.name_of)

    def frame_sizes(self, field: str) -> Array:
        """Each episode's height and width, as int64 (episodes, 2), from the index.

            portraits = source.select(np.greater(*source.frame_sizes("video").T))

        They are those of its first frame, or 0 if it has none and they vary. Where an earlier release wrote frames of
        varying size, one of each episode is read.

        Args:
            field: The name of a field of images, or of other arrays, such as latents.
        """
        arguments.choice("field", field, self.table.fields)
        return frame_sizes(self.table, field)

    def select(self, indices_or_mask: ArrayLike | slice) -> Self:
        """A view of some episodes. It is a source itself, and nothing is copied.

            long_ones = source.select(source.lengths >= 100)

        Args:
            indices_or_mask: Episode numbers, in the order that the view is to have, a slice, or a bool for each one.
        """
        given = indices_or_mask
        chosen = np.arange(len(self))[given] if isinstance(given, slice) else np.asarray(given)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
            found = f"{chosen.dtype} of shape {chosen.shape}" if chosen.ndim else f"a {type(given).__name__}"
            raise UsageError(
                f"select takes a list of episode numbers or a mask, not {found}. To choose by a value, make a mask, as "
                "in source.select(source.reduce('reward', 'sum') > 0)."
            )
        if chosen.dtype == bool:
            if len(chosen) != len(self):
                raise UsageError(f"The mask has {len(chosen):,} entries, but the source has {len(self):,} episodes.")
            chosen = chosen.nonzero()[0]
        if len(outside := chosen[(chosen >= len(self)) | (chosen < -len(self))]):
            raise RangeError(f"There is no episode {outside[0]}: the source has {len(self):,}.")
        chosen = np.arange(len(self))[chosen.astype(int)]
        view = self._over(self.table.select(chosen), self.constraints.of_episodes(chosen))
        view.split_history = self.split_history.of_episodes(chosen)
        return view

    def select_starts(self, starts: str | ArrayLike | Iterable[ArrayLike | Iterable[tuple[int, int]]]) -> Self:
        """A view whose windows start only at some steps. They still reach beyond those, into the whole episode.

            moving = source.select_starts("is_moving")
            transitions = source.select_starts("~is_last")
            early = source.select_starts([[(0, length // 2)] for length in source.lengths])

        A start must also be valid for the window. A second call keeps the starts that both select.

        Args:
            starts: The name of a per-step bool field, which is read once; with "~" before it, the steps where it is
                false. Or each episode's list of `(first, stop)`, each episode's mask, or one mask of all steps.
        """
        given = SamplingConstraints(starts=starts_of(self, starts))
        return self._over(self.table, self.constraints.combined(given))

    def weighted(self, weights: ArrayLike) -> Self:
        """A view in which some episodes are sampled more often than others. A second call multiplies the weights.

            mostly_successes = source.weighted(np.where(source.column("success"), 5, 1))

        Args:
            weights: For each episode, a factor on the share that the sampling mode gives it. 0 leaves it out, also
                of goals and statistics.
        """
        given = SamplingConstraints(weights=constraints.checked_weights(weights, len(self)))
        return self._over(self.table, self.constraints.combined(given))

    def with_columns(self, columns: Mapping[str, Any]) -> Self:
        """A view with more per-episode fields, or with other values for some. Its ids and states are the same.

            captioned = source.with_columns({"caption": texts, "embedding": np.load("t5.npy", mmap_mode="r")})

        Args:
            columns: By name, a value for each episode: numbers, texts or arrays. They are copied, unless they are a
                read-only array.
        """
        return self._over(with_columns(self.table, columns), self.constraints)

    def with_attributes(self, attributes: Mapping[str, Any]) -> Self:
        """A view with more attributes, or with other values for some. The dataset is not changed.

            corrected = source.with_attributes({"names": {"action": ["shoulder", "elbow", "gripper"]}})

        Args:
            attributes: The values by name.
        """
        given = copy.deepcopy(dict(arguments.mapping("attributes", attributes)))
        return self._over(replace(self.table, attributes=self.table.attributes | given), self.constraints)

    def split(
        self, fractions: Mapping[str, float], seed: int = 0, by: str | None = None, *, order: str | None = None
    ) -> dict[str, Self]:
        """Disjoint views by name. An episode's split follows from its id, so adding other episodes moves none.

            splits = source.split({"train": 0.9, "val": 0.1})

        A clip goes with the episode that it was cut from.

        Args:
            fractions: Each split's share of the episodes. The sizes come out near these, not exactly.
            seed: Another seed gives other splits.
            by: A per-episode field that decides in place of the id, so that episodes with one value stay together.
            order: In which the splits take their shares. The default, "largest", goes by size, and by name only among
                equal ones. "given" is the dict's order, and "sorted" that of the names.
        """
        if by is None and order != splits.SORTED and self.table.lacks_parents():
            raise UsageError(
                f"{self.path} comes from a transform in an earlier release, which did not store which episodes are "
                "clips of one recording, so those would fall into different splits. Convert the recordings again, or "
                "split `by` a field that their clips share. If it cut no clips, order='sorted' splits it as before."
            )
        keys = self.parents if by is None else splits.group_keys(self.column(by))
        views = {}
        for name, (mask, history) in splits.assign(keys, fractions, seed, self.split_history, order).items():
            views[name] = self.select(mask)
            views[name].split_history = history
        return views

    def join(self, other: "EpisodeSource") -> Self:
        """These episodes with another source's fields too, matched by id.

            frames_and_tokens = pipeline.EpisodeSource("data/frames").join(pipeline.EpisodeSource("data/tokens"))

        Nothing is copied. The selected starts and weights of both apply.

        Args:
            other: A source with these episodes and maybe more, in any order. Where both have a field, its values win.
        """
        chosen = matches(self.table, _checked_source("join", other).table)
        both = self.constraints.combined(other.constraints.of_episodes(chosen))
        return self._over(joined(self.table, other.table.select(chosen)), both)

    def stats(self, fields: str | Iterable[str] | None = None, *, frames: int = 1000, seed: int = 0) -> Statistics:
        """Statistics of the recorded values, for `Normalize`. Padded steps and episodes of weight 0 do not count.

            source.stats(["action"])["action"].mean

        Args:
            fields: The name of a field, or several. The default is all numeric ones but images.
            frames: How many frames to sample for an image field, whose statistics are per channel.
            seed: Decides which frames those are.
        """
        weights = self.constraints.weights
        counted = self if weights is None else self.select(weights > 0)
        return compute.statistics(counted, counted.table.padded, counted.table.name_of, fields, frames, seed)

    def close(self) -> None:
        """Closes the shards that are open, as leaving a `with` block does.

            source.close()

        The source stays usable, and opens them again when it must.
        """
        self.table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # What is cached would make a pickle large.
        return {name: getattr(self, name) for name in ("table", "constraints", "split_history", "excluded")}


def concat(sources: Iterable[EpisodeSource]) -> EpisodeSource:
    """One source of the episodes of several, in turn.

        everything = pipeline.concat([pipeline.EpisodeSource("data/monday"), pipeline.EpisodeSource("data/tuesday")])

    Nothing is copied. To weight the sources, or to combine unlike ones, use a `Mixture`.

    Args:
        sources: Sources that have the same fields, in any codecs, and list their joints in one order.
    """
    if isinstance(sources, EpisodeSource | Mapping | str) or not isinstance(sources, Iterable):
        raise UsageError(f"concat takes a list of sources, as in concat([a, b]), not {sources!r}.")
    parts = [_checked_source("concat", source) for source in sources]
    if not parts:
        raise UsageError("concat needs at least one source.")
    limits = constraints.concatenated([(part.constraints, part.lengths) for part in parts])
    result = parts[0]._over(concatenated([part.table for part in parts]), limits)
    check_joint_order([part.table for part in parts])
    result.split_history = splits.concatenated([(part.split_history, len(part)) for part in parts])
    return result


def _checked_source(function: str, source: object) -> EpisodeSource:
    if not isinstance(source, EpisodeSource):
        raise UsageError(f"{function} takes EpisodeSources, but found {source!r}. Use EpisodeSource(path).")
    return source


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def _integers(what: str, given: ArrayLike, ndim: int) -> Array:
    expected = "a list of integers" if ndim == 1 else "equally long lists of integers, one for each episode"
    try:
        array = np.asarray(given)
    except ValueError:
        raise UsageError(f"{what} must be {expected}.") from None
    if array.shape == (0,):
        return np.zeros((0,) * ndim, np.int64)
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"{what} must be {expected}, not {array.dtype} of shape {array.shape}.")
    return np.ascontiguousarray(array, np.int64)
