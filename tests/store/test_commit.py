"""Every kind of change, stopped at every file operation: the old dataset opens whole, or the new one does."""

import os
import shutil

import numpy as np
import pytest

import converters
from tests.helpers import canonical, coded, everything, files_of, index_of, write
from tests.warm import WarmPython

# Leaves in `stopped` what a fault just before each file operation leaves of `out`, and last what no fault does.
SETUP = """
    import errno, itertools, os, shutil, sys
    from tests.store.test_commit import CHANGES
    folder, name = sys.argv[1:]
    out, moments = f"{folder}/out", itertools.count()
    os.fsync = lambda descriptor: None  # a kill loses nothing that the kernel has
    os.mkdir(f"{folder}/stopped")
    def writes(event, arguments):
        return event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
"""
# A kill leaves the files as they are at that moment, so one run that copies them stands for all kills.
KILL = """
    is_copying = False
    def changes_nothing(event, arguments):
        path = str(arguments[0])
        if event == "os.remove":
            return os.path.isabs(path) and not os.path.exists(path)
        return (event == "os.mkdir" or (event == "open" and arguments[2] & os.O_APPEND)) and os.path.exists(path)
    def copy(status):
        global is_copying
        is_copying = True
        shutil.copytree(out, f"{folder}/stopped/{next(moments)}")
        print(status)
        is_copying = False
    def hook(event, arguments):
        changes = writes(event, arguments) or event in ("os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir")
        if changes and not is_copying and not changes_nothing(event, arguments):
            copy(-9)
    shutil.copytree(f"{folder}/old", out)
    sys.addaudithook(hook)
    CHANGES[name](f"{folder}/in", out)
    copy(0)
    is_copying = True
    shutil.rmtree(out)
"""
FULL = """
    def hook(event, arguments):
        if writes(event, arguments) and next(operations) >= moment:
            raise OSError(errno.ENOSPC, "full")
    moment, operations = float("inf"), itertools.count()
    sys.addaudithook(hook)
    for number in moments:
        shutil.copytree(f"{folder}/old", out)
        moment, operations = number, itertools.count()
        try:
            CHANGES[name](f"{folder}/in", out)
            status = 3 if next(operations) > moment else 0
        except OSError:
            status = 2
        moment = float("inf")
        os.rename(out, f"{folder}/stopped/{number}")
        print(status)
        if not status:
            break
"""


def doubled(episode):
    episode.steps["code"] = episode.steps["code"] * 2
    return episode


def episodes_of(numbers):
    return [(coded(number, 3), {"level": number}) for number in numbers]


QUICK = {"workers": 1, "on_error": "skip"}
DOUBLING = {"transform": doubled, "transform_version": 1}
CHANGES = {
    "write over": lambda inputs, out: write(f"{out}/train", episodes_of([5, 6]), overwrite=True, shard_size=1),
    "write more": lambda inputs, out: write(f"{out}/train", episodes_of([5, 6]), append=True),
    "convert over": lambda inputs, out: converters.convert(f"{inputs}/train", f"{out}/train", overwrite=True, **QUICK),
    "convert more": lambda inputs, out: converters.convert(f"{inputs}/train", f"{out}/train", append=True, **QUICK),
    "in place": lambda inputs, out: converters.convert(out, out, overwrite=True, **DOUBLING, **QUICK),
}


@pytest.fixture(scope="module")
def python():
    with WarmPython("tests.store.test_commit") as warm:
        yield warm


def state_of(out):
    return {split: canonical(everything(out / split)) for split in ("train", "val") if (out / split).exists()}


@pytest.mark.parametrize(
    ("name", "fault"),
    [*((name, "kill") for name in CHANGES if name != "convert over"), ("write more", "full"), ("convert over", "full")],
)
@pytest.mark.stress
def test_a_fault_at_any_file_operation_leaves_the_old_or_the_new(python, tmp_path, monkeypatch, name, fault):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for number, split in enumerate(("train", "val") if name == "in place" else ("train",)):
        write(tmp_path / "old" / split, episodes_of([number, 2]))
        (tmp_path / "in" / split).mkdir(parents=True)
        np.savez(tmp_path / "in" / split / "good.npz", **coded(7 + number, 3), level=7)
    (tmp_path / "in" / "train" / "spoilt.npz").write_bytes(b"PK\x03\x04 and no more")
    *statuses, last = map(int, python.run(SETUP + (KILL if fault == "kill" else FULL), tmp_path, name).out.split())
    *stopped, unbroken = (tmp_path / "stopped" / str(moment) for moment in range(len(statuses) + 1))
    old, new, seen = state_of(tmp_path / "old"), state_of(unbroken), set()
    assert (last, len(stopped) > 5, old["train"] != new["train"]) == (0, True, True)
    for moment, status in zip(stopped, statuses, strict=True):
        out = moment.rename(tmp_path / "out")  # a conversion in place knows its input by its path
        found = state_of(out)
        assert all(found[split] in (old[split], new[split]) for split in old), moment
        seen.add(found == new)
        if fault == "full":
            assert (status == 2) == (found == old), moment
        if name.startswith("write") and found == new:
            write(out / "train", [], append=True)
        elif found != new or list(out.rglob(".converting")):
            CHANGES[name](tmp_path / "in", out)
        elif fault == "full":
            write(out / "train", [], append=True)
        assert state_of(out) == new, moment
        assert files_of(out).keys() == files_of(unbroken).keys(), moment
        assert index_of(out / "train").read_bytes() == index_of(unbroken / "train").read_bytes()
        shutil.rmtree(out)
    assert seen == {False, True}
