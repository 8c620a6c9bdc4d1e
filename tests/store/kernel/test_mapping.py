"""When shards are mapped, and that a map never kills the process."""

import signal
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline import kernel
from pipeline.files import disks, handles
from tests.helpers import assert_same, coded, digest, run_python, take, write, write_coded

pytestmark = pytest.mark.stress

SIZE = (64, 64)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Four shards of about 500 kB, on what passes for a local disk."""
    mount(tmp_path, monkeypatch, "/dev/vda / ext4 rw 0 0")
    return write_coded(tmp_path / "my data", [40] * 4, SIZE, shard_size=1).path


def mount(folder, monkeypatch, *lines):
    (folder / "mounts").write_text("\n".join(lines) + "\n")
    monkeypatch.setattr(disks, "_MOUNTS", folder / "mounts")


def mapped_after_reading(path):
    with pipeline.EpisodeSource(path) as source:
        for episode in range(len(source)):
            assert_same(source.read(episode, fields=["video", "code", "action"]), coded(episode, 40, SIZE))
        count = Path("/proc/self/maps").read_text().count(path)
    assert path not in Path("/proc/self/maps").read_text()
    return count


def test_local_shards_are_mapped_until_the_source_closes(dataset):
    assert mapped_after_reading(dataset) == 4


@pytest.mark.parametrize(("switch", "value"), [(handles.SWITCH, "0"), (kernel.SWITCH, "reference")])
def test_a_switch_turns_mapping_off(dataset, monkeypatch, switch, value):
    monkeypatch.setenv(switch, value)
    assert mapped_after_reading(dataset) == 0
    monkeypatch.setenv(switch, "of")
    with pytest.raises(pipeline.UsageError, match=switch):
        mapped_after_reading(dataset)


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.gcsfuse"])
def test_network_mounts_are_not_mapped_even_through_links(dataset, tmp_path, monkeypatch, kind):
    point = dataset.replace(" ", r"\040")
    mount(tmp_path, monkeypatch, "/dev/vda / ext4 rw 0 0", f"server:/x {point} {kind} rw 0 0")
    assert mapped_after_reading(dataset) == 0
    (tmp_path / "links").mkdir()
    for file in Path(dataset).iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    with pipeline.EpisodeSource(tmp_path / "links") as source:
        source.read(0)
        assert dataset not in Path("/proc/self/maps").read_text()


def test_data_larger_than_memory_is_not_mapped(dataset, monkeypatch):
    monkeypatch.setattr(handles, "available_memory", lambda: 1_500_000)
    assert mapped_after_reading(dataset) == 0


def test_the_mapped_bytes_of_a_process_are_bounded(dataset, monkeypatch):
    monkeypatch.setattr(handles, "_open", {})
    monkeypatch.setattr(handles, "MOST_MAPPED", 1_500_000)
    assert mapped_after_reading(dataset) == 2


SETUP = """
        import faulthandler, glob, mmap, os, signal, sys, threading, pipeline, pytest
        from pipeline.files import disks
        disks._file_system = lambda folder: "ext4"
        shard = sorted(glob.glob(glob.escape(sys.argv[1]) + "/*.array_record"))[1]
        def opened():
            source = pipeline.EpisodeSource(sys.argv[1])
            source.read(1)
            assert shard in open("/proc/self/maps").read()
            return source
"""
HANDLERS = {
    "none": "source = opened()",
    "before": "faulthandler.enable(); source = opened()",
    "after": "source = opened(); faulthandler.enable()",
    "around": "faulthandler.enable(); source = opened(); faulthandler.disable(); source.read(1); faulthandler.enable()",
    "disabled": "source = opened(); faulthandler.enable(); source.read(1); faulthandler.disable()",
    "blocked": "source = opened(); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS])",
}


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_truncated_shard_is_an_error_and_other_bus_errors_still_kill(dataset, handler):
    code = f"""
        {HANDLERS[handler]}
        theirs = mmap.mmap(os.open(shard, os.O_RDONLY), 0, access=mmap.ACCESS_READ)
        os.truncate(shard, 100_000)
        with pytest.raises(pipeline.DataError, match=os.path.basename(shard) + ", episode 1.*cut short"):
            source.read(1)
        source.read(2)
        print("survived", file=sys.stderr, flush=True)
        theirs[300_000]
    """
    errors = run_python(SETUP + code, dataset, status=-signal.SIGBUS).err
    assert errors.startswith("survived")
    assert errors.count("Fatal Python error: Bus error") == (handler in ("before", "after", "around"))


def test_a_shard_that_shrinks_and_grows_under_several_threads_gives_errors_or_the_truth(dataset):
    code = """
        source, whole = opened(), open(shard, "rb").read()
        expected, outcomes = source.read(1)["video"], []
        faulthandler.enable()
        def read():
            while outcomes.count("error") < 100 or outcomes.count(True) < 100:
                try:
                    outcomes.append(bool((source.read(1)["video"] == expected).all()))
                except (pipeline.DataError, OSError) as error:
                    outcomes.append("error" if shard in str(error) else error)
        threads = [threading.Thread(target=read) for _ in range(3)]
        for thread in threads:
            thread.start()
        with open(shard, "r+b", buffering=0) as file:
            while any(thread.is_alive() for thread in threads):
                file.truncate(70_000)
                threads[0].join(0.001)
                os.pwrite(file.fileno(), whole, 0)
                threads[0].join(0.003)
        assert set(outcomes) == {"error", True}, set(outcomes)
    """
    assert run_python(SETUP + code, dataset).err == ""


def test_without_the_kernel_the_reference_runs_with_one_warning(dataset):
    code = """
        import sys, warnings
        sys.modules["pipeline.kernel._kernel"] = None
        warnings.simplefilter("always")
        import pipeline
        from tests.helpers import digest, episodes, take
        for _ in range(2):
            source = pipeline.EpisodeSource(sys.argv[1])
            batches = iter(pipeline.Loader(source, 4, 4, transforms=[pipeline.Normalize()]))
            print(digest(take(batches, 3)), batches.stats().executor)
    """
    result = run_python(code, dataset)
    batches = iter(pipeline.Loader(pipeline.EpisodeSource(dataset), 4, 4, transforms=[pipeline.Normalize()]))
    assert result.out.splitlines() == [f"{digest(take(batches, 3))} reference"] * 2
    assert batches.stats().executor.startswith("native")
    assert result.err.count("without its native kernel") == result.err.count("Install a C compiler") == 1


@pytest.mark.parametrize("name", kernel.variants())
def test_batches_large_enough_to_bypass_the_caches_are_the_same(tmp_path, monkeypatch, name):
    frames = np.random.default_rng(0).integers(0, 256, (30, 91, 161, 3), np.uint8)
    monkeypatch.setenv(kernel.SWITCH, name)
    source, window = write(tmp_path, [{"a": frames, "b": frames}]), pipeline.Window(32, pad="edge")
    batch = pipeline.Loader(source, window, 2, transforms=[pipeline.Normalize("b")]).batch_at(0)
    expected = np.stack([frames[np.arange(32).clip(0, 29)]] * 2)
    assert_same([batch["a"], batch["b"]], [expected, expected / np.float32(255)])
