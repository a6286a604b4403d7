"""Runs the compiler in a child process, which is kept for a while for the next graph.

Inductor patches process-wide state, takes gigabytes and can crash. None of that should touch a
process that is serving.
"""

import atexit
import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

import msgspec

from warmpipe.errors import CompileError
from warmpipe.graph.compiler.protocol import PACKAGE_FILE, PROGRAM_FILE, CompileJob, CompileReply
from warmpipe.graph.faults import ModelFault
from warmpipe.keys.key import MachineKey
from warmpipe.system import scratch
from warmpipe.system.toolchain import (
    Compiler,
    require_c_compiler,
    require_compiler,
    require_gpu_tools,
)

_IDLE_SECONDS = 60
_POLL_SECONDS = 0.2
# These variables would change the code without changing the key. Those that locate a tool stay.
_CHANGES_CODE = re.compile(r"TORCHINDUCTOR_|AOT_?INDUCTOR_|TRITON_(?!.*_(PATH|MANAGER)$)")


class _Setup(NamedTuple):
    """What a child is fixed to."""

    compiler: Compiler
    cpu_level: str
    device: str


class _Child:
    """A compiler process, and its folder."""

    def __init__(self, setup: _Setup) -> None:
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
        }
        if setup.device.startswith("cuda"):
            require_c_compiler().write_script(self.folder / "cc")
            environment["CC"] = str(self.folder / "cc")
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(self.owner), *setup[1:]],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=environment,
                start_new_session=True,  # One signal then ends the C++ compilers too.
            )

    def ask(self, job: CompileJob, cancelled: threading.Event | None) -> CompileReply:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(msgspec.json.encode(job) + b"\n")
            self.process.stdin.flush()
        while not select.select([self.process.stdout], [], [], _POLL_SECONDS)[0]:
            if cancelled and cancelled.is_set():
                raise CompileError("the build was cancelled")
        if line := self.process.stdout.readline():
            return msgspec.json.decode(line, type=CompileReply)
        raise CompileError(self._cause_of_death())

    def stop(self) -> None:
        if self.owner != os.getpid():
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self.process:
            pass  # Closes the pipes and waits.
        self._scratch.remove()

    def _cause_of_death(self) -> str:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return "the compiler process was killed, perhaps for lack of memory"
        last_lines = (self.folder / "log").read_text(errors="replace").strip().splitlines()[-3:]
        return f"the compiler process ended with status {status}: {' '.join(last_lines)}"


class _Keeper:
    """Owns the one child of this process."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.busy = threading.Lock()
        self._child: _Child | None = None
        self._timer: threading.Timer | None = None

    def child(self, cpu_level: str, device: str) -> _Child:
        setup = _Setup(require_compiler(), cpu_level, device)
        if self._child and (self._child.setup != setup or self._child.process.poll() is not None):
            self.stop()
        if self._child is None:
            self._child = _Child(setup)
        return self._child

    def stop_when_idle(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(_IDLE_SECONDS, self._stop_unless_busy)
        self._timer.daemon = True
        self._timer.start()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def _stop_unless_busy(self) -> None:
        if self.busy.acquire(blocking=False):
            self.stop()
            self.busy.release()


_keeper = _Keeper()
atexit.register(_keeper.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keeper.reset)


def prepare(machine: MachineKey, device: str) -> None:
    """Starts the child ahead of its job. Raises `CompileError` if a tool is missing."""
    require_compiler()
    if machine.device == "cuda":
        require_gpu_tools()
    if _keeper.busy.acquire(blocking=False):
        try:
            _keeper.child(machine.cpu_level, device)
            _keeper.stop_when_idle()
        except OSError as error:
            raise scratch.unusable(error) from error
        finally:
            _keeper.busy.release()


def compile_program(
    job: CompileJob, program: bytes, cancelled: threading.Event | None
) -> tuple[bytes, CompileReply]:
    """The package, and what the compiler found out."""
    with _keeper.busy:
        try:
            child = _keeper.child(job.cpu_level, job.device)
            (child.folder / PROGRAM_FILE).write_bytes(program)
            reply = child.ask(job, cancelled)
            package = b"" if reply.fault else (child.folder / PACKAGE_FILE).read_bytes()
        except BaseException as error:
            _keeper.stop()
            if isinstance(error, OSError):
                raise scratch.unusable(error) from error
            raise
        _keeper.stop_when_idle()
    if reply.fault == "model":
        raise ModelFault(reply.reason, try_blocks=True)
    if reply.fault == "disk":
        raise scratch.unusable(reply.reason)
    if reply.fault:
        raise CompileError(reply.reason)
    return package, reply
