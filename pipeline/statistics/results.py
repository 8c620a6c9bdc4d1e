"""Statistics as values and as JSON files."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.base import arguments, jsonfile
from pipeline.base.errors import DataError, NotFoundError
from pipeline.base.types import Array
from pipeline.files import documents
from pipeline.files.paths import PathLike, locate

VERSION = 1
_COUNTS = ("count", "nan_count", "inf_count")
_VALUES = ("mean", "std", "min", "max", "p01", "p99")


@dataclass(frozen=True, eq=False)
class FieldStats:
    """One field's statistics: arrays with the shape of one step, or an entry per channel for images.

        action = source.stats(["action"])["action"]
        print(action.mean, action["std"])

    Args:
        count: The number of finite values. Only those take part.
        mean: Their mean.
        std: Their standard deviation.
        min: The least.
        max: The most.
        p01: The first percentile.
        p99: The 99th percentile.
        nan_count: The number of NaNs.
        inf_count: The number of infinities.
        rank_error: The most by which a percentile is off, as a share of the values. 0 means that it is exact.
        dtype: The field's dtype.
        channels_first: Whether the entries are for the axes before a height and a width, as in 16x?x?.
    """

    count: Array
    mean: Array
    std: Array
    min: Array
    max: Array
    p01: Array
    p99: Array
    nan_count: Array
    inf_count: Array
    rank_error: float
    dtype: str
    channels_first: bool = False

    def __getitem__(self, name: str) -> Any:
        arguments.choice("statistic", name, vars(self))
        return getattr(self, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FieldStats) and self.to_json() == other.to_json()

    def to_json(self) -> dict[str, Any]:
        document = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if not self.channels_first:
            del document["channels_first"]
        counts = {name: document[name].tolist() for name in _COUNTS}
        # JSON has no NaN, which is what a dimension without a finite value gets.
        values = {
            name: np.where(np.isfinite(document[name]), document[name], np.array(None)).tolist() for name in _VALUES
        }
        return {**document, **counts, **values}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "FieldStats":
        arrays = {name: np.array(document[name], np.int64) for name in _COUNTS}
        arrays |= {name: np.array(document[name], np.float64) for name in _VALUES}
        if len({array.shape for array in arrays.values()}) > 1:
            raise ValueError("its lists differ in length")
        rank_error, is_first = float(document["rank_error"]), bool(document.get("channels_first"))
        return cls(**arrays, rank_error=rank_error, dtype=str(document["dtype"]), channels_first=is_first)


class Statistics(Mapping[str, FieldStats]):
    """The statistics of several fields, as `source.stats` and `loader.stats` give them. It is a read-only dict.

        both = pipeline.Statistics({**source.stats(["state"]), **loader.stats(["action"])})

    Args:
        fields: A `FieldStats` by name.
    """

    def __init__(self, fields: Mapping[str, FieldStats]) -> None:
        self._fields = dict(fields)

    def __getitem__(self, name: str) -> FieldStats:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Statistics({self._fields})"

    def save(self, path: PathLike) -> None:
        """Writes them as JSON.

            source.stats(["action"]).save("stats.json")

        Args:
            path: The file's path or URL.
        """
        document = {"version": VERSION, "fields": {name: stats.to_json() for name, stats in self.items()}}
        documents.save(document, path)

    @classmethod
    def load(cls, path: PathLike) -> "Statistics":
        """Reads what `save` or `episodes stats` wrote.

            stats = pipeline.Statistics.load("stats.json")

        Args:
            path: The file's path or URL.
        """
        file = locate(path)
        if not file.exists():
            raise NotFoundError(f"{file} does not exist. Write it with `episodes stats`.")
        document = file.read_json()
        if isinstance(version := document.get("version"), int) and version > VERSION:
            raise DataError(
                f"{file} has version {version}, but this release reads {VERSION}. Upgrade episode-pipeline."
            )
        where, fields = "", {}
        try:
            for name, stats in document["fields"].items():
                where = f"in {name!r}, "
                fields[name] = FieldStats.from_json(stats)
        except jsonfile.MALFORMED as error:
            problem = f"{where}{jsonfile.explain(error)}"
            raise DataError(f"{file} is no statistics file: {problem}. Write it with `episodes stats`.") from error
        return cls(fields)
