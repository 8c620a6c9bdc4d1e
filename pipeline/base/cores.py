"""How many cores and how much memory this process really has."""

import math
import os
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_cores() -> int:
    """The cores that this process may use: its affinity, cut to the quota of its job or container."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pairs = _settings("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    quotas = [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]
    return max(1, math.ceil(min([cores, *quotas])))


def available_memory() -> int:
    """The machine's memory in bytes, cut to the limit of its job or container, which counts cached files too."""
    groups = _settings("memory", "memory.max", "memory.high", "memory.limit_in_bytes")
    bounds = [int(word) for words in groups for word in words if word.isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *bounds])


def _settings(controller: str, *files: str) -> list[list[str]]:
    """The words in these files, for this process's cgroup and each one above it. Versions 1 and 2 name them apart."""

    def of(*folder: Path | str) -> list[str]:
        return [word for file in files for word in _text(os.path.join(*folder, file)).split()]

    result = []
    for mount, names in _places(controller):
        result.append(of(mount))
        # A container may have only its own group mounted, while the path still starts at the host's root.
        for first in range(len(names)):
            below = [of(mount, *names[first : last + 1]) for last in range(first, len(names))]
            if any(below):
                result += below
                break
    return result


def _places(controller: str) -> list[tuple[Path, list[str]]]:
    """Where a controller may be mounted, each with the path of this process's group."""
    paths = {CGROUPS: "", CGROUPS / controller: ""}
    for line in _text(MEMBERSHIP).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # version 2, alone or beside version 1
            paths[CGROUPS] = paths[CGROUPS / "unified"] = path
        elif controller in controllers.split(","):
            paths[CGROUPS / controller] = paths[CGROUPS / controllers] = path
    return [(mount, [name for name in path.split("/") if name not in ("", "..")]) for mount, path in paths.items()]


def _text(path: Path | str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
