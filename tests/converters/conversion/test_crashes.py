"""Conversions that are killed, run out of space, or are spread over processes and machines."""

import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

import converters
import pipeline
from pipeline.files import local
from tests.helpers import episodes, files_of, finish, put, run_python, write_videos
from tests.warm import WarmPython

pytestmark = pytest.mark.stress

SIZE = 5000


@pytest.fixture(scope="module")
def python():
    with WarmPython("converters.cli") as warm:
        yield warm


@pytest.fixture
def inputs(tmp_path):
    write_videos(tmp_path / "in" / "train", 3, 5)
    write_videos(tmp_path / "in" / "val", 1, 3)
    return tmp_path / "in"


@pytest.fixture
def clean(tmp_path, inputs):
    converters.convert(inputs, tmp_path / "clean", shard_size=SIZE, workers=1)
    return files_of(tmp_path / "clean")


def test_any_worker_count_writes_the_same_files(tmp_path, inputs, clean):
    before = set(psutil.Process().children())
    converters.convert(inputs, tmp_path / "out", shard_size=SIZE, workers=3)
    assert files_of(tmp_path / "out") == clean
    assert set(psutil.Process().children()) <= before


def test_a_kill_at_every_write_loses_nothing(python, tmp_path, inputs, clean):
    code = f"""
        import itertools, os, signal, sys, converters
        os.fsync = lambda descriptor: None  # a kill loses nothing that the kernel has
        for moment in itertools.count():
            if not (child := os.fork()):
                calls = itertools.count()
                def deadly(real):
                    die = lambda: os.kill(os.getpid(), signal.SIGKILL)
                    return lambda *a, **k: die() if next(calls) == moment else real(*a, **k)
                os.replace, os.link, os.rmdir = map(deadly, (os.replace, os.link, os.rmdir))
                converters.convert(sys.argv[1], f"{{sys.argv[2]}}/{{moment}}", shard_size={SIZE}, workers=1)
                os._exit(0)
            if not os.waitpid(child, 0)[1]:
                break
    """
    before = files_of(inputs)
    python.run(code, inputs, tmp_path / "killed")
    outs = sorted((tmp_path / "killed").iterdir(), key=lambda path: int(path.name))
    assert len(outs) > 20
    for out in outs[:-1]:
        for split in ("train", "val"):
            if (out / split / "manifest.json").exists():
                assert converters.verify(out / split).ok
            else:
                with pytest.raises((pipeline.DataError, pipeline.UsageError)):
                    pipeline.EpisodeSource(out / split)
        parts = [int(file.name.split("-")[1]) for file in out.glob("train/.unfinished/*/*/part-*")]
        shards = [file for part in parts for file in (out / "train").rglob(f"shard-00000-{part:05d}-*")]
        done = {file.name: file.stat().st_ino for file in shards if "private" not in file.parent.name}
        converters.convert(inputs, out, shard_size=SIZE, workers=1)
        assert files_of(out) == clean
        assert done == {name: (out / "train" / name).stat().st_ino for name in done}
    assert files_of(inputs) == before


HALTING = f"""
    import os, sys, time, converters
    gate = sys.argv[3]
    def halt(episode):
        if episode.steps["video"][0, 0, 0, 0] == 14 and os.path.exists(gate):
            print(os.getpid(), flush=True)
            time.sleep(100)
        return episode
    converters.convert(sys.argv[1], sys.argv[2], shard_size={SIZE}, workers=int(sys.argv[4]), transform=halt)
"""


@pytest.mark.parametrize("victim", ["parent", "worker"])
def test_a_second_run_is_refused_and_a_death_is_no_hang(python, tmp_path, inputs, clean, victim):
    out, gate = tmp_path / "out", put(tmp_path / "gate", b"")
    with python.start(HALTING, inputs, out, gate, 2) as process:
        worker = int(process.stdout.readline())
        second = episodes("convert", inputs, "--out", out, "--overwrite")
        assert (second.status, "Another conversion" in second.err) == (2, True)
        os.kill(process.pid if victim == "parent" else worker, signal.SIGKILL)
        # This returns only when the workers, which share the pipes, have gone too.
        err = finish(process, -signal.SIGKILL if victim == "parent" else 1).err
    assert victim == "parent" or "killed by SIGKILL" in err
    gate.unlink()
    python.run(HALTING, inputs, out, gate, 1)
    assert {n: d for n, d in files_of(out).items() if "manifest" not in n} == {
        n: d for n, d in clean.items() if "manifest" not in n
    }


@pytest.mark.parametrize("change", ["inputs", "options", "transform"])
def test_changes_since_an_unfinished_run_are_noticed(tmp_path, inputs, change):
    def cut(steps):
        return lambda episode: episode[:steps]

    settings = {"shard_size": SIZE, "workers": 1, "transform": cut(3), "transform_version": 3}
    assert not converters.convert(inputs, tmp_path / "out", task=(0, 2), **settings)[0].finished
    if change == "inputs":
        write_videos(inputs / "val", 1, 3, length=7)
    settings |= {"options": {"codecs": "lz4"}, "transform": {"transform": cut(4), "transform_version": 4}}.get(
        change, {}
    )
    with pytest.raises(pipeline.UsageError, match=f"{change} differed.*--overwrite"):
        converters.convert(inputs, tmp_path / "out", **settings)
    assert converters.convert(inputs, tmp_path / "out", overwrite=True, **settings)[0].episodes == 15


def test_a_failed_run_carries_on_with_skip(tmp_path):
    write_videos(tmp_path / "in", 3, 40)
    os.truncate(tmp_path / "in" / "part2.tfrecord", 40_000)
    command = ("convert", tmp_path / "in", "--out", tmp_path / "out", "--shard-size", "20kB", "--workers", 2)
    failed = episodes(*command)
    assert (failed.status, "part2.tfrecord, record 35" in failed.err) == (1, True)
    assert "115 episodes" in episodes(*command, "--on-error", "skip").out


def test_a_write_that_fails_is_an_error_and_the_run_carries_on(python, tmp_path, inputs, clean):
    code = """
        import resource, signal, sys
        from converters.cli import main
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        main()
    """
    command = ("convert", inputs, "--out", tmp_path / "out", "--shard-size", SIZE)
    err = python.run(code, *command, status=1).err
    assert "Cannot write" in err
    assert "Traceback" not in err
    assert episodes(*command).status == 0
    assert files_of(tmp_path / "out") == clean


def test_too_little_space_is_reported_before_starting(tmp_path, inputs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    result = episodes("convert", inputs, "--out", tmp_path / "out")
    assert (result.status, "only 1.0 kB" in result.err) == (1, True)
    assert not files_of(tmp_path / "out")
    assert episodes("convert", inputs, "--out", tmp_path / "out", "--no-space-check").status == 0


def test_a_job_array_gives_the_same_files(python, tmp_path, inputs, clean):
    command = ("convert", inputs, "--out", tmp_path / "out", "--shard-size", SIZE, "--workers", 1, "--task")
    assert "still to finish" in episodes(*command, "2/4").out
    with pytest.raises(pipeline.DataError, match="unfinished"):
        pipeline.EpisodeSource(tmp_path / "out" / "train")
    for process in [python.start("from converters.cli import main; main()", *command, f"{i}/4") for i in (0, 1, 3)]:
        with process:
            finish(process)
    assert episodes(*command, "1/4").status == 0
    assert files_of(tmp_path / "out") == clean


def test_a_lock_is_not_needed_where_the_file_system_has_none(tmp_path, inputs, clean, monkeypatch):
    def unsupported(*arguments):
        raise OSError(local.errno.ENOSYS, "no locks")

    monkeypatch.setattr(local.fcntl, "flock", unsupported)
    converters.convert(inputs, tmp_path / "out", shard_size=SIZE, workers=1)
    assert files_of(tmp_path / "out") == clean


def test_beam_gives_the_same_files_and_errors(tmp_path, inputs, clean):
    code = """
        import os, sys
        from tests.helpers import episodes, write_videos
        flags = ["--shard-size", sys.argv[3], "--runner", "FnApiRunner", "--direct_num_workers", "2"]
        assert episodes("convert", sys.argv[1], "--out", sys.argv[2], *flags).status == 0
        from pathlib import Path
        write_videos(Path(sys.argv[2] + "-in"), 1, 50)
        os.truncate(sys.argv[2] + "-in/part0.tfrecord", 50_000)
        print(episodes("convert", sys.argv[2] + "-in", "--out", sys.argv[2] + "-bad", *flags).err)
    """
    assert "part0.tfrecord, record 44" in run_python(code, inputs, tmp_path / "out", SIZE).out
    assert files_of(tmp_path / "out") == clean


def test_beam_in_several_processes(tmp_path, inputs, clean):
    # This mode listens on every interface, so it runs where loopback is the only one.
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    code = """
import fcntl, socket, struct
with socket.socket() as control:
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
from converters.cli import main
main()
"""
    flags = ["--runner", "FnApiRunner", "--direct_running_mode=multi_processing", "--direct_num_workers=2"]
    command = [
        "unshare",
        "-n",
        sys.executable,
        "-c",
        code,
        "convert",
        inputs,
        "--out",
        tmp_path / "out",
        "--shard-size",
        SIZE,
        *flags,
    ]
    result = subprocess.run(
        list(map(str, command)),
        env={**os.environ, "GRPC_DNS_RESOLVER": "native"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    assert files_of(tmp_path / "out") == clean


def test_tiny_files_share_a_shard_and_a_huge_one_is_shared_out(tmp_path):
    write_videos(tmp_path / "tiny", 2000, 1, 1, (2, 2))
    converters.convert(tmp_path / "tiny", tmp_path / "a")
    assert len(list((tmp_path / "a").glob("*.array_record"))) == 1
    write_videos(tmp_path / "huge", 1, 100, 100, (32, 32))
    converters.convert(tmp_path / "huge", tmp_path / "b", workers=1)
    assert len({shard.name.split("-")[2] for shard in (tmp_path / "b").glob("*.array_record")}) == 4


def test_the_tallies_of_finished_parts_survive_a_resume(tmp_path):
    write_videos(tmp_path / "in", 3, 40)
    os.truncate(tmp_path / "in" / "part0.tfrecord", 40_000)
    settings = {"shard_size": 20_000, "workers": 1, "on_error": "skip", "codecs": "jpeg"}
    (whole,) = converters.convert(tmp_path / "in", tmp_path / "whole", **settings)
    assert (whole.skipped, list(whole.psnr)) == (1, ["video"])
    for share in (0, 1):
        converters.convert(tmp_path / "in", tmp_path / "out", task=(share, 3), **settings)
    converters.convert(tmp_path / "in", tmp_path / "out", **settings)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")
