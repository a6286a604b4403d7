"""Bad requests, threads, forks and memory."""

import contextlib
import gc
import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import warmpipe
from support import models, scripts
from support.graphs import copy_of_nets_graph
from support.likeness import assert_same_outcome
from support.modules import Labelled, inputs, labelled_inputs, net, with_body
from support.twins import distance
from support.versions import IS_OLDEST_TORCH, stray_output
from warmpipe.graph.compiler import client
from warmpipe.serving.misses import builder, refusals
from warmpipe.store import Store

pytestmark = pytest.mark.compiles


@pytest.fixture(scope="module")
def labelled_cache(shared_cache):
    warmpipe.Cache(shared_cache).compile(net(cls=Labelled), labelled_inputs())
    return shared_cache


@pytest.mark.parametrize("label", [10, -1, 2**40])
def test_a_bad_label_raises_as_in_eager_code(label, labelled_cache, capfd, warnings_logged):
    module, cache = net(cls=Labelled), warmpipe.Cache(labelled_cache)
    graph = cache.load(cache.compile(module, labelled_inputs()).id, module)
    with pytest.raises(IndexError, match="index out of range in self"):
        graph(*labelled_inputs(label))
    cached = warmpipe.attach(module, cache_dir=labelled_cache, on_miss="raise")
    for each in (2, label, 3):
        assert_same_outcome(module, net(cls=Labelled), labelled_inputs(each))
    assert (cached.stats.compiled_calls, cached.stats.eager_calls) == (2, 0)
    assert (warnings_logged(), stray_output(capfd)) == ([], "")


def test_every_kind_of_index_and_divisor_is_checked(tmp_path):
    def body(self, x, n):
        row = x[0, 0, 0]
        picked = row[n[0]] + row.gather(0, n[1]) + row.index_select(0, n[2])
        written = row.scatter(0, n[3], 1) + row.index_add(0, n[4], row[:1])
        hot = torch.nn.functional.one_hot(n[5], 8) * row.index_put((n[6],), row[0])
        return x.repeat(9, 9, 9, 1).sin() * picked + written + hot + 60 // n[7] + n[0] % n[8]

    module, sample, good = with_body(body), inputs()[0], torch.ones(9, 1, dtype=torch.int64)
    cached = warmpipe.attach(module, cache_dir=tmp_path)
    for place in range(len(good)):
        for value in (1, 0, -1, 8, -9):
            given = good.index_fill(0, torch.tensor(place), value)
            assert_same_outcome(module, with_body(body), (sample, given))
    assert (cached.stats.compiles, cached.stats.eager_calls) == (1, 0)


def test_calls_that_fail_or_are_nan_cost_no_variant(tmp_path, caplog, warnings_logged):
    module, (sample, timestep) = net(), inputs()
    cached = warmpipe.attach(module, cache_dir=tmp_path, max_variants=1)
    for spoiled in (sample[:, :2], sample[0, 0], sample * torch.nan, sample * torch.inf) * 2:
        assert_same_outcome(module, net(), (spoiled, timestep))
    assert_same_outcome(module, net(), inputs())
    assert (cached.stats.compiled_calls, cached.stats.eager_calls) == (1, 4)
    assert list(tmp_path.glob("v1/failures/*")) == []


def test_a_machines_trouble_is_tried_again_later(tmp_path, monkeypatch):
    module = net()
    cached = warmpipe.attach(module, cache_dir=tmp_path, max_variants=1)
    at_once = refusals.RULES[warmpipe.CompileError]._replace(seconds=0)
    monkeypatch.setitem(refusals.RULES, warmpipe.CompileError, at_once)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "/bin/false")
        module(*inputs())
    module(*inputs())
    assert (cached.stats.eager_calls, cached.stats.compiled_calls) == (1, 1)


def test_wait_is_right_after_an_interrupt(shared_cache, tmp_path):
    key = copy_of_nets_graph(shared_cache, tmp_path / "built").key
    module = net()
    cached = warmpipe.attach(module, cache_dir=tmp_path / "cache", on_miss="background")
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with Store(tmp_path / "cache").build_lock(key):
        module(*inputs())
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            cached.wait()
        signal.signal(signal.SIGALRM, before)
        assert not cached.wait(0.1)
        copy_of_nets_graph(shared_cache, tmp_path / "cache")
    assert cached.wait()
    module(*inputs())
    assert cached.stats.compiled_calls == 1


def test_two_threads_are_inside_one_graph_at_once_and_python_runs_meanwhile(labelled_cache):
    """A thread that holds Python's lock in a library can't be seen there by another."""
    module, arguments, stop = net(cls=Labelled), labelled_inputs(), threading.Event()
    expected = module(*arguments)
    cached = warmpipe.attach(module, cache_dir=labelled_cache, on_miss="raise")
    module(*arguments)

    def serve():
        while not stop.is_set():
            assert distance(module(*arguments), expected) < 1e-5

    def inside():
        frames = sys._current_frames().values()
        return sum(frame.f_code.co_qualname == "Library.__call__" for frame in frames)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Threads now change only where one lets go of the lock.
    try:
        with ThreadPoolExecutor(2) as pool:
            servers = [pool.submit(serve) for _ in range(2)]
            met = any(stop.wait(0.001) or inside() == 2 for _ in range(20_000))
            stop.set()
            [server.result() for server in servers]
    finally:
        sys.setswitchinterval(interval)
    assert met
    assert cached.stats.eager_calls == 0


def test_forks_at_any_moment(labelled_cache, tmp_path):
    script = """
        import os, signal, threading, time
        from support.modules import Labelled, inputs, labelled_inputs, net
        torch.set_grad_enabled(False)

        def fork(work):
            if (pid := os.fork()) == 0:
                signal.alarm(300)
                os._exit(0 if work() else 1)
            return pid

        module, arguments = net(cls=Labelled), labelled_inputs()
        expected = module(*arguments)
        cached = warmpipe.attach(module, cache_dir=sys.argv[1], on_miss="raise")
        answers = lambda: distance(module(*arguments), expected) < 1e-5
        assert answers()
        children = [fork(answers)]

        def serve():
            while answers() and not statuses:
                pass

        statuses, threads = [], [threading.Thread(target=serve) for _ in range(2)]
        [thread.start() for thread in threads]
        statuses = [os.waitpid(fork(answers), 0)[1] for _ in range(20)]
        [thread.join() for thread in threads]

        cold, wanted = net(), net()(*inputs())
        building = warmpipe.attach(cold, cache_dir=sys.argv[2], on_miss="background")

        def picks_up_the_graph():
            while not building.stats.compiled_calls:
                assert distance(cold(*inputs()), wanted) < 1e-5
                building.wait()
            return building.stats.compiles == 0

        tracing = threading.Thread(target=cold, args=inputs())
        tracing.start()
        while "torch._dynamo" not in sys.modules:
            time.sleep(0.01)
        children.append(fork(lambda: time.sleep(2) or picks_up_the_graph()))
        tracing.join()
        children.append(fork(lambda: time.sleep(2) or picks_up_the_graph()))
        statuses += [os.waitpid(pid, 0)[1] for pid in children]
        assert building.wait()
        report(building, statuses=statuses)
    """
    result = scripts.run(script, labelled_cache, tmp_path, OMP_NUM_THREADS=2)
    assert (result["statuses"], result["compiles"]) == ([0] * 23, 1)
    assert "Traceback" not in result["log"]


@pytest.mark.parametrize("options", [["--workers=2"], ["--workers=1", "--threads=4"]])
def test_under_gunicorn(options, labelled_cache, capfd):
    def ask(label):
        with contextlib.closing(http.client.HTTPConnection(*address, timeout=120)) as connection:
            connection.request("GET", f"/?{label}")
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            "--preload",
            f"--bind=fd://{listener.fileno()}",
        ]
        variables = scripts.environment(WARMPIPE_CACHE_DIR=labelled_cache, **scripts.NO_COMPILER)
        with subprocess.Popen(
            [*command, *options, "support.server_app"],
            pass_fds=[listener.fileno()],
            env=variables,
        ) as server:
            try:
                with ThreadPoolExecutor(4) as pool:
                    replies = list(pool.map(ask, [2, 10, 3, -1] * 10))
            finally:
                server.terminate()
    assert [status for status, _ in replies] == [200, 400] * 20
    for _, facts in replies[::2]:
        assert (facts["error"] < 1e-4, facts["eager"], facts["loads"]) == (True, 0, 1)
        assert facts["pid"] != server.pid
    assert capfd.readouterr().err.count("Booting worker") == int(options[0][-1])


def test_a_library_is_mapped_once(shared_cache):
    def mappings():
        module = net()
        with warmpipe.attach(module, cache_dir=shared_cache) as cached:
            module(*inputs())
        assert cached.stats.compiled_calls == 1
        with open("/proc/self/maps") as maps:
            return sum("warmpipe-scratch" in line for line in maps)

    assert mappings() == mappings() == mappings() > 0


@pytest.mark.parametrize("use", ["call", "warm", "build", "fail"])
def test_a_dropped_module_is_freed_at_once(use, shared_cache, tmp_path, no_collector):
    if use == "fail" and IS_OLDEST_TORCH:
        pytest.skip("a failed export keeps the module alive there")
    module = with_body(lambda self, x, t: x if x.sum() > 0 else -x) if use == "fail" else net()
    cached = warmpipe.attach(
        module, cache_dir=shared_cache if use in ("call", "warm") else tmp_path
    )
    (cached.warm if use == "warm" else module)(inputs()[0].abs(), inputs()[1])
    parts = [module, module.conv, module.offset, module.conv.weight.untyped_storage()]
    parts = [*map(weakref.ref, parts)]
    del module
    assert [part() for part in parts] == [None] * 4
    assert cached.stats.compiled_calls == (use != "fail")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_build_leaves_no_copy_of_the_module(dynamic, tmp_path, no_collector, monkeypatch):
    """A build collects once, after its comparison."""
    module, events, compile_program = net(), [], client.compile_program
    module.conv.itself = [module.conv]  # So its copies are cycles.
    monkeypatch.setattr(builder, "gc", SimpleNamespace(collect=lambda: events.append(gc.collect())))
    monkeypatch.setattr(
        client, "compile_program", lambda *job: events.append("compile") or compile_program(*job)
    )
    cached = warmpipe.attach(module, cache_dir=tmp_path, dynamic=dynamic)
    module(*inputs())
    assert cached.stats.compiled_calls == 1
    assert [event == "compile" for event in events] == [True, False]
    memory = weakref.ref(module.conv.weight.untyped_storage())
    cached.detach()
    del module.conv.itself, module
    assert memory() is None


def test_a_dropped_pipeline_is_freed_at_once_after_warm(shared_cache, no_collector):
    pipe = models.stable_diffusion()
    gc.collect()
    cached = warmpipe.attach(pipe, cache_dir=shared_cache)
    cached.warm("a cat", num_inference_steps=2, output_type="pt")
    weights = [weakref.ref(model.conv_in.weight) for model in (pipe.unet, pipe.vae.decoder)]
    del pipe
    assert [weight() for weight in weights] == [None, None]


def test_a_forward_that_outlives_its_module_is_still_served(shared_cache):
    module = net()
    cached = warmpipe.attach(module, cache_dir=shared_cache)
    module(*inputs())
    forward = module.forward
    del module
    assert distance(forward(*inputs()), net()(*inputs())) < 1e-5
    assert cached.stats.compiled_calls == 2
