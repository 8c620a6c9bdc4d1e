"""Writes one shard under a temporary name, and proves its layout before anyone can open it."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
import xxhash
from array_record.python.array_record_module import ArrayRecordWriter

from pipeline.base.types import Array
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.files.storage.base import StoredFile
from pipeline.files.storage.disk import DiskStorage
from pipeline.store.format import container, index
from pipeline.store.format.manifest import Shard
from pipeline.store.read import executors
from pipeline.store.read.plan import ReadPlan, RecordRead, RowError
from pipeline.store.read.shards import ShardBytes, Shards
from pipeline.store.write.encoder import Encoded


class ShardWriter:
    """`dataset` is for messages."""

    def __init__(self, temporary: Local, dataset: Location) -> None:
        self._temporary, self._subject = temporary, f"a shard of {dataset}"
        self._writer = ArrayRecordWriter(temporary.path, container.OPTIONS)
        self._landmarks: list[tuple[int, int, int]] = []
        self.offset = container.FIRST_CHUNK
        self.episodes = 0

    def add(self, episode: Encoded) -> None:
        sizes = np.concatenate([np.zeros(0, np.int64), *(run.sizes for run in episode.runs)])
        ends = self.offset + container.chunk_size(sizes).cumsum()
        tails = ends - container.CHECK
        words = container.masks(np.uint64(episode.seal), np.array([tails - sizes - container.CHECK, tails]))
        at = 0
        with self._naming_failures():
            for run in filter(lambda run: run.sizes, episode.runs):
                crcs, count = np.asarray(run.crcs), len(run.sizes)
                before, after = (words[:, at : at + count] ^ [crcs[:-1], crcs[1:]]).view("V4").tolist()
                for record in zip(before, run.payloads(), after, strict=True):
                    self._writer.write(b"".join(record))
                at += count
                self._landmarks.append((episode.seal, int(tails[at - 1] - sizes[at - 1]), int(sizes[at - 1])))
        self.offset = int(ends[-1]) if at else self.offset
        self.episodes += 1

    def finish(self, place: Callable[[str], Location]) -> Shard:
        """`place` says where a shard with a given checksum goes."""
        with self._naming_failures():
            self._writer.close()
        self._prove_layout()
        with self._temporary.open() as file:
            checksum, size = file_checksum(file), file.tell()
        target = place(checksum)
        target.take(self._temporary.path)
        return Shard(target.name, self.episodes, size, checksum)

    def discard(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._writer.close()
        self._temporary.remove()

    def _prove_layout(self) -> None:
        """Reads back the last record of every group of every episode. Offsets add up, so each vouches for its run."""
        disk = DiskStorage([StoredFile(self._temporary.parent, self._temporary.name, 0)], may_map=False)
        file = ShardBytes(Shards(disk, executors.chosen()), disk)
        try:
            _read_back(file, np.array(self._landmarks, np.uint64).reshape(-1, 3))
        except RowError as error:
            raise OSError(
                f"What was written to {self._subject} did not read back. The disk is faulty, or this version of "
                "array-record lays files out in a new way; install the version in constraints.txt."
            ) from error

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # how ArrayRecord reports a full disk, without the file's name
            code = errno.ENOSPC if os.strerror(errno.ENOSPC) in str(error) else errno.EIO
            raise OSError(code, f"Cannot write {self._subject}: {error}. Make room, then run it again") from error


def _read_back(file: ShardBytes, landmarks: Array) -> None:
    """Checks each (seal, logical offset, size). All land on the same memory, since only their checksums matter."""
    entries, zeros = np.zeros(len(landmarks), index.ROW), np.zeros(len(landmarks), np.int64)
    entries["seal"], (starts, sizes) = landmarks[:, 0], landmarks[:, 1:].T.astype(np.int64)
    read = RecordRead("payload", np.stack([np.arange(len(landmarks)), starts, sizes, zeros], axis=1))
    plan = ReadPlan(np.zeros((0, 3), np.int64), entries, zeros, (read,))
    file.execute(plan, {read.key: np.empty(sizes.max(initial=0), np.uint8)})


def file_checksum(file: BinaryIO) -> str:
    hasher = xxhash.xxh3_64()
    while block := file.read(1 << 18):
        hasher.update(block)
    return hasher.hexdigest()
