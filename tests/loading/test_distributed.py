"""Real jax.distributed jobs of CPU processes on loopback."""

import contextlib
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest

from tests.helpers import digest, finish, take, write
from tests.loading.distributed_job import make_loader

pytestmark = pytest.mark.stress


@contextlib.contextmanager
def job(python, count, devices, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = "import sys; from tests.loading.distributed_job import main; main(*sys.argv[1:])"
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(python.start(code, address, count, i, devices, *arguments)) for i in range(count)]


def outputs(processes):
    """Reports the process that fails first, not the ones that it leaves waiting."""
    pool = ThreadPoolExecutor(len(processes))
    futures = [pool.submit(finish, process) for process in processes]
    pool.shutdown(wait=False)
    for future in as_completed(futures):
        future.result()
    return [future.result().out for future in futures]


@pytest.fixture(scope="module")
def results(python, source, tmp_path_factory):
    """By process count, each process's report. Two processes save; one and four restore."""
    checkpoints, found = tmp_path_factory.mktemp("checkpoints"), {}
    for count, task in ((2, "save"), (1, "restore"), (4, "restore")):
        with job(python, count, 4, task, source.path, checkpoints) as processes:
            found[count] = [json.loads(out.partition("RESULT")[2].splitlines()[0]) for out in outputs(processes)]
    return found


@pytest.fixture(scope="module")
def expected(source):
    return list(map(digest, take(make_loader(source.path), 4)))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("mesh", ["data", "permuted", "model", "time"])
def test_the_global_array_is_the_one_host_batch(results, expected, count, mesh):
    assert [report[mesh]["batches"] for report in results[count]] == [expected[:2]] * count


def test_each_host_reads_the_rows_of_its_devices(results):
    assert [report["permuted"]["rows"] for report in results[2]] == [[2, 3, 6, 7], [0, 1, 4, 5]]
    assert [report["model"]["rows"] for report in results[4]] == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_checkpoint_of_two_processes_continues_on_any_count(results, expected, count):
    for report in results[count]:
        assert report["weights"] == [0, 1, 2, 3]
        assert list(report["resumed"].values()) == [expected[2:]] * (4 if count == 2 else 3)


def test_the_state_is_saved_by_whichever_processes_save(results):
    assert [report["elsewhere"] for report in results[2]] == [[24], [24, 24]]


def test_the_example_trainer_survives_sigkill_and_sigterm_with_identical_losses(python, tmp_path):
    noise = np.random.default_rng(0)  # so that the loss shows which batch it is of
    videos = [noise.integers(0, 256, (length, 8, 6, 3), np.uint8) for length in [9, 14, 6, 21] * 6]
    source = write(tmp_path / "data", [{"video": video} for video in videos])

    def losses(lines):
        return dict(line.split()[1::2] for line in lines if line.startswith("step "))

    with job(python, 2, 2, "train", source.path, tmp_path / "unbroken", 40) as processes:
        unbroken = outputs(processes)[0].splitlines()
    with job(python, 2, 2, "train", source.path, tmp_path / "killed", 10**6) as processes:
        before = []
        for line in processes[0].stdout:
            before.append(line)
            if line.startswith("step 24 "):
                break
    with job(python, 2, 2, "train", source.path, tmp_path / "killed", 40) as processes:
        after = outputs(processes)[0].splitlines()
    assert 10 < min(map(int, losses(after))) <= 31
    assert len(set(losses(unbroken).values())) == 40
    assert losses(after).items() < losses(unbroken).items()
    assert {**losses(unbroken), **losses(before)} == losses(unbroken)
    assert float(losses(unbroken)["40"]) < float(losses(unbroken)["1"])
    windows = (source.split({"train": 0.8, "val": 0.2})["val"].lengths // 4).sum()
    assert f"over {windows} windows" in after[-1]
    assert after[-1].partition(";")[0] == unbroken[-1].partition(";")[0]

    # The signal reaches one host of two, and then a host that is alone. No step is lost or repeated.
    steps = {}
    for count in (2, 1):
        with job(python, count, 2, "train", source.path, tmp_path / "preempted", 10**6) as processes:
            first = next(line for line in processes[0].stdout if line.startswith("step "))
            processes[-1].send_signal(signal.SIGTERM)
            assert int(first.split()[1]) == len(steps) + 1
            steps |= losses([first, *outputs(processes)[0].splitlines()])
        assert (tmp_path / "preempted" / str(len(steps))).is_dir()
    for step in steps.keys() & losses(unbroken).keys():
        assert float(steps[step]) == pytest.approx(float(losses(unbroken)[step]), rel=1e-3)


def test_hosts_on_either_side_of_an_append_are_refused(python, tmp_path):
    write(tmp_path, [{"x": [number]} for number in range(3)])
    with job(python, 2, 2, "append", tmp_path) as processes:
        zero, one = (json.loads(out.partition("RESULT")[2].splitlines()[0]) for out in outputs(processes))
    assert "has 4 episodes and another 3" in one[0]
    assert "has 3 episodes and another 4" in zero[1]
    assert "source.select(range(3))" in zero[1]
    assert [zero[0], one[1], *zero[2:], *one[2:]] == [1] * 6
