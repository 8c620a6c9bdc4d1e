"""One Minari dataset: its description, its episodes and what they have in common."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from converters.model.inputs import Input
from converters.readers import damage
from converters.readers.metadata import count
from converters.readers.minari import arrow, hdf5
from converters.readers.minari.storage import EpisodeStorage
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field

METADATA = "metadata.json"
IS_LAST = "is_last"
_MOST_MISSING = 1 << 20


class MinariDataset(NamedTuple):
    metadata: dict[str, Any]
    numbers: list[int]
    missing: list[int]
    attributes: dict[int, dict[str, Any]]  # of the episodes, where they can be read
    columns: list[str]
    per_episode: dict[str, Field]
    uneven: tuple[str, ...]  # attributes of which not every episode has one value


def data_format(metadata: dict[str, Any]) -> str:
    return str(metadata.get("data_format", "hdf5"))


@contextlib.contextmanager
def opened(given: Input, metadata: dict[str, Any]) -> Iterator[EpisodeStorage]:
    with contextlib.ExitStack() as files:
        if (kind := data_format(metadata)) == "hdf5":
            yield hdf5.Hdf5Storage(files.enter_context(damage.watched(given.companion(hdf5.FILE))), files)
        elif kind in ("arrow", "parquet"):
            yield arrow.ArrowStorage(given, metadata, files)
        else:
            raise DataError(f"its data_format is {kind!r}, and only hdf5, arrow and parquet can be read.")


def describe(given: Input) -> MinariDataset:
    # Before 0.5, the description was in the HDF5 file.
    metadata = given.companion(METADATA).location.read_json() if METADATA in given.companions else {}
    total, attributes = count("total_episodes", metadata.get("total_episodes", 0)), {}
    with opened(given, metadata) as storage:
        numbers = storage.numbers()
        columns = _usual_columns(storage, numbers)
        for number in numbers:
            with contextlib.suppress(DataError):  # it is raised again in the episode's turn
                attributes[number] = storage.attributes(number)
        keys = {key for own in attributes.values() for key in own}
        # An episode that was cut off must not cost the others their attributes.
        voters = [own for n, own in attributes.items() if own.keys() == keys or "rewards" in _names(storage, n)]
    limits.check("The number of fields", len(keys), limits.FIELDS)
    limits.check("The number of missing episodes", total - len(numbers), _MOST_MISSING)
    # A subset may keep its episodes' numbers, so one is missing only if there are too few.
    missing = sorted(set(range(total)) - set(numbers)) if len(numbers) < total else []
    fields = {key: _field(key, [own.get(key) for own in voters]) for key in sorted(keys - {"total_steps"})}
    even = {key: field for key, field in fields.items() if field and key not in (*columns, IS_LAST)}
    uneven = tuple(k for k in fields if k not in even and any(own.get(k) not in (None, "None") for own in voters))
    return MinariDataset(metadata, numbers, missing, attributes, columns, even, uneven)


def _names(storage: EpisodeStorage, number: int) -> list[str]:
    with contextlib.suppress(DataError):
        return list(storage.columns(number))
    return []


def _usual_columns(storage: EpisodeStorage, numbers: list[int]) -> list[str]:
    """Those on which two episodes agree, of which the first ones lie far apart."""
    votes, problems = Counter[tuple[str, ...]](), []
    for number in dict.fromkeys([*numbers[:: max(len(numbers) // 3, 1)], *numbers]):
        try:
            names = tuple(sorted(storage.columns(number)))
        except DataError as error:
            problems.append(str(error))
            continue
        votes[names] += "rewards" in names
        if votes[names] == 2:
            break
    if not votes:
        raise DataError(f"it has no episode that can be read. {some(problems, 1) or 'Fetch the rest.'}")
    return list(max(votes, key=lambda names: (votes[names], len(names))))


def _field(key: str, values: list[Any]) -> Field | None:
    kinds = set(map(type, values))
    if kinds == {int}:
        # Seeds that Minari draws have 64 bits.
        dtype = np.uint64 if min(values) >= 0 and (key == "seed" or max(values) >= 1 << 63) else np.int64
        fits = np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max
        return Field(dtype, per_step=False) if fits else None
    if kinds and kinds <= {int, float}:
        return Field(np.float64, per_step=False)
    return Field(kinds.pop(), per_step=False) if kinds in ({bool}, {str}) and set(values) != {"None"} else None
