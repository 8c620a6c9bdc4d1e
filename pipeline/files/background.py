"""The process's one event loop for I/O, the limit on its requests in flight, and threads for calls that block."""

import asyncio
import atexit
import contextlib
import heapq
import itertools
import os
import resource
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MOST_REQUESTS = 256
URGENT = 0  # the turn of a request that a caller is waiting for
_BYTES_PER_SLOT = 1 << 20  # a large request counts as several, which bounds the bytes in flight too
_PATIENCE_AT_EXIT, _LULL = 2.0, 0.05

_turns = itertools.count(URGENT + 1)


def next_turn() -> int:
    """A place in the queue for requests, behind all that have been given out."""
    return next(_turns)


class Slots:
    """A semaphore that serves the lowest turn first. For use on the loop."""

    def __init__(self, count: int) -> None:
        self._count = self._free = count
        self._waiting: list[tuple[int, int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self.is_exiting = False  # then nothing is fetched ahead

    async def take(self, turn: int, size: int, at_least: int = 1) -> int:
        """Waits for room for a request of `size` bytes. Returns the slots to give back."""
        if self.is_exiting and turn != URGENT:
            raise asyncio.CancelledError
        needed = min(at_least + size // _BYTES_PER_SLOT, self._count)
        if not self._waiting and needed <= self._free:
            self._free -= needed
            return needed
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (turn, next(self._arrivals), needed, granted))
        self.give_back(0)
        try:
            await granted
        except asyncio.CancelledError:
            self.give_back(0 if granted.cancelled() else needed)
            raise
        return needed

    def give_back(self, count: int) -> None:
        self._free += count
        while self._waiting:
            _, _, needed, granted = self._waiting[0]
            if not granted.cancelled():
                if needed > self._free:
                    return
                self._free -= needed
                granted.set_result(None)
            heapq.heappop(self._waiting)


class _Runtime:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # each request needs a socket or a file
        self.slots = Slots(MOST_REQUESTS if descriptors < 0 else max(1, min(MOST_REQUESTS, descriptors // 4)))
        self.tasks: set[asyncio.Task[Any]] = set()
        self.idle_workers: list[SimpleQueue[Any]] = []
        self.thread = threading.Thread(target=self.loop.run_forever, name="episodes-requests", daemon=True)
        self.thread.start()


_runtimes: dict[int, _Runtime] = {}  # by process, since a fork inherits no thread


def _runtime() -> _Runtime:
    if (found := _runtimes.get(os.getpid())) is None:
        made = _Runtime()
        if (found := _runtimes.setdefault(os.getpid(), made)) is not made:  # another thread was faster
            made.loop.call_soon_threadsafe(made.loop.stop)
            made.thread.join()
            made.loop.close()
    return found


def slots() -> Slots:
    return _runtime().slots


def soon(function: Callable[[], None]) -> None:
    """Has the loop call it."""
    _runtime().loop.call_soon_threadsafe(function)


class Job(Generic[T]):
    """A coroutine on the loop. Unlike a `concurrent.futures.Future`, it has no lock that Ctrl-C can leave taken."""

    def __init__(self, make: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._runtime, self._ended = _runtime(), threading.Lock()
        self._ended.acquire()
        self.has_ended = False
        self._runtime.loop.call_soon_threadsafe(self._begin, make)

    def _begin(self, make: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._task = self._runtime.loop.create_task(make())
        self._runtime.tasks.add(self._task)
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        self._runtime.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log an error that nobody has asked for
        self.has_ended = True
        self._ended.release()

    def cancel(self) -> None:
        if not self.has_ended:
            self._runtime.loop.call_soon_threadsafe(lambda: self._task.cancel())

    def result(self) -> T:
        """Waits for the coroutine. Only one call may ask."""
        try:
            if threading.current_thread() is self._runtime.thread:  # the garbage collector can run in any thread
                raise OSError("The thread that makes the requests cannot wait for one.")
            self._ended.acquire()
        except BaseException:
            self.cancel()
            raise
        if self._task.cancelled():
            raise InterruptedError("The read was called off.")
        return self._task.result()


def run(make: Callable[[], Coroutine[Any, Any, T]]) -> T:
    try:
        return Job(make).result()
    finally:
        if slots().is_exiting and "obstore" in sys.modules:
            _let_native_threads_leave()


async def together(coroutines: list[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order. The first to fail ends the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        raise


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that blocks. The threads are daemons, so one that never returns holds nothing up."""
    runtime = _runtime()
    if runtime.idle_workers:
        inbox = runtime.idle_workers.pop()
    else:
        inbox = SimpleQueue()
        threading.Thread(target=_work, args=(runtime, inbox), name="episodes-io", daemon=True).start()
    outcome: asyncio.Future[T] = runtime.loop.create_future()
    inbox.put((outcome, function, arguments))
    return await outcome


def _work(runtime: _Runtime, inbox: SimpleQueue[Any]) -> None:
    def report(outcome: asyncio.Future[Any], settle: Callable[[Any], None], value: Any) -> None:
        runtime.idle_workers.append(inbox)
        if not outcome.cancelled():
            settle(value)

    def serve(outcome: asyncio.Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            runtime.loop.call_soon_threadsafe(report, outcome, outcome.set_result, function(*arguments))
        except Exception as error:
            runtime.loop.call_soon_threadsafe(report, outcome, outcome.set_exception, error)

    while True:
        serve(*inbox.get())


def _let_native_threads_leave() -> None:
    """obstore's threads enter Python to end each request, and abort the process if it ends while they are in there."""
    for _ in range(round(_PATIENCE_AT_EXIT / _LULL)):
        used = time.process_time()
        time.sleep(_LULL)
        native = sys._current_frames().keys() - {thread.ident for thread in threading.enumerate()}
        if not native and time.process_time() - used < _LULL / 50:
            return


@atexit.register
def _cancel_all() -> None:
    # A reply that arrives while the interpreter ends would call into it from a native thread.
    async def cancel() -> None:
        slots().is_exiting = True  # an iterator's threads may still be looking ahead
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others, timeout=_PATIENCE_AT_EXIT)

    if os.getpid() in _runtimes:
        with contextlib.suppress(OSError):
            run(cancel)
