"""What the summary tells of the inputs. A doubt that would change values is a `Question` instead."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Finding(NamedTuple):
    """A clause such as "'x' is empty, and is left out". The summary counts the files that have the same one.

    Args:
        where: By default the file of the episode that it comes with. One about all inputs has none.
        is_harmless: Whether `verify` need not repeat it.
        lost: Names for recorded data that the dataset lacks. Unless --drop matches them all, `verify` fails.
        is_uneven: Whether it says that the episode's steps are unevenly spaced, so that no --fps is true of them.
    """

    text: str
    where: str = ""
    is_harmless: bool = False
    lost: tuple[str, ...] = ()
    is_uneven: bool = False


class Tally:
    """Counts the files for each finding, and names the first. `to_json` goes into manifests."""

    def __init__(self, tallies: Iterable[dict[str, Any]] = ()) -> None:
        self._found: dict[str, dict[str, Any]] = {}
        self._last_place: dict[str, str] = {}
        for tally in tallies:
            for text, about in tally.items():
                self._found.setdefault(text, {**about, "files": 0})["files"] += about["files"]

    def add(self, *findings: Finding) -> "Tally":
        for text, where, *_ in findings:
            if self._last_place.get(text) != where:  # else it is another episode of the same file
                self._last_place[text] = where
                self._found.setdefault(text, {"first": where, "files": 0})["files"] += 1
        return self

    def to_json(self) -> dict[str, Any]:
        return self._found

    def lines(self) -> list[str]:
        lines = []
        for text, about in self._found.items():
            more = f" and {about['files'] - 1:,} more" if about["files"] > 1 else ""
            lines.append(f"{about['first']}{more}: {text}." if about["first"] else f"{text}.")
        return lines
