"""A dataset that a conversion writes in parts, and what each part tells of the episodes that it left out."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pipeline.files.location import Location
from pipeline.store.format import manifest
from pipeline.store.format.manifest import Manifest
from pipeline.store.write import parts
from pipeline.store.write.encoder import Lossy
from pipeline.store.write.writer import EpisodeWriter

_HIGHEST_PSNR = 999.0  # JSON has no infinity


class PartWriter(EpisodeWriter):
    """Writes one part. Its tallies go into the part's own manifest, so they are finished exactly when it is."""

    def __init__(self, directory: Location, **settings: Any) -> None:
        super().__init__(directory, **settings)
        self._skipped: list[dict[str, str]] = []
        self._dropped = 0

    def count_skipped(self, where: str, why: str) -> None:
        self._skipped.append({"where": where, "why": why})

    def count_dropped(self) -> None:
        self._dropped += 1

    def _conversion(self) -> dict[str, Any]:
        lossy = {name: [error, self._lossy.values[name]] for name, error in self._lossy.squared_error.items()}
        return {"skipped": self._skipped, "dropped": self._dropped, "lossy": lossy}


@dataclass(frozen=True)
class Destination:
    """The directory of one dataset, in whatever state it is."""

    SKIPPED: ClassVar[str] = parts.SKIPPED  # the file that lists the bad episodes
    directory: Location

    def is_finished(self) -> bool:
        return (self.directory / manifest.NAME).exists()

    def is_begun(self) -> bool:
        return (self.directory / manifest.WORK).exists()

    def splits(self) -> list["Destination"]:
        """The datasets, finished or not, that lie directly in this directory."""
        return [Destination(self.directory / name) for name in manifest.splits_in(self.directory)]

    def shard_bytes(self) -> int:
        children = self.directory.children().items()
        return sum(stat.size for name, stat in children if stat and manifest.SHARD_NAME.fullmatch(name))

    def check_free(self, overwrite_flag: str) -> None:
        parts.check_free(self.directory, overwrite_flag)

    def remove(self) -> None:
        parts.remove_dataset(self.directory)

    def begin(self) -> None:
        """From here on, opening the directory says that it is unfinished."""
        (self.directory / manifest.WORK / "started").write(b"")

    def finished_parts(self) -> set[tuple[int, int]]:
        return parts.finished_parts(self.directory)

    def has_finished(self, part: tuple[int, int]) -> bool:
        return parts.part_file(self.directory, part, "json").exists()

    def failure_file(self, part: tuple[int, int]) -> Location:
        """Where a worker may say why it did not finish a part."""
        return parts.part_file(self.directory, part, "failure")

    def read_parts(self) -> "FinishedParts":
        return FinishedParts(self.directory, [_upgraded(part) for part in parts.read_parts(self.directory)])

    def clear_up(self) -> None:
        """Removes what was needed only until the parts were joined."""
        (self.directory / manifest.WORK).remove()


class FinishedParts:
    def __init__(self, directory: Location, manifests: list[Manifest]) -> None:
        self._directory, self._manifests = directory, manifests
        self.skipped: list[dict[str, str]] = [record for part in manifests for record in part.conversion["skipped"]]

    def join(self, conversion: dict[str, Any]) -> None:
        """Finishes the dataset. Its manifest gets `conversion`, with the totals of the parts' tallies."""
        if self.skipped:
            (self._directory / parts.SKIPPED).write(
                "".join(json.dumps(record) + "\n" for record in self.skipped).encode()
            )
        dropped = sum(part.conversion["dropped"] for part in self._manifests)
        totals = {"skipped": len(self.skipped), "dropped": dropped, "psnr": self._psnr()}
        parts.join(self._directory, self._manifests, {**conversion, **totals})

    def _psnr(self) -> dict[str, float]:
        lossy = Lossy()
        for part in self._manifests:
            for name, (error, count) in part.conversion["lossy"].items():
                lossy.squared_error += Counter({name: error})
                lossy.values += Counter({name: count})
        return {name: min(value, _HIGHEST_PSNR) for name, value in lossy.psnr().items()}


def _upgraded(part: Manifest) -> Manifest:
    """A part that release 0.1 finished has its tallies as its attributes."""
    return part if part.conversion else replace(part, conversion=part.attributes, attributes={})
