"""Tells a damaged file, which may be skipped, from a disk or a network that fails, which must stop the run.

Libraries raise OSError for both. Some hide a failed read altogether, and take it for the end of the file.
"""

import contextlib
import errno
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

from converters.model.inputs import Input
from pipeline.base.errors import DataError, UsageError

# What the system answers when a damaged file sends a library to a place that no file has.
_BAD_ADDRESS = (0, errno.EINVAL, errno.EOVERFLOW, errno.EFBIG)
_HDF5_ERRNO = re.compile(r"\berrno = ([0-9]+), error message")
_RIEGELI_CALL = re.compile(r"\b(open|p?read|fstat)\(\) failed: (?!Invalid argument)")


class ReadError(OSError):
    """The bytes could not be fetched. Nothing is known of the data itself."""

    has_surfaced = False  # whether it got out of the library that was reading


class _Watched:
    """A file that remembers its first failed read."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self.seek, self.tell = file.seek, file.tell
        self.failure: ReadError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> Any:
        return self._watch(self._file.read, size)

    def readinto(self, buffer: Any) -> Any:
        return self._watch(cast(Any, self._file).readinto, buffer)

    def _watch(self, read: Callable[[Any], Any], argument: Any) -> Any:
        if self.failure:  # a library that goes on would wait out the retries once more
            raise self.failure
        try:
            return read(argument)
        except OSError as error:
            if error.errno in _BAD_ADDRESS and "://" not in self._name:
                raise
            self.failure = ReadError(str(error) if self._name in str(error) else f"{self._name}: {error}")
            raise self.failure from error


@contextlib.contextmanager
def watched(given: Input) -> Iterator[BinaryIO]:
    """Opens a file for a library. If a read fails, the block ends in that failure, whatever the library made of it."""
    with given.open() as file:
        source = _Watched(file, str(given))
        try:
            yield cast(BinaryIO, source)
        except Exception as error:
            if source.failure is None or error is source.failure:
                raise
            raise source.failure from source.failure.__cause__
        else:
            if source.failure and not source.failure.has_surfaced:
                raise source.failure
        finally:
            source.failure = None  # through its traceback HDF5 would hold the file for good, and crash at exit


def raise_if_unread(error: BaseException) -> None:
    """Raises the failed read behind a library's error, if there is one. Some read by path, and only say so in words."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ReadError):
            cause.has_surfaced = True
            raise cause
        number = _HDF5_ERRNO.search(str(cause))
        if (number and int(number[1]) not in _BAD_ADDRESS) or _RIEGELI_CALL.search(str(cause)):
            raise ReadError(" ".join(str(cause).split())) from cause
        cause = cause.__context__


@contextlib.contextmanager
def as_damage(errors: tuple[type[BaseException], ...], wording: str) -> Iterator[None]:
    """Turns a library's `errors` into a DataError, in whose `wording` {reason} stands for the library's own.

    Inside, files must be read only by the library itself or through `watched`.
    """
    try:
        yield
    except (DataError, UsageError):
        raise
    except errors as error:
        raise_if_unread(error)
        raise DataError(wording.replace("{reason}", " ".join(str(error).split()).rstrip("."))) from error
