"""Creating a file only if it is absent, also on stores that cannot: there, the writers vote on its content."""

import itertools
import uuid

import xxhash

from pipeline.files.local import Local
from pipeline.files.location import Location


def has_conditional_writes(folder: Location) -> bool:
    """Tries it on a file in `folder`, since some S3 servers accept the condition and ignore it."""
    probe = folder / f"probe-{uuid.uuid4().hex}"
    try:
        is_obeyed = probe.create(b"first") and (isinstance(probe, Local) or not probe.create(b"second"))
    except NotImplementedError:
        return False
    probe.remove()
    return is_obeyed


def create_by_vote(file: Location, data: bytes, votes: Location) -> bool:
    """`Location.create`, from plain writes and listings. All who write the file write the winner's bytes."""
    own = xxhash.xxh3_128_hexdigest(data)
    (votes / own).write(data)
    winner = agree(votes, own)
    try:
        if not file.exists():  # votes are removed once it does, and prove nothing after that
            file.write((votes / winner).read())
    except FileNotFoundError:
        if not file.exists():
            raise
    votes.remove()
    return file.read() == data


def agree(folder: Location, proposal: str) -> str:
    """One of the values that hosts propose: the same for all, however they overlap, until the folder is removed.

    Hosts vote in rounds, and take over a vote that is there already. A value wins when it is a whole round ahead, since
    whoever still votes for another must then meet it in the next round. Nobody waits, so a killed host holds nobody up.
    """
    for number in itertools.count():
        proposal = min(_votes(folder, number), default=proposal)
        (folder / f"{number}={proposal}").write(b"")
        if number and _votes(folder, number - 1) == {proposal}:
            break
    return proposal


def _votes(folder: Location, number: int) -> set[str]:
    return {name.partition("=")[2] for name in folder.children() if name.startswith(f"{number}=")}
