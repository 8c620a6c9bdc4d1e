"""Instructions and other words, wherever LeRobot and GR00T put them."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.model.inputs import Input
from converters.model.refusals import BadInput, Fix
from converters.readers.lerobot.columns import as_json, numbers_of
from converters.readers.lerobot.episodes import ListedEpisode, parsed, records
from converters.readers.metadata import count
from pipeline.base.errors import DataError
from pipeline.base.types import Array

_MODALITY = "meta/modality.json"
# By field: the column that points into a file of meta/, and that file's name.
_USUAL = {
    "task": ("task_index", "tasks"),
    "subtask": ("subtask_index", "subtasks"),
    "task_high_level": ("task_index_high_level", "tasks_high_level"),
}
FILES = [f"meta/{file}.{kind}" for _, file in _USUAL.values() for kind in ("parquet", "jsonl")]


class Lookup(NamedTuple):
    """A text field, whose `column` holds numbers of `texts`. `problem` says why there are none."""

    column: str
    texts: Mapping[int, str]
    problem: str = ""

    def values(self, name: str, table: Any) -> Array:
        try:
            if self.column not in table.column_names:
                raise DataError(f"its rows have no column {self.column!r}.")
            return np.array([self._text(name, number) for number in numbers_of(self.column, table).tolist()], object)
        except DataError as error:
            problem = error.problem if isinstance(error, BadInput) else str(error)
            raise BadInput(problem, fixes=[Fix("to do without the text", drop=[name])]) from error

    def _text(self, name: str, number: int) -> str:
        if number not in self.texts and (number != -1 or name == "task"):  # -1 marks steps that nobody has annotated
            raise DataError(f"meta/ has no text for {name} {number}.")
        return self.texts.get(number, "")

    def found_in(self, table: Any) -> set[str]:
        with contextlib.suppress(DataError):
            return set(self.values("", table))
        return set()


def lookups(given: Input, kinds: Sequence[str], columns: Sequence[str], tables: Sequence[Any]) -> dict[str, Lookup]:
    """By field. `kinds` are the endings of files, the likelier first, and `tables` some episodes' rows."""
    found = {name: _lookup(given, kinds, name) for name in _USUAL}
    for key, about in modality(given, "annotation").items():  # those with numbers may point into the tasks
        column = about.get("original_key") or f"annotation.{key}"
        if column != "task_index" and any(map((own := found["task"]._replace(column=column)).found_in, tables)):
            found[f"{column}.text"] = own
    offered = {name: own for name, own in found.items() if own.texts or own.problem}
    return {name: own for name, own in offered.items() if own.column in columns and name not in columns}


def _lookup(given: Input, kinds: Sequence[str], name: str) -> Lookup:
    column, file = _USUAL[name]
    paths = [f"meta/{file}.{kind}" for kind in kinds]
    path = next((path for path in paths if path in given.companions), paths[0] if name == "task" else "")
    texts: dict[int, str] = {}
    try:
        for place, row in enumerate(parsed(record, path) for record in (records(given, path) if path else ())):
            number = count(f"A number in {path}", row.pop(column, row.pop("task_index", place)))
            text = row.get(name, row.get("task", row.get("__index_level_0__")))
            text = as_json(row) if name == "task_high_level" else text  # a prompt, a reply, a skill and more
            if not isinstance(text, str) or texts.setdefault(number, text) != text:
                raise DataError(f"{path} has no text, or two, for {name} {number}.")
    except DataError as error:
        return Lookup(column, {}, str(error))
    return Lookup(column, texts)


def modality(given: Input, section: str) -> dict[str, dict[str, Any]]:
    """The entries of a section of GR00T's description."""
    entries = given.companion(_MODALITY).location.read_json().get(section) if _MODALITY in given.companions else {}
    return {key: own for key, own in entries.items() if isinstance(own, dict)} if isinstance(entries, dict) else {}


def untold(episode: ListedEpisode, fields: Mapping[str, Lookup], tables: Iterable[Any]) -> set[str]:
    """The episode's tasks to which none of its rows lead."""
    rest = set(episode.tasks)
    for table in tables if rest else ():
        rest.difference_update(*(lookup.found_in(table) for lookup in fields.values()))
        rest.difference_update(map(str, table["task"].to_pylist()) if "task" in table.column_names else ())
    return rest


def cast_for(values: Sequence[Any]) -> Callable[[Any], Any]:
    """What gives one type to all that the list of episodes says under one key. None is what an episode lacks."""
    kinds = set(map(type, values))
    if kinds <= {str, type(None)}:
        return _as_text
    return bool if kinds == {bool} else int if kinds == {int} else float if kinds <= {int, float} else as_json


def _as_text(value: str | None) -> str:
    return value or ""
