"""One attempt at a part of a conversion. Runners may start a task twice, and a transform may be random."""

import xxhash

from pipeline.base.errors import UsageError
from pipeline.files.location import Location
from pipeline.store.write import sharing
from pipeline.store.write.change import Change
from pipeline.store.write.claim import Claim


class Attempt(Claim):
    """A later attempt waits for the first one's lock, and never undoes its work."""

    _TRUSTS_LOCKS = True

    def __init__(self, change: Change, part: tuple[int, int]) -> None:
        super().__init__(change, part)
        self.check()
        try:
            self.take(wait=True, trusts_locks=self._TRUSTS_LOCKS)
            self.check()
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        if self.change.has_finished(self.part):
            raise UsageError(f"Part {self.part[0]} of {self.change.directory} is finished already.")


class SharedAttempt(Attempt):
    """Needs no lock. A name that attempts share only ever gets one content, so a slow attempt can spoil nothing."""

    _TRUSTS_LOCKS = False  # on some mounts a lock succeeds, but binds one host only

    @property
    def _votes(self) -> Location:
        return self.change.votes / f"part-{self.part[0]}"

    def place_shard(self, number: int, checksum: str) -> Location:
        has_plain_name = sharing.is_unopposed(self._votes, f"shard-{number}", checksum)
        return self.change.shard_file(self.part[0], number, "" if has_plain_name else checksum)

    def finish(self, index: bytes, description: bytes) -> None:
        """Finishes the part with the files of the attempt that all agree on, which may be another."""
        own = xxhash.xxh3_64_hexdigest(description)
        (self._votes / f"{own}.index").write(index)
        (self._votes / f"{own}.json").write(description)
        chosen = sharing.agree(self._votes, "attempt", own)
        self.check()  # votes are removed once the part is finished, and prove nothing after that
        super().finish((self._votes / f"{chosen}.index").read(), (self._votes / f"{chosen}.json").read())
        self._votes.remove()
