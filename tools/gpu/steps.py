"""Runs steps as processes, side by side, so that one that fails or overruns loses no other.

Steps share the machine until they call `have_machine_alone`. Each result that a step reports is
written at once. A step imports this module too, for those two functions.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_RESULT, _WAITING, _ALONE = "RESULT ", "WAITING", "ALONE "
_LOCK_VARIABLE = "STEPS_LOCK"


def report(**figures: object) -> None:
    print(_RESULT + json.dumps(figures), flush=True)


def have_machine_alone(seconds: float = 100) -> None:
    """Waits until each other step has ended or is waiting too. This one then has that long."""
    print(_WAITING, flush=True)
    fcntl.flock(int(os.environ[_LOCK_VARIABLE]), fcntl.LOCK_EX)
    print(f"{_ALONE}{seconds}", flush=True)


class Step(NamedTuple):
    name: str
    command: list[str]
    variables: dict[str, str] = {}  # noqa: RUF012


class Limits(NamedTuple):
    """In seconds."""

    total: float
    shared: float
    """For each step, while it shares the machine."""


class Run:
    """Writes `results.jsonl` and `log.txt` into `out`."""

    def __init__(self, out: Path, work: Path, limits: Limits) -> None:
        self.results: dict[str, dict] = {}
        self._out, self._lock_file, self._limits = out, work / "lock", limits
        self._started = time.monotonic()
        self._writing = threading.Lock()
        out.mkdir(parents=True, exist_ok=True)
        for name in ("results.jsonl", "log.txt"):
            (out / name).write_text("")

    def run(self, chains: list[list[Step]]) -> None:
        """Runs the chains side by side, each in order. All runs share the total limit."""
        self.results |= {step.name: {} for chain in chains for step in chain}
        with ThreadPoolExecutor(len(chains)) as pool:
            try:
                list(pool.map(lambda chain: [*map(self._run_step, chain)], chains))
            except KeyboardInterrupt:
                self._limits = self._limits._replace(total=0)
                raise

    def _run_step(self, step: Step) -> None:
        with self._lock_file.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            started = self._now()
            if started >= self._limits.total:
                self._record(step, {"status": "not started"})
                return
            process = subprocess.Popen(
                step.command,
                env=os.environ | step.variables | {_LOCK_VARIABLE: str(lock.fileno())},
                pass_fds=[lock.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                process_group=0,
            )
        deadlines = [started + self._limits.shared]
        reader = threading.Thread(target=self._read, args=(step, process, deadlines), daemon=True)
        reader.start()
        while process.poll() is None and self._now() < min(deadlines[-1], self._limits.total):
            time.sleep(0.05)
        status = {None: "overran", 0: "passed"}.get(process.poll(), "failed")
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reader.join(5)
        self._record(step, {"status": status, "seconds": round(self._now() - started, 1)})

    def _read(self, step: Step, process: subprocess.Popen, deadlines: list[float]) -> None:
        with process.stdout:
            for line in process.stdout:
                self._append("log.txt", f"{self._now():4.0f} {step.name} | {line.rstrip()}")
                if line.startswith(_RESULT):
                    self._record(step, json.loads(line.removeprefix(_RESULT)))
                elif line.startswith(_WAITING):
                    deadlines.append(self._limits.total)
                elif line.startswith(_ALONE):
                    deadlines.append(self._now() + float(line.removeprefix(_ALONE)))

    def _record(self, step: Step, figures: dict) -> None:
        self.results[step.name] |= figures
        self._append("results.jsonl", json.dumps({"name": step.name, **figures}))
        print(f"{self._now():4.0f} s  {step.name}: {json.dumps(figures)}", flush=True)

    def _append(self, name: str, line: str) -> None:
        with self._writing, (self._out / name).open("a") as file:
            print(line, file=file)

    def _now(self) -> float:
        return time.monotonic() - self._started
