"""The bound on the bytes that are fetched into memory for steps that no thread has begun."""

import asyncio

from pipeline.files import background


class Budget:
    """Only the loop touches it."""

    def __init__(self, size: int) -> None:
        self.free, self.changed = size, asyncio.Event()


class Share:
    """One step's part of a budget."""

    __slots__ = ("_budget", "_has_asked", "_is_due", "_taken")

    def __init__(self, budget: Budget) -> None:
        self._budget, self._taken = budget, 0
        self._has_asked = self._is_due = False

    async def take(self, size: int) -> None:
        """Waits, on the loop, until so many bytes are free or the step is due."""
        self._has_asked = True
        while not self._is_due:
            if size <= self._budget.free:
                self._budget.free -= size
                self._taken += size
                return
            await self._budget.changed.wait()

    def fall_due(self) -> None:
        """A thread has begun the step. It no longer counts, and nothing holds it back."""
        self._is_due = True
        if self._has_asked:  # or a local read would start the loop
            background.soon(self._give_back)

    def _give_back(self) -> None:
        self._budget.free += self._taken
        self._budget.changed.set()
        self._budget.changed.clear()
