"""What each `on_miss` does when the cache stops answering."""

import contextlib
import time

import pytest
import torch

import warmpipe
from support.graphs import copy_of_nets_graph
from support.hangs import Mount
from support.modules import inputs, net
from warmpipe.graph.build import GraphBuild
from warmpipe.keys.manifest import Built
from warmpipe.store import Store

pytestmark = pytest.mark.compiles


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def mount(shared_cache, folder, monkeypatch):
    """A cache that holds the graph. A build traces, and gets that graph without compiling."""
    manifest = copy_of_nets_graph(shared_cache, folder)
    built = Built(manifest.key, Store(folder).read(manifest), 1.0)
    monkeypatch.setattr(GraphBuild, "finish", lambda *_: built)
    monkeypatch.setenv("WARMPIPE_CACHE_TIMEOUT", "0.5")
    mount = Mount(folder, monkeypatch.setattr)
    yield mount
    mount.answer()


def assert_right(module):
    torch.testing.assert_close(module(*inputs()), net()(*inputs()))


@pytest.mark.parametrize(
    ("on_miss", "compiles", "compiled_calls"),
    [("compile", 1, 2), ("background", 1, 1), ("eager", 0, 0)],
)
def test_on_miss_decides(mount, folder, warnings_logged, on_miss, compiles, compiled_calls):
    mount.hang()
    cached = warmpipe.attach(module := net(), cache_dir=folder, on_miss=on_miss)
    assert_right(module)
    assert cached.wait(60)
    assert_right(module)
    assert (cached.stats.compiles, cached.stats.compiled_calls) == (compiles, compiled_calls)
    (warning,) = warnings_logged()
    assert f"{folder} has not answered" in warning


def test_raise_names_the_cache_which_serves_again_once_it_answers(mount, folder):
    cached = warmpipe.attach(module := net(), cache_dir=folder, on_miss="raise")
    mount.hang()
    with pytest.raises(warmpipe.CacheMiss, match=f"{folder} .*WARMPIPE_CACHE_TIMEOUT"):
        module(*inputs())
    mount.answer()
    for _ in range(600):
        with contextlib.suppress(warmpipe.CacheMiss):
            assert_right(module)
            break
        time.sleep(0.05)
    assert (cached.stats.loads, cached.stats.compiled_calls) == (1, 1)


def test_a_graph_that_was_read_serves_though_its_use_cannot_be_noted(mount, folder, monkeypatch):
    monkeypatch.setattr("os.utime", lambda *_, **__: mount.hang() or mount.before_each_call())
    cached = warmpipe.attach(module := net(), cache_dir=folder, on_miss="raise")
    assert_right(module)
    assert (cached.stats.loads, cached.stats.compiled_calls) == (1, 1)


def test_load_pipe(mount, folder):
    mount.hang()
    with pytest.raises(warmpipe.StoreError, match=f"{folder} has not answered"):
        warmpipe.load_pipe(net(), folder)
    cached = warmpipe.load_pipe(module := net(), folder, on_miss="eager")
    assert_right(module)
    assert cached.stats.eager_calls == 1
