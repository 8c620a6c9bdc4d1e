"""How an option is declared: one field of a dataclass gives its keyword, its check and its flag."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast, get_args, get_origin

Given = TypeVar("Given")
Held = TypeVar("Held")
P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


def as_given(value: Any) -> Any:
    return value


class Flag(NamedTuple):
    """An option on the command line. A flag of type `list` may be repeated, and one of type `bool` takes no value."""

    metavar: str
    help: str
    type: type = str
    read: Callable[[Any], Any] = as_given  # from the flag's value to the keyword's
    name: str | None = None  # if it is not the keyword with dashes
    default: str | None = None  # if it is not written like the keyword's


def switch(help: str, read: Callable[[bool], bool] = bool, name: str | None = None) -> Flag:
    return Flag("", help, bool, read, name)


class Option(Generic[Given, Held]):
    """A dataclass field that is passed as `Given`, and is held as the `Held` that `check` makes of that.

    `check` must accept its own result, since copies and stored options pass through it again.
    """

    def __init__(self, default: Given, flag: Flag | None = None, check: Callable[[Given], Held] = as_given) -> None:
        self.default, self.flag, self._check = default, flag, check

    def __set_name__(self, owner: type, keyword: str) -> None:
        self.keyword = keyword

    @property
    def flag_name(self) -> str:
        return (self.flag and self.flag.name) or "--" + self.keyword.replace("_", "-")

    def __get__(self, instance: object, owner: type) -> Held:
        # A dataclass asks the class for the field's default.
        return cast(Held, self.default if instance is None else vars(instance)[self.keyword])

    def __set__(self, instance: object, value: Given) -> None:
        vars(instance)[self.keyword] = self._check(value)


def declared_in(owner: type) -> dict[str, Option[Any, Any]]:
    """A dataclass's options by keyword, in order."""
    found = {field.name: inspect.getattr_static(owner, field.name, None) for field in dataclasses.fields(owner)}
    return {keyword: option for keyword, option in found.items() if isinstance(option, Option)}


def with_arguments_of(make: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Gives a function of one dataclass the arguments that make it, for callers, `help` and type checkers alike."""

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        parameters = [_as_documented(parameter) for parameter in inspect.signature(make).parameters.values()]
        public = inspect.signature(function).replace(parameters=parameters)

        @functools.wraps(function)
        def call(*args: P.args, **keywords: P.kwargs) -> R:
            try:
                public.bind(*args, **keywords)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(make(*args, **keywords))

        call.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": public.return_annotation}
        vars(call)["__signature__"] = public
        return call

    return decorate


def _as_documented(parameter: inspect.Parameter) -> inspect.Parameter:
    if get_origin(parameter.annotation) is not Option:
        return parameter
    given, _ = get_args(parameter.annotation)
    return parameter.replace(annotation=given)
