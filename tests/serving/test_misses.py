"""What is found or built for a call that has no graph yet."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import warmpipe
from support.graphs import copy_of_nets_graph
from support.modules import inputs, net
from support.twins import Twins
from warmpipe.keys import package
from warmpipe.keys.manifest import Manifest
from warmpipe.lookup import Lookup
from warmpipe.serving.misses import refusals
from warmpipe.serving.misses.builder import Builder
from warmpipe.store import Store

pytestmark = pytest.mark.compiles


def run(module, **arguments):
    return module(*inputs(), **arguments)


@pytest.mark.parametrize("place", ["cache", "remote"])
def test_another_revisions_entry_that_cannot_be_loaded_is_rebuilt(place, shared_cache, tmp_path):
    sound = copy_of_nets_graph(shared_cache, tmp_path / "sound")
    blobs = Store(tmp_path / "sound").read(sound) | {"package": package.pack({"empty": b""})}
    useless = Manifest.create(sound.key.with_revision("old"), blobs, model="net", build_seconds=1)
    Store(tmp_path / place).publish(useless, blobs)
    remotes = {"remotes": [tmp_path / place], "trust_unsigned": True} if place == "remote" else {}
    options = {"cache_dir": tmp_path / "cache", "revision": "new"}
    assert Twins(net, run, **options, **remotes).agree().compiles == 1
    assert Twins(net, run, **options, on_miss="raise").agree().loads == 1


def test_new_floats_wait_for_the_build_that_will_serve_them(tmp_path, caplog, warnings_logged):
    twins = Twins(net, run, cache_dir=tmp_path, on_miss="background", max_variants=2)
    for scale in (0.5, 1.5, 2.5, 3.5):
        twins.agree(scale=scale, eager=True)
    assert twins.cached.wait()
    twins.same_graph(scale=4.5)
    twins.same_graph(scale=3.5)
    assert caplog.messages.count("tracing Net") == 1
    assert warnings_logged() == []


def test_new_floats_do_not_repeat_a_background_build_that_failed(
    tmp_path, monkeypatch, caplog, warnings_logged
):
    broken = tmp_path / "compiler"
    broken.write_text('#!/bin/sh\n[ "$1" = --version ] && exec g++ "$@"\nkill -9 $PPID\n')
    broken.chmod(0o755)
    monkeypatch.setenv("CXX", str(broken))
    twins = Twins(net, run, cache_dir=tmp_path / "cache", on_miss="background")
    for scale in (0.5, 1.5, 2.5):
        twins.agree(scale=scale, eager=True)
        assert twins.cached.wait()
    assert caplog.messages.count("tracing Net") == len(warnings_logged()) == 1


@pytest.mark.wide
def test_a_dynamic_build_takes_a_remotes_dynamic_graph(shared_cache, tmp_path, monkeypatch):
    shared, arguments = warmpipe.Cache(tmp_path / "remote"), inputs()
    copy_of_nets_graph(shared_cache, shared.dir)  # An exact one, which is the first to be found.
    dynamic = shared.compile(net(), arguments, dynamic=True)
    monkeypatch.setenv("CXX", "/bin/false")
    own = warmpipe.Cache(tmp_path / "own", remotes=[shared.dir], trust_unsigned=True)
    assert own.compile(net(), arguments, dynamic=True).id == dynamic.id


def test_refusals_are_bounded_and_never_push_a_graph_out(shared_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(refusals, "_MAX_SIGNATURES", 4)
    copy_of_nets_graph(shared_cache, tmp_path)
    twins = Twins(net, run, cache_dir=tmp_path, on_miss="eager")
    twins.agree()

    def remembered():
        return sum(map(len, twins.cached._attached.resolver.refusals._rows.values()))

    for scale in range(100):
        run(twins.target, scale=scale / 7)
    assert remembered() == refusals._MAX_ROWS_OF_A_SIGNATURE
    for size in range(9, 30):
        twins.target(*inputs(size=size))
    assert remembered() <= 4
    twins.same_graph(moved=False)


def test_threads_and_floats_do_not_multiply_the_tries_of_a_machine_in_trouble(
    tmp_path, monkeypatch, caplog, warnings_logged
):
    monkeypatch.setenv("CXX", "/bin/false")
    module, now, clock = net(), 0, time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + now)
    warmpipe.attach(module, cache_dir=tmp_path)
    together, build, under_lock = threading.Barrier(4), Builder.blocking, Lookup.build

    def slow_after_the_lock(*args, **kwargs):
        try:
            return under_lock(*args, **kwargs)
        finally:
            time.sleep(0.5)

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(Builder, "blocking", lambda *job: (together.wait(60), build(*job))[1])
        patch.setattr(Lookup, "build", slow_after_the_lock)
        list(pool.map(lambda _: run(module, scale=0.5), range(4)))
    for scale in (1.5, 2.5):
        run(module, scale=scale)
    tries = [caplog.messages.count("tracing Net")]
    for _ in range(3):
        now += 61
        run(module, scale=0.5)
        tries.append(caplog.messages.count("tracing Net"))
    assert tries == [1, 2, 3, 3]
