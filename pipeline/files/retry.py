"""The one policy for requests that fail or stall. Clients are told to make a single attempt."""

import asyncio
import math
import os
import random
import time
import warnings
from typing import NamedTuple, Self

from pipeline.base.errors import UsageError

SWITCH = "EPISODE_PIPELINE_RETRY_SECONDS"
PATIENCE = 120.0
FIRST_DELAY, LONGEST_DELAY = 0.1, 8.0
WARN_AFTER, WARN_EVERY = 3.0, 30.0
LONGEST_STALL, SHORTEST_STALL = 20.0, 2.0
_SLOWEST_RATE = 50_000  # bytes a second, for clients that cannot tell a stall from a slow transfer

_jitter = random.SystemRandom()  # leaves the user's seeded generator alone
_last_warning = -math.inf


class Policy(NamedTuple):
    """`patience` is the seconds from a request's first failure until it is given up."""

    patience: float

    @classmethod
    def from_environment(cls) -> Self:
        text = os.environ.get(SWITCH)
        try:
            patience = float(text or PATIENCE)
        except ValueError:
            patience = math.nan
        if not patience >= 0:
            raise UsageError(f"{SWITCH} must be a number of seconds, such as 600, but is {text!r}.")
        return cls(patience)

    @property
    def stall(self) -> float:
        """The seconds of silence that end an attempt."""
        return min(max(self.patience / 4, SHORTEST_STALL), LONGEST_STALL)

    def time_for(self, size: int) -> float:
        """The seconds that an attempt may take to move so many bytes, where silence cannot be seen."""
        return self.stall + size / _SLOWEST_RATE


class Attempts:
    """The failures of one request."""

    def __init__(self, asked_at: float) -> None:
        self.asked_at, self._queued_for, self._began = asked_at, 0.0, math.inf
        self._delay, self.count = FIRST_DELAY, 0

    def note_outage(self, since: float) -> None:
        """Waiting for a slot of a store that is failing counts as trying, or each wave of requests would start anew."""
        self._queued_for = max(time.monotonic() - max(since, self.asked_at), 0.0)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def summary(self) -> str:
        """The end of the message of a request that is given up."""
        return f". Gave up after {self.count} attempts in {self.seconds:.0f} seconds; {SWITCH} sets how long to try."

    async def pause(self, problem: str) -> bool:
        """Waits for the time of the next attempt. False if there is to be none."""
        if not self.count:
            self._began = time.monotonic() - self._queued_for
        self.count += 1
        if (left := Policy.from_environment().patience - self.seconds) <= 0:
            return False
        if self.seconds >= WARN_AFTER:
            _warn(f"{problem}. Trying again for up to {left:.0f} more seconds; {SWITCH} sets how long.")
        await asyncio.sleep(min(self._delay * _jitter.uniform(0.5, 1.5), left))
        self._delay = min(2 * self._delay, LONGEST_DELAY)
        return True


def _warn(message: str) -> None:
    global _last_warning
    if time.monotonic() - _last_warning >= WARN_EVERY:  # an outage hits hundreds of requests at once
        _last_warning = time.monotonic()
        warnings.warn(message, RuntimeWarning, stacklevel=1)
