"""Files behind a URL."""

import asyncio
import contextlib
import functools
import io
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar

from pipeline.base.errors import MissingExtraError, OutageError, UsageError
from pipeline.base.lazy import cached_property
from pipeline.base.types import Bytes
from pipeline.files import background, redaction, retry
from pipeline.files.clients import failures, registry
from pipeline.files.clients.base import Client, Sent, UnsupportedError
from pipeline.files.location import Location, Stat

T = TypeVar("T")
Action = Callable[[Client], Awaitable[T]]

_READ_AHEAD = 4 << 20


@dataclass(frozen=True)
class Remote(Location):
    """`path` may be shown and stored. The password or token that the URL came with is in `hidden`."""

    hidden: redaction.Hidden = field(default=(), compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.path, self.options, self.hidden)

    @cached_property
    def _url(self) -> str:
        return redaction.restore(self.path, self.hidden)

    @cached_property
    def _clients(self) -> dict[int, Client]:
        """By process. Looking one up costs a good part of a request."""
        return {}

    async def _client(self) -> Client:
        if (client := self._clients.get(os.getpid())) is None:
            client = await registry.client_for(self._url, self.options, retry.Policy.from_environment())
            self._clients[os.getpid()] = client
        return client

    async def _attempt(self, action: Action[T]) -> T:
        client = await self._client()
        try:
            result = await action(client)
        except UnsupportedError as error:
            policy = retry.Policy.from_environment()
            return await action(await registry.client_for(self._url, self.options, policy, instead_of=str(error)))
        except Exception as error:  # each store has error classes of its own
            if failures.lacks_credentials(error) and not client.has_answered:
                raise PermissionError("no credentials were found") from None
            if not await client.adapt(error):
                raise
            return await action(client)
        client.has_answered = True
        return result

    async def _request(self, action: Action[T], size: int = 0, turn: int = background.URGENT) -> T:
        """It keeps its slots between attempts, so that an outage does not draw all waiting requests into failing."""
        slots, attempts = background.slots(), None
        taken = await slots.take(turn, size)
        try:
            while True:
                try:
                    return await self._attempt(action)
                except UsageError as error:
                    final: Exception = type(error)(f"Cannot open {self}: {self._scrub(str(error))}")
                    break
                except Exception as error:
                    failure = failures.judge(error)
                problem = f"{self}: {self._scrub(failure.text)}"
                attempts = attempts or retry.Attempts(retry.Policy.from_environment())
                if not failure.may_pass or not await attempts.pause(problem):
                    final = (
                        OutageError(problem + attempts.summary()) if failure.may_pass else failure.kind(f"{problem}.")
                    )
                    break
        finally:
            slots.give_back(taken)
        raise final  # outside the handler, since a traceback would show the client's own words too

    def _scrub(self, text: str) -> str:
        return redaction.scrub(text, self.hidden, self.options)

    def _run(self, action: Action[T]) -> T:
        return background.run(lambda: self._request(action))

    def stat(self) -> Stat | None:
        try:
            return self._run(lambda client: client.stat(self._url))
        except FileNotFoundError:
            return None

    def children(self) -> dict[str, Stat | None]:
        try:
            return self._run(lambda client: client.children(self._url))
        except FileNotFoundError:
            return {}

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        return b"" if size == 0 else bytes(self._run(lambda client: self._read(client, start, size, None)))

    async def send(self, start: int, size: int, turn: int) -> Sent | None:
        """Waits for its turn, and makes a first attempt at a read. If that does not give all, `fetch` takes it over.

        It needs no task, of which thousands a second would keep the garbage collector busy.
        """
        if (client := self._clients.get(os.getpid())) is None:
            return None
        slots, sent = background.slots(), None
        taken = await slots.take(turn, size)
        with contextlib.suppress(Exception):  # `fetch` will meet it again
            sent = client.send(self._url, start, size, hedged=turn != background.URGENT)
        if sent:
            sent.add_done_callback(functools.partial(_give_back, slots, taken))
        else:
            slots.give_back(taken)
        return sent

    async def fetch(self, start: int, size: int, turn: int, sent: Sent | None = None) -> Bytes:
        """`read`, for use on the loop. Requests with a lower `turn` go first."""

        def attempt(client: Client) -> Awaitable[Bytes]:
            nonlocal sent
            request, sent = sent or client.send(self._url, start, size, hedged=turn != background.URGENT), None
            return self._read(client, start, size, request)

        return await self._request(attempt, size, turn)

    async def _read(self, client: Client, start: int, size: int | None, sent: Sent | None) -> Bytes:
        data = await client.read(self._url, start, size, sent)
        if size is not None and len(data) < size and start + len(data) < await client.size(self._url):
            raise ConnectionError(f"the answer ended after {len(data):,} of {size:,} bytes")
        return data

    def open(self) -> BinaryIO:
        if (stat := self.stat()) is None:
            raise FileNotFoundError(f"{self.path} does not exist.")
        return io.BufferedReader(_Ranges(self, stat.size), _READ_AHEAD)

    def write(self, data: bytes) -> None:
        self._run(lambda client: client.write(self._url, data))

    def create(self, data: bytes) -> bool:
        if (holds_data := self._run(lambda client: self._create(client, data))) is None:
            raise NotImplementedError("the store has no conditional writes")
        return holds_data

    async def _create(self, client: Client, data: bytes) -> bool | None:
        try:
            await client.create(self._url, data)
            return True
        except Exception as error:
            if failures.is_not_implemented(error):
                return None
            if not failures.is_conflict(error):
                raise
        try:
            return bytes(await self._read(client, 0, None, None)) == data  # an attempt that timed out may have landed
        except FileNotFoundError:
            raise ConnectionError("another upload of it is under way") from None

    def take(self, local_file: str) -> None:
        self._run(lambda client: client.upload(self._url, local_file))
        os.remove(local_file)

    def remove(self) -> None:
        for name in self.children():
            (self / name).remove()
        if (stat := self.stat()) is not None:
            # Without fsspec, a folder's placeholder stays. It holds nothing.
            with contextlib.suppress(FileNotFoundError, *[MissingExtraError] * stat.is_dir):
                self._run(lambda client: client.delete(self._url, is_dir=stat.is_dir))


class RangeFailure(Exception):
    """One of several ranges cannot be had. The cause is the OSError."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


async def read_ranges(ranges: Sequence[tuple[Remote, int, int]], turn: int) -> list[Bytes]:
    """Each (file, start, size), with many requests at once. A range gives fewer bytes if its file ends early."""
    sent = []
    try:
        for file, start, size in ranges:
            sent.append(await file.send(start, size, turn))
        if pending := [request for request in sent if request]:
            await asyncio.wait(pending)
    finally:
        for unanswered in filter(None, sent):
            unanswered.cancel()

    async def take_over(number: int) -> Bytes:
        file, start, size = ranges[number]
        try:
            return await file.fetch(start, size, turn, sent[number])
        except OSError as error:
            raise RangeFailure(number) from error

    answers: dict[int, Bytes] = {
        number: request.result()
        for number, request in enumerate(sent)
        if request and not request.exception() and len(request.result()) == ranges[number][2]
    }
    troubled = [number for number in range(len(ranges)) if number not in answers]
    answers.update(zip(troubled, await background.together(list(map(take_over, troubled))), strict=True))
    return [answers[number] for number in range(len(ranges))]


def _give_back(slots: background.Slots, taken: int, sent: Sent) -> None:
    slots.give_back(taken)
    if not sent.cancelled():
        sent.exception()  # or asyncio would log an error that nobody has asked for


class _Ranges(io.RawIOBase):
    """A file whose every read is a retried range request."""

    def __init__(self, location: Remote, size: int) -> None:
        self._location, self._size, self._at = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._location.read(self._at, max(0, min(len(buffer), self._size - self._at)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
