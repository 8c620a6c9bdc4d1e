"""Refusals and their fixes, as data. They are worded here alone, and nothing reads the words."""

import glob
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from converters.model.declaration import declared_in
from converters.model.options import PATTERNS, Options
from pipeline.base.errors import DataError, UsageError

_READER_EXAMPLE = """A function from a path to its episodes converts any layout. Save one like this in my_data.py:

    import converters

    def read(path):
        for run in load(path):  # however you open such a file
            yield converters.Episode({"action": run.actions, "image": run.frames}, {"task": run.task})

Then add --reader my_data:read to the command, or reader=read to the call."""


class Pattern(str):
    """A name in a `Fix` whose wildcards are meant. In any other name they are escaped."""


@dataclass(frozen=True, init=False)
class Fix:
    """Options that may get round a refusal, by the keywords of `convert`: `Fix("to cut there", episode_id="ep")`.

    Args:
        purpose: Goes on from "Pass --flag", as in "to cut there" or "if each file is a step".
        has_placeholder: Whether the user must fill something in, as in `fields={"x": "uint8:HxWxC"}`. Any other fix
            is tried on a sample before the user sees it.
    """

    purpose: str
    has_placeholder: bool
    options: Mapping[str, Any]

    def __init__(self, purpose: str = "", has_placeholder: bool = False, **options: Any) -> None:
        for keyword in options.keys() & PATTERNS:
            options[keyword] = [n if isinstance(n, Pattern) else Pattern(glob.escape(n)) for n in options[keyword]]
        vars(self).update(purpose=purpose, has_placeholder=has_placeholder, options=options)

    def then(self, other: "Fix") -> "Fix":
        """Both, for this one's purpose."""
        return Fix(self.purpose, False, **{**self.options, **_added(self.options, other.options)})

    def applied(self, options: Options) -> Options:
        return replace(options, **_added(vars(options), self.options))

    @property
    def flags(self) -> str:
        words: list[str] = []
        for keyword, value in self.options.items():
            flag = declared_in(Options)[keyword].flag_name
            if isinstance(value, dict):
                value = [f"{name}={setting}" for name, setting in value.items()]
            for item in value if isinstance(value, list) else [value]:
                words += [flag] if item is True else [flag, str(item)]
        return shlex.join(words)

    def __str__(self) -> str:
        return f"{self.flags} {self.purpose}".strip()


def _added(held: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """As on the command line: a flag that may be repeated adds to its earlier values."""

    def both(old: Any, value: Any) -> Any:
        return {**old, **value} if isinstance(old, dict) else [*old, *value] if isinstance(old, list) else value

    return {keyword: both(held.get(keyword), value) for keyword, value in new.items()}


SKIP = Fix("to leave such episodes out", on_error="skip")
PER_IMAGE = Fix("if each image is a photo by itself", episode_per_image=True)


class Refusal(Exception):
    """Raise a `Question` or a `BadInput`.

    Args:
        problem: What was found and what was expected, in whole sentences that name no flag to pass.
        where: The file, and the place in it. While an episode is loaded it may be left out.
        fixes: The likeliest first.
        remedy: What to do that is no flag, in whole sentences.
        file: The input's path, which the sample for trying the fixes then includes. The conversion sets it.
    """

    def __init__(
        self, problem: str, where: object = "", fixes: Iterable[Fix] = (), remedy: str = "", file: str = ""
    ) -> None:
        self.problem, self.where, self.fixes, self.remedy, self.file = problem, str(where), tuple(fixes), remedy, file
        super().__init__(self.worded(f"Pass {', or '.join(map(str, self.fixes))}." if self.fixes else ""))

    def worded(self, advice: str) -> str:
        return " ".join(filter(None, [self.where and f"{self.where}:", self.problem, advice, self.remedy]))

    def at(self, where: object, file: str = "") -> Self:
        """The refusal with this place, unless it has one."""
        return type(self)(self.problem, self.where or where, self.fixes, self.remedy, self.file or file)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {**vars(self), "args": self.args}
        return type(self), (self.problem, self.where, self.fixes, self.remedy, self.file), state


class Question(Refusal, UsageError):
    """The input does not say how to read it. No episode is to blame, so --on-error skip does not get past it."""


class BadInput(Refusal, DataError):
    """One episode or file is bad. The conversion adds --on-error skip to the fixes, as for any `DataError`."""


def bad_input(error: DataError, where: object, file: str = "") -> BadInput:
    """Any error about data, with its place."""
    return (error if isinstance(error, BadInput) else BadInput(str(error))).at(where, file)


def unknown_layout(problem: str, where: object = "", fixes: Iterable[Fix] = ()) -> Question:
    return Question(problem, where, fixes, _READER_EXAMPLE)


def per_episode_or_drop(names: Iterable[str]) -> list[Fix]:
    """For fields that do not have the episode's length."""
    names = list(names)
    return [Fix("to keep that whole, as one value", per_episode=names), Fix("to leave that out", drop=names)]


ALIGN = (Fix("to cut the longer fields' last step", align="trim"), Fix("to fill up the shorter fields", align="pad"))
