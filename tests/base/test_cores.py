"""The limits of a job or a container are found in each usual layout of cgroups."""

import pytest

from pipeline.base import cores

MEMORY, UNLIMITED = 123456789, 2**63 - 4096


def version_1(cpu, memory, quota=250000, limit=MEMORY):
    return {
        f"{cpu}/cpu.cfs_quota_us": quota,
        f"{cpu}/cpu.cfs_period_us": 100000,
        f"{memory}/memory.limit_in_bytes": limit,
    }


def version_2(group, quota=250000, limit=MEMORY):
    return {f"{group}/cpu.max": f"{quota} 100000", f"{group}/memory.max": limit}


LAYOUTS = {
    "Slurm on version 1": (
        "9:cpuset:/other\n4:memory:/slurm/job/step\n2:cpu,cpuacct:/slurm/job\n1:name=systemd:/other\n0::/other",
        version_1("cpu,cpuacct", "memory", -1, UNLIMITED)
        | version_1("cpu,cpuacct/slurm/job", "memory/slurm/job")
        | version_1("cpu,cpuacct/slurm", "memory/slurm/job/step", 700000, UNLIMITED)
        | version_1("cpu,cpuacct/other", "memory/other", 1, 1)
        | version_1("cpu,cpuacct/job", "memory/job", 1, 1),
    ),
    "mounted by another name": ("4:memory:/a b:c\n2:cpuacct,cpu:/a b:c", version_1("cpu/a b:c", "memory/a b:c")),
    "a container": ("4:memory:/docker/1\n2:cpu:/docker/1", version_1("cpu", "memory")),
    "a job in a container": (
        "4:memory:/docker/1/job\n2:cpu:/docker/1/job",
        version_1("cpu", "memory", 700000, 2 * MEMORY) | version_1("cpu/job", "memory/job"),
    ),
    "no membership": ("", version_1("cpu", "memory")),
    "Slurm on version 2": ("0::/slurm/job/step", version_2("slurm/job") | version_2("slurm/job/step", "max", "max")),
    "throttled memory": ("0::/job", version_2("job", limit="max") | {"job/memory.high": MEMORY}),
    "both versions": ("1:name=systemd:/\n0::/job", version_2("unified/job")),
    "outside its namespace": ("0::/../job", version_2(".") | version_2("../job", 1, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limits_of_the_own_groups_count(tmp_path, monkeypatch, layout):
    membership, files = LAYOUTS[layout]
    (tmp_path / "cgroup").mkdir()
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(cores, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    assert cores.available_cores() == 8
    for name, value in files.items():
        (cores.CGROUPS / name).parent.mkdir(parents=True, exist_ok=True)
        (cores.CGROUPS / name).write_text(f"{value}\n")
    assert (cores.available_cores(), cores.available_memory()) == (3, MEMORY)
