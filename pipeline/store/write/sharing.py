"""How hosts share a folder without locks. They need only whole-file writes, and listings that show them.

Each rule here has the same shape: say what you mean to do in a file of your own, then look who else has. Of two hosts
that do so at once, at least one sees the other. Nobody waits, so a host that is killed holds nobody up.
"""

import contextlib
import itertools
import os

from pipeline.files.local import Local
from pipeline.files.location import Location


def is_unopposed(folder: Location, topic: str, value: str) -> bool:
    """Votes for `value`, and tells whether nobody has voted otherwise. That is true for one value at most."""
    _vote(folder, topic, value)
    return _votes(folder, topic) == {value}


def agree(folder: Location, topic: str, proposal: str) -> str:
    """One of the values that hosts propose: the same for all, however they overlap, until the folder is removed.

    Hosts vote in rounds, and take over a vote that is there already. A value wins when it is a whole round ahead, since
    whoever still votes for another must then meet it in the next round.
    """
    for number in itertools.count():
        proposal = min(_votes(folder, f"{topic}-{number}"), default=proposal)
        _vote(folder, f"{topic}-{number}", proposal)
        if number and _votes(folder, f"{topic}-{number - 1}") == {proposal}:
            break
    return proposal


def remove_if_empty(folder: Location) -> None:
    """Removes a folder, unless a host has put a file in it: `remove_if_empty(out / ".converting")`."""
    if isinstance(folder, Local):
        with contextlib.suppress(OSError):
            os.rmdir(folder.path)
    elif folder.exists() and not folder.children():  # in a bucket, only a placeholder keeps an empty folder there
        folder.remove()


def _vote(folder: Location, topic: str, value: str) -> None:
    (folder / f"{topic}={value}").write(b"")


def _votes(folder: Location, topic: str) -> set[str]:
    return {name.removeprefix(f"{topic}=") for name in folder.children() if name.startswith(f"{topic}=")}
