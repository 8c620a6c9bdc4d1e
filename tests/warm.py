"""Processes that are forked from one that has done their slow imports, and nothing else. JAX alone takes seconds."""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import tempfile
import textwrap
import threading
from multiprocessing.connection import Connection, Pipe

from tests.helpers import finish, start_python

_LIFETIME = 180


class WarmPython:
    """Has `start` and `run`, like `start_python` and `run_python`. Use it in a `with` block."""

    def __init__(self, *modules):
        self._requests, theirs = socket.socketpair()
        with theirs:
            code = "import sys, tests.warm; exec(tests.warm.serve(int(sys.argv[1]), sys.argv[2:]))"
            single = {"OPENBLAS_NUM_THREADS": "1"}  # a process that forks should have one thread
            self._server = start_python(code, theirs.fileno(), *modules, pass_fds=[theirs.fileno()], env=single)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._requests.shutdown(socket.SHUT_RDWR)  # a fork of the tests may hold it too
        self._requests.close()
        finish(self._server)

    def start(self, code, *arguments):
        return Forked(self._requests, textwrap.dedent(code), list(map(str, arguments)))

    def run(self, code, *arguments, status=0):
        with self.start(code, *arguments) as process:
            return finish(process, status)


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, requests, code, arguments):
        (reading, writing), (self._watcher, theirs) = os.pipe(), Pipe()
        self.stdout, self._stderr = open(reading), tempfile.TemporaryFile("w+")  # noqa: SIM115
        with theirs, open(writing):
            socket.send_fds(requests, [b"."], [theirs.fileno(), writing, self._stderr.fileno()])
        self._watcher.send((code, arguments))
        self.pid, self.returncode = self._watcher.recv(), None
        self._waiting = threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self.wait()
        for own in (self._watcher, self.stdout, self._stderr):
            own.close()

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self):
        with self._waiting:
            if self.returncode is None:
                self.returncode = self._watcher.recv()

    def communicate(self, timeout):
        """The watcher, not `timeout`, ends a process that hangs."""
        out = self.stdout.read()
        self.wait()
        self._stderr.seek(0)
        return out, self._stderr.read()


def serve(descriptor, modules):
    """Returns in each new process, with the code to run, so that it ends as any script does."""
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # or each child's collections would walk, and so copy, all that was imported
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the watchers
    with socket.socket(fileno=descriptor) as requests:
        while descriptors := socket.recv_fds(requests, 1, 3)[1]:
            if not os.fork():
                return _start(*descriptors)
            for own in descriptors:
                os.close(own)
    sys.exit()


def _start(to_test, stdout, stderr):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with Connection(to_test) as test:
        code, sys.argv[1:] = test.recv()
        if child := os.fork():
            os.close(stdout)
            _watch(child, test)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    return code


def _watch(child, test):
    """Tells the test how the child ended, and kills it if the test goes first or it takes too long."""
    threading.Thread(target=lambda: (test.poll(_LIFETIME), os.kill(child, signal.SIGKILL)), daemon=True).start()
    test.send(child)
    with contextlib.suppress(OSError):
        test.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)
