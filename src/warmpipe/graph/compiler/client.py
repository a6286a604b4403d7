"""Runs the compiler in child processes, which are kept for a while for the next graph.

Inductor patches process-wide state, takes gigabytes and can crash. None of that should touch a
process that is serving. A child that has used a GPU is not kept: only its end frees its context.
"""

import contextlib
import functools
import os
import re
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from warmpipe.errors import CompileError, WarmpipeError
from warmpipe.graph.compiler.limits import Limits
from warmpipe.graph.compiler.protocol import PACKAGE_FILE, PROGRAM_FILE, CompileJob, CompileReply
from warmpipe.graph.errors import ModelFault, OutOfMemory
from warmpipe.keys.key import MachineKey
from warmpipe.system import background, prebuilt, scratch
from warmpipe.system.toolchain import (
    Compiler,
    require_c_compiler,
    require_compiler,
    require_gpu_tools,
)

_IDLE_SECONDS = 60
_POLL_SECONDS = 0.2
# These variables would change the code without changing the key. Those that locate a tool stay.
# PYTHONOPTIMIZE drops the assertions by which the compiler refuses to write wrong code.
_CHANGES_CODE = re.compile(
    r"TORCHINDUCTOR_|AOT_?INDUCTOR_|TRITON_(?!.*_(PATH|MANAGER)$)|PYTHONOPTIMIZE$"
)


class _Setup(NamedTuple):
    """What a child can't change once it has started."""

    compiler: Compiler
    cpu_level: str
    device: str


class _Child:
    """A compiler process, and its folder."""

    def __init__(self, setup: _Setup, timing_lock: int) -> None:
        self.setup = setup
        self.owner = os.getpid()
        scratch.remove_abandoned()
        self._scratch = scratch.Scratch()
        self.folder = self._scratch.path.resolve()  # As the child will know it.
        setup.compiler.write_script(self.folder / setup.compiler.name)
        inherited = {
            name: value for name, value in os.environ.items() if not _CHANGES_CODE.match(name)
        }
        environment = inherited | {
            # Relative, since Inductor looks for a compiler's name anywhere in its path.
            "CXX": f"./{setup.compiler.name}",
            "SYMPY_CACHE_SIZE": "100000",  # Dynamic sizes overflow the default.
            "TMPDIR": str(self.folder),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "TRITON_CACHE_DIR": str(self.folder / "triton"),
            "TRITON_DISABLE_LINE_INFO": "1",  # It would put local paths in each kernel.
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "WARMPIPE_PREBUILT_DIR": str(prebuilt.folder() or "off"),
        }
        if setup.device.startswith("cuda"):
            require_c_compiler().write_script(self.folder / "cc")
            environment["CC"] = str(self.folder / "cc")
        # Only GCC takes a precompiled header from another folder than it was made in.
        identity = setup.compiler.identity if setup.compiler.name == "g++" else ""
        arguments = str(self.owner), setup.cpu_level, setup.device, identity, str(timing_lock)
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=environment,
                pass_fds=[timing_lock],
                # One signal then ends the C++ compilers too. In a session of their own, Linux would
                # give them half of the cores, whatever their priority.
                process_group=0,
            )

    def ask(self, job: CompileJob, cancelled: threading.Event | None) -> CompileReply:
        assert self.process.stdin and self.process.stdout
        limits = Limits(self.process.pid)
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(msgspec.json.encode(job) + b"\n")
            self.process.stdin.flush()
        replies = select.poll()  # `select.select` refuses a descriptor over 1,023.
        replies.register(self.process.stdout, select.POLLIN)
        while not replies.poll(_POLL_SECONDS * 1000):
            _check(cancelled)
            limits.check()
        if line := self.process.stdout.readline():
            return msgspec.json.decode(line, type=CompileReply)
        raise self._cause_of_death()

    def stop(self) -> None:
        if self.owner != os.getpid():
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self.process:
            pass  # Closes the pipes and waits.
        self._scratch.remove()

    def _cause_of_death(self) -> WarmpipeError:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return CompileError("the compiler process was killed, perhaps for lack of memory")
        log = (self.folder / "log").read_text(errors="replace")
        last_words = " ".join(log.strip().splitlines()[-3:])
        if reason := scratch.lack_of_room(last_words, self.folder):
            return scratch.unusable(reason)
        return CompileError(f"the compiler process ended with status {status}: {last_words}")


class _Keeper:
    """Starts, lends and stops this process's children. There is one, unless more are allowed."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.children: list[_Child] = []
        self._busy: set[_Child] = set()
        self._allowed = [1]
        self._changed = threading.Condition()
        self._timer: threading.Timer | None = None

    @functools.cached_property
    def timing_lock(self) -> int:
        """A nameless file, which a child locks while it times a kernel."""
        with scratch.Scratch() as folder:
            return os.open(folder / "timing", os.O_RDWR | os.O_CREAT, 0o600)

    @contextlib.contextmanager
    def allowing(self, count: int) -> Iterator[None]:
        allowed = self._allowed  # A forked child has another list.
        allowed.append(count)
        try:
            yield
        finally:
            allowed.remove(count)
            with self._changed:
                self._stop_idle(keep=max(self._allowed))

    def start(self, setup: _Setup) -> None:
        with self._changed:
            self._idle_child(setup)
            self._stop_when_idle()

    @contextlib.contextmanager
    def borrowing(self, setup: _Setup, cancelled: threading.Event | None) -> Iterator[_Child]:
        """Waits for a free child, and lends it. If its job is broken off, the child is ended."""
        with self._changed:
            while not (child := self._idle_child(setup)):
                _check(cancelled)
                self._changed.wait(_POLL_SECONDS)
            self._busy.add(child)
        try:
            yield child
            if setup.device.startswith("cuda"):
                self._stop(child)
        except BaseException:
            self._stop(child)
            raise
        finally:
            with self._changed:
                self._busy.discard(child)
                self._stop_when_idle()
                self._changed.notify_all()

    def stop(self) -> None:
        for child in list(self.children):
            self._stop(child)

    def _idle_child(self, setup: _Setup) -> _Child | None:
        if len(self._busy) >= max(self._allowed):
            return None
        for child in self.children:
            if child not in self._busy and child.setup == setup and child.process.poll() is None:
                return child
        self._stop_idle()
        self.children.append(_Child(setup, self.timing_lock))
        return self.children[-1]

    def _stop_when_idle(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(_IDLE_SECONDS, self._stop_idle)
        self._timer.daemon, self._timer.name = True, "warmpipe-idle"
        self._timer.start()

    def _stop_idle(self, keep: int = 0) -> None:
        with self._changed:
            for child in [child for child in self.children if child not in self._busy][keep:]:
                self._stop(child)

    def _stop(self, child: _Child) -> None:
        with self._changed:
            if child in self.children:
                self.children.remove(child)
                child.stop()


_keeper = _Keeper()
background.at_the_end(_keeper.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keeper.reset)

side_by_side = _keeper.allowing
"""Lets that many graphs be compiled at once, within the context."""


def _check(cancelled: threading.Event | None) -> None:
    if cancelled and cancelled.is_set():
        raise CompileError("the build was cancelled")


@contextlib.contextmanager
def _using_temporary_folder() -> Iterator[None]:
    """Names the folder if it fails. If it is full, frees what it can for the next build."""
    try:
        try:
            yield
        except OSError as error:
            raise scratch.unusable(error) from error
    except scratch.NoRoom:
        prebuilt.give_way()
        raise


def _setup(cpu_level: str, device: str) -> _Setup:
    setup = _Setup(require_compiler(), cpu_level, device)
    if device.startswith("cuda"):
        require_gpu_tools()
    return setup


def prepare(machine: MachineKey, device: str) -> None:
    """Starts a child ahead of its job. Raises `CompileError` if a tool is missing."""
    setup = _setup(machine.cpu_level, device)
    with _using_temporary_folder():
        _keeper.start(setup)


def compile_program(
    job: CompileJob, program: bytes, cancelled: threading.Event | None
) -> tuple[bytes, CompileReply]:
    """Has a child compile the program. Returns the package and the child's reply."""
    setup = _setup(job.cpu_level, job.device)
    with _using_temporary_folder(), _keeper.borrowing(setup, cancelled) as child:
        (child.folder / PROGRAM_FILE).write_bytes(program)
        reply = child.ask(job, cancelled)
        if reply.fault == "disk":  # Raised here, so that the child ends and its folder goes.
            raise scratch.unusable(reply.reason)
        package = b"" if reply.fault else (child.folder / PACKAGE_FILE).read_bytes()
    if reply.fault == "model":
        raise ModelFault(reply.reason, try_blocks=True)
    if reply.fault == "memory":
        raise OutOfMemory.of("compiling it")
    if reply.fault:
        raise CompileError(reply.reason)
    return package, reply
