"""Finds out what torch would say of this machine, without the seconds that importing it takes."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from warmpipe.errors import Difference
from warmpipe.graph.device.machine import host_key, with_gpu
from warmpipe.keys.key import MachineKey
from warmpipe.keys.matching import ABSENT
from warmpipe.system import settings

_DRIVER = "libcuda.so.1"
# The driver's numbers for the major and minor capability, and for the count of multiprocessors.
_GPU_ATTRIBUTES = (75, 76, 16)


@functools.cache
def machines(device: str) -> list[MachineKey]:
    """The keys of this machine's devices of that type. If it has none, that of its CPU."""
    with suppress(OSError):
        ctypes.CDLL("libstdc++.so.6")  # The one that torch would load.
    host = host_key(_of_torch("__version__") or ABSENT, settings.text("CPU_LEVEL"))
    cuda = _of_torch("cuda") if device == "cuda" else None
    return [with_gpu(host, cuda, *gpu) for gpu in (_gpus() if cuda else ())] or [host]


def driver_differences(machine: MachineKey) -> Iterator[Difference]:
    """Yields a difference if the driver is too old for the CUDA of one of this machine's keys.

    A driver runs every CUDA whose major version is not above its own.
    """
    if machine.cuda_version:
        major, rest = divmod(_ask("cuDriverGetVersion"), 1000)
        if major < int(needed := machine.cuda_version.partition(".")[0]):
            found = f"one for CUDA {major}.{rest // 10}"
            yield Difference("driver", f"one for CUDA {needed} or newer", found)


@functools.cache
def library_version(package: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    if not importlib.util.find_spec(package.partition(".")[0]):
        return ABSENT
    # It may be installed under another name. This search is slower.
    names = importlib.metadata.packages_distributions().get(package, ())
    return next(map(importlib.metadata.version, names), ABSENT)


def _of_torch(name: str) -> str | None:
    """A text in `torch/version.py`. The package's metadata may lack the label, such as `+cu128`."""
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return None
    text = Path(spec.origin).with_name("version.py").read_text()
    found = re.search(rf"^{name}\b[^=\n]*= ['\"](.*)['\"]$", text, re.MULTILINE)
    return found[1] if found else None


def _gpus() -> list[list[int]]:
    try:
        has_failed = ctypes.CDLL(_DRIVER).cuInit(0)
    except OSError:
        return []
    count = 0 if has_failed else _ask("cuDeviceGetCount")
    devices = [_ask("cuDeviceGet", index) for index in range(count)]
    return [
        [_ask("cuDeviceGetAttribute", name, each) for name in _GPU_ATTRIBUTES] for each in devices
    ]


def _ask(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    getattr(ctypes.CDLL(_DRIVER), function)(ctypes.byref(answer), *arguments)
    return answer.value
