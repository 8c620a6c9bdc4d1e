"""Times contenders, each in a process of its own, in alternating rounds."""

import contextlib
import multiprocessing
import os
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from pipeline.base.cores import available_cores

CORES = available_cores()
BATCH, WINDOW, LENGTH = 32, 16, 160
RECORD_FRAMES = 4  # of the peer with short records
SPAWN = multiprocessing.get_context("spawn")
# Keeps TensorFlow quiet, and TFDS, JAX and botocore from looking for cloud services.
ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "NO_GCE_CHECK": "true",
    "JAX_PLATFORMS": "cpu",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_DRAINED = 20  # more batches than any contender makes ahead, per two cores
_FEWEST, _BURST = 12, 4 * CORES  # ours gives batches in bursts, so a timing must end at the point of one where it began


@dataclass
class Settings:
    warm: Path
    disk: Path
    videos: list
    dataset: str | None
    rounds: int
    seconds: float
    scale: float  # of the amount of data
    samples: Path | None = None  # the public sample files
    peers: str | None = None  # a Python that has LeRobot and Lance


@dataclass
class Result:
    """One table: a row per contender, and the ratios that the targets are stated in."""

    title: str
    unit: str = ""
    rows: dict = field(default_factory=dict)
    checks: list = field(default_factory=list)

    def median(self, name):
        return self.rows[name]["median"]

    def best(self, *prefixes):
        return max((name for name in self.rows if name.startswith(prefixes)), key=self.median)

    def compare(self, ours, other, at_least=None):
        """The median of the ratios within each round, since the machine's speed drifts between rounds."""
        ratios = [a / b for a, b in zip(self.rows[ours]["rounds"], self.rows[other]["rounds"], strict=True)]
        self.check(f"{ours} / {other}", statistics.median(ratios), at_least=at_least)

    def check(self, what, value, at_least=None, at_most=None):
        met = None if at_least is None and at_most is None else (at_least or 0) <= value <= (at_most or value)
        self.checks.append({"what": what, "value": value, "at_least": at_least, "at_most": at_most, "met": met})


def summary(rates, **more):
    return {"median": statistics.median(rates), "min": min(rates), "max": max(rates), "rounds": rates, **more}


def _family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(pid):
    return sum(sum(process.cpu_times()[:4]) for process in _family(pid))


def peak_megabytes(pid):
    """The sum of the high-water marks of the process and its children."""
    total = 0
    for process in _family(pid):
        status = Path(f"/proc/{process.pid}/status")
        lines = status.read_text().splitlines() if status.exists() else []
        marks = [int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")]
        total += marks[0] if marks else process.memory_info().rss
    return total / 1e6


def _serve(connection, make):
    batches = iter(make())
    next(batches)
    connection.send(None)
    while seconds := connection.recv():
        began, drained = time.perf_counter(), 0
        while drained < _DRAINED * max(1, CORES // 2) or time.perf_counter() - began < seconds / 5:
            next(batches)
            drained += 1
        cpu, began, count = cpu_seconds(os.getpid()), time.perf_counter(), 0
        while time.perf_counter() - began < seconds or count < _FEWEST or count % _BURST:
            next(batches)
            count += 1
        elapsed = time.perf_counter() - began
        connection.send((count / elapsed, (cpu_seconds(os.getpid()) - cpu) / count))
    if hasattr(batches, "close"):  # or a loader's worker processes would keep this one from ending
        batches.close()


def _wait_until_idle(pid):
    for _ in range(200):
        before = cpu_seconds(pid)
        time.sleep(0.15)
        if cpu_seconds(pid) - before < 0.025:
            return


def race(title, unit, per_batch, contenders, settings):
    """`contenders` maps names to picklable functions that make an endless iterable of batches."""
    running, timings = {}, {name: [] for name in contenders}
    try:
        for name, make in contenders.items():
            ours, theirs = SPAWN.Pipe()
            process = SPAWN.Process(target=_serve, args=(theirs, make))
            process.start()
            theirs.close()
            running[name] = ours, process
        for connection, process in running.values():
            connection.recv()
            _wait_until_idle(process.pid)
        for _ in range(settings.rounds):
            for name, (connection, process) in running.items():
                connection.send(settings.seconds)
                timings[name].append(connection.recv())
                _wait_until_idle(process.pid)
        result = Result(title, f"{unit}/s")
        for name, rounds in timings.items():
            result.rows[name] = summary(
                [rate * per_batch for rate, _ in rounds],
                cpu_ms=1000 * statistics.median(cpu for _, cpu in rounds),
                peak_mb=peak_megabytes(running[name][1].pid),
            )
        return result
    finally:
        for connection, _ in running.values():
            with contextlib.suppress(OSError):
                connection.send(0)
        for _, process in running.values():
            _end(process)


def _end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        family = _family(process.pid) if process.is_alive() else []
        process.join(5)
        for member in reversed(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.join()


def _reply(connection, function, arguments):
    connection.send(function(*arguments))


def apart(function, *arguments):
    """Calls a function in a fresh process, which takes its imports and its memory with it."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=_reply, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()
