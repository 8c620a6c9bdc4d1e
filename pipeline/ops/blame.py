"""Says on which episode a transform raised an error or gave a warning. The error keeps its type and its traceback."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline.base.errors import OutageError, mark_episode_named, names_episode
from pipeline.base.threads import CancelledError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.spec import VALID

_NOT_OF_DATA = OutageError, InterruptedError, CancelledError, MemoryError


def wants_episode(error: Exception) -> bool:
    return not names_episode(error) and not isinstance(error, _NOT_OF_DATA)


def note_row(error: Exception, rows: Array, attempt: Callable[[Array], object], name: Callable[[Array], str]) -> None:
    """For an error of a whole batch. Finds the first of `rows` that raises it, by making `attempt`s on halves."""

    def fails(some: Array) -> bool:
        try:
            attempt(some)
        except Exception as again:
            return type(again) is type(error)
        return False

    found = rows
    while len(found) > 1:
        left, right = np.array_split(found, 2)
        found = left if fails(left) else right
    if len(rows) > 1 and not fails(found):  # it takes several rows, or came by chance
        _note(error, name(rows))
    elif len(rows):
        is_one_of_several = found[0] != rows[-1] and fails(rows[rows > found[0]])
        _note(error, name(found) + ", and on later rows of its batch too" * bool(is_one_of_several))


def _note(error: Exception, where: str) -> None:
    error.add_note(f"It was raised on {where}.")
    mark_episode_named(error)


@contextlib.contextmanager
def noting_row(batch: Any, run: Callable[[Batch], object]) -> Iterator[None]:
    """Around `run(batch)`, or work that fails alike."""
    try:
        yield
    except Exception as error:
        if isinstance(batch, Batch) and (name := batch.name_samples) and wants_episode(error):
            count = len(batch.samples)
            rows = np.flatnonzero(batch[VALID]) if VALID in batch else np.arange(count)
            # As many rows as ever, since a transform may count on that.
            note_row(
                error, rows, lambda some: run(batch.of_rows(np.resize(some, count))), lambda r: name(batch.samples[r])
            )
        raise


class UserCall:
    """Around a user's code that works on a batch or, once that is set, on its `row`."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.row: int | None = 0 if len(batch.samples) == 1 else None

    def where(self) -> str | None:
        name, samples = self._batch.name_samples, self._batch.samples
        return name(samples if self.row is None else samples[[self.row]]) if name and len(samples) else None

    def __enter__(self) -> "UserCall":
        # `catch_warnings` is not safe in threads, and whoever has used it since may have put the old hook back.
        if getattr(warnings.showwarning, "func", None) is not _show_warning:
            warnings.showwarning = functools.partial(_show_warning, warnings.showwarning)
        self._outer, _running.call = _running.call, self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _running.call = self._outer

        if (
            self.row is not None
            and isinstance(error, Exception)
            and not names_episode(error)
            and (where := self.where())
        ):
            _note(error, where)


class _Running(threading.local):
    call: UserCall | None = None


_running = _Running()


def _show_warning(show: Callable[..., None], message: Warning | str, *details: Any, **more: Any) -> None:
    """It runs after the filters, so they match the user's own words, and show a repeated warning only once."""
    call, _running.call = _running.call, None  # `show` may lead here again
    try:
        if call and isinstance(message, Warning) and (where := call.where()):
            # Without its __init__, which may take anything.
            named = type(message).__new__(type(message), f"{str(message).rstrip('.')}. It was given on {where}.")
            vars(named).update(vars(message))
            message = named
        show(message, *details, **more)
    finally:
        _running.call = call
