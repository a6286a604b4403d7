"""How many cores, and how much memory, this process may use. A container's limits count."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

BYTES_OF_A_JOB = 2 << 30
"""The memory to allow for one compiler child and its C++ compilers."""
MOST_DEFAULT_JOBS = 8

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
# The files that hold each limit: those of cgroups version 2, then those of version 1.
_CPU_QUOTAS = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_LIMITS = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def default_jobs() -> int:
    """How many graphs can be compiled at once."""
    return max(1, min(cores(), free_memory() // BYTES_OF_A_JOB, MOST_DEFAULT_JOBS))


def cores() -> int:
    quotas = (quota // period for _, (quota, period) in _limits("cpu", _CPU_QUOTAS) if quota > 0)
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    return max(1, min([allowed, *quotas]))


def free_memory() -> int:
    """The bytes of memory that are available. Cached files that are not in use count as free."""
    free = [field(_PROC / "meminfo", "MemAvailable:") * 1024]
    for group, (limit, used) in _limits("memory", _MEMORY_LIMITS):
        free.append(limit - used + field(group / "memory.stat", "inactive_file"))
    return min(free)


def _limits(
    controller: str, choices: tuple[tuple[str, ...], ...]
) -> Iterator[tuple[Path, tuple[int, int]]]:
    """Each control group of this process that sets a limit, with the two numbers in its files."""
    for group in _groups(controller):
        for names in choices:
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                first, second = " ".join((group / name).read_text() for name in names).split()
                yield group, (int(first), int(second))


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors. In a container, its own is the root."""
    with contextlib.suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                below = Path(own.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in (below, *below.parents))


def field(path: Path, name: str) -> int:
    """The number after that name in one of Linux's tables, or 0 if there is none."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE):
            return int(found[1])
    return 0
