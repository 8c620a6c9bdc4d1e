"""A read that fails stops the run, and is never taken for damage that may be skipped."""

import errno
import io
import os
import shutil

import h5py
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

import converters
import pipeline
from converters.model.inputs import Input
from converters.readers import damage
from converters.readers.hdf5 import arrays as hdf5_arrays
from converters.readers.hdf5 import format as hdf5
from converters.readers.hdf5 import groups as hdf5_groups
from converters.readers.records import arrayrecord
from pipeline.files.local import Local
from pipeline.files.paths import locate
from tests import robots
from tests.converters import inputs
from tests.helpers import put, write_videos
from tests.videos import moving

pytestmark = pytest.mark.stress


def two_files(suffix, write):
    def make(root):
        root.mkdir()
        for number in range(2):
            write(root / f"{number}.{suffix}", moving(3 + number))

    return make


def animation(path, frames):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest)


def zipped_zarr(root):
    robots.write_zarr(root.with_name("buffer"))
    shutil.make_archive(root / "a.zarr", "zip", root.with_name("buffer"))


MAKERS = {
    "hdf5": two_files("h5", lambda path, frames: inputs.hdf5(path, {"demo_0/video": frames, "demo_1/video": frames})),
    "npz": two_files("npz", lambda path, frames: np.savez_compressed(path, video=frames)),
    "npy": two_files("npy", np.save),
    "mp4": two_files("mp4", lambda path, frames: put(path, inputs.movie(len(frames))[0])),
    "gif": two_files("gif", animation),
    "tiff": two_files("tif", animation),
    "pickle": two_files("pkl", lambda path, frames: inputs.pickled(path, {"video": frames})),
    "tfrecord": lambda root: write_videos(root, files=2, per_file=2),
    "images": lambda root: [
        put(root / f"{n}/{t}.png", inputs.image(moving(1)[0] + n + t)) for n, t in np.ndindex(2, 2)
    ],
    "zarr": robots.write_zarr,
    "zarr zip": zipped_zarr,
    "lerobot v2.1": lambda root: robots.write_lerobot(root, "v2.1", lengths=(3, 2)),
    "lerobot v3.0": lambda root: robots.write_lerobot(root, lengths=(3, 2, 2)),
    **{f"minari {f}": lambda root, f=f: robots.write_minari(root, f, (2, 3)) for f in ("hdf5", "arrow", "parquet")},
}


class Disk:
    """Counts the reads under a folder, and fails one of them as an object store does: without an error number."""

    def __init__(self, monkeypatch, root):
        self.reads, self.failing, disk = 0, None, self

        class File(io.FileIO):
            def readinto(self, buffer):
                disk.reads += 1
                if disk.reads == disk.failing:
                    raise OSError("outage")
                return super().readinto(buffer)

        def opened(location, size=None):
            return io.BufferedReader((File if location.path.startswith(str(root)) else io.FileIO)(location.path), 512)

        monkeypatch.setattr(Local, "open", opened)
        monkeypatch.setattr(hdf5, "Local", type(None))  # so that HDF5 gets a stream, as from a store


@pytest.mark.parametrize("kind", MAKERS)
def test_a_failed_read_stops_the_run_or_costs_nothing(tmp_path, monkeypatch, kind):
    def run():
        disk.reads = 0
        converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", workers=1, overwrite=True)
        return pipeline.EpisodeSource(tmp_path / "out").fingerprint

    MAKERS[kind](tmp_path / "in")
    disk = Disk(monkeypatch, tmp_path / "in")
    expected, reads, stopped = run(), disk.reads, []
    for disk.failing in range(reads, 0, -max(1, reads // int(os.environ.get("FUZZ_EXAMPLES", "6")))):
        try:
            assert run() == expected
        except OSError as error:
            stopped.append(str(error))
    assert stopped
    assert all("outage" in message for message in stopped)


def spoil_descriptors(path):
    """Reads of the open file then fail in the system, as on a mount that has gone."""
    folder = os.open(path.parent, os.O_RDONLY)
    for name in os.listdir("/proc/self/fd"):
        if os.path.realpath(f"/proc/self/fd/{name}") == str(path):
            os.dup2(folder, int(name))
    os.close(folder)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_libraries_that_read_by_path_are_understood(tmp_path):
    inputs.hdf5(tmp_path / "a.h5", {"x": np.zeros(1 << 15), "demo_0/x": [1]})
    with h5py.File(tmp_path / "a.h5") as file:
        array = hdf5_arrays.Dataset("x", file["x"], str(tmp_path))
        spoil_descriptors(tmp_path / "a.h5")
        for read in (lambda: array[:], lambda: hdf5_groups.groups_in(file)):
            with pytest.raises(damage.ReadError, match=os.strerror(errno.EISDIR)):
                read()

    writer = ArrayRecordWriter(str(tmp_path / "records"), "group_size:1,uncompressed")
    for _ in range(3):
        writer.write(bytes(1 << 20))
    writer.close()
    records = arrayrecord.records(Input(locate(tmp_path / "records"), 3 << 20, "", True), None, 0, None, None)
    assert next(records).data
    spoil_descriptors(tmp_path / "records")
    with pytest.raises(damage.ReadError, match=os.strerror(errno.EISDIR)):
        list(records)
