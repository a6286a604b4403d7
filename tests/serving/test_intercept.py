"""A replaced `forward` never runs eagerly in silence."""

import functools
import time

import pytest

import warmpipe
from support.graphs import copy_of_nets_graph
from support.modules import inputs, net


def replace_beside_a_hook(module):
    module.conv.register_forward_hook(lambda *_: None)
    module.forward = lambda sample, timestep: module.conv(sample)


def replace_with_code_that_has_no_key(module):
    module.forward = lambda sample, timestep: sample + time.time()


def replace_and_keep_the_old_one(module):
    module.unused = module.forward
    module.forward = functools.wraps(module.forward)(lambda sample, timestep: sample * 2)


@pytest.mark.parametrize(
    "change",
    [replace_beside_a_hook, replace_with_code_that_has_no_key, replace_and_keep_the_old_one],
)
def test_a_replacement_without_a_graph_raises(change, tmp_path):
    module = net()
    warmpipe.attach(module, cache_dir=tmp_path, on_miss="raise")
    change(module)
    with pytest.raises((warmpipe.CompileError, warmpipe.CacheMiss)):
        module(*inputs())


@pytest.mark.compiles
def test_a_wrapper_that_has_no_key_leaves_the_call_inside_it_compiled(shared_cache, tmp_path):
    copy_of_nets_graph(shared_cache, tmp_path)
    module, times = net(), []
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="raise")
    inner = module.forward
    module.forward = lambda *args: times.append(time.time()) or inner(*args)
    module(*inputs())
    assert (len(times), cached.stats.compiled_calls, cached.stats.eager_calls) == (1, 1, 0)
