"""A compiler that hangs, or takes all memory, is stopped."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import warmpipe
from support.modules import inputs, net
from warmpipe.graph.compiler import limits

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [("TIMEOUT", "2", "stopped after 2 s"), ("MEMORY", "1GB", "took over 1 GB of memory")],
)
def test_a_compiler_that_goes_on_and_on(setting, value, reason, tmp_path, monkeypatch):
    (tmp_path / "greedy.py").write_text("import time; held = b'x' * (1 << 30); time.sleep(600)")
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *c++-header*) exec {sys.executable} {tmp_path}/greedy.py;; esac\n'
        'exec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", "off")
    monkeypatch.setenv(f"WARMPIPE_COMPILE_{setting}", value)
    with pytest.raises(warmpipe.CompileError, match=f"{reason}.*WARMPIPE_COMPILE_{setting}"):
        warmpipe.Cache(tmp_path / "cache").compile(net(), inputs())
    running = (each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]))
    assert not any(f"{tmp_path}/greedy.py" in words for words in running)
    assert not [*tmp_path.glob("cache/v1/failures/*")]


FORKS = """
import os, sys, time
held = bytearray(b"x") * (200 << 20)
for _ in range(7):
    if os.fork() == 0:
        break
if sys.argv[1] == "write":
    held[::4096] = bytes(len(held) // 4096)
os.write(1, b"\\n")
time.sleep(600)
"""


@pytest.mark.parametrize("use", ["share", "write"])
def test_memory_that_forked_workers_share_counts_once(use, monkeypatch):
    monkeypatch.setenv("WARMPIPE_COMPILE_MEMORY", "1GB")
    monkeypatch.setattr(limits, "_SECONDS_BETWEEN_LOOKS", 0)
    command = [sys.executable, "-c", FORKS, use]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as pool:
        try:
            assert pool.stdout.read(8) == b"\n" * 8
            if use == "share":
                limits.Limits(pool.pid).check()
            else:
                with pytest.raises(warmpipe.CompileError, match="took over 1 GB"):
                    limits.Limits(pool.pid).check()
        finally:
            os.killpg(pool.pid, signal.SIGKILL)
