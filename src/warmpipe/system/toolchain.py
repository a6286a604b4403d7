"""Finds what builds need: a C++ compiler, and more for a GPU. Loading a graph needs none of it."""

import contextlib
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

from warmpipe.errors import CompileError

_COMPILER_NAME = re.compile(r"\+\+|gcc|clang")
# Flags that can't change a result: search paths, diagnostics, and those that Inductor overrides.
_HARMLESS_FLAG = re.compile(
    r"-(pipe|pthread|w|m64|O[0-3sg]?|g[0-3]?|f(PIC|pic)|fno-omit-frame-pointer)$"
    r"|-([BIL]|isystem|isysroot|-sysroot|-gcc-|std=|fuse-ld=|f(no-)?diagnostics-|W(?![ap],))"
)


class ToolFault(CompileError):
    """A tool that builds need is missing, or is set up wrongly."""


class Compiler(NamedTuple):
    """A command that compiles: perhaps a launcher, then the compiler and its flags."""

    words: tuple[str, ...]
    name: str
    """The name under which Inductor must see it, since Inductor picks flags by that name."""

    def __str__(self) -> str:
        return shlex.join(self.words)

    @property
    def identity(self) -> str:
        """A text that changes with the command, or with the compiler behind it."""
        return f"{self} {_version(self.words)!r}"

    def write_script(self, path: Path) -> None:
        """Writes the command as a script, since Inductor and Triton take only a program's path."""
        path.write_bytes(os.fsencode(f'#!/bin/sh\nexec {self} "$@"\n'))
        path.chmod(0o700)


def require_compiler() -> Compiler:
    """A working C++ compiler: `CXX`, else `g++`."""
    compiler = _find("CXX", "g++", "C++", "`apt install g++`, `dnf install gcc-c++`")
    words = compiler.words
    # Words before the compiler belong to a launcher such as ccache, and are not checked.
    start = next((n for n, word in enumerate(words) if _COMPILER_NAME.search(Path(word).name)), 0)
    for word in words[start:]:
        if word.startswith(("-", "@")) and not _HARMLESS_FLAG.match(word):
            raise ToolFault(
                f"CXX has the flag {word}, which could change a graph's results or the machines "
                "that it runs on, without changing its key. Remove it from CXX. "
                "WARMPIPE_CPU_LEVEL chooses the instruction set."
            )
    return compiler


def require_c_compiler() -> Compiler:
    """A working C compiler for Triton's launchers. No graph holds them, so any flag is allowed."""
    default = "clang" if shutil.which("clang") and not shutil.which("gcc") else "gcc"
    return _find("CC", default, "C", "`apt install gcc`, `dnf install gcc`")


def torch_has_cuda() -> bool:
    """Whether the installed torch is a CUDA build. It is not imported."""
    return bool(_in_package("torch", "lib/libtorch_cuda.so"))


def cuda_header_folders() -> list[Path]:
    """The CUDA headers that pip installs with torch, then Triton's, which complete them.

    Empty if pip installed none. Then torch was built with a local toolkit, and finds that itself.
    """
    runtime = _in_package("nvidia", "*/include/cuda_runtime_api.h")
    if not runtime:
        return []
    return [runtime[-1].parent, *_in_package("triton", "backends/nvidia/include")]


def require_gpu_tools() -> None:
    """Raises `ToolFault` unless a GPU build has all that it needs besides the C++ compiler."""
    if not importlib.util.find_spec("triton"):
        raise ToolFault(
            "Triton is not installed, and a GPU build needs it. Reinstall torch with its "
            "dependencies."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise ToolFault(
            "this Python has no C headers, and Triton needs them. Install them "
            "(`apt install python3-dev`, `dnf install python3-devel`)."
        )
    require_c_compiler()
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or shutil.which("nvcc")
    has_toolkit = toolkit or os.path.isdir("/usr/local/cuda")
    if torch_has_cuda() and not (cuda_header_folders() or has_toolkit):
        raise ToolFault(
            "there are no CUDA headers. Install torch from pip with its dependencies, "
            "or set CUDA_HOME to a CUDA toolkit."
        )


def _in_package(name: str, pattern: str) -> list[Path]:
    found = importlib.util.find_spec(name)
    folders = (found and found.submodule_search_locations) or []
    return sorted(path for folder in folders for path in Path(folder).glob(pattern))


def _find(variable: str, default: str, language: str, install: str) -> Compiler:
    command = os.environ.get(variable, "").strip() or default
    try:
        # A path with a space needs no quotes where it stands alone.
        given = [command] if shutil.which(command) else shlex.split(command)
    except ValueError as error:
        raise ToolFault(f"{variable} is {command!r}: {error}. Quote it as in a shell.") from None
    program = shutil.which(given[0])
    # Paths are made absolute, because the compiler runs in another folder.
    rest = (os.path.abspath(w) if os.sep in w and os.path.exists(w) else w for w in given[1:])
    words = (os.path.abspath(program), *rest) if program else ()
    version = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        version = _version(words) if words else None
    if version is None:
        problem = f"{command} does not run" if program else f"{given[0]} was not found"
        raise ToolFault(
            f"there is no working {language} compiler: {problem}. Install one ({install}), "
            f"or set {variable} to one."
        )
    if b"Intel" in version:
        return Compiler(words, "icpx")
    return Compiler(words, "clang++" if b"clang" in version else "g++")


@functools.cache
def _version(words: tuple[str, ...]) -> bytes:
    """The first line of `--version`. A failure raises an error, so it is not cached."""
    done = subprocess.run([*words, "--version"], capture_output=True, check=True, timeout=60)
    return done.stdout.partition(b"\n")[0]
