"""How many cores this process really has."""

import math
import os
from pathlib import Path


def available_cores() -> int:
    """The cores that this process may use: its affinity, cut to its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, math.ceil(min(_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")), default=cores))))


def _quotas(root: Path, membership: Path) -> list[float]:
    def words(*files: Path) -> list[str]:
        try:
            return [word for file in files for word in file.read_text().split()]
        except OSError:
            return []

    own = Path(next((line[3:] for line in words(membership) if line.startswith("0::")), "/").lstrip("/"))
    found = [words(root / folder / "cpu.max") for folder in (own, *own.parents)]
    found.append(words(root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"))
    return [int(pair[0]) / int(pair[1]) for pair in found if len(pair) == 2 and pair[0].isdigit()]
