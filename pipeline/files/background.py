"""The process's one event loop for I/O, and threads for calls that block."""

import asyncio
import atexit
import contextlib
import importlib
import itertools
import os
import resource
import sys
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from pipeline.files.slots import URGENT as URGENT
from pipeline.files.slots import ProcessSlots, StoreSlots
from pipeline.files.slots import Slots as Slots

T = TypeVar("T")

MOST_REQUESTS = 256  # in flight to one store
MOST_THREADS = 96  # for calls that block
_HUNG_AFTER = 5.0  # seconds after its caller has left
_PATIENCE_AT_EXIT, _LULL = 2.0, 0.05

_turns = itertools.count(URGENT + 1)
_interrupted: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_awaited: dict["BackgroundJob[Any]", threading.Thread] = {}


def next_turn() -> int:
    """A place in the queue for requests, behind all that have been given out."""
    return next(_turns)


def descriptor_share(most: int) -> int:
    """A quarter of the files that the process may have open, up to `most`."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return most if limit < 0 else max(1, min(most, limit // 4))


class _Runtime:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self.all_slots = ProcessSlots(descriptor_share(MOST_REQUESTS))  # each request needs a socket or a file
        self.mount_slots = StoreSlots(self.all_slots)
        self.workers = asyncio.Semaphore(MOST_THREADS)
        self.tasks: set[asyncio.Task[Any]] = set()
        self.idle_workers: list[_Worker] = []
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
    """For reads of mounts, which count as one store."""
    return _runtime().mount_slots


def new_slots() -> Slots:
    """For the requests to one more store."""
    return StoreSlots(_runtime().all_slots)


def soon(function: Callable[[], None]) -> None:
    """Has the loop call it."""
    _runtime().loop.call_soon_threadsafe(function)


class BackgroundJob(Generic[T]):
    """A coroutine on the loop. Unlike a `concurrent.futures.Future`, it has no lock that Ctrl-C can leave taken."""

    def __init__(self, make: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._runtime, self.has_ended = _runtime(), False
        self._wake_up: SimpleQueue[None] = SimpleQueue()
        self._runtime.loop.call_soon_threadsafe(self._begin, make)

    def _begin(self, make: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._task = self._runtime.loop.create_task(make())
        self._runtime.tasks.add(self._task)
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        self._runtime.tasks.discard(task)
        _mark_as_seen(task)
        self.has_ended = True
        self._wake_up.put(None)

    def cancel(self) -> None:
        if not self.has_ended:
            self._runtime.loop.call_soon_threadsafe(lambda: self._task.cancel())

    def result(self) -> T:
        """Waits for the coroutine. Only one call may ask."""
        try:
            if threading.current_thread() is self._runtime.thread:  # the garbage collector can run in any thread
                raise OSError("The thread that makes the requests cannot wait for one.")
            _awaited[self] = threading.current_thread()  # before the check, so that `interrupt` cannot fall between
            _raise_if_interrupted()
            self._wake_up.get()
            _raise_if_interrupted()
        except BaseException:
            self.cancel()
            raise
        finally:
            _awaited.pop(self, None)
        if self._task.cancelled():
            raise InterruptedError("The read was called off.")
        return self._task.result()


def run(make: Callable[[], Coroutine[Any, Any, T]]) -> T:
    _raise_if_interrupted()
    try:
        return BackgroundJob(make).result()
    finally:
        if Slots.is_exiting and "obstore" in sys.modules:
            _let_native_threads_leave()


def interrupt(threads: Iterable[threading.Thread]) -> None:
    """From now on `run` and `Job.result` raise InterruptedError in these threads, also where they are waiting."""
    _interrupted.update(threads)
    for job, thread in _awaited.copy().items():
        if thread in _interrupted:
            job._wake_up.put(None)


def _raise_if_interrupted() -> None:
    if threading.current_thread() in _interrupted:
        raise InterruptedError("The read was called off.")


def _mark_as_seen(future: asyncio.Future[Any]) -> None:
    """Or asyncio would log an error that nobody has asked for."""
    if not future.cancelled():
        future.exception()


class SingleFlight(Generic[T]):
    """Those who call it at the same time share one call of `make`. Its outcome is not kept for later callers."""

    def __init__(self, make: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._make = make
        self._task: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._make())
            self._task.add_done_callback(_mark_as_seen)
        return await asyncio.shield(self._task)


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
    await runtime.workers.acquire()
    try:
        worker = runtime.idle_workers.pop() if runtime.idle_workers else _Worker(runtime)
    except RuntimeError:  # the system has no more threads
        runtime.workers.release()
        raise
    result: T = await worker.call(function, arguments)
    return result


class _Worker:
    """It counts against MOST_THREADS until its call returns, unless that hangs: other stores need the place."""

    def __init__(self, runtime: _Runtime) -> None:
        self._runtime, self._has_hung = runtime, False
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._outcome: asyncio.Future[Any] | None = None
        threading.Thread(target=self._work, name="episodes-io", daemon=True).start()

    async def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        outcome = self._outcome = self._runtime.loop.create_future()
        self._inbox.put((outcome, function, arguments))
        try:
            return await outcome
        except asyncio.CancelledError:
            self._runtime.loop.call_later(_HUNG_AFTER, self._write_off, weakref.ref(outcome))
            raise

    def _write_off(self, outcome: Callable[[], asyncio.Future[Any] | None]) -> None:
        if self._outcome and self._outcome is outcome():
            self._has_hung = True
            self._inbox.put(None)
            self._runtime.workers.release()

    def _work(self) -> None:
        while call := self._inbox.get():
            self._serve(*call)
            del call  # it holds the result

    def _serve(self, outcome: asyncio.Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            self._runtime.loop.call_soon_threadsafe(self._report, outcome, outcome.set_result, function(*arguments))
        except Exception as error:
            self._runtime.loop.call_soon_threadsafe(self._report, outcome, outcome.set_exception, error)

    def _report(self, outcome: asyncio.Future[Any], settle: Callable[[Any], None], value: Any) -> None:
        self._outcome = None
        if not self._has_hung:
            self._runtime.idle_workers.append(self)
            self._runtime.workers.release()
        if not outcome.cancelled():
            settle(value)


def _let_native_threads_leave() -> None:
    """obstore's threads enter Python to end each request, and abort the process if it ends while they are in there."""
    for _ in range(round(_PATIENCE_AT_EXIT / _LULL)):
        used = time.process_time()
        time.sleep(_LULL)
        native = sys._current_frames().keys() - {thread.ident for thread in threading.enumerate()}
        if not native and time.process_time() - used < _LULL / 50:
            return


def _interrupt_prefetchers() -> None:
    """Python joins threads before it runs `atexit`. Grain's would first wait out an outage, for batches nobody wants.

    The program's own threads may have work to finish, unless it is Ctrl-C that ends it.
    """
    is_ctrl_c = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    others = set(threading.enumerate()) - {threading.current_thread()}
    interrupt(thread for thread in others if is_ctrl_c or thread.name.startswith("grain"))


with contextlib.suppress(RuntimeError):  # the main thread has ended already
    importlib.import_module(
        "concurrent.futures.thread"
    )  # its hook joins the pools, and the last to register runs first
    threading._register_atexit(_interrupt_prefetchers)  # type: ignore[attr-defined]


@atexit.register
def _cancel_all() -> None:
    # A reply that arrives while the interpreter ends would call into it from a native thread.
    async def cancel() -> None:
        Slots.is_exiting = True  # an iterator's threads may still be looking ahead
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others, timeout=_PATIENCE_AT_EXIT)

    if os.getpid() in _runtimes:
        with contextlib.suppress(OSError):
            run(cancel)
