"""Threads, background builds and many processes."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import warmpipe
from support import models, scripts
from support.modules import inputs, net
from support.twins import Twins, distance
from warmpipe.store import Store

pytestmark = pytest.mark.compiles


def run(module):
    return module(*inputs())


def test_threads_serve_hits_while_another_misses(shared_cache):
    twins = Twins(models.stable_diffusion, models.picture, cache_dir=shared_cache)
    twins.agree()
    pipe, missed = twins.target, threading.Event()
    hit, miss = models.unet_inputs(), models.unet_inputs(batch=3, tokens=5)
    tokens = torch.arange(9)[None]
    with torch.no_grad():
        expected = [twins.plain.unet(*args).sample for args in (hit, miss)]
        text = twins.plain.text_encoder(tokens)[0]

    @torch.no_grad()
    def serve():
        calls = 0
        while not missed.wait(0.05):
            assert type(pipe.unet.conv_in.weight) is torch.nn.Parameter
            assert distance(pipe.unet(*hit, return_dict=False)[0], expected[0]) < 1e-4
            assert distance(pipe.text_encoder(tokens)[0], text) < 1e-4
            calls += 1
        return calls

    before = twins.cached.stats
    with ThreadPoolExecutor() as pool, torch.no_grad():
        servers = [pool.submit(serve) for _ in range(3)]
        try:
            assert distance(pipe.unet(*miss).sample, expected[1]) < 1e-4
        finally:
            missed.set()
        hits = [server.result() for server in servers]
    after = twins.cached.stats
    assert min(hits) > 0
    assert (after.compiles - before.compiles, after.eager_calls) == (1, 0)
    assert after.compiled_calls - before.compiled_calls == sum(hits) + 1


def test_threads_that_miss_together_compile_once(tmp_path):
    module = net()
    cached = warmpipe.attach(module, cache_dir=tmp_path)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(run, [module] * 4))
    assert max(distance(output, run(net())) for output in outputs) < 1e-5
    assert (cached.stats.compiles, cached.stats.compiled_calls) == (1, 4)


def test_background_serves_eagerly_and_respects_the_lock_until_the_graph_takes_over(
    shared_cache, tmp_path
):
    key = Store(shared_cache).get(warmpipe.Cache(shared_cache).compile(net(), inputs()).id).key
    twins = Twins(net, run, cache_dir=tmp_path, on_miss="background")
    with Store(tmp_path).build_lock(key):
        twins.agree(eager=True)
        twins.do(lambda module: module.mix.mul_(2))  # It must not spoil the check for good.
        twins.agree(eager=True)
        assert not twins.cached.wait(timeout=0.5)
        assert twins.cached.stats.compiles == 0
    assert twins.cached.wait()
    run(twins.target)
    assert twins.cached.wait()
    twins.agree(moved=False)
    assert (twins.cached.stats.compiles, len(warmpipe.Cache(tmp_path).entries())) == (1, 1)


def compiler_that(tmp_path, action):
    script = tmp_path / "compiler"
    script.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec g++ "$@"\n{action}\n')
    script.chmod(0o755)
    return script


def test_a_crash_in_the_background_is_only_a_warning(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setenv("CXX", str(compiler_that(tmp_path, "kill -SEGV $PPID")))
    twins = Twins(net, run, cache_dir=tmp_path / "cache", on_miss="background")
    for _ in range(2):
        twins.agree(eager=True, moved=False)
        assert twins.cached.wait()
    (warning,) = warnings_logged()
    assert "the compiler process ended with status -11" in warning


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), 9)"])
def test_the_child_ends_with_its_parent_and_leaves_no_files(ending, tmp_path):
    pids, temporary = tmp_path / "pids", tmp_path / "tmp"
    parent = scripts.start(
        f"""
        import os, time
        from support.modules import inputs, net
        module = net()
        warmpipe.attach(module, on_miss="background")
        module(*inputs())
        while not os.path.exists("{pids}"):
            time.sleep(0.1)
        {ending}
        """,
        CXX=compiler_that(tmp_path, f"echo $$ $PPID >> {pids}; sleep 300"),
        WARMPIPE_CACHE_DIR=tmp_path / "cache",
        WARMPIPE_TMPDIR=temporary,
    )
    assert parent.communicate(timeout=300)[1] == ""
    eventually(lambda: not any(map(is_running, pids.read_text().split())))
    eventually(lambda: list(temporary.iterdir()) == [])


COLD_START = """
    from support.modules import inputs, net
    module = net()
    expected = module(*inputs())
    cached = warmpipe.attach(module)
    report(cached, error=distance(module(*inputs()), expected))
"""


def assert_one_compile(reports, count):
    assert sorted(report["compiles"] for report in reports) == [0] * (count - 1) + [1]
    assert all(report["compiled_calls"] == 1 and report["error"] < 1e-5 for report in reports)


def test_eight_cold_processes_compile_once(tmp_path):
    places = {"WARMPIPE_CACHE_DIR": tmp_path / "cache", "WARMPIPE_TMPDIR": tmp_path / "tmp"}
    processes = [scripts.start(COLD_START, **places) for _ in range(8)]
    assert_one_compile([scripts.finish(process) for process in processes], 8)
    assert list((tmp_path / "tmp").iterdir()) == []
    stats = json.loads(scripts.cachectl("stats", "--json", **places).stdout)
    assert (stats["hits"], stats["compiles"]) == (7, 1)


@pytest.mark.wide
def test_two_ranks_under_torchrun_compile_once(tmp_path):
    (tmp_path / "serve.py").write_text(scripts.source(COLD_START))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *rendezvous, "--redirects=1", f"--log-dir={tmp_path}", tmp_path / "serve.py"],
        env=scripts.environment(WARMPIPE_CACHE_DIR=tmp_path / "cache"),
        check=True,
    )
    assert_one_compile([json.loads(log.read_text()) for log in tmp_path.rglob("stdout.log")], 2)
