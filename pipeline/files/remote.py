"""Files behind a URL."""

import asyncio
import contextlib
import functools
import io
import os
import time
from collections.abc import Awaitable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar

from pipeline.base.errors import MissingExtraError, OutageError, UsageError
from pipeline.base.lazy import cached_property
from pipeline.base.types import Bytes
from pipeline.files import background, redaction, retry
from pipeline.files.clients import failures
from pipeline.files.clients.base import Client, Sent, UnsupportedError
from pipeline.files.endpoint import Action, Endpoint, endpoint_for
from pipeline.files.location import Location, RangeStream, Stat

T = TypeVar("T")

_READ_AHEAD = 4 << 20
_GRACE = 0.5  # seconds, for a request that is no longer wanted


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
    def _endpoints(self) -> dict[int, Endpoint]:
        """By process. Looking one up costs a good part of a request."""
        return {}

    def _endpoint(self) -> Endpoint:
        if (found := self._endpoints.get(os.getpid())) is None:
            found = self._endpoints[os.getpid()] = endpoint_for(self._url, self.options)
        return found

    async def _request(self, action: Action[T], size: int, turn: int, attempts: retry.Attempts) -> T:
        """A file or folder that obstore cannot serve goes to fsspec, and stays there."""
        try:
            return await self._retry(self._endpoint(), action, size, turn, attempts)
        except UnsupportedError as error:
            endpoint = endpoint_for(self._url, self.options, obstore_lacks=str(error))
        result = await self._retry(endpoint, action, size, turn, attempts)
        self._endpoints[os.getpid()] = endpoint
        return result

    async def _retry(self, endpoint: Endpoint, action: Action[T], size: int, turn: int, attempts: retry.Attempts) -> T:
        # It raises outside the handlers, since a traceback would show the client's own words too.
        while True:
            try:
                return await endpoint.attempt(action, size, turn, attempts)
            except UnsupportedError:
                raise
            except UsageError as error:
                misuse = type(error)(f"Cannot open {self}: {self._scrub(str(error))}")
                break
            except Exception as error:
                failure = failures.judge(error)
            problem = f"{self}: {self._scrub(failure.text)}"
            if not failure.may_pass:
                raise failure.kind(f"{problem}.")
            if not await attempts.pause(problem):
                raise OutageError(problem + attempts.summary())
        raise misuse

    def _scrub(self, text: str) -> str:
        return redaction.scrub(text, self.hidden, self.options)

    def _run(self, action: Action[T]) -> T:
        return background.run(lambda: self._request(action, 0, background.URGENT, retry.Attempts(time.monotonic())))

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

    async def fetch(self, start: int, size: int, turn: int) -> Bytes:
        """`read`, for use on the loop. Requests with a lower `turn` go first."""
        try:
            return (await read_ranges([(self, start, size)], turn))[0]
        except RangeFailure as failure:
            error = failure.__cause__ or failure
        raise error

    async def _fetch(self, start: int, size: int, turn: int, sent: Sent | None, asked_at: float) -> Bytes:
        """`sent` is a bare attempt that did not give all. It counts as the first."""

        def attempt(client: Client) -> Awaitable[Bytes]:
            nonlocal sent
            request, sent = sent or client.send(self._url, start, size, hedged=turn != background.URGENT), None
            return self._read(client, start, size, request)

        return await self._request(attempt, size, turn, retry.Attempts(asked_at))

    async def _read(self, client: Client, start: int, size: int | None, sent: Sent | None) -> Bytes:
        data = await client.read(self._url, start, size, sent)
        if size is not None and len(data) < size and start + len(data) < await client.size(self._url):
            raise ConnectionError(f"the answer ended after {len(data):,} of {size:,} bytes")
        return data

    def open(self, size: int | None = None) -> BinaryIO:
        if size is None:
            if (stat := self.stat()) is None:
                raise FileNotFoundError(f"{self.path} does not exist.")
            size = stat.size
        return io.BufferedReader(RangeStream(self.read, size), _READ_AHEAD)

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
    return await _RangeReads(ranges, turn).run() if ranges else []


class _RangeReads:
    """A range gets a bare attempt, and a task with retries as soon as that fails. The first to give up ends all."""

    def __init__(self, ranges: Sequence[tuple[Remote, int, int]], turn: int) -> None:
        self._ranges, self._turn, self._asked_at = ranges, turn, time.monotonic()
        self._answers: dict[int, Bytes] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._unanswered: dict[int, Sent] = {}
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> list[Bytes]:
        self._begin(self._send_all())
        try:
            await self._ended
            return [self._answers[number] for number in range(len(self._ranges))]
        finally:
            self._answers.clear()
            while self._tasks:
                self._tasks.pop().cancel()
            _abandon(self._unanswered)

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(self._end_if_failed)

    async def _send_all(self) -> None:
        for number, (file, start, size) in enumerate(self._ranges):
            if sent := await file._endpoint().send(file._url, start, size, self._turn):
                self._unanswered[number] = sent
                sent.add_done_callback(functools.partial(self._check, number))
            else:
                self._begin(self._fetch(number, None))

    def _check(self, number: int, sent: Sent) -> None:
        del self._unanswered[number]
        if sent.cancelled() or self._ended.done():
            self._ended.cancel()
        elif not sent.exception() and len(sent.result()) == self._ranges[number][2]:
            self._keep(number, sent.result())
        else:
            self._begin(self._fetch(number, sent))

    async def _fetch(self, number: int, sent: Sent | None) -> None:
        file, start, size = self._ranges[number]
        try:
            self._keep(number, await file._fetch(start, size, self._turn, sent, self._asked_at))
        except OSError as error:
            raise RangeFailure(number) from error

    def _keep(self, number: int, data: Bytes) -> None:
        self._answers[number] = data
        if len(self._answers) == len(self._ranges) and not self._ended.done():
            self._ended.set_result(None)

    def _end_if_failed(self, task: asyncio.Future[Any]) -> None:
        if task.cancelled():
            self._ended.cancel()
        elif (error := task.exception()) and not self._ended.done():
            self._ended.set_exception(error)


def _abandon(unanswered: dict[int, Sent]) -> None:
    """Gives requests a moment to end by themselves, which keeps their connections and the count of their slots exact.

    Each that is called off takes one of obstore's threads at a time that nobody can know, so those would pile up.
    """

    def cancel(_: object = None) -> None:
        for sent in unanswered.values():
            sent.cancel()

    if background.Slots.is_exiting:
        cancel()
    elif unanswered:
        asyncio.create_task(asyncio.sleep(_GRACE)).add_done_callback(cancel)  # a task, so that exiting cuts it short
