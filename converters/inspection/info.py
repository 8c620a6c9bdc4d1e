"""`episodes info`: what a dataset holds, from its manifest and index alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from converters.conversion import keyframes, linked
from converters.conversion.terminal import field_table, size_text, table
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.files.paths import Paths
from pipeline.sources.source import EpisodeSource
from pipeline.statistics.results import Statistics
from pipeline.store.toolkit import Contents, Field

_BINS = 10
_BAR = 40
_DIMENSIONS = 16
_STATISTICS = ("mean", "std", "min", "p01", "p99", "max")


def describe(directory: Location, linked_root: Paths | None = None) -> dict[str, Any]:
    contents, source = Contents(directory), EpisodeSource(directory, linked_root=linked_root)
    lengths = source.lengths if len(source) else np.zeros(1, np.int64)
    stored, rates = contents.stored_bytes, source.fps[~np.isnan(source.fps)]
    return {
        "path": source.path,
        "episodes": len(source),
        "steps": int(lengths.sum()),
        "shards": contents.shard_count,
        "bytes": contents.shard_bytes,
        "fingerprint": source.fingerprint,
        "fields": {name: {**f.to_json(), "stored_bytes": stored.get(name, 0)} for name, f in source.fields.items()},
        "lengths": {
            "min": int(lengths.min()),
            "median": float(np.median(lengths)),
            "mean": float(lengths.mean()),
            "max": int(lengths.max()),
            "histogram": _histogram(source.lengths) if len(source) else [],
        },
        "video": {name: keyframes.describe(tallies) for name, tallies in contents.video.items()},
        "linked": linked.describe(contents, source),
        "fps": {"min": float(rates.min()), "max": float(rates.max())} if len(rates) else None,
        "skipped": sum(addition.conversion.get("skipped", 0) for addition in contents.additions),
        "attributes": source.attributes,
        "executor": source.table.executor,
    }


def _histogram(lengths: Array) -> list[dict[str, int]]:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // _BINS + 1
    counts = np.bincount((lengths - low) // width).tolist()
    return [
        {"from": low + i * width, "to": min(low + (i + 1) * width - 1, high), "episodes": n}
        for i, n in enumerate(counts)
    ]


def lines(info: dict[str, Any]) -> Iterator[str]:
    fields, lengths = info["fields"], info["lengths"]
    yield info["path"]
    yield (
        f"  {info['episodes']:,} episodes, {info['steps']:,} steps, {size_text(info['bytes'])} in {info['shards']:,} "
        f"shards, fingerprint {info['fingerprint']}"
    )
    yield from (f"  {line}" for line in linked.lines(info["linked"]))
    yield f"  Executor: {info['executor']}"
    if info["skipped"]:
        yield f"  The conversion skipped {info['skipped']:,} bad records."
    yield from (f"  {name}: {value}" for name, value in info["attributes"].items())
    yield ""
    specs = {name: Field.from_json(f) for name, f in fields.items()}
    yield from field_table(specs, {name: f["stored_bytes"] for name, f in fields.items()})
    yield from (f"  {line}" for name, about in info["video"].items() for line in keyframes.lines(name, about))
    if info["fps"]:
        rates = dict.fromkeys(f"{rate:.4g}" for rate in info["fps"].values())
        yield f"  Frame rate: {' to '.join(rates)} steps a second"
    yield ""
    yield f"  Lengths: {lengths['min']:,} to {lengths['max']:,} steps, median {lengths['median']:,g}"
    most = max((row["episodes"] for row in lengths["histogram"]), default=1)
    rows = []
    for row in lengths["histogram"]:
        span = f"{row['from']:,}" + (f"-{row['to']:,}" if row["to"] > row["from"] else "")
        rows.append([span, f"{row['episodes']:,}", "#" * -(-_BAR * row["episodes"] // most)])
    yield from table(rows)


def statistics_lines(result: Statistics, in_full: bool) -> list[str]:
    """A row for each dimension. Unless `in_full`, a wide field shows only its first."""
    rows = [["field", *_STATISTICS, "values", "not finite"]]
    for name, own in result.items():
        places = list(np.ndindex(own.mean.shape))
        for place in places if in_full else places[:_DIMENSIONS]:
            values = [f"{own[key][place]:.4g}" for key in _STATISTICS]
            counts = [f"{own.count[place]:,}", f"{own.nan_count[place] + own.inf_count[place]:,}"]
            rows.append([name + str(list(place)) * bool(place), *values, *counts])
        if not in_full and len(places) > _DIMENSIONS:
            rows.append([f"{name}: --field shows {len(places) - _DIMENSIONS:,} more", *[""] * (len(rows[0]) - 1)])
    return table(rows)
