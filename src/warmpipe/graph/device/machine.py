"""Probes this machine for the facts that a graph's code depends on."""

import functools
import os
import platform
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from warmpipe.errors import UsageError
from warmpipe.graph.errors import Unsupported
from warmpipe.keys.key import Key, MachineKey
from warmpipe.system import settings

if TYPE_CHECKING:
    import torch  # `cachectl check --lock` uses this module without it.

# The x86-64 psABI levels, by the flags that each adds, as /proc/cpuinfo spells them.
_X86_LEVELS = {
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "x86-64-v4": {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}
_BASELINES = {"x86_64": "x86-64", "aarch64": "armv8-a"}


def machine_key(device: "torch.device") -> MachineKey:
    return _machine_key(device, settings.text("CPU_LEVEL"))


def local_machines() -> list[MachineKey]:
    """A key for the CPU and for each GPU."""
    import torch

    count = 0 if torch.version.hip else torch.cuda.device_count()
    gpus = (torch.device("cuda", index) for index in range(count))
    return [machine_key(device) for device in (torch.device("cpu"), *gpus)]


def build_target(key: Key) -> MachineKey:
    """The kind of machine to build for. It is wider than this machine where that is safe.

    A GPU graph's host code only launches kernels, so any CPU will do. Only a tuned graph depends on
    the number of multiprocessors.
    """
    machine = key.machine
    if machine.device != "cuda":
        return machine
    gpu = machine.compute_capability if key.recipe.mode == "default" else machine.gpu_capability
    return replace(machine, cpu_level=_BASELINES[platform.machine()], gpu_capability=gpu)


def cpu_level(architecture: str, flags: Collection[str], cap: str | None = None) -> str:
    """The highest named instruction set that a CPU runs, up to `cap`."""
    if architecture not in _BASELINES:
        raise Unsupported(f"warmpipe compiles for x86_64 and aarch64, not for {architecture}")
    levels = _X86_LEVELS if architecture == "x86_64" else {}
    level = _BASELINES[architecture]
    if cap not in (None, *levels):
        choices = f"Set it to one of {', '.join(levels)}." if levels else "Unset it."
        raise UsageError(f"WARMPIPE_CPU_LEVEL is {cap!r}. {choices}")
    for name, needed in levels.items():
        if level == cap or not needed.issubset(flags):
            break
        level = name
    return level


def host_key(torch_version: str, cap: str | None) -> MachineKey:
    """The key of this machine's CPU. The C++ library must have been loaded."""
    if sys.platform != "linux":
        raise Unsupported(f"warmpipe compiles on Linux only, not on {sys.platform}")
    level = cpu_level(platform.machine(), _cpu_flags(), cap)
    system = f"linux-{platform.machine()}"
    return MachineKey(torch_version, "cpu", system, level, _libc(), _libstdcxx())


def with_gpu(host: MachineKey, cuda: str | None, major: int, minor: int, units: int) -> MachineKey:
    gpu = f"{major}.{minor} with {units} multiprocessors"
    return replace(host, device="cuda", gpu_capability=gpu, cuda_version=cuda)


@functools.cache
def _machine_key(device: "torch.device", cap: str | None) -> MachineKey:
    import torch

    host = host_key(str(torch.__version__), cap)
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"warmpipe compiles for cpu and cuda devices, not for {device.type}")
    if device.type == "cpu":
        return host
    if torch.version.hip:
        raise Unsupported("warmpipe compiles for NVIDIA's GPUs, and this torch is for AMD's (ROCm)")
    gpu = torch.cuda.get_device_properties(device)
    return with_gpu(host, torch.version.cuda, gpu.major, gpu.minor, gpu.multi_processor_count)


def _cpu_flags() -> list[str]:
    with Path("/proc/cpuinfo").open() as lines:
        return next((line.split()[2:] for line in lines if line.startswith("flags")), [])


def _libc() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or "unknown"
    except (OSError, ValueError):
        return "unknown"


def _libstdcxx() -> str:
    """The version of the C++ library that torch has loaded, which a graph links against."""
    found = re.search(rb"/libstdc\+\+\.so\.([0-9.]+)", Path("/proc/self/maps").read_bytes())
    return f"libstdc++ {found[1].decode()}" if found else "unknown"
