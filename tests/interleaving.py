"""Runs several hosts as threads that take turns at their file operations, in an order that the test chooses."""

import functools
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

READS, WRITES = ("stat", "children", "read"), ("write", "create", "take", "remove")


def no_locks(file, operation):
    """`flock` on a cluster mount that has none."""
    raise OSError(524, "Unknown error 524")


class Killed(BaseException):
    """Raised at every file operation of a dead host, so that no `finally` of its own can clear up."""


class Hosts:
    """Stops each host before every operation on a location of the class `kind` under `root`.

    A policy gets the living hosts, the one that ran last, and whether that one is about to write. It returns who goes
    on, and may add hosts to `killed`. `check` runs after each write, while all stand still.
    """

    def __init__(self, monkeypatch, kind, root):
        self.root, self.check, self.killed = str(root), lambda location: None, set()
        self._own = threading.local()
        for name in (*READS, *WRITES):
            monkeypatch.setattr(kind, name, self._stopping(getattr(kind, name), name in WRITES))

    def run(self, calls, policy):
        """What each call returned, or None if it was killed."""
        self._policy, self._living, self.killed = policy, list(range(len(calls))), set()
        self._turns = [threading.Semaphore(0) for _ in calls]
        with ThreadPoolExecutor(len(calls)) as pool:
            results = [pool.submit(self._host, number, call) for number, call in enumerate(calls)]
            self._turns[0].release()
        return [result.result() for result in results]

    def _host(self, number, call):
        self._turns[number].acquire()
        self._own.number = number
        try:
            return call()
        except Killed:
            return None
        finally:
            self._own.number = None
            self._living.remove(number)
            if self._living:
                self._turns[self._policy(self._living, number, False)].release()

    def _stopping(self, operation, writes):
        @functools.wraps(operation)
        def stopping(location, *arguments, **keywords):
            number = getattr(self._own, "number", None)
            if number is None or not location.path.startswith(self.root):
                return operation(location, *arguments, **keywords)
            if number not in self.killed:
                self._turns[self._policy(self._living, number, writes)].release()
                self._turns[number].acquire()
            if number in self.killed:
                raise Killed
            self._own.number = None  # an operation is one step, whatever others it calls
            try:
                result = operation(location, *arguments, **keywords)
                if writes:
                    self.check(location)
                return result
            finally:
                self._own.number = number

        return stopping


class Stall:
    """Host 0 stops before its write number `moment`, until all others have run, one after the other."""

    def __init__(self, moment):
        self._moment, self._writes, self.has_stalled = moment, itertools.count(), False

    def __call__(self, living, last, writes):
        self.has_stalled |= last == 0 and writes and next(self._writes) == self._moment
        others = [host for host in living if host]
        return others[0] if others and (self.has_stalled or 0 not in living) else living[0]


class Shuffle:
    """Hosts run for random stretches: some seeds keep them in step, and others let one get far ahead."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._switching = (0.7, 0.2, 0.05)[seed % 3]

    def __call__(self, living, last, writes):
        switches = self._random.random() < self._switching * (1 if writes else 0.3)
        return self._random.choice(living) if switches or last not in living else last
