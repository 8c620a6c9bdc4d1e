"""Asks the readers of whole datasets what is theirs, before the files are looked at one by one."""

import contextlib
import shlex

from converters.readers.registry import WHOLE_READERS
from converters.readers.whole.folder import Children
from converters.readers.whole.reader import Claim
from pipeline.base.errors import UsageError
from pipeline.files.location import Location

_DEEPEST_PART = 5  # folders between a dataset and one of its files


def of_directory(directory: Location, children: Children, named: bool) -> Claim | None:
    return next(filter(None, (reader.claim_directory(directory, children, named) for reader in WHOLE_READERS)), None)


def of_file(file: Location, named: bool) -> Claim | None:
    return next(filter(None, (reader.claim_file(file, named) for reader in WHOLE_READERS)), None)


class Parts:
    """Refuses a folder or file from inside a dataset, which another reader would take for all there is."""

    def __init__(self) -> None:
        self._cleared: set[Location] = set()

    def refuse(self, given: Location) -> None:
        part = given
        for _ in range(_DEEPEST_PART):
            if part in self._cleared or part.parent.path.endswith(("/", ":")):
                return
            self._cleared.add(part)
            for reader in WHOLE_READERS:
                with contextlib.suppress(OSError):  # the user may have no right to look above the input
                    if reader.owns(part.parent, part.name):
                        raise UsageError(
                            f"{given} is only a part of the {reader.kinds[0].name} dataset {part.parent}. Pass "
                            f"{shlex.quote(part.parent.path)} as the input in its place, with --keep to choose fields."
                        )
            part = part.parent
