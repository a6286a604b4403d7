"""Nodes with caches of their own and one remote, with a stand-in for the compiler."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support import scripts
from support.entries import make_key
from support.fleet import find_or_build
from support.sites import WITH_LEASES, list_remote, only
from warmpipe import CompileError, UsageError
from warmpipe.lookup import Caches
from warmpipe.remote.sync.commands import pull
from warmpipe.store import LockTimeout, Store

ALWAYS = float("inf")


@pytest.fixture
def new_node(site, key, tmp_path):
    def make(name, **options):
        options = {"write_back": site.address, "sign_key": key, **options}
        return Caches.open(Store(tmp_path / f"node-{name}"), **options)

    return make


def test_a_build_is_signed_and_serves_the_next_node(site, new_node, node, key, warnings_logged):
    built, digest = find_or_build(new_node("a"))
    assert built and find_or_build(new_node("b")) == (False, digest)
    assert len(pull(node, site.address, trust_keys=f"{key}.pub").transferred) == 1
    assert warnings_logged() == []


def test_it_needs_a_key_and_one_remote(node, tmp_path):
    with pytest.raises(UsageError, match="needs a signing key"):
        Caches.open(node, write_back=tmp_path)
    with pytest.raises(UsageError, match="Name one remote"):
        Caches.open(node, write_back=True)


@only(*WITH_LEASES)
@pytest.mark.parametrize(
    "first",
    [
        "lives",
        *(pytest.param(f"is {how}", marks=pytest.mark.wide) for how in ("killed", "interrupted")),
    ],
)
def test_eight_cold_nodes_build_once(first, site, key, tmp_path):
    code = """if True:
        import logging, sys
        from support.fleet import find_or_build
        from warmpipe.lookup import Caches
        from warmpipe.store import Store
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        def work():
            print("building", file=sys.stderr, flush=True)
            sys.stdin.read()
        print(*find_or_build(Caches.open(Store(sys.argv[1])), work, waits=False))
    """
    lease = 8 if first == "is killed" else 600
    variables = scripts.environment(
        WARMPIPE_WRITE_BACK=site.address, WARMPIPE_SIGN_KEY=key, WARMPIPE_LOCK_LEASE=lease
    )

    def start(number, stdin):
        command = [sys.executable, "-c", code, tmp_path / f"node{number}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=variables, stdin=stdin, **pipes)

    holder = start(0, subprocess.PIPE)
    scripts.await_line(holder, "building")
    others = [start(number, subprocess.DEVNULL) for number in range(1, 8)]
    for process in others:
        scripts.await_line(process, "waiting")
    if first != "lives":
        os.kill(holder.pid, signal.SIGKILL if first == "is killed" else signal.SIGINT)
        holder.wait(60)
    results = [each.communicate(timeout=120)[0].split() for each in (holder, *others)]
    results = results if first == "lives" else results[1:]
    assert [built for built, _ in results].count("True") == 1
    assert len({digest for _, digest in results}) == len(list_remote(site.address)) == 1


@only("s3")
def test_a_build_that_fails_lets_all_the_waiters_go_on(site, new_node, caplog):
    caplog.set_level("INFO", "warmpipe")
    started, all_building = threading.Event(), threading.Barrier(3, timeout=60)

    def fail():
        started.set()
        while sum(text.startswith("waiting") for text in caplog.messages) < 3:
            threading.Event().wait(0.05)
        raise CompileError("no")

    with ThreadPoolExecutor(4) as pool:
        failing = pool.submit(find_or_build, new_node("a"), fail)
        assert started.wait(60)
        with pytest.raises(LockTimeout, match="has been building unet"):
            caplog.clear()
            find_or_build(new_node("hasty"), wait=False)
        caplog.clear()
        rest = [pool.submit(find_or_build, new_node(n), all_building.wait) for n in "bcd"]
        assert [each.result()[0] for each in rest] == [True] * 3
        assert isinstance(failing.exception(), CompileError)


@only("s3")
def test_a_waiter_that_missed_the_end_of_a_failed_build_goes_on_too(site, new_node):
    key, turns = make_key(), []
    lease = new_node("a").write_back.turns(key)
    assert lease.claim(1, turns.append)

    def pauses():
        yield 0
        turns[0].release()
        turns[0].ended.result(60)
        assert lease.claim(2, turns.append)
        yield from itertools.repeat(0.05)

    waiter = new_node("b").write_back
    waiter.pauses = pauses
    with waiter.building(threading.Event()) as shared:
        assert shared.await_others(key, lambda: None, 5) is None
    turns[1].release()


@only("s3")
@pytest.mark.parametrize(
    "trouble",
    ["down", "read-only", "silent", pytest.param("silent to writes", marks=pytest.mark.wide)],
)
def test_a_failure_costs_only_warnings(trouble, site, new_node, monkeypatch, warnings_logged):
    monkeypatch.setenv("WARMPIPE_REMOTE_TIMEOUT", "0.5" if "silent" in trouble else "30")
    {
        "down": site.server.close,
        "read-only": lambda: site.server.fail("put", 403, times=ALWAYS),
        "silent": site.server.hang,
        "silent to writes": lambda: site.server.hang("put"),
    }[trouble]()
    caches = new_node("a")
    assert find_or_build(caches)[0] and find_or_build(caches, dtype="float16")[0]
    assert len(list(caches.store.scan(""))) == 2
    assert len(warnings_logged()) == 2 and "not being written back" in warnings_logged()[-1]


@only("s3")
def test_a_lease_is_ours_even_if_the_reply_was_lost(site, new_node):
    site.server.fail("put", 503, landed=True, matching=".lease")
    turns = []
    assert new_node("a").write_back.turns(make_key()).claim(1, turns.append)
    turns[0].release()
    turns[0].ended.result(60)


@only("s3")
def test_a_lease_names_no_host(site, new_node, monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename="gpu-7.corp.example"))
    find_or_build(new_node("a"))
    assert site.server.seen("put", ".lease")
    assert not any(b"gpu-7" in request.body for request in site.server.requests)


@only("s3")
def test_a_heartbeat_that_stalls_holds_up_no_other_and_undoes_no_release(
    site, new_node, monkeypatch
):
    monkeypatch.setenv("WARMPIPE_LOCK_LEASE", "1.2")
    shared, turns = new_node("a").write_back, []
    stalls, go_on, landed = (threading.Event() for _ in range(3))

    def stall(answer):
        stalls.set()
        go_on.wait(60)
        return answer(), landed.set()

    site.server.intercept("put", lambda answer: answer(), matching="locks")
    site.server.intercept("put", lambda answer: stall(answer)[0], matching="locks")
    assert shared.turns(make_key()).claim(1, turns.append) and stalls.wait(60)
    turns[0].release()
    turns[0].ended.result(15)
    go_on.set()
    assert landed.wait(60)
    waiter = shared.turns(make_key())
    while (state := waiter.observe()).status == "held":
        pass
    assert state.status == "released"


@only("s3")
def test_the_push_does_not_hold_the_call(site, new_node):
    caches, go_on = new_node("a"), threading.Event()
    site.server.intercept("put", lambda answer: (go_on.wait(60), answer())[1], matching="entries")
    assert find_or_build(caches, waits=False)[0]
    assert not caches.wait(0) and list_remote(site.address) == []
    go_on.set()
    assert caches.wait(60) and len(list_remote(site.address)) == 1
