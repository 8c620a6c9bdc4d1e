"""Runs tasks in worker processes.

They are plain subprocesses. Forking is unsafe once JAX has threads, and multiprocessing's spawn runs the user's
script again.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait

import cloudpickle

from converters.conversion.job import Job
from converters.conversion.task import run_task
from pipeline.base.errors import UsageError

# Ctrl-C is the parent's to handle.
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[2:]; "
    "from converters.conversion.workers import serve; serve(int(sys.argv[1]))"
)


def pickled(jobs: Sequence[Job]) -> bytes:
    """The `jobs` as bytes for another process, with their transform even if it is a lambda."""
    try:
        return bytes(cloudpickle.dumps(jobs))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"`transform` or `reader` cannot be sent to other processes ({error}). Pass workers=1."
        ) from error


def run(jobs: Sequence[Job], tasks: Sequence[tuple[int, int]], count: int, advance: Callable[[int], None]) -> None:
    """Runs `tasks`, which are (job, task) pairs, in `count` processes. `advance` hears of input bytes as they are done.

    The first failure stops all workers; finished tasks stay finished.
    """
    # A task's units come with the task, since together they may name millions of files.
    payload = pickled([replace(job, tasks=[[] for _ in job.tasks]) for job in jobs])
    waiting = [(job, task, jobs[job].tasks[task]) for job, task in reversed(tasks)]
    workers: dict[Connection, subprocess.Popen[bytes]] = {}
    try:
        for _ in range(min(count, len(tasks))):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
                environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
                workers[ours] = subprocess.Popen(
                    command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=environment
                )
        busy = set(workers)
        while busy:
            for connection in busy.intersection(wait(busy)):
                try:
                    message = connection.recv()
                    if message == "started":
                        connection.send_bytes(payload)
                    elif message == "idle" and waiting:
                        connection.send(waiting.pop())
                    elif message == "idle":
                        busy.remove(connection)
                except (EOFError, ConnectionError):
                    raise _death(workers[connection].wait()) from None
                if isinstance(message, int):
                    advance(message)
                elif isinstance(message, BaseException):
                    raise message
    finally:
        for connection, process in workers.items():
            process.kill()
            process.communicate()
            connection.close()


def _death(status: int) -> OSError:
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return ChildProcessError(
        f"A worker {cause}, perhaps for lack of memory. Run the same command again to carry on, with fewer --workers."
    )


def serve(descriptor: int) -> None:
    """A worker's life: runs the tasks that come through the pipe `descriptor`, until its parent goes."""

    def die_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send("started")
        payload = connection.recv_bytes()
        try:
            jobs = pickle.loads(payload)
            while True:
                sys.stdout.flush()
                connection.send("idle")
                job, task, units = connection.recv()
                jobs[job].tasks[task] = units
                run_task(jobs[job], task, connection.send)
                jobs[job].tasks[task] = []
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            try:
                message = cloudpickle.dumps(error)
                pickle.loads(message)
            except Exception:  # a user's exception need not survive pickling
                message = pickle.dumps(RuntimeError(traceback.format_exc()))
            connection.send_bytes(message)
