"""Finds the flags that a refusal suggests. Readers word them as `Pass FLAGS to PURPOSE, or FLAGS if CONDITION.`"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from converters.model.declaration import declared_in
from converters.model.options import Options

_OPTIONS = {option.flag_name: option for option in declared_in(Options).values()}
_SWITCHES = "|".join(name for name, option in _OPTIONS.items() if option.flag and option.flag.type is bool)
_VALUE = r"""(?:'[^']*'(?:"'"'[^']*')*|(?!(?:or|to|if|and)\s|--)[^\s']*[^\s'.,;:])"""
_FLAG = rf"(?:(?:{_SWITCHES})(?![\w-])|--[a-z-]+ {_VALUE})"
_SUGGESTION = re.compile(
    rf"\b(?:[Pp]ass|or|for example) ({_FLAG}(?: {_FLAG})*)( (?:to|if) [^,;]*?(?=[,;]|\.?$| or --))?"
)
_PLACEHOLDER = re.compile(r"\b(NAME|KEY|VALUE|OLD|NEW|CODEC|DTYPE|SHAPE|HxW|HxWxC)\b|--schema")

Flags = tuple[tuple[str, ...], ...]  # each a flag, with its value if it takes one


class Suggestion(NamedTuple):
    flags: Flags
    purpose: str
    is_complete: bool  # not if the user must fill something in


def sentences(message: str) -> list[str]:
    """Each with the space before it, so that they join to the message again."""
    return re.split(r"(?<=\.)(?=\s+[A-Z'-])", message)


def within(sentence: str) -> list[Suggestion]:
    found = []
    for match in _SUGGESTION.finditer(sentence):
        flags = tuple(tuple(shlex.split(text)) for text in re.findall(_FLAG, match[1]))
        is_complete = not _PLACEHOLDER.search(match[1]) and all(name in _OPTIONS for name, *_ in flags)
        found.append(Suggestion(flags, match[2] or "", is_complete))
    return found


def text_of(flags: Flags) -> str:
    return shlex.join(word for flag in flags for word in flag)


def applied(options: Options, flags: Sequence[tuple[str, ...]]) -> Options:
    """The options, as they are with these flags added to the command."""
    changes: dict[str, Any] = {}
    for name, *values in flags:
        option = _OPTIONS[name]
        assert option.flag is not None
        held, kind = changes.get(option.keyword, getattr(options, option.keyword)), option.flag.type
        if kind is list:
            new = option.flag.read(values)
            changes[option.keyword] = {**held, **new} if isinstance(held, dict) else [*held, *new]
        else:
            changes[option.keyword] = option.flag.read(True if kind is bool else kind(values[0]))
    return replace(options, **changes)
