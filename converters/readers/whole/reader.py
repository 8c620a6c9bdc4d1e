"""What readers of whole datasets provide besides the usual."""

import abc
import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from converters.model.inputs import InputFile, Members
from converters.model.options import Options
from converters.readers.base import Reader
from converters.readers.whole.folder import Children, Folder
from converters.readers.wording import drop_flags
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError, UsageError
from pipeline.files.location import Location

EXTRA = "inputs"


class Claim(NamedTuple):
    inputs: list[InputFile]  # one, or one per split
    side_files: list[str]


class WholeReader(Reader):
    """It claims a directory before any reader looks at the files in it."""

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self.folders = [Folder(file.location) for file in self.files]

    @classmethod
    @abc.abstractmethod
    def claim_directory(cls, directory: Location, children: Children, named: bool) -> Claim | None: ...

    @classmethod
    def claim_file(cls, file: Location, named: bool) -> Claim | None:
        """For a file that holds a whole dataset."""
        return None

    @classmethod
    @abc.abstractmethod
    def owns(cls, directory: Location, name: str) -> bool:
        """Whether the directory is a dataset, and its child of this name is a part of it."""

    def has_changed(self, file: InputFile) -> bool:
        return self.folders[self.files.index(file)].has_changed()

    def bind_shared(self, names: Sequence[Collection[str]]) -> None:
        """Binds each input's field names. Those that are kept must be in all."""
        self.bind(list(dict.fromkeys(itertools.chain.from_iterable(names))))
        limits.check("The number of fields", len(self.names), limits.FIELDS)
        kept = list(filter(self.options.keeps, self.names))
        if odd := [name for name in kept if any(name not in own for own in names)]:
            lacking = next(file for file, own in zip(self.files, names, strict=True) if odd[0] not in own)
            raise UsageError(
                f"{lacking} lacks {odd[0]!r}, which other inputs have. Pass {drop_flags(odd)} to convert the "
                f"{len(kept) - len(odd)} fields that all have, or convert the datasets separately."
            )

    def share_attributes(self, each: Sequence[Mapping[str, Any]]) -> None:
        """An input that lacks an attribute disagrees, too: one robot's type must not be claimed for all."""
        keys = dict.fromkeys(itertools.chain.from_iterable(each))
        self.adopt_attributes([{key: own.get(key) for key in keys} for own in each])


@contextlib.contextmanager
def described(what: str) -> Iterator[None]:
    """For code that walks a dataset's own description. Its errors then name the dataset."""
    try:
        yield
    except UsageError:
        raise
    except DataError as error:
        raise DataError(f"{what}: {error}") from error
    except jsonfile.MALFORMED as error:
        raise DataError(f"{what}: its description is malformed: {jsonfile.explain(error)}.") from error


def count(what: str, value: Any, most: int = limits.STEPS) -> int:
    """A whole number that metadata gave. Tables with gaps hold such numbers as floats."""
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1 != 0:
        raise DataError(f"{what} is {value!r}, but must be a whole number from 0.")
    limits.check(what, int(value), most)
    return int(value)
