"""A module that no graph can stand for is walked once, and again as soon as it changes."""

import time
from unittest import mock

import pytest
import torch

from support.keys import Watcher
from support.modules import inputs, net
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.modules import ModuleWalker


def hook(module):
    return module.conv.register_forward_hook(lambda *_: None).remove


def attribute(name, value):
    def change(module):
        setattr(module.conv, name, value)
        return lambda: delattr(module.conv, name)

    return change


def weight_swapped_in_place(module):
    other = torch.nn.Parameter(module.mix.to("meta"), requires_grad=False)
    torch.utils.swap_tensors(module.mix, other)
    return lambda: torch.utils.swap_tensors(module.mix, other)


def impure_code(module):
    module.conv.forward = lambda sample: sample + time.time()
    return lambda: delattr(module.conv, "forward")


@pytest.mark.parametrize(
    "change",
    [
        hook,
        attribute("_hf_hook", object()),
        attribute("source", iter(())),
        weight_swapped_in_place,
        impure_code,
    ],
)
def test_a_refusal_stands_until_its_cause_is_undone(change):
    watcher = Watcher(net(), *inputs())
    key = Watcher(net(), *inputs()).key()
    undo, walk = change(watcher.module), ModuleWalker.walk_root
    with mock.patch.object(ModuleWalker, "walk_root", autospec=True, side_effect=walk) as walks:
        for _ in range(3):
            with pytest.raises(Unsupported, match=r"conv|mix"):
                watcher.key()
    assert walks.call_count == 1
    undo()
    assert watcher.key() == key
