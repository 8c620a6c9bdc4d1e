"""Who is at work on a directory: one writer alone, writers of parts, or a conversion. Never two of these."""

import contextlib

from pipeline.base.errors import UsageError
from pipeline.files.location import Location
from pipeline.store.format import manifest

ALONE, PARTS, CONVERSION = "writer", "parts", "conversion"
SUFFIX = ".lock"


def turn(directory: Location) -> contextlib.AbstractContextManager[bool]:
    """Held briefly, to enter a role or to join parts. It tells whether the file system has locks at all."""
    return _file(directory, "join").lock(wait=True)


def rival(directory: Location, role: str) -> str | None:
    """The role of those who keep this one out, if any. Needs the turn."""
    for other in (ALONE, PARTS, CONVERSION):
        if (other != role or role == ALONE) and _is_held(_file(directory, other)):
            return other
    return None


def enter(directory: Location, role: str) -> contextlib.AbstractContextManager[bool]:
    """Needs the turn."""
    if other := rival(directory, role):
        who = "conversion" if other == CONVERSION else "writer"
        raise UsageError(f"Another {who} is at work on {directory}. Wait for it, or stop it.")
    return _file(directory, role).lock(shared=True)


def _is_held(file: Location) -> bool:
    try:
        with file.lock():
            return False
    except BlockingIOError:
        return True


def _file(directory: Location, name: str) -> Location:
    return directory / manifest.WORK / f"{name}{SUFFIX}"
