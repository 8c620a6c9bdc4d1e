"""A tar file as a folder that can only be read. A member is a range of its bytes, so nothing is ever unpacked."""

import errno
import functools
import io
import json
import threading
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NoReturn, Self

import xxhash

from pipeline.files.local import Local
from pipeline.files.location import Location, RangeStream, Stat

Tree = dict[str, Any]  # by name, a member's (offset, size) or a folder's tree

_GLANCE, _NEAR, _STREAM = 64 << 10, 256 << 10, 4 << 20
_HELD = 4  # tars for each thread, and stretches of each


class ReadAhead:
    """Reads small members together. A bucket's tar is fetched in long stretches while the reads follow each other."""

    def __init__(self, file: Location) -> None:
        self._file, self._is_local = file, isinstance(file, Local)
        self._held: deque[tuple[int, bytes]] = deque(maxlen=_HELD)

    def read(self, start: int, size: int) -> bytes:
        if size >= (_GLANCE if self._is_local else _STREAM):
            return self._file.read(start, size)
        for at, data in self._held:
            if at <= start and start + size <= at + len(data):
                return data[start - at : start - at + size]
        follows = not self._is_local and any(at <= start <= at + len(data) + _NEAR for at, data in self._held)
        self._held.append((start, self._file.read(start, _STREAM if follows else size + _GLANCE)))
        return self._held[-1][1][:size]


@dataclass(frozen=True)
class Tar:
    """Its tree is kept compressed, since every worker is sent all tars and opens few."""

    file: Location
    stat: Stat
    packed_tree: bytes = field(repr=False)

    @classmethod
    def of(cls, file: Location, stat: Stat, tree: Tree) -> Self:
        return cls(file, stat, zlib.compress(json.dumps(tree).encode(), 1))

    @property
    def root(self) -> "Member":
        return Member(self.file.path, tar=self)

    @property
    def identity(self) -> int:
        return xxhash.xxh3_64_intdigest(self.packed_tree)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.opened: Callable[[Tar], tuple[Tree, ReadAhead]] = functools.lru_cache(_HELD)(
            lambda tar: (json.loads(zlib.decompress(tar.packed_tree)), ReadAhead(tar.file))
        )


_THREAD = _PerThread()


@dataclass(frozen=True, kw_only=True)
class Member(Location):
    """A file or folder in a tar. Its path goes on from the tar's, as in shard.tar/000.mp4."""

    tar: Tar = field(compare=False, repr=False)

    @property
    def parent(self) -> Any:
        return self.tar.file.parent if self.path == self.tar.file.path else super().parent

    @property
    def span(self) -> tuple[int, int]:
        """Its offset in the tar, and its size."""
        if not isinstance(node := self._node(), list):
            raise FileNotFoundError(errno.ENOENT, "No such member", self.path)
        return node[0], node[1]

    def _node(self) -> Any:
        node: Any = _THREAD.opened(self.tar)[0]
        for name in self.path[len(self.tar.file.path) :].split("/")[1:]:
            node = node.get(name) if isinstance(node, dict) else None
        return node

    def _stat(self, node: Any) -> Stat:
        return Stat(True, 0, "") if isinstance(node, dict) else Stat(False, node[1], self.tar.stat.stamp)

    def stat(self) -> Stat | None:
        return None if (node := self._node()) is None else self._stat(node)

    def children(self) -> dict[str, Stat | None]:
        return (
            {name: self._stat(own) for name, own in node.items()} if isinstance(node := self._node(), Mapping) else {}
        )

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        offset, whole = self.span
        size = whole - start if size is None else min(size, whole - start)
        return _THREAD.opened(self.tar)[1].read(offset + start, size) if size > 0 and start >= 0 else b""

    def open(self, size: int | None = None) -> BinaryIO:
        buffer = io.DEFAULT_BUFFER_SIZE if isinstance(self.tar.file, Local) else _GLANCE
        return io.BufferedReader(RangeStream(self.read, self.span[1]), buffer)

    def _refuse(self, *_: object) -> NoReturn:
        raise OSError(errno.EROFS, "A tar is only read", self.path)

    def write(self, data: bytes) -> None:
        self._refuse()

    def create(self, data: bytes) -> bool:
        self._refuse()

    def take(self, local_file: str) -> None:
        self._refuse()

    def remove(self) -> None:
        self._refuse()


def is_on_a_disk(place: Location) -> bool:
    return isinstance(place.tar.file if isinstance(place, Member) else place, Local)


def key_of(name: str) -> str:
    """WebDataset's rule: the members of one sample have the same name up to the first dot."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0]
