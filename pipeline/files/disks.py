"""Which kind of file system a directory lies on."""

import os
import re
from pathlib import Path

# On other mounts, such as NFS, Lustre and FUSE, a page fault is a small request that the thread waits for.
_LOCAL_FILE_SYSTEMS = {"btrfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs"}
_MOUNTS = Path("/proc/self/mounts")


def is_a_disk(directory: str) -> bool:
    """Whether it lies on a local file system, where the kernel reads ahead when it is advised to."""
    return _file_system(directory) in _LOCAL_FILE_SYSTEMS


def is_in_memory(directory: str) -> bool:
    return _file_system(directory) in ("ramfs", "tmpfs")


def _file_system(directory: str) -> str | None:
    try:
        mounts = [line.split()[1:3] for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines()]
    except OSError:
        return None
    kinds = {re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point): kind for point, kind in mounts}
    path = Path(directory).resolve()
    return next((kinds[str(folder)] for folder in (path, *path.parents) if str(folder) in kinds), None)
