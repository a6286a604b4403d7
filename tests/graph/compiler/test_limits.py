"""A compiler that hangs, or takes all memory, is stopped."""

import sys

import psutil
import pytest

import warmpipe
from support.modules import inputs, net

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
