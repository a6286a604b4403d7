"""Builds and loads in a temporary folder that is small or full."""

import json
import os
import subprocess
import sys

import pytest

import warmpipe
from support import scripts
from support.modules import inputs, net
from support.repeats import chain, chain_inputs
from warmpipe.errors import StoreError
from warmpipe.graph.compiler import client

pytestmark = pytest.mark.compiles

MEGABYTE = 1 << 20

PRELUDE = """
import contextlib, os, pathlib, shutil
from support.modules import inputs, net
from warmpipe.graph.compiler import client
from warmpipe.system import prebuilt
torch.set_grad_enabled(False)
folder = pathlib.Path(os.environ["WARMPIPE_TMPDIR"])

def fill(path):
    with contextlib.suppress(OSError), open(path, "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))

def call(**options):
    module = net()
    cached = warmpipe.attach(module, cache_dir=sys.argv[1], **options)
    module(*inputs())
    return cached
"""


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small").mkdir()
    return tmp_path / "small"


def run_in(folder, size, code, cache):
    """Runs a script whose temporary folder is a disk of that size, and returns what it reports."""
    mount = f'mount -t tmpfs -o size={size} none "$WARMPIPE_TMPDIR" && echo mounted && exec "$@"'
    python = [sys.executable, "-c", scripts.source(PRELUDE + code), cache]
    environment = scripts.environment(WARMPIPE_TMPDIR=folder)
    del environment["WARMPIPE_PREBUILT_DIR"]
    command = ["unshare", "--mount", "sh", "-c", mount, "sh", *python]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if not done.stdout.startswith("mounted"):
        pytest.skip("can't mount in a namespace of its own")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stderr}


def test_a_build_leaves_a_small_folder_its_room(small, tmp_path):
    code = "report(call(), used=shutil.disk_usage(folder).used)"
    built = run_in(small, "160m", code, tmp_path / "cache")
    assert built["compiled_calls"] == 1, built["log"]
    assert built["used"] < 10 * MEGABYTE


def test_kept_headers_give_way_to_a_cached_graph(small, shared_cache):
    warmpipe.Cache(shared_cache).compile(net(), inputs())
    code = """
prebuilt.folder().mkdir(0o700)
fill(prebuilt.folder() / ("0" * 64))
report(call(on_miss="eager"))
"""
    started = run_in(small, "8m", code, shared_cache)
    assert (started["loads"], started["compiled_calls"]) == (1, 1), started["log"]


def test_a_disk_that_fills_during_a_build_is_named_and_freed(small, tmp_path):
    """The child can't even write its log."""
    code = """
asked, ask = [], client._Child.ask

def ask_on_a_full_disk(*arguments):
    asked.append(1)
    prebuilt.folder().mkdir(0o700, exist_ok=True)
    fill(prebuilt.folder() / ("0" * 64))
    return ask(*arguments)

client._Child.ask = ask_on_a_full_disk
report(call(dynamic=True), asked=len(asked), used=shutil.disk_usage(folder).used)
"""
    built = run_in(small, "8m", code, tmp_path / "cache")
    assert (built["eager_calls"], built["asked"]) == (1, 1), built["log"]
    assert f"{small} can't be used: No space left on device" in built["log"]
    assert built["used"] < MEGABYTE


def test_a_full_disk_is_no_reason_to_compile_again(tmp_path, monkeypatch):
    """Other failures are tried again without precompiled headers, and without shared blocks."""
    compiler, log = tmp_path / "compiler", tmp_path / "log"
    compiler.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *wrapper.cpp*) echo failed >> {log}\n'
        'echo "fatal error: error writing to a.s: No space left on device"; exit 1;; esac\n'
        'exec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("WARMPIPE_TMPDIR", str(tmp_path))
    monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", "off")
    try:
        with pytest.raises(StoreError, match="No space left on device") as raised:
            warmpipe.Cache(tmp_path / "cache").compile(chain([1.0, 1.0]), chain_inputs())
    finally:
        client._keeper.stop()
    assert os.fspath(tmp_path) in str(raised.value)
    assert log.read_text().split() == ["failed"]
