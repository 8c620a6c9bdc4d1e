"""Text for the terminal. Names come from data, so nothing is printed as markup and no escape code gets through."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TextIO

from pipeline.store.toolkit import Field


def plain(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(lines: Iterable[str], file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    for line in lines:
        print(plain(line).encode(encoding, "backslashreplace").decode(encoding), file=file)


def from_here(text: str, arguments: Iterable[str]) -> str:
    """Shortens the paths below the current folder, unless the command's `arguments` spell one of them out."""
    try:
        here = f"{os.getcwd()}/"
    except FileNotFoundError:  # the folder was removed
        return text
    if any(here in f"{argument}/" for argument in arguments):
        return text
    return re.sub(rf"(?<![^\s'(]){re.escape(here)}(?=\w)", "", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_text(size: float) -> str:
    unit = next((power for power in range(4) if size < 1000 ** (power + 1)), 4)
    return f"{size / 1000**unit:,.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def field_table(fields: Mapping[str, Field], stored: Mapping[str, int] | None = None) -> list[str]:
    rows = [["field", "type", "per", "codec", "stored" if stored else ""]]
    for name, field in fields.items():
        size = size_text(stored.get(name, 0)) if stored else ""
        rows.append([name, field.type_name, "step" if field.per_step else "episode", field.codec, size])
    return table(rows)


@contextlib.contextmanager
def progress_bar(title: str, total: int, shown: bool | None, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Gives a function that moves the bar on by some of the `unit`. By default the bar shows on a terminal only."""
    if not (sys.stderr.isatty() if shown is None else shown):
        yield lambda size: None
        return
    from rich import progress
    from rich.console import Console

    done = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()]
        if unit == "bytes"
        else [progress.MofNCompleteColumn()]
    )
    columns = (progress.BarColumn(), *done)
    with progress.Progress(title, *columns, progress.TimeRemainingColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=total)
        yield lambda size: bar.advance(task, size)
