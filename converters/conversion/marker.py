"""The folder in which a conversion holds its locks, and says what it is, so that only the same one carries on."""

import contextlib
import json
from typing import Any

import xxhash

from converters.conversion.signature import Signature, difference
from pipeline.files.location import Location
from pipeline.store.toolkit import APPEND, remove_if_empty

FOLDER = ".converting"  # outlives the splits' own folders of unfinished work

Record = dict[str, Any]


class Marker:
    """`mode` is the running conversion's, and `signature` says what it converts."""

    def __init__(self, out: Location, signature: Signature, mode: str) -> None:
        self.folder, self._signature, self._appends = out / FOLDER, signature, mode == APPEND
        self._file = self.folder / "signature.json"
        self._lock, self._turn = self.folder / "lock", self.folder / "turn"

    @property
    def name(self) -> str:
        """Equal for all runs that may take up each other's work."""
        identity = [self._signature.stored, self._signature.code, self._appends]
        return xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())

    def lock(self, shared: bool) -> contextlib.AbstractContextManager[bool]:
        return self._lock.lock(shared=shared)

    def turn(self) -> contextlib.AbstractContextManager[bool]:
        return self._turn.lock(wait=True)

    def read(self) -> Record | None:
        """What the conversion that began here last has recorded, unless it has ended."""
        try:
            return self._file.read_json()
        except FileNotFoundError:
            return None

    def differences(self, earlier: Record) -> list[str]:
        same_kind = (earlier.get("mode") == APPEND) == self._appends
        return difference(earlier, self._signature) + ([] if same_kind else ["use of --append"])

    def write(self, mode: str, obsolete: list[str]) -> None:
        signature = self._signature
        state = {"code": signature.code, "mode": mode, "obsolete": obsolete, "in_place": signature.is_in_place}
        self._file.write(json.dumps({**signature.stored, **state}).encode())

    def remove(self) -> None:
        self.folder.remove()

    def remove_if_unused(self) -> None:
        """Spares the file of a task that is beginning just now."""
        if self.folder.exists() and not self._file.exists():
            self._lock.remove()
            self._turn.remove()
            remove_if_empty(self.folder)
