"""Processes that try one model after another, so that each keeps its compiler."""

import dataclasses
import gc
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import rows
from rows import Row

_START_SECONDS = 600
_STOP_SECONDS = 10


class Worker:
    """A process that is started again after a model has ended it or used up its time."""

    def __init__(self, checkout, logs, threads, caches=None):
        self._command = [sys.executable, __file__, str(checkout), str(logs)]
        self._command += [str(caches)] if caches else []
        # The user's own settings would change what is measured.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMPIPE_")}
        self._environment = (
            {"OMP_NUM_THREADS": str(threads), "DIFFUSERS_TEST_DEVICE": "cpu"}
            | inherited
            | {"HF_HUB_OFFLINE": "1"}
        )
        self._process = None

    def start(self):
        """The names of the models, and the test files that don't import."""
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            text=True,
        )
        greeting = self._read(_START_SECONDS)
        if not greeting:
            raise SystemExit("A worker could not read the checkout's tests.")
        return json.loads(greeting)

    def try_model(self, name, eager_only, timeout):
        if self._process is None or self._process.poll() is not None:
            self.start()
        started = time.monotonic()
        print(json.dumps([name, eager_only]), file=self._process.stdin, flush=True)
        if reply := self._read(timeout):
            row = Row(**json.loads(reply))
        elif reply is None:
            self._process.kill()
            self.stop()
            row = Row(name, rows.TIMED_OUT, note=f"no result in {timeout:g} s")
        else:
            row = Row(name, rows.CRASHED, note=f"its process ended with status {self.stop()}")
        row.seconds = round(time.monotonic() - started, 1)
        return row

    def stop(self):
        process, self._process = self._process, None
        if process is None:
            return None
        try:
            process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
        return process.wait()

    def _read(self, timeout):
        """A line, which is empty if the process has ended. `None` if time ran out."""
        replies = self._process.stdout
        return replies.readline() if select.select([replies], [], [], timeout)[0] else None


def _serve(folder, logs, caches=None):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a model prints must not pass for a reply.
    import checkout
    import trying

    testers, broken = checkout.testers(folder)
    gc.freeze()  # So that collecting after each model is quick.
    print(json.dumps([list(testers), broken]), file=replies)
    for line in sys.stdin:
        name, eager_only = json.loads(line)
        with (logs / f"{name}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        row = trying.try_model(name, testers[name], eager_only=eager_only, caches=caches)
        gc.collect()
        sys.stdout.flush()
        print(json.dumps(dataclasses.asdict(row)), file=replies)


if __name__ == "__main__":
    _serve(*map(Path, sys.argv[1:]))
