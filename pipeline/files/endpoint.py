"""All that a process keeps for one bucket or server: its client, its slots and its outage. For use on the loop."""

import asyncio
import functools
import math
import os
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, TypeVar

from pipeline.files import background, retry
from pipeline.files.clients import credentials, failures, registry
from pipeline.files.clients.base import Client, Options, Sent, UnsupportedError, split_url

T = TypeVar("T")
Action = Callable[[Client], Awaitable[T]]

_MOST_KEPT = 128
_DOWN_AFTER, _SLOTS_WHILE_DOWN = 32, 32  # failures in a row
_RENEW_AFTER = 300.0  # seconds, after a refusal that gives no sign of new credentials
_CANCELLING = 0.1  # seconds; a request that is called off still needs one of obstore's threads


class Endpoint:
    def __init__(self, url: str, options: Options, policy: retry.Policy, obstore_lacks: str | None) -> None:
        self._new_client = functools.partial(registry.connect, url, options, policy, obstore_lacks)
        self._client: Client | None = None
        self._connect = background.SingleFlight(self._replace_client)
        self._can_renew = credentials.are_looked_up(url, options)
        self._connected_at = self._renewed_at = -math.inf
        self._fingerprint: Hashable = None
        self._slots = background.new_slots()
        self._all_slots, self._has_answered = self._slots.count, False
        self._failures, self._failing_since = 0, math.inf

    async def send(self, url: str, start: int, size: int, turn: int) -> Sent | None:
        """Waits for its turn, and makes a bare attempt at a read, if the client has such a thing.

        It needs no task, of which thousands a second would keep the garbage collector busy.
        """
        if self._client is None:
            return None
        taken = await self._slots.take(turn, size)
        try:
            sent = self._client.send(url, start, size, hedged=turn != background.URGENT)
        except Exception:  # a full attempt will meet it again
            sent = None
        if sent:
            sent.add_done_callback(functools.partial(self._end_bare_attempt, taken))
        else:
            self._slots.give_back(taken)
        return sent

    def _end_bare_attempt(self, taken: int, sent: Sent) -> None:
        if sent.cancelled():
            self._give_back_later(taken, _CANCELLING)
        elif sent.exception():
            self._give_back_later(taken, retry.FIRST_DELAY)
        else:
            self._answered(taken)

    async def attempt(self, action: Action[T], size: int, turn: int, attempts: retry.Attempts) -> T:
        """One attempt. It holds slots for no longer, so requests that pause keep out no others."""
        taken = await self._slots.take(turn, size)
        attempts.note_outage(self._failing_since)
        try:
            result = await self._call_renewing(action, attempts.asked_at)
        except asyncio.CancelledError:
            self._give_back_later(taken, _CANCELLING)
            raise
        except Exception as error:
            if failures.judge(error).may_pass:
                self._failed(taken)
            else:
                self._slots.give_back(taken)
            raise
        self._answered(taken)
        return result

    def _answered(self, taken: int) -> None:
        self._failures, self._failing_since, self._has_answered = 0, math.inf, True
        self._slots.count = self._all_slots
        self._slots.give_back(taken)

    def _failed(self, taken: int) -> None:
        """A store that is down gets few slots, and each at intervals, however many requests are waiting."""
        self._failures, self._failing_since = self._failures + 1, min(self._failing_since, time.monotonic())
        if self._failures >= _DOWN_AFTER:
            self._slots.count = min(_SLOTS_WHILE_DOWN, self._all_slots)
        self._give_back_later(taken, retry.FIRST_DELAY)

    def _give_back_later(self, taken: int, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._slots.give_back, taken)

    async def _call_renewing(self, action: Action[T], asked_at: float) -> T:
        client = self._client or await self._connect()
        try:
            return await self._call(client, action)
        except Exception as error:
            if not self._can_renew or failures.judge(error).kind is not PermissionError:
                raise
            if self._renewed_at < asked_at:  # or another request has seen to it
                if not self._may_have_new_credentials(error):
                    raise
                await self._connect()
        return await self._call(self._client or client, action)

    def _may_have_new_credentials(self, refusal: Exception) -> bool:
        """A look-up can run a program or ask a service, and S3 refuses every absent file to one who may not list."""
        is_old = time.monotonic() - self._connected_at > _RENEW_AFTER
        return is_old or failures.has_stale_keys(refusal) or credentials.fingerprint() != self._fingerprint

    async def _replace_client(self) -> Client:
        fingerprint = credentials.fingerprint()
        client = await self._new_client()
        self._fingerprint, self._connected_at = fingerprint, time.monotonic()
        if self._client:
            self._client.close()
            self._renewed_at = self._connected_at
        self._client = client
        return client

    async def _call(self, client: Client, action: Action[T]) -> T:
        try:
            return await action(client)
        except Exception as error:  # each store has error classes of its own
            if failures.lacks_credentials(error) and not self._has_answered:
                raise PermissionError("no credentials were found") from None
            if header := failures.bad_header(error):
                raise UnsupportedError(f"obstore does not take this server's headers ({header})") from error
            if not await client.adapt(error):
                raise
        return await action(client)


# By process, the last used last. Each holds its options, so the ids in its key stay unique.
_endpoints: dict[int, dict[Hashable, Endpoint]] = {}


def endpoint_for(url: str, options: Options, obstore_lacks: str | None = None) -> Endpoint:
    """With `obstore_lacks`, which says why, its client is fsspec's."""
    kept, policy = _endpoints.setdefault(os.getpid(), {}), retry.Policy.from_environment()
    key = _root(url), _frozen(options), credentials.environment(), policy, obstore_lacks is None
    kept[key] = kept.pop(key) if key in kept else Endpoint(url, options, policy, obstore_lacks)
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]
    return kept[key]


def _root(url: str) -> Hashable:
    """What URLs that can share a client have in common."""
    return url if "?versionId=" in url else (split_url(url)[:2], "::" in url)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((name, _frozen(inner)) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else id(value)
