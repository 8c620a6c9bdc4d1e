"""The errors and warnings that this package raises on purpose."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

from pipeline.base.extras import install_command


class DataError(ValueError):
    """A file or a value is damaged, or is not what it claims to be.

        try:
            episode = source.read(7)
        except pipeline.DataError as error:
            print(error)  # names the shard and the episode

    It is a `ValueError`. A disk or a network that fails raises `OSError` instead.
    """


class UsageError(ValueError):
    """A call cannot work with the arguments it was given.

        pipeline.Window(4, starts="all")  # UsageError: ... Add pad='edge' or pad='zero'.

    It is a `ValueError`.
    """


class NotFoundError(UsageError, FileNotFoundError):
    """A path names nothing."""


class RangeError(UsageError, IndexError):
    """There is no such episode, step or batch."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


class OutageError(OSError):
    """A request failed again and again, until its time was up."""


class DataWarning(UserWarning):
    """Some of the data is left out.

        warnings.simplefilter("error", pipeline.DataWarning)

    That turns each such warning into an error.
    """


def mark_episode_named(error: Exception) -> Exception:
    """So that nobody further up looks for the episode again."""
    vars(error)["_names_episode"] = True
    return error


def names_episode(error: Exception) -> bool:
    return "_names_episode" in vars(error)


def unknown(what: str, name: object, known: Iterable[object]) -> UsageError:
    names = [str(item) for item in known]
    near = difflib.get_close_matches(str(name), names, n=1) or [n for n in names if n.endswith(f"/{name}")]
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return UsageError(f"Unknown {what} {name!r}.{hint} Choose from: {some(map(repr, names), 40) or 'nothing'}.")


def some(items: Iterable[object], most: int = 5) -> str:
    """Lists the first few items and counts the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f"Run: {install_command(extra)}"
        raise MissingExtraError(f"{purpose} needs the '{extra}' extra ({error}). {advice}") from error
