"""Runs Inductor's C++ commands: for a named CPU level, without local paths, and side by side."""

import re
import shlex
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

Flags = tuple[str, ...]


class CommonCode(NamedTuple):
    """Text that every graph's source repeats, and a template that every graph instantiates."""

    text: str
    template: str

    def definition(self) -> str:
        # It would print a line for each bad request, whose caller gets eager code's own error.
        quiet = self.text.replace("std::cerr <<", "if (false) std::cerr <<")
        return f"{quiet}\ntemplate class {self.template};\n"

    def declaration(self) -> str:
        includes = [line for line in self.text.splitlines() if line.startswith("#include")]
        return "\n".join([*includes, f"extern template class {self.template};"])


class Cxx:
    """The C++ compiler. What it prepares ahead serves the commands that have the same flags."""

    def __init__(
        self,
        cpu_level: str,
        folder: Path,
        local_paths: Iterable[Path],
        flags: Iterable[str],
        execute: Callable[[str, str], None],
    ) -> None:
        paths = [str(path) for path in (folder, *local_paths)]
        remaps = [f"-ffile-prefix-map={path}=." for path in paths]
        longest_first = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
        self._unquoted_path = re.compile(rf"(?:(?<= )|(?<= -[IL]))(?:{longest_first})")
        self._own_flags = [f"-march={cpu_level}", *remaps, *flags]
        self._folder = folder
        self._execute = execute
        self._pool = ThreadPoolExecutor()
        self._compiling: list[Future[list[str]]] = []
        self._headers: dict[Flags, tuple[Path, Future[None]]] = {}
        self._common: dict[Flags, tuple[CommonCode, Path, Future[None]]] = {}

    def prepare_headers(self, includes: Iterable[str], cmd_line: str) -> None:
        """Precompiles headers, while Inductor is busy in Python."""
        flags = _flags(self._words(cmd_line))
        if flags not in self._headers:
            header = self._folder / f"common{len(self._headers)}.h"
            header.write_text("".join(f"#include <{name}>\n" for name in includes))
            words = [*flags, "-x", "c++-header", str(header), "-o", f"{header}.gch"]
            self._headers[flags] = header, self._pool.submit(self._run_words, words)

    def prepare_code(self, code: CommonCode, cmd_line: str) -> None:
        """Compiles the common code once, for all graphs."""
        flags = _flags(self._words(cmd_line))
        source = self._folder / f"common{len(self._common)}.cpp"
        source.write_text(code.definition())
        target = source.with_suffix(".o")
        words = [*flags, "-c", str(source), "-o", str(target)]
        self._common[flags] = code, target, self._pool.submit(self._run_with_headers, words)

    def run(self, cmd_line: str, cwd: str) -> None:
        """Runs a command. Compiling C++ goes on in the background, and linking waits for it."""
        words = self._words(cmd_line)
        if "-c" not in words:
            common = [name for done in self.wait() for name in done.result()]
            self._execute(shlex.join([words[0], *common, *words[1:], "-s"]), cwd)
        elif source := next((word for word in words if word.endswith(".cpp")), None):
            self._compiling.append(self._pool.submit(self._compile, Path(cwd, source), words))
        else:  # Inductor deletes an assembly source right after its command.
            self._execute(shlex.join(words), cwd)

    def wait(self) -> list[Future[list[str]]]:
        compiling, self._compiling = self._compiling, []
        wait(compiling)
        return compiling

    def _compile(self, source: Path, words: list[str]) -> list[str]:
        """Compiles a source. Returns the further object files that it must be linked with."""
        text = source.read_text()
        if _flags(words) in self._common:
            code, target, compiling = self._common[_flags(words)]
            if code.text in text:
                source.write_text(text.replace(code.text, code.declaration()))
                self._run_with_headers(words)
                if not compiling.exception():
                    return [str(target)]
                source.write_text(text)
        self._run_with_headers(words)
        return []

    def _run_with_headers(self, words: list[str]) -> None:
        header, parsing = self._headers.get(_flags(words), (None, None))
        if parsing and not parsing.exception():
            words = [*words, "-include", str(header)]
        self._run_words(words)

    def _run_words(self, words: list[str]) -> None:
        self._execute(shlex.join(words), str(self._folder))

    def _words(self, cmd_line: str) -> list[str]:
        # Inductor joins a command's words with spaces, and quotes only some of its paths.
        quoted = self._unquoted_path.sub(lambda path: shlex.quote(path[0]), cmd_line)
        compiler, *words = (word for word in shlex.split(quoted) if not word.startswith("-march="))
        if compiler.startswith("./"):  # Commands run in other folders.
            compiler = str(self._folder / compiler)
        return [compiler, *words, *self._own_flags]


def _flags(words: list[str]) -> Flags:
    """A compile command without its source and its output."""
    return tuple(w for w in words if w not in ("-c", "-o") and not w.endswith((".cpp", ".o")))
