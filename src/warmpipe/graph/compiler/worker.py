"""The compiler child. It works in its current folder, and ends with its parent."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import msgspec

from warmpipe.errors import CompileError
from warmpipe.graph.compiler.protocol import PACKAGE_FILE, PROGRAM_FILE, CompileJob, CompileReply
from warmpipe.system import scratch

# Eager code's threads wait for each other at every operator. With one of them kept from its core,
# a step takes twenty times as long.
_NICENESS = 10


def main(parent: int, cpu_level: str, device: str, compiler: str, timing_lock: str) -> None:
    os.nice(_NICENESS)
    with contextlib.suppress(OSError):  # If memory runs out, Linux ends this and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with, args=(parent, Path.cwd()), daemon=True).start()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever torch prints goes to the log.
    gc.set_threshold(0)  # Importing leaves no garbage to speak of.
    sys.setswitchinterval(0.0002)  # For the threads that start C++ compilers.

    from warmpipe.graph.compiler.cuda import take_turns_at_timing
    from warmpipe.graph.compiler.inductor import Inductor, is_model_fault
    from warmpipe.graph.device.gpu_memory import is_lacking

    try:
        inductor = Inductor(cpu_level, device, Path.cwd(), compiler)
    except CompileError as error:  # A patch does not fit this torch.
        for _ in sys.stdin.buffer:
            replies.write(msgspec.json.encode(_failure(error, False)) + b"\n")
        return
    if device.startswith("cuda"):
        take_turns_at_timing(int(timing_lock))
    gc.freeze()
    gc.set_threshold(5000, 20, 100)  # Compiling makes millions of objects, and few old ones die.
    for line in sys.stdin.buffer:
        try:
            job = msgspec.json.decode(line, type=CompileJob)
            package, reply = inductor.compile(job, Path(PROGRAM_FILE))
            Path(PACKAGE_FILE).write_bytes(package)
        except Exception as error:
            traceback.print_exc()
            if is_lacking(error):
                reply = CompileReply(fault="memory")
            else:
                reply = _failure(error, is_model_fault(error))
        inductor.clean_up()
        replies.write(msgspec.json.encode(reply) + b"\n")
    threading.Event().wait()  # The parent is gone, and the other thread is about to clean up.


def _failure(error: Exception, is_model_fault: bool) -> CompileReply:
    if no_room := scratch.lack_of_room(error, Path.cwd()):
        return CompileReply(fault="disk", reason=no_room)
    lines = str(error).strip().splitlines()
    errors = [line for line in lines if "error:" in line]
    lines = errors[:1] or lines[:2]
    said = " ".join(lines).replace(f"{Path.cwd()}/", "")  # A reason may get published.
    reason = f"the compiler failed: {type(error).__name__}: {said[:500]}"
    return CompileReply(fault="model" if is_model_fault else "machine", reason=reason)


def _end_with(parent: int, folder: Path) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    if os.fork() == 0:
        # Outside the group, so that it can clean up once nothing writes to the folder any more.
        group = os.getpgid(0)
        os.setsid()
        os.killpg(group, signal.SIGKILL)
        time.sleep(0.2)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    # Python maps and unmaps memory whenever calls cross the end of its small stack. A large frame
    # gets a larger stack, whose rest the deeper ones use.
    main.__code__ = main.__code__.replace(co_stacksize=1 << 17)
    main(int(sys.argv[1]), *sys.argv[2:])
