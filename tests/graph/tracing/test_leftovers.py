"""A trace leaves nothing behind, prints nothing, and blames a model only for its own faults."""

import functools
import importlib
import signal
import sys
import textwrap

import pytest
import torch

import warmpipe
from support.keys import Watcher
from support.modules import inputs, net, with_body
from warmpipe.errors import CompileError
from warmpipe.graph.eager.shadow import Shadow
from warmpipe.graph.errors import BadCall, BadMoment, ModelFault
from warmpipe.graph.results import outputs
from warmpipe.graph.tracing import attempts, export

SAMPLE = inputs()[0]


def trace(module, *args):
    with torch.no_grad():
        return attempts.trace(Watcher(module, *(args or [SAMPLE])).call(), dynamic=False)


def is_real(tensor):
    return type(tensor) is torch.Tensor


def test_a_memoized_function_keeps_real_tensors_and_a_graph_that_holds_one_says_so():
    @functools.cache
    def ramp(count):
        return torch.arange(count).float()

    assert trace(with_body(lambda self, x: x * ramp(8))).interface.borrows
    assert is_real(ramp(8))
    assert not trace(with_body(lambda self, x: x * torch.arange(8))).interface.borrows


class Memoizing(torch.nn.Module):
    @functools.lru_cache  # noqa: B019
    def ramp(self, count):
        return torch.arange(count).float()

    def forward(self, x):
        return x * self.ramp(8)


def test_a_memoized_method_keeps_no_stand_in():
    assert not trace(Memoizing().eval()).interface.borrows
    assert Memoizing.ramp.cache_info().currsize == 0


def test_what_a_helper_has_computed_from_a_weight_is_not_baked_in():
    doubled = functools.cache(lambda weight: weight * 2)
    with pytest.raises(ModelFault, match="computed from its weights"):
        trace(with_body(lambda self, x: x * doubled(self.mix)))


@pytest.fixture
def installed(tmp_path, monkeypatch, request):
    """A package that is known by its version, so that no fingerprint describes its state."""
    name, folder = f"installed_{abs(hash(request.node.name))}", tmp_path / "site-packages"
    folder.mkdir()
    source = """
        import types, torch
        __version__ = "1"
        LAST, TABLES, SEEN, STATE, TOTAL = None, {}, [], types.SimpleNamespace(), torch.zeros(())
        SLOTS = [None, None]
        def replace(layer, x):
            SLOTS[0] = x + 1
        def assign(layer, x):
            global LAST
            LAST = x + 1
        def fill(layer, x):
            if 8 not in TABLES:
                TABLES[8] = torch.ones(8)
            return TABLES[8]
        def append(layer, x):
            SEEN.append({"x": x + 1})
        def on_object(layer, x):
            STATE.last = x + 1
        def on_class(layer, x):
            type(layer).last = x + 1
        def add(layer, x):
            TOTAL.add_(1)
        class Layer(torch.nn.Module):
            def forward(self, x):
                helpers = assign, fill, append, replace, on_object, on_class, add
                made = next(h for h in helpers if h.__name__ == self.helper)(self, x)
                return x * 2 if made is None else x * made
    """
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module(name)
    del sys.modules[name]


@pytest.mark.parametrize(
    ("helper", "kept"),
    [
        ("assign", lambda package: [package.LAST]),
        ("append", lambda package: [item["x"] for item in package.SEEN]),
        ("on_object", lambda package: [package.STATE.last]),
        ("on_class", lambda package: [package.Layer.last]),
        ("add", lambda package: [package.TOTAL] if package.TOTAL == 0 else [None]),
    ],
)
def test_a_packages_own_state_keeps_no_stand_in(helper, kept, installed):
    layer = installed.Layer().eval()
    layer.helper = helper
    with pytest.raises(ModelFault, match="side effect"):
        trace(layer)
    assert all(map(is_real, kept(installed)))


def test_a_packages_list_gets_back_the_item_that_a_stand_in_replaced(installed):
    layer = installed.Layer().eval()
    layer.helper = "replace"
    with pytest.raises(ModelFault, match="side effect"):
        trace(layer)
    assert [*map(type, installed.SLOTS)] == [torch.Tensor, type(None)]


def test_a_packages_table_is_filled_with_real_tensors(installed):
    layer = installed.Layer().eval()
    layer.helper = "fill"
    assert trace(layer).interface.borrows
    assert is_real(installed.TABLES[8])


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: setattr(self.mix, "data", self.mix * 2) or x,
        lambda self, x: torch.mul(self.offset, 2, out=self.offset) * x[:, :1],
        lambda self, x: torch.nn.functional.batch_norm(
            x, self.offset[:3, 0, 0], self.offset[1:, 0, 0], training=True
        ),
        lambda self, x: x + torch.rand(()),
    ],
)
def test_the_trial_run_changes_nothing(body):
    module = with_body(body)
    state = torch.get_rng_state()
    with pytest.raises(ModelFault, match=r"side effect|random"):
        trace(module)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(module.offset, net().offset)
    assert torch.equal(module.mix, net().mix)


def test_a_list_that_is_kept_elsewhere_is_not_returned_as_a_copy():
    with pytest.raises(ModelFault, match="also kept elsewhere"):
        trace(with_body(lambda self, x: (x + 1, self.log)))


def test_a_list_that_is_returned_twice_is_one_list():
    node, tensors = outputs.flatten([{"a": (twice := [torch.ones(1)])}, [], (twice,)])
    first, _, (second,) = outputs.rebuild(node, tensors)
    assert first["a"] is second


def test_a_call_that_shows_nothing_is_not_traced(monkeypatch):
    monkeypatch.setattr(torch.export, "export", None)
    with pytest.raises(BadCall, match="fails in eager code: RuntimeError"):
        trace(net(), torch.ones(1, 2, 8, 8), 5)
    half_spoiled = torch.cat([SAMPLE, SAMPLE * torch.nan])
    with pytest.raises(BadMoment, match="NaN"):
        trace(net(), half_spoiled, 5)


@pytest.mark.parametrize(
    "body", [lambda self, x: x if x.sum() > 0 else -x, lambda self, x: x * x.numpy().max().item()]
)
def test_a_failed_export_prints_one_warning_and_is_remembered(
    body, tmp_path, capfd, caplog, warnings_logged
):
    module = with_body(body)
    warmpipe.attach(module, cache_dir=tmp_path)
    assert torch.equal(module(SAMPLE), body(None, SAMPLE))
    assert capfd.readouterr() == ("", "")
    assert {record.name for record in caplog.records} == {"warmpipe"}
    assert len(warnings_logged()) == len(list(tmp_path.glob("v1/failures/*/*/*/*"))) == 1


def in_the_trace(monkeypatch, action, times=1):
    """Calls `action` inside `torch.export`, on the first `times` traces."""
    run, left = Shadow.run, iter(range(times))

    def run_after_action(shadow):
        if torch.compiler.is_compiling() and next(left, None) is not None:
            action()
        return run(shadow)

    monkeypatch.setattr(Shadow, "run", run_after_action)


def test_an_accident_in_a_trace_is_tried_again(monkeypatch):
    in_the_trace(monkeypatch, lambda: [][0])
    assert trace(with_body(lambda self, x: x + 1)).program


def test_a_broken_tracer_is_not_the_models_fault(monkeypatch):
    monkeypatch.setattr(export.torch.export, "export", None)
    with pytest.raises(CompileError, match="broken in this process") as caught:
        trace(with_body(lambda self, x: x + 1))
    assert not isinstance(caught.value, ModelFault)


def time_out(number, frame):
    raise TimeoutError("the request took too long")


@pytest.mark.parametrize(
    ("handler", "error"),
    [(signal.default_int_handler, KeyboardInterrupt), (time_out, TimeoutError)],
)
def test_a_signal_in_a_trace_reaches_the_caller_and_is_not_remembered(
    handler, error, tmp_path, monkeypatch, request
):
    def swallowing_signal():
        try:
            signal.raise_signal(signal.SIGUSR1)
        except BaseException as interruption:
            raise RuntimeError("as C++ code reports it") from interruption.__context__

    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler))
    )
    in_the_trace(monkeypatch, swallowing_signal, times=3)
    module = net()
    cached = warmpipe.attach(module, cache_dir=tmp_path, max_variants=1)
    for _ in range(3):
        with pytest.raises(error):
            module(*inputs())
    assert signal.getsignal(signal.SIGUSR1) is handler
    assert cached.stats.eager_calls == 0
    assert list(tmp_path.glob("v1/failures/*")) == []
