"""A log in CSV, as programs and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from typing import Any

from converters.model.refusals import BadInput, Fix
from converters.model.sidecars import Key
from pipeline.base.errors import DataError

_SEPARATORS = ("\t", ";", "|", ",")
_MISSING = frozenset(["", "na", "n/a", "#n/a", "null", "none"])
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_NUMBER = re.compile(r"(?i)[-+]?((0|[1-9][0-9]{0,17})([.,][0-9]*)?(e[-+]?[0-9]+)?|[.,][0-9]+|nan|inf(inity)?)")
_LONG_INTEGER = re.compile(r"-?[1-9][0-9]{18}")  # as times in nanoseconds are
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_FORMATTED = re.compile(r"\(?[-+$€£\u2212]*\s?[0-9][0-9.,'\u2019\s]*[%$€£-]?\)?")
_PLAIN_TEXT = re.compile(r"[0-9]+|[0-9]+(\.[0-9]+){2,}")  # a code or a version


def records(text: str, texts: Collection[Key]) -> list[dict[str, Any]]:
    """A record for each row. Rows of numbers without a header, as np.savetxt writes them, are vectors."""
    separator, rows = _rows(text)
    if not rows:
        return []
    first, lines = rows[0][1], [line for line, _ in rows]
    for line, row in rows:
        if len(row) != len(first):
            problem = f"line {line:,} has {len(row)} values, but line {rows[0][0]:,} has {len(first)}."
            raise BadInput(
                problem, remedy="Or give it one header row, with nothing above it, and a row for each frame."
            )
    are_numbers = all(map(_NUMBER.fullmatch, first))
    if are_numbers and (len(first) == 1 or first != [str(number) for number in range(len(first))]):  # pandas' names
        columns = [_column("", own, lines, separator) for own in zip(*(row for _, row in rows), strict=True)]
        return [{"": list(row) if len(row) > 1 else row[0]} for row in zip(*columns, strict=True)]
    names = [first[0].removeprefix("#").strip(), *first[1:]]
    found = {}
    for place, (name, *cells) in enumerate(zip(names, *(row for _, row in rows[1:]), strict=True)):
        if not name and not any(cells):
            continue
        if (not name and place) or name in found:
            what = f"two columns named {name!r}" if name else f"no name for column {place + 1}"
            raise DataError(f"its header, line {rows[0][0]:,}, has {what}. The first row must name each column once.")
        name = name or "index"  # as pandas writes it
        found[name] = cells if (name,) in texts else _column(name, cells, lines[1:], separator)
    return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]


def _rows(text: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """The separator, and the rows that hold anything with their lines' numbers."""
    if stated := re.match(r"sep=(.)\n", text):  # for Excel
        text = text[stated.end() - 1 :]
    header = re.sub(r'"[^"]*"', "", text.lstrip()).partition("\n")[0]
    separator = stated[1] if stated else next((own for own in _SEPARATORS if own in header), "")
    if not separator and (header.startswith("# ") or all(map(_NUMBER.fullmatch, header.split()))):
        text, separator = re.sub(r"(?m)^#? *| +$", "", text), " "
    if not separator:  # one column, in which a comma is a decimal one or shows that the first line is a title
        separator = "\t" if all(map(_NUMBER.fullmatch, text.strip().partition("\n")[2].split())) else ","
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise DataError(f"line {reader.line_num:,} is not valid CSV ({error}).") from None
    return separator, [(line, row) for line, row in rows if any(row)]


def _column(name: str, cells: Sequence[str], lines: Sequence[int], separator: str) -> list[Any]:
    def unclear(cell: str, why: str) -> BadInput:
        problem = f"line {lines[cells.index(cell)]:,} has {cell!r} in the column {name!r}, {why}."
        fixes = [Fix("to keep that column as text", fields={name: "text"})] if name else []
        return BadInput(problem, fixes=fixes, remedy="Or write numbers as in 1234.5, and leave missing ones empty.")

    given = {cell for cell in cells if cell.lower() not in _MISSING}
    values: dict[str, Any]
    if all(_INTEGER.fullmatch(cell) or _LONG_INTEGER.fullmatch(cell) for cell in given):
        values = {cell: int(cell) for cell in given}
    elif all(cell.lower() in ("true", "false") for cell in given):
        values = {cell: cell.lower() == "true" for cell in given}
    elif all(map(_NUMBER.fullmatch, given)):
        commas = [cell for cell in cells if "," in cell]
        may_be_thousands = separator != ";" and all(map(_THOUSANDS.fullmatch, commas))
        if commas and (may_be_thousands or any("." in cell for cell in given)):
            raise unclear(commas[0], "whose comma may mark decimals or thousands")
        values = {cell: float(cell.replace(",", ".")) for cell in given}
    else:
        odd = [cell for cell in cells if cell in given and not _NUMBER.fullmatch(cell)]
        is_stray = 2 * len(odd) < sum(cell in given for cell in cells)  # as #DIV/0! or a row of units is
        if (is_stray or all(map(_FORMATTED.fullmatch, odd))) and not all(map(_PLAIN_TEXT.fullmatch, odd)):
            raise unclear(odd[0], "which is no plain number")
        return list(cells)
    return [values.get(cell) for cell in cells]
