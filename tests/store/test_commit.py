"""Every kind of change, stopped at every file operation: the old dataset opens whole, or the new one does."""

import os
import shutil

import numpy as np
import pytest

import converters
from tests.helpers import canonical, coded, everything, files_of, run_python, write

# Each moment gets a copy of the folder, and a forked child that fails just before that file operation.
STOPPING = """
    import errno, itertools, os, shutil, signal, sys
    from tests.store.test_commit import CHANGES
    folder, name, fault = sys.argv[1:]
    os.fsync = lambda descriptor: None  # a kill loses nothing that the kernel has
    EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
    def changes_nothing(event, arguments):
        path = str(arguments[0])
        if event == "os.remove":
            return os.path.isabs(path) and not os.path.exists(path)
        return (event == "os.mkdir" or (event == "open" and arguments[2] & os.O_APPEND)) and os.path.exists(path)
    for moment in itertools.count():
        out = shutil.copytree(f"{folder}/old", f"{folder}/stopped/{moment}")
        if not (child := os.fork()):
            operations = itertools.count()
            def hook(event, arguments):
                writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                if fault == "kill" and (writes or event in EVENTS) and not changes_nothing(event, arguments):
                    if next(operations) == moment:
                        os.kill(os.getpid(), signal.SIGKILL)
                elif fault == "full" and writes and next(operations) >= moment:
                    raise OSError(errno.ENOSPC, "full")
            sys.addaudithook(hook)
            try:
                CHANGES[name](f"{folder}/in", out)
            except OSError:
                os._exit(2)
            os._exit(3 if next(operations) > moment else 0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, flush=True)
        if status in (0, 1):
            break
"""


def doubled(episode):
    episode.steps["code"] = episode.steps["code"] * 2
    return episode


def episodes_of(numbers):
    return [(coded(number, 3), {"level": number}) for number in numbers]


QUICK = {"workers": 1, "on_error": "skip"}
CHANGES = {
    "write over": lambda inputs, out: write(f"{out}/train", episodes_of([5, 6]), overwrite=True, shard_size=1),
    "write more": lambda inputs, out: write(f"{out}/train", episodes_of([5, 6]), append=True),
    "convert over": lambda inputs, out: converters.convert(f"{inputs}/train", f"{out}/train", overwrite=True, **QUICK),
    "convert more": lambda inputs, out: converters.convert(f"{inputs}/train", f"{out}/train", append=True, **QUICK),
    "in place": lambda inputs, out: converters.convert(out, out, overwrite=True, transform=doubled, **QUICK),
}


def state_of(out):
    return {split: canonical(everything(out / split)) for split in ("train", "val") if (out / split).exists()}


@pytest.mark.parametrize(
    ("name", "fault"),
    [*((name, "kill") for name in CHANGES if name != "convert over"), ("write more", "full"), ("convert over", "full")],
)
def test_a_fault_at_any_file_operation_leaves_the_old_or_the_new(tmp_path, monkeypatch, name, fault):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for number, split in enumerate(("train", "val") if name == "in place" else ("train",)):
        write(tmp_path / "old" / split, episodes_of([number, 2]))
        (tmp_path / "in" / split).mkdir(parents=True)
        np.savez(tmp_path / "in" / split / "good.npz", **coded(7 + number, 3), level=7)
    (tmp_path / "in" / "train" / "spoilt.npz").write_bytes(b"PK\x03\x04 and no more")
    *statuses, last = map(int, run_python(STOPPING, tmp_path, name, fault).out.split())
    *stopped, unbroken = (tmp_path / "stopped" / str(moment) for moment in range(len(statuses) + 1))
    old, new, seen = state_of(tmp_path / "old"), state_of(unbroken), set()
    assert (last, len(stopped) > 10, old["train"] != new["train"]) == (0, True, True)
    for out, status in zip(stopped, statuses, strict=True):
        found = state_of(out)
        assert all(found[split] in (old[split], new[split]) for split in old), out
        seen.add(found == new)
        if fault == "full":
            assert (status == 2) == (found == old), out
        if name.startswith("write") and found == new:
            write(out / "train", [], append=True)
        elif found != new or list(out.rglob(".converting")):
            CHANGES[name](tmp_path / "in", out)
        elif fault == "full":
            write(out / "train", [], append=True)
        assert state_of(out) == new, out
        assert files_of(out).keys() == files_of(unbroken).keys(), out
        assert files_of(out)["train/index.bin"] == files_of(unbroken)["train/index.bin"]
        shutil.rmtree(out)
    assert seen == {False, True}
