"""Finds what builds need: a C++ compiler, and more for a GPU. Loading a graph needs none of it."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from warmpipe.errors import CompileError


def require_compiler() -> str:
    """The path of a working compiler: `CXX`, else `g++`."""
    name = os.environ.get("CXX") or "g++"
    path = shutil.which(name)
    if path is None or not _answers(path):
        problem = "was not found" if path is None else "does not run"
        raise CompileError(
            f"there is no working C++ compiler: {name} {problem}. Install one "
            "(`apt install g++`, `dnf install gcc-c++`), or set CXX to one."
        )
    return os.path.abspath(path)


def torch_has_cuda() -> bool:
    """Whether the installed torch is a CUDA build. It is not imported."""
    return bool(_in_package("torch", "lib/libtorch_cuda.so"))


def cuda_header_folders() -> list[Path]:
    """The CUDA headers that pip installs with torch, then Triton's, which complete them.

    Without that wheel, torch was built on a toolkit of this machine, and finds it by itself.
    """
    runtime = _in_package("nvidia", "*/include/cuda_runtime_api.h")
    if not runtime:
        return []
    return [runtime[-1].parent, *_in_package("triton", "backends/nvidia/include")]


def require_gpu_tools() -> None:
    """Raises `CompileError` unless a GPU build has all that it needs besides the C++ compiler."""
    if not importlib.util.find_spec("triton"):
        raise CompileError(
            "Triton is not installed, and a GPU build needs it. Reinstall torch with its "
            "dependencies."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise CompileError(
            "this Python has no C headers, and Triton needs them. Install them "
            "(`apt install python3-dev`, `dnf install python3-devel`)."
        )
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or shutil.which("nvcc")
    has_toolkit = toolkit or os.path.isdir("/usr/local/cuda")
    if torch_has_cuda() and not (cuda_header_folders() or has_toolkit):
        raise CompileError(
            "there are no CUDA headers. Install torch from pip with its dependencies, "
            "or set CUDA_HOME to a CUDA toolkit."
        )


def _in_package(name: str, pattern: str) -> list[Path]:
    found = importlib.util.find_spec(name)
    folders = (found and found.submodule_search_locations) or []
    return sorted(path for folder in folders for path in Path(folder).glob(pattern))


@functools.cache
def _answers(path: str) -> bool:
    try:
        subprocess.run([path, "--version"], capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return False
    return True
