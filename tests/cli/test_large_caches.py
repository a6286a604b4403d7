"""`list` reads a large cache in several processes, and must say what one process would."""

import msgspec
import pytest

from support import scripts
from support.command import Cachectl
from support.entries import make_entry
from warmpipe.cache import Cache
from warmpipe.store import Store

ENTRIES = 1600


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("large"))
    for number in range(ENTRIES):
        manifest, _ = make_entry(revision=f"r{number}", model="modèle \x1b")
        store.layout.write(store.layout.manifest(manifest.key), manifest.encode(), durable=False)
        if number % 100 == 0:
            store.layout.manifest(manifest.key).write_text("{")
        elif number % 100 == 1:
            store.touch(manifest)
            store.layout.write(store.layout.pins / manifest.id, b"")
    return store


@pytest.fixture(scope="module")
def expected(store):
    entries = Cache(store.root).entries()
    assert (len(entries), sum(entry.pinned for entry in entries)) == (ENTRIES - 16, 16)
    return msgspec.to_builtins(entries)


def test_each_entry_and_each_warning_appears_once(store, expected):
    done = Cachectl(store.root)("list", "--json")
    assert msgspec.json.decode(done.stdout) == expected
    warnings = done.stderr.splitlines()
    assert len(warnings) == len(set(warnings)) == 16
    assert all(line.startswith("warning: entry") for line in warnings)


TROUBLE = {
    "none": "",
    "no process can be made": "os.fork = mock.Mock(side_effect=BlockingIOError)",
    "children die": "os.register_at_fork(after_in_child=lambda: os._exit(9))",
    "children are reaped": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
}


@pytest.mark.parametrize("trouble", TROUBLE)
def test_no_entry_is_lost_with_a_child(store, expected, trouble):
    seen = scripts.run(
        f"""
        import os, signal
        from unittest import mock
        import psutil
        from warmpipe.cli import spread
        from warmpipe.store import Store, upkeep
        os.sched_getaffinity = lambda _: range(3)
        os.fork = mock.Mock(wraps=os.fork)
        {TROUBLE[trouble]}
        entries = upkeep.entries(Store({str(store.root)!r}).layout, spread.across_cores)
        left = len(psutil.Process().children())
        report(ids=sorted(entry.id for entry in entries), forks=os.fork.call_count, left=left)
        """
    )
    assert seen["ids"] == sorted(entry["id"] for entry in expected)
    assert (seen["forks"], seen["left"]) == (2, 0)
