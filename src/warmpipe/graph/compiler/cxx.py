"""Runs Inductor's C++ commands: for a named CPU level, without local paths, and side by side."""

import itertools
import os
import re
import shlex
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from torch._inductor import exc

from warmpipe.graph.compiler import headers
from warmpipe.system import capacity, prebuilt, scratch

Flags = tuple[str, ...]

_PIECE_CHARACTERS = 150_000  # Each piece of a source pays a second for the templates that it uses.
_HEADER_BYTES = 256 << 20  # The precompiled files take 258 MB in all for a CPU with AVX-512.
# Inductor's assembly source does not say that it needs no executable stack.
_LINKING = ("-s", "-Wl,-z,noexecstack")
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")


class _Prepared(NamedTuple):
    path: Path
    sources: Future[list[str]]
    """Completes when the file exists, with the sources that it was made from."""
    flags: Flags = ()
    """The flags that make a command use the file."""


class Cxx:
    """Runs the C++ compiler, and prepares headers and common code for later commands.

    A prepared file serves the commands that have the same flags. Given the compiler's `identity`,
    it is kept for later processes too.
    """

    def __init__(
        self,
        cpu_level: str,
        folder: Path,
        local_paths: Iterable[Path],
        flags: Iterable[str],
        execute: Callable[[str, str], None],
        identity: str,
    ) -> None:
        paths = [str(path) for path in (folder, *local_paths)]
        remaps = [f"-ffile-prefix-map={path}=." for path in paths]
        longest_first = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
        self._unquoted_path = re.compile(rf"(?:(?<= )|(?<= -[IL]))(?:{longest_first})")
        self._own_flags = [f"-march={cpu_level}", "-w", *remaps, *flags]
        self._folder = folder
        self._execute = execute
        self._identity = identity
        self._own_headers = headers.lighter_headers()
        for name, text in self._own_headers.items():
            (folder / "include" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "include" / name).write_text(text)
        self._cores = capacity.cores()
        self._pool = ThreadPoolExecutor(self._cores + 1)  # The wrapper may wait for its header.
        self._ahead = ThreadPoolExecutor(max(1, self._cores - 1))  # Inductor has one.
        self._turns = threading.Semaphore(self._cores)  # A further compiler only takes memory.
        self._compiling: list[Future[list[str]]] = []
        self._headers: dict[Flags, _Prepared] = {}
        self._common: dict[Flags, tuple[headers.CommonCode, _Prepared]] = {}

    def prepare_header(self, name: str, cmd_line: str, *further: str) -> None:
        """Precompiles a header, while Inductor is busy in Python.

        The further flags only save time. What fails with them is compiled again without.
        """
        flags = _flags(self._words(cmd_line))
        if flags not in self._headers:
            header = self._folder / f"common{len(self._headers)}.h"
            header.write_text(f"#include <{name}>\n")
            words = [*flags, *further, "-x", "c++-header"]
            making = self._ahead.submit(self._obtain, words, header, Path(f"{header}.gch"))
            self._headers[flags] = _Prepared(header, making, (*further, "-include", str(header)))

    def prepare_code(self, code: headers.CommonCode, cmd_line: str) -> None:
        """Compiles the common code once, for all graphs."""
        flags = _flags(self._words(cmd_line))
        source = self._folder / f"common{len(self._common)}.cpp"
        source.write_text(code.definition())
        target, header = source.with_suffix(".o"), self._headers[flags]
        words = [*flags, "-c", *header.flags]
        making = self._ahead.submit(
            lambda: self._obtain(words, source, target, header.sources.result())
        )
        self._common[flags] = code, _Prepared(target, making)

    def run(self, cmd_line: str, cwd: str) -> None:
        """Runs a command. Compiling C++ goes on in the background, and linking waits for it."""
        words = self._words(cmd_line)
        if "-c" not in words:
            further = [name for done in self.wait() for name in done.result()]
            self._execute(shlex.join([words[0], *further, *words[1:], *_LINKING]), cwd)
        elif source := next((word for word in words if word.endswith(".cpp")), None):
            for piece in _split_off(Path(cwd, source), self._cores):
                self._compiling.append(self._pool.submit(self._compile_piece, piece, _flags(words)))
            self._compiling.append(self._pool.submit(self._compile, Path(cwd, source), words))
        else:  # Inductor deletes an assembly source right after its command.
            self._execute(shlex.join(words), cwd)

    def wait(self) -> list[Future[list[str]]]:
        compiling, self._compiling = self._compiling, []
        wait(compiling)
        return compiling

    def _obtain(
        self, words: list[str], source: Path, target: Path, further_sources: Iterable[str] = ()
    ) -> list[str]:
        """Gets a compiled file, from an earlier process if it can. Returns its sources."""
        listing, own = Path(f"{target}.d"), str(self._folder)

        def make() -> list[str]:
            if target.suffix == ".gch":  # On a small disk, the commands do without it.
                prebuilt.require_room(self._folder, _HEADER_BYTES)
            self._run_words([*words, str(source), "-o", str(target), "-MD", "-MF", str(listing)])
            rule = os.fsdecode(listing.read_bytes()).replace("\\\n", " ")
            names = re.split(r"(?<!\\)\s+", rule)
            paths = (name.replace("\\ ", " ") for name in names if name)
            return [*further_sources, *(path for path in paths if not path.startswith(own))]

        if not self._identity:
            return make()
        command = [word.replace(own, "") for word in words]
        search_paths = [os.environ.get(name) for name in _SEARCH_PATHS]
        texts = source.read_text(), self._own_headers, search_paths
        return prebuilt.obtain(repr((self._identity, command, texts)), target, make)

    def _compile(self, source: Path, words: list[str]) -> list[str]:
        """Compiles a source. Returns the further object files that it must be linked with."""
        text = source.read_text()
        if _flags(words) in self._common:
            code, common = self._common[_flags(words)]
            has_failed = common.sources.done() and common.sources.exception()
            if code.text in text and not has_failed:
                source.write_text(text.replace(code.text, code.declaration()))
                self._run_with_headers(words)
                if not common.sources.exception():
                    return [str(common.path)]
                source.write_text(text)
        self._run_with_headers(words)
        return []

    def _compile_piece(self, source: Path, flags: Flags) -> list[str]:
        target = str(source.with_suffix(".o"))
        self._run_with_headers([*flags, "-c", str(source), "-o", target])
        return [target]

    def _run_with_headers(self, words: list[str]) -> None:
        header = self._headers.get(_flags(words))
        if header and not header.sources.exception():
            try:
                self._run_words([*words, *header.flags])
                return
            except exc.CppCompileError as error:
                if scratch.lack_of_room(error, self._folder):
                    raise
        self._run_words(words)

    def _run_words(self, words: list[str]) -> None:
        with self._turns:
            self._execute(shlex.join(words), str(self._folder))

    def _words(self, cmd_line: str) -> list[str]:
        # Inductor joins a command's words with spaces, and quotes only some of its paths.
        quoted = self._unquoted_path.sub(lambda path: shlex.quote(path[0]), cmd_line)
        compiler, *words = (word for word in shlex.split(quoted) if not word.startswith("-march="))
        if compiler.startswith("./"):  # Commands run in other folders.
            compiler = str(self._folder / compiler)
        return [compiler, f"-I{self._folder}/include", *words, *self._own_flags]


def _flags(words: list[str]) -> Flags:
    """A compile command without its source and its output."""
    return tuple(w for w in words if w not in ("-c", "-o") and not w.endswith((".cpp", ".o")))


def _split_off(source: Path, most: int) -> list[Path]:
    """Moves kernels out of a long source into further ones. Each kernel compiles on its own.

    The source keeps half a share, since it has to wait for the core that compiles the wrapper.
    """
    text, start = source.read_text(), f"#include <{headers.KERNEL_HEADER}>"
    count = min(len(text) // _PIECE_CHARACTERS + 1, text.count(start), most)
    if count < 2 or not source.name.endswith(".kernel.cpp"):
        return []
    preamble, *kernels = text.split(start)
    paths = [source, *(source.with_name(f"{n}.{source.name}") for n in range(1, count))]
    shares = list(zip(kernels, itertools.cycle([*paths, *paths[1:]])))
    for path in paths:
        path.write_text(start.join([preamble, *(kernel for kernel, to in shares if to == path)]))
    return paths[1:]
