"""Runs Inductor's C++ commands: for a named CPU level, without local paths, and side by side."""

import shlex
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path


class Cxx:
    def __init__(
        self,
        cpu_level: str,
        folder: Path,
        local_paths: Iterable[Path],
        execute: Callable[[str, str], None],
    ) -> None:
        remaps = [f"-ffile-prefix-map={path}=." for path in (folder, *local_paths)]
        self._own_flags = [f"-march={cpu_level}", *remaps]
        self._folder = folder
        self._execute = execute
        self._pool = ThreadPoolExecutor()
        self._objects: list[Future[None]] = []
        self._headers: dict[tuple[str, ...], tuple[Path, Future[None]]] = {}

    def precompile(self, includes: Iterable[str], cmd_line: str) -> None:
        """Parses headers, for commands with these flags, while Inductor is busy in Python."""
        flags = _flags(self._words(cmd_line))
        if flags not in self._headers:
            header = self._folder / f"common{len(self._headers)}.h"
            header.write_text("".join(f"#include <{name}>\n" for name in includes))
            words = [*flags, "-x", "c++-header", str(header), "-o", f"{header}.gch"]
            self._headers[flags] = header, self._pool.submit(self._run_words, words)

    def run(self, cmd_line: str, cwd: str) -> None:
        """Returns at once from compiling C++. Linking waits for all of it."""
        words = self._words(cmd_line)
        if "-c" not in words:
            for done in self.wait():
                done.result()
            self._execute(shlex.join([*words, "-s"]), cwd)
        elif any(word.endswith(".cpp") for word in words):
            self._objects.append(self._pool.submit(self._compile, words))
        else:  # Inductor deletes an assembly source right after its command.
            self._execute(shlex.join(words), cwd)

    def wait(self) -> list[Future[None]]:
        objects, self._objects = self._objects, []
        wait(objects)
        return objects

    def _compile(self, words: list[str]) -> None:
        header, parsing = self._headers.get(_flags(words), (None, None))
        if parsing and not parsing.exception():
            words = [*words, "-include", str(header)]
        self._run_words(words)

    def _run_words(self, words: list[str]) -> None:
        self._execute(shlex.join(words), str(self._folder))

    def _words(self, cmd_line: str) -> list[str]:
        words = [word for word in shlex.split(cmd_line) if not word.startswith("-march=")]
        return words + self._own_flags


def _flags(words: list[str]) -> tuple[str, ...]:
    """A compile command without its source and its output."""
    return tuple(w for w in words if w not in ("-c", "-o") and not w.endswith((".cpp", ".o")))
