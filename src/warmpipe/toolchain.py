"""Finds the C++ compiler that builds need. Loading a graph needs none."""

import functools
import os
import shutil
import subprocess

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


@functools.cache
def _answers(path: str) -> bool:
    try:
        subprocess.run([path, "--version"], capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return False
    return True
