"""How many cores and how much memory this process really has."""

import math
import os
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_cores() -> int:
    """The cores that this process may use: its affinity, cut to its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pairs = [_words(folder / "cpu.max") for folder in _own_groups()]
    pairs.append(_words(CGROUPS / "cpu/cpu.cfs_quota_us") + _words(CGROUPS / "cpu/cpu.cfs_period_us"))
    quotas = [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]
    return max(1, math.ceil(min([cores, *quotas])))


def available_memory() -> int:
    """The machine's memory in bytes, cut to its container's limit, which counts cached files too."""
    files = [CGROUPS / "memory/memory.limit_in_bytes", *(folder / "memory.max" for folder in _own_groups())]
    bounds = [int(word) for file in files for word in _words(file) if word.isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *bounds])


def _own_groups() -> list[Path]:
    own = Path(next((line[3:] for line in _words(MEMBERSHIP) if line.startswith("0::")), "/").lstrip("/"))
    return [CGROUPS / folder for folder in (own, *own.parents)]


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
