"""Operators that the compiler child has never heard of."""

import concurrent.futures
import time

import pytest
import torch
from torch import nn

import warmpipe
from support import operators, scripts
from support.keys import Watcher
from support.twins import Twins, distance
from support.versions import IS_OLDEST_TORCH, stray_output
from warmpipe.graph.runtime.library import Library

pytestmark = pytest.mark.compiles


@pytest.fixture
def twins(shared_cache):
    pair = Twins(operators.attention, operators.run, cache_dir=shared_cache, dynamic=True)
    pair.agree()
    return pair


@pytest.fixture
def library():
    with torch.library._scoped_library("passing", "FRAGMENT") as scoped:
        yield scoped


class Calling(nn.Module):
    def forward(self, sample):
        return torch.ops.passing.kernel(sample)


def test_one_graph_serves_other_sizes_and_overwrites_nothing(twins):
    (twins.agree if IS_OLDEST_TORCH else twins.same_graph)(batch=3, tokens=7)
    assert torch.equal(operators.TABLE, torch.arange(8.0))


def test_a_changed_implementation_is_called(twins, monkeypatch):
    monkeypatch.setitem(operators.behaviour, "gain", 3.0)
    twins.same_graph()


def test_a_result_that_was_not_declared_is_named(twins, monkeypatch, warnings_logged):
    monkeypatch.setitem(operators.behaviour, "shape", (-1, 1))
    twins.agree(eager=True, moved=False)
    assert "example::attend" in warnings_logged()[0]


def test_a_graph_that_failed_is_not_run_again_at_each_step(twins, monkeypatch):
    runs, run = [], Library.__call__
    monkeypatch.setattr(Library, "__call__", lambda *given: runs.append(1) or run(*given))
    with monkeypatch.context() as patch:
        patch.setitem(operators.behaviour, "shape", (-1, 1))
        for _ in range(3):
            twins.agree(eager=True, moved=False)
    assert len(runs) == 1
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 61)
    twins.same_graph(moved=False)


@pytest.mark.parametrize("error", [ValueError("no kernel for this"), KeyboardInterrupt()])
def test_an_operator_s_error_reaches_the_caller(twins, error, capfd):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(type(error)):
        patch.setitem(operators.behaviour, "error", error)
        operators.run(twins.target)
    twins.same_graph(moved=False)
    assert stray_output(capfd) == ""


def test_from_several_threads(twins):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(operators.run, [twins.target] * 40))
    assert max(distance(output, twins.output) for output in outputs) < 1e-4
    assert twins.cached.stats.eager_calls == 0


def test_a_fresh_process_needs_no_compiler(twins, shared_cache):
    script = """
        from support.operators import attention, run
        module = attention()
        cached = warmpipe.attach(module, cache_dir=sys.argv[1], dynamic=True, on_miss="raise")
        report(cached, error=distance(run(module), run(attention())))
    """
    served = scripts.run(script, shared_cache, **scripts.NO_COMPILER)
    assert served["error"] < 1e-4


def test_another_fake_implementation_changes_the_key(library):
    library.define("kernel(Tensor sample) -> Tensor")
    watcher = Watcher(Calling().eval(), torch.ones(2))
    without = watcher.key()
    torch.library.register_fake("passing::kernel", lambda sample: sample + 1, lib=library)
    assert watcher.key() != without


def test_a_kernel_is_given_no_made_up_size(library, tmp_path):
    """Native code may trust a width that its fake does not check, and read outside its buffers."""
    shapes = set()
    library.define("kernel(Tensor sample) -> Tensor")
    library.impl("kernel", lambda sample: shapes.add(sample.shape) or sample.sum(-1), "CPU")
    torch.library.register_fake("passing::kernel", lambda x: x.new_empty(x.shape[0]), lib=library)
    with warmpipe.attach(module := Calling().eval(), cache_dir=tmp_path, dynamic=True) as cached:
        module(torch.rand(3, 8))
        module(torch.rand(5, 8))
    assert (cached.stats.compiles, cached.stats.compiled_calls) == (1, 2)
    assert shapes == {(3, 8), (5, 8)}


def _sized_by_data(sample):
    return sample.new_empty(torch.library.get_ctx().new_dynamic_size())


@pytest.mark.parametrize(
    ("schema", "kernel", "fake", "reason"),
    [
        ("(Tensor x) -> Tensor", torch.clone, None, "has no fake implementation"),
        ("(Tensor x) -> Tensor", torch.clone, _sized_by_data, "returns a tensor whose size"),
        ("(Tensor(a) x) -> Tensor(a)", torch.t, torch.t, "returns a view"),
        ("(Tensor x) -> (Tensor, int)", *[lambda x: (x + 1, 1)] * 2, "returns a value of type int"),
    ],
)
def test_one_that_cannot_be_served_is_named(library, tmp_path, schema, kernel, fake, reason):
    library.define(f"kernel{schema}")
    library.impl("kernel", kernel, "CPU")
    if fake:
        torch.library.register_fake("passing::kernel", fake, lib=library)
    with pytest.raises(warmpipe.CompileError, match=f"the operator passing::kernel {reason}"):
        warmpipe.Cache(tmp_path).compile(Calling().eval(), (torch.ones(2, 2),))
