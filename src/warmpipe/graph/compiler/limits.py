"""How long a compile may take, and how much memory its processes may hold."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from warmpipe.errors import CompileError, UsageError
from warmpipe.store.units import parse_size
from warmpipe.system import capacity, settings

_SECONDS = 2 * 3600
_SHARE_OF_FREE_MEMORY = 0.9
_SECONDS_BETWEEN_LOOKS = 0.5


class Limits:
    """The limits of one job, which starts now. `group` is the child's process group."""

    def __init__(self, group: int) -> None:
        self._group = group
        self._seconds = settings.seconds("COMPILE_TIMEOUT", _SECONDS)
        self._started = self._looked = time.monotonic()
        try:
            given = parse_size(settings.text("COMPILE_MEMORY") or 0)
        except UsageError as error:
            raise UsageError(f"WARMPIPE_COMPILE_MEMORY: {error}") from None
        free = capacity.free_memory()
        held = _total(group, _fair_share)
        self._bytes = given or (free and held + int(free * _SHARE_OF_FREE_MEMORY))

    def check(self) -> None:
        now = time.monotonic()
        if self._seconds and now - self._started > self._seconds:
            raise CompileError(
                f"the compiler was stopped after {self._seconds:g} s. "
                "If the model needs longer, raise WARMPIPE_COMPILE_TIMEOUT"
            )
        if self._bytes and now - self._looked > _SECONDS_BETWEEN_LOOKS:
            self._looked = now
            # The first measure is quick, and never smaller than the second.
            if all(_total(self._group, each) > self._bytes for each in (_resident, _fair_share)):
                raise CompileError(
                    f"the compiler was stopped as it took over {self._bytes / 1e9:.2g} GB of "
                    "memory. Free some, or raise WARMPIPE_COMPILE_MEMORY"
                )


def _total(group: int, measure: Callable[[Path], int]) -> int:
    """Adds up a measure of each process in the group, given its folder in `/proc`."""
    total = 0
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(folder.name)) == group:
                total += measure(folder)
    return total


def _resident(process: Path) -> int:
    """The process's resident bytes, less its files. What it shares with a fork counts in full."""
    _, resident, of_files, *_ = (process / "statm").read_text().split()
    return (int(resident) - int(of_files)) * os.sysconf("SC_PAGE_SIZE")


def _fair_share(process: Path) -> int:
    """As `_resident`, but forks such as Triton's workers divide the pages that they share."""
    return capacity.field(process / "smaps_rollup", "Pss_Anon:") * 1024 or _resident(process)
