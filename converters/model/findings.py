"""What readers notice in single files as they go."""

from collections.abc import Iterable
from typing import Any


class Findings:
    """Counts the files for each remark, and names the first. `to_json` goes into manifests."""

    def __init__(self, tallies: Iterable[dict[str, Any]] = ()) -> None:
        self._found: dict[str, dict[str, Any]] = {}
        self._last_file: dict[str, str] = {}
        for tally in tallies:
            for text, about in tally.items():
                self._found.setdefault(text, {**about, "files": 0})["files"] += about["files"]

    def add(self, text: str, file: object, is_loss: bool) -> None:
        """A loss is something that the file holds and the episode does not, or that may have been misread."""
        if self._last_file.get(text) == str(file):  # another episode of the same file
            return
        self._last_file[text] = str(file)
        self._found.setdefault(text, {"first": str(file), "is_loss": is_loss, "files": 0})["files"] += 1

    def to_json(self) -> dict[str, Any]:
        return self._found

    def lines(self, only_losses: bool = False) -> list[str]:
        lines = []
        for text, about in self._found.items():
            if about["is_loss"] or not only_losses:
                more = f" and {about['files'] - 1:,} more" if about["files"] > 1 else ""
                lines.append(f"{about['first']}{more}: {text}.")
        return lines
