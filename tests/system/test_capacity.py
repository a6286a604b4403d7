"""The default number of jobs keeps to a container's limits."""

import os

import pytest

from warmpipe.errors import UsageError
from warmpipe.system import capacity, settings

GB = 1 << 30
V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n"


@pytest.mark.parametrize(
    ("own", "files", "jobs"),
    [
        ("0::/\n", {}, 8),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max", "memory.current": 1}, 8),
        ("0::/\n", {"cpu.max": "350000 100000"}, 3),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1),
        ("0::/\n", {"memory.max": 10 * GB, "memory.current": 5 * GB}, 2),
        ("0::/\n", {"memory.max": GB, "memory.current": GB}, 1),
        (
            "0::/\n",
            {
                "memory.max": 9 * GB,
                "memory.current": 9 * GB,
                "memory.stat": f"inactive_file {6 * GB}",
            },
            3,
        ),
        ("0::/slurm/job/step\n", {"slurm/job/cpu.max": "400000 100000"}, 4),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 2),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 8),
        (
            V1,
            {"memory/job/memory.limit_in_bytes": 7 * GB, "memory/job/memory.usage_in_bytes": 0},
            3,
        ),
    ],
)
def test_limits_on_a_large_host(own, files, jobs, tmp_path, monkeypatch):
    host = {"self/cgroup": own, "meminfo": f"MemAvailable:   {500 * GB // 1024} kB\n"}
    for name, text in (host | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(capacity, "_PROC", tmp_path)
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    assert capacity.default_jobs() == jobs


def test_this_machine_is_read():
    assert 1 <= capacity.cores() <= os.cpu_count()
    assert capacity.free_memory() > 0


@pytest.mark.parametrize(("text", "jobs"), [("", 1), (" 4 ", 4), ("Auto", "auto")])
def test_the_setting(text, jobs, monkeypatch):
    monkeypatch.setenv("WARMPIPE_JOBS", text)
    assert settings.jobs(None, default=1) == jobs
    assert settings.jobs(3, default=1) == 3


@pytest.mark.parametrize("given", [0, -1, 1.5, True, "many", "9" * 5000, 257])
def test_a_bad_number_of_jobs(given):
    with pytest.raises(UsageError, match="Set it to auto, or a number from 1 to 256"):
        settings.jobs(given, default=1)
