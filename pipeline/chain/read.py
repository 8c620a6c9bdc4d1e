"""`ReadWindows`."""

from collections.abc import Iterable

import grain
import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.chain.joining import Joiner
from pipeline.chain.plan import Plan
from pipeline.chain.source_reader import SourceReader
from pipeline.ops.batch import Batch
from pipeline.sampling.window import Window, as_window
from pipeline.sources.mixture import Mixture, components_of
from pipeline.sources.source import EpisodeSource


class ReadWindows(grain.transforms.Map):
    """Maps a `Plan` to a `Batch`. `fields` defaults to every numeric field of a fixed shape."""

    def __init__(
        self,
        source: EpisodeSource | Mixture,
        window: int | Window,
        fields: str | Iterable[str] | None = None,
        *,
        provenance: bool = False,
    ) -> None:
        window, components = as_window(window), components_of(source)
        self._provenance, mixed = provenance, isinstance(source, Mixture)
        schemas = [part.schema for part in components]
        known = {name: field for schema in schemas for name, field in schema.items()}
        for name in window.offsets:
            arguments.choice("field in offsets", name, known)
            if not known[name].per_step:
                raise UsageError(f"{name!r} has one value per episode, so it takes no offsets. Remove them.")
        names = None if fields is None else arguments.names(fields, None if mixed else known)
        self._readers = [SourceReader(part, window, names) for part in components]
        self._joiner = Joiner(self._readers) if mixed else None
        if self._joiner:
            for name in arguments.names(names or (), {**known, **self._joiner.template}):
                if name not in self._joiner.template and not any(name in reader.fields for reader in self._readers):
                    raise UsageError(
                        f"No source gives {name!r}: Mixture's `fields` or `absent` leave it out everywhere."
                    )

    def map(self, element: Plan) -> Batch:
        if self._joiner:
            batch = self._joiner.read(element)
        else:
            batch = self._readers[0].read(element.sample, element.episode, element.start, element.seed)
        extra = {"_valid": element.valid} if element.finite else {}
        if self._joiner:
            extra["_source"] = element.source.astype(np.int32)
        if self._provenance:
            lengths = np.zeros_like(element.episode)
            for number, reader in enumerate(self._readers):
                rows = element.valid & (element.source == number)
                lengths[rows] = reader.component.source.lengths[element.episode[rows]]
            extra |= {"_episode": element.episode, "_start": element.start, "_length": lengths}
        batch.update(extra)
        batch.per_step.update(dict.fromkeys(extra, False))
        return batch

    def sample_plan(self, rows: int, finite: bool) -> Plan:
        """A plan of no rows or one, to try transforms on."""
        zeros = np.zeros(rows, np.int64)
        return Plan(zeros, zeros, zeros + (rows and self._readers[0].longest), zeros, 0, finite)
