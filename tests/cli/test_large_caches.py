"""`list` on a large cache with damage in it."""

import msgspec
import pytest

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
        store.tree.write(store.tree.manifest(manifest.key), manifest.encode(), durable=False)
        if number % 100 == 0:
            store.tree.manifest(manifest.key).write_text("{")
        elif number % 100 == 1:
            store.touch(manifest)
            store.tree.write(store.tree.pins / manifest.id, b"")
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
