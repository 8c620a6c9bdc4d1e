"""A pool of threads that Ctrl-C cannot wedge.

ThreadPoolExecutor takes locks in Python code, where an interrupt can leave them taken, and the interpreter then waits
for its threads for ever. This hands work over through primitives that are atomic, and its threads are daemons.
"""

import atexit
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

_PATIENCE_AT_EXIT = 5.0

Setting = Callable[[], contextlib.AbstractContextManager[Any]]


class CancelledError(Exception):
    """Before the task began, the pool was stopped or a task that came with it failed."""


class Task:
    __slots__ = ("_call", "_done", "_error", "_result")

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call: Callable[[], Any] | None = call
        self._error: BaseException | None = None
        self._done = threading.Lock()
        self._done.acquire()

    def run(self, refusal: BaseException | None = None) -> bool:
        """Returns whether it succeeded."""
        call, self._call, self._error = self._call, None, refusal
        try:
            self._result = call() if call and not refusal else None
        except BaseException as error:
            self._error = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)  # without a cycle
        succeeded = self._error is None
        self._done.release()
        return succeeded

    def result(self) -> Any:
        """Waits for the task. Only one call may ask."""
        self._done.acquire()
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None


class _Inbox:
    """All that the threads share with their pool, which they must not keep alive."""

    def __init__(self) -> None:
        self.tasks: SimpleQueue[list[Task] | None] = SimpleQueue()
        self.closed = False

    def close(self) -> None:
        self.closed = True
        self.tasks.put(None)

    def serve(self, setting: Setting) -> None:
        with contextlib.ExitStack() as stack:
            broken = None
            try:
                stack.enter_context(setting())
            except Exception as error:  # a thread that died here would leave its tasks waiting
                broken = error
            while tasks := self.tasks.get():
                goes_on = True
                while tasks:  # it must not keep a result alive
                    goes_on = tasks.pop(0).run(broken if goes_on and not self.closed else CancelledError())
        self.tasks.put(None)  # for the next thread


class Pool:
    """Starts up to `size` threads as tasks come. Each does its work inside `setting()`."""

    def __init__(self, size: int, name: str, setting: Setting = contextlib.nullcontext) -> None:
        self._inbox, self._size, self._name, self._setting = _Inbox(), size, name, setting
        self.threads: list[threading.Thread] = []

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Task:
        return self.submit_together([functools.partial(function, *arguments)])[0]

    def submit_together(self, calls: Sequence[Callable[[], Any]]) -> list[Task]:
        """One thread makes these calls in order, until one fails."""
        if len(self.threads) < self._size:
            thread = threading.Thread(target=self._inbox.serve, args=(self._setting,), name=self._name, daemon=True)
            self.threads.append(thread)
            _running[thread] = self._inbox
            thread.start()
        tasks = [Task(call) for call in calls]
        if self._inbox.closed:
            for task in tasks:
                task.run(CancelledError())
        else:
            self._inbox.tasks.put(tasks.copy())
        return tasks

    def cancel(self) -> None:
        """Drops the tasks that have not begun. The threads end when the others have."""
        self._inbox.close()

    __del__ = cancel


def join(threads: list[threading.Thread], patience: float | None) -> None:
    deadline = None if patience is None else time.monotonic() + patience
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(None if deadline is None else max(0, deadline - time.monotonic()))


@atexit.register
def _end_all() -> None:
    # A daemon that is inside a C++ library when the interpreter ends can abort the process.
    running = [(thread, inbox) for ref in _running.keyrefs() if (thread := ref()) and (inbox := _running.get(thread))]
    for _, inbox in running:
        inbox.close()
    join([thread for thread, _ in running], _PATIENCE_AT_EXIT)


_running: weakref.WeakKeyDictionary[threading.Thread, _Inbox] = weakref.WeakKeyDictionary()
