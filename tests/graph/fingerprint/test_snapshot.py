"""Changes that a snapshot could miss, because they come at an awkward time."""

import functools

import pytest

from support.keys import Watcher, key_of
from support.modules import inputs, net, with_body
from warmpipe.graph.fingerprint.code import CodeWalker

GAIN = 1


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "gain", 7),
        lambda module: setattr(module.conv, "padding_mode", "circular"),
        lambda module: globals().update(GAIN=GAIN + 1),
    ],
)
def test_another_threads_write_in_the_middle_of_a_fingerprint(change, monkeypatch):
    module = with_body(lambda self, x, t: self.conv(x) * GAIN)
    watcher, walk = Watcher(module, *inputs()), CodeWalker.walk_operator_modules
    with monkeypatch.context() as patch:
        patch.setattr(CodeWalker, "walk_operator_modules", lambda w: (change(module), walk(w)))
        stale = watcher.key()
    assert watcher.key() == key_of(module) != stale


def test_a_module_that_does_not_change_is_fingerprinted_once():
    watcher = Watcher(net(), *inputs())
    assert watcher.call().fingerprint is watcher.call().fingerprint


@pytest.mark.parametrize("size", [None, 1, 8])
def test_a_memo_that_is_cleared_and_filled_again(size):
    helper = functools.lru_cache(size)(lambda n: [n])
    watcher = Watcher(with_body(lambda self, x, t: x * helper(1)[0]), *inputs())
    helper(1)
    first = watcher.call().fingerprint
    helper(1)
    assert watcher.call().fingerprint is first
    helper.cache_clear()
    helper(1), helper(1)
    assert (second := watcher.call().fingerprint) is not first
    helper(2), helper(3)  # A full memo drops results, and that is no change.
    assert watcher.call().fingerprint is second
