"""The parts that a conversion's tasks write, and what each tells of the episodes that it left out."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.store.format import index
from pipeline.store.format.fields import Field
from pipeline.store.format.layout import Layout
from pipeline.store.write import commit, draft, parts
from pipeline.store.write.change import Change
from pipeline.store.write.linking import Linker
from pipeline.store.write.lossy import Lossy
from pipeline.store.write.part import Part, PartNumber
from pipeline.store.write.values import shapes_of
from pipeline.store.write.writer import EpisodeWriter

_HIGHEST_PSNR = 999.0  # JSON has no infinity


class PartWriter(EpisodeWriter):
    """Writes one part. Its tallies go into the part's own manifest, so they are finished exactly when it is.

        with PartWriter(change, part=(0, 4), fields=fields) as writer:
            writer.write(steps)

    Args:
        change: One that has been begun. If several attempts write the same part of it, the first to finish counts.
        link_root: With this, packets that know their place are not copied. It is the folder that holds the inputs.
        may_vary: Fields that come to vary in size with the first episode whose frames have another.
        settings: The keywords of `EpisodeWriter`.
    """

    def __init__(
        self, change: Change, link_root: str | None = None, may_vary: Collection[str] = (), **settings: Any
    ) -> None:
        self._change, self._may_vary = change, may_vary
        self._linker = None if link_root is None else Linker(change.directory, link_root)
        self._skipped: list[dict[str, str]] = []
        self._dropped = 0
        self.findings: dict[str, Any] = {}  # the reader's, as plain JSON
        ids = np.zeros(0, np.uint64)
        if change.base:
            ids = index.read_table(change.directory / change.base.index, change.base)["id"]
        self._old_ids, self._old_numbers = np.unique(ids, return_index=True)
        super().__init__(change.directory, **settings)

    def _begin(self, mode: str, part: PartNumber | None) -> contextlib.AbstractContextManager[draft.Draft]:
        return draft.within(self._change, part)

    def _resolve(self, steps: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Field]:
        """The `fields` are all of them, so that no part's first episode adds one of its own."""
        return {name: replace(own, codec=self._codecs.get(name, own.codec)) for name, own in self._declared.items()}

    def _with_room_for(self, steps: Mapping[str, Any], layout: Layout) -> Layout:
        fixed = {name: own for name in self._may_vary if (own := layout.fields[name]).is_fixed and name in steps}
        odd = [name for name, own in fixed.items() if any(s[:2] != own.shape[:2] for s in shapes_of(steps[name]))]
        return layout.with_any_size(odd) if odd else layout

    def _finish(self, written: Part) -> None:
        self._draft.finish_part(written)

    def add(
        self,
        pieces: Iterable[Mapping[str, Any]],
        metadata: Mapping[str, Any],
        fps: float | None,
        identify: Callable[[], tuple[int, int | None, Mapping[str, int], str]],
        spills: bool,
    ) -> int | None:
        """Writes an episode. If the dataset that is appended to has its id already, returns that episode's number.

            writer.add([steps], metadata, 30, lambda: (id, None, {}, "a.npz"), spills=False)

        Args:
            pieces: As for `write_pieces`.
            metadata: The per-episode fields by name.
            fps: The episode's steps per second.
            identify: Gives its `id`, `parent`, `padded` and `origin`, after the last piece.
            spills: Whether it may be too large for memory, and goes through a temporary file.
        """
        with self._spill_file() if spills else contextlib.nullcontext() as spill:
            layout, episode = self._encode(pieces, metadata, spill, digests=False)
            id, parent, padded, origin = identify()
            for name in self._may_vary:
                if self._layout and self._layout.fields[name] != layout.fields[name]:
                    self._written.state_frame_size(name, self._layout.fields[name].known_shape[:2])
            self._store(layout, episode, id, fps, parent, padded, origin)
        place = self._old_ids.searchsorted(np.uint64(id))
        return int(self._old_numbers[place]) if place < len(self._old_ids) and self._old_ids[place] == id else None

    def count_skipped(self, where: str, why: str) -> None:
        """Lists a bad episode by its place and its fault: `writer.count_skipped("a.npz", "It is cut short.")`."""
        self._skipped.append({"where": where, "why": why})

    def count_dropped(self) -> None:
        """Counts an episode that the transform left out."""
        self._dropped += 1

    def _conversion(self) -> dict[str, Any]:
        lossy = {name: [error, self._lossy.values[name]] for name, error in self._lossy.squared_error.items()}
        return {"skipped": self._skipped, "dropped": self._dropped, "lossy": lossy, "findings": self.findings}


class FinishedParts:
    """All the parts of a `change`, with what they `skipped` and their `findings`. Raises if one is unfinished."""

    def __init__(self, change: Change) -> None:
        self._change, self._parts = change, parts.read_parts(change)
        self._tallies = [part.manifest.conversion for part in self._parts]
        self.skipped: list[dict[str, str]] = [record for tally in self._tallies for record in tally["skipped"]]
        self.findings: list[dict[str, Any]] = [tally["findings"] for tally in self._tallies]

    def join(self, conversion: dict[str, Any]) -> None:
        """Publishes the change. The manifest gets `conversion`, with the totals of the parts' tallies."""
        lines = "".join(json.dumps(record) + "\n" for record in self.skipped).encode()
        dropped = sum(tally["dropped"] for tally in self._tallies)
        totals = {"skipped": len(self.skipped), "dropped": dropped, "psnr": self._psnr()}
        commit.publish(self._change, parts.merge(self._change, self._parts, {**conversion, **totals}, lines))

    def _psnr(self) -> dict[str, float]:
        lossy = Lossy()
        for tally in self._tallies:
            for name, (error, count) in tally["lossy"].items():
                lossy.squared_error += Counter({name: error})
                lossy.values += Counter({name: count})
        return {name: min(value, _HIGHEST_PSNR) for name, value in lossy.psnr().items()}
