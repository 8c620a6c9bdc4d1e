"""Tasks that share a directory without locks, interleaved at their file operations.

FUZZ_EXAMPLES sets the number of random orders, and has a task stall at every one of its writes.
"""

import fcntl
import functools
import itertools
import os
import shutil

import numpy as np
import pytest

import converters
import pipeline
from converters.conversion import beam, workers
from pipeline.files.local import Local
from tests.helpers import assert_same, coded, everything, files_of, put, write
from tests.interleaving import Hosts, Shuffle, Stall, no_locks

pytestmark = pytest.mark.stress

ORDERS = int(os.environ.get("FUZZ_EXAMPLES", 6))
STRIDE = 1 if "FUZZ_EXAMPLES" in os.environ else 2
SETTINGS = {"shard_size": 1, "workers": 1, "on_error": "skip", "progress": False}


def arrays(folder, numbers):
    for number in numbers:
        np.savez(put(folder / f"{number}.npz", b""), code=coded(number, 3)["code"])
    return folder


def firsts(path, **options):
    """Each episode's number."""
    return [int(episode["code"][0]) // 1000 - 1 for episode in pipeline.EpisodeSource(path, **options)]


@pytest.fixture(autouse=True)
def _locks_keep_nobody_out(monkeypatch):
    """As on a mount whose locks bind one host only, which is worse than one that says that it has none."""
    monkeypatch.setattr(fcntl, "flock", lambda file, operation: None)


class Array:
    """A conversion by two tasks, and the files that a single run makes of it."""

    def __init__(self, folder, monkeypatch, kind):
        self.inputs, self.start, self.out = folder / "in", folder / "start", folder / "out"
        self.settings = {**SETTINGS, "append": kind == "append"}
        self.start.mkdir()
        arrays(self.inputs / "train" if kind == "splits" else self.inputs, [2])
        arrays(self.inputs / "val" if kind == "splits" else self.inputs, [3])
        if kind == "append":
            for inputs in (arrays(folder / "old", [0, 1]), self.inputs):
                put(inputs / "spoilt.npz", b"PK\x03\x04")
            converters.convert(folder / "old", self.start, **SETTINGS)
        self.reset()
        converters.convert(self.inputs, self.out, **self.settings)
        self.expected = files_of(self.out)
        self.hosts = Hosts(monkeypatch, Local, self.out)
        self.hosts.check = self._check_opens

    def reset(self):
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.copytree(self.start, self.out)

    def task(self, share, **more):
        return functools.partial(converters.convert, self.inputs, self.out, task=(share, 2), **self.settings, **more)

    def run(self, shares, policy, **more):
        self.reset()
        return self.hosts.run([self.task(share, **more) for share in shares], policy)

    def _check_opens(self, changed):
        """All hosts may be killed at this moment, and readers may come."""
        folder = changed.parent
        if not changed.name.startswith(".") and (folder / "manifest.json").exists():
            assert firsts(folder.path) in ([2], [3], [2, 3], [0, 1], [0, 1, 2, 3])

    def check_finished(self, results, note):
        assert any(result and result[0].finished for result in results), note
        assert files_of(self.out) == self.expected, note
        assert not list(self.out.rglob(".*")), note


@pytest.fixture(params=["create", "append", "splits"])
def array(request, tmp_path, monkeypatch):
    return Array(tmp_path, monkeypatch, request.param)


def stalls(first=0, stride=STRIDE):
    for moment in itertools.count(first, stride):
        yield (policy := Stall(moment))
        if not policy.has_stalled:
            assert moment > 3
            return


def test_tasks_and_their_retries_in_any_order_write_what_one_run_does(array):
    for seed in range(ORDERS):
        array.check_finished(array.run([0, 1, 0, 1][: 2 + seed % 3], Shuffle(seed)), seed)


@pytest.mark.parametrize("array", ["create", "append"], indirect=True)
@pytest.mark.parametrize("is_last", [False, True])
def test_a_task_may_stall_anywhere_while_a_retry_finishes_the_job(array, is_last):
    for policy in stalls(first=is_last):
        array.reset()
        if is_last:  # so that it stalls while it publishes, too
            array.task(1)()
        results = array.hosts.run([array.task(share) for share in ([0, 0] if is_last else [0, 1, 0])], policy)
        array.check_finished(results, vars(policy))


@pytest.mark.parametrize("array", ["append"], indirect=True)
def test_a_task_may_be_killed_anywhere_and_run_again(array):
    def killing(living, last, writes):
        chosen = policy(living, last, writes)
        array.hosts.killed |= {0} if policy.has_stalled else set()
        return chosen

    for policy in stalls(first=2):  # noqa: B007
        array.reset()
        array.task(1)()
        _, (report,) = array.hosts.run([array.task(0), array.task(0)], killing)
        assert (report.finished, firsts(array.out)) == (True, [0, 1, 2, 3])
        assert (array.out / "skipped.jsonl").read_bytes() == array.expected["skipped.jsonl"]
        assert firsts(write(array.out, [{"code": coded(4, 3)["code"]}], append=True).path) == [0, 1, 2, 3, 4]
        assert not list(array.out.glob(".unfinished"))


@pytest.mark.parametrize("array", ["create"], indirect=True)
def test_attempts_that_write_other_bytes_are_never_mixed(array):
    def noisy(episode):
        episode.steps["noise"] = np.frombuffer(os.urandom(3), np.uint8)
        return episode

    def check_unchanged(file):
        """Or two tasks that finish at once could join different attempts."""
        if file.name.startswith("part-") and file.exists() and not (array.out / "manifest.json").exists():
            assert contents.setdefault(file.name, file.read()) == file.read()

    array.hosts.check = check_unchanged
    for policy in itertools.chain(stalls(stride=1), map(Shuffle, range(ORDERS))):
        contents = {}
        array.run([0, 1, 0], policy, transform=noisy, transform_version=1)
        assert (converters.verify(array.out).ok, firsts(array.out)) == (True, [2, 3])
        assert len(files_of(array.out)) == len(array.expected)


def test_of_two_conversions_that_start_at_once_one_is_refused(tmp_path, monkeypatch):
    def task(share):
        try:
            return converters.convert(inputs[share], out, task=(share, 2), **SETTINGS)
        except pipeline.UsageError as error:
            return str(error)

    inputs = arrays(tmp_path / "a", [0, 1]), arrays(tmp_path / "b", [2, 3])
    hosts = Hosts(monkeypatch, Local, tmp_path / "out")
    for seed in range(ORDERS):
        out = tmp_path / "out" / str(seed)
        results = hosts.run([functools.partial(task, share) for share in (0, 1)], Shuffle(3 * seed))
        (refused,) = (share for share in (0, 1) if "holds an unfinished conversion" in results[share])
        converters.convert(inputs[1 - refused], out, task=(refused, 2), **SETTINGS)
        assert firsts(out) == ([0, 1] if refused else [2, 3])


def test_a_task_that_ends_late_spares_the_next_append(tmp_path, monkeypatch):
    out, monday, tuesday = tmp_path / "out", arrays(tmp_path / "monday", [0]), arrays(tmp_path / "tuesday", [1, 2])
    first = functools.partial(converters.convert, monday, out, task=(0, 1), **SETTINGS)
    second = functools.partial(converters.convert, tuesday, out, append=True, **SETTINGS)
    hosts = Hosts(monkeypatch, Local, out)
    for policy in stalls():
        hosts.run([first, first, functools.partial(second, task=(0, 2))], policy)
        assert second(task=(1, 2))[0].finished, vars(policy)
        assert firsts(out) == [0, 1, 2]
        shutil.rmtree(out)


def test_tasks_finish_in_a_directory_that_a_killed_writer_left(tmp_path):
    with pytest.raises(ZeroDivisionError), pipeline.EpisodeWriter(tmp_path / "out", shard_size=1) as writer:
        for number in range(4):
            writer.write(coded(number, 3))
        raise ZeroDivisionError
    for share in (0, 1):
        converters.convert(
            arrays(tmp_path / "in", [] if share else [5, 6]), tmp_path / "out", task=(share, 2), **SETTINGS
        )
    assert (firsts(tmp_path / "out"), len(files_of(tmp_path / "out"))) == ([5, 6], 4)


@pytest.mark.parametrize("array", ["append"], indirect=True)
def test_a_runner_s_spare_attempt_may_outlive_the_job(array, monkeypatch):
    def run(jobs, tasks, runner, options):
        launched.append(functools.partial(beam.run_one, tasks[0], workers.pickled(jobs)))
        if len(launched) == 1:
            raise InterruptedError
        for task in tasks:
            beam.run_one(task, workers.pickled(jobs))

    monkeypatch.setattr(beam, "run", run)
    launch = functools.partial(converters.convert, array.inputs, array.out, runner="any", **array.settings)
    for policy in stalls():
        launched = []
        array.reset()
        with pytest.raises(InterruptedError):
            launch()
        array.check_finished(array.hosts.run([launched[0], launch], policy), vars(policy))


def test_hosts_may_join_a_writer_s_parts_in_any_order(tmp_path, monkeypatch):
    def check(changed):
        assert firsts(out) in ([0], [0, 1])

    monkeypatch.setattr(fcntl, "flock", no_locks)
    hosts = Hosts(monkeypatch, Local, tmp_path)
    hosts.check = check
    for seed in range(3 * ORDERS):
        out = tmp_path / str(seed)
        write(out, [coded(0, 3)])
        write(out, [coded(1, 3)], append=True, part=(0, 1))
        hosts.run([functools.partial(pipeline.join_parts, out)] * 3, Shuffle(seed))
        assert_same(everything(out), [coded(0, 3), coded(1, 3)])
        assert len(files_of(out)) == 6
