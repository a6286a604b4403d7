"""Tracing in one thread changes nothing that another thread computes."""

import math
import sys

import pytest
import torch

from support.keys import Watcher
from support.modules import inputs, with_body
from support.threads import while_another_thread_traces
from warmpipe.graph.torch_compat import torch_versions
from warmpipe.graph.tracing.export import export


def what_a_thread_sees():
    low, high = torch.tensor(1.0), torch.tensor([2.0])
    torch.manual_seed(0)
    return {
        "libraries": (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        "nnpack": torch._C._get_nnpack_enabled(),
        "precision": torch_versions.float32_precisions("cuda"),
        "compiling": (bool(torch.compiler.is_compiling()), bool(torch.compiler.is_exporting())),
        "max and min": (max(low, high) is high, min(low, high) is low),
        "pow": repr(math.pow(2, 3)),
        "modules": (torch.nn.Module.__call__, torch.nn.Module.__getattr__),
        "convolution": torch.nn.Conv2d(16, 16, 3)(torch.randn(2, 16, 32, 32)).tolist(),
    }


def test_another_thread_computes_what_it_would_alone():
    assert while_another_thread_traces(what_a_thread_sees) == what_a_thread_sees()


def test_another_thread_runs_what_torch_compile_made():
    graphs_run = []

    def backend(graph, _):
        return lambda *args: graphs_run.append(graph) or graph(*args)

    doubled = torch.compile(lambda x: x * 2, backend=backend)
    doubled(torch.ones(2))
    assert while_another_thread_traces(lambda: doubled(torch.ones(2))).tolist() == [2, 2]
    assert len(graphs_run) == 2


def test_the_tracing_thread_has_what_export_promises():
    def body(self, sample, timestep):
        assert torch.compiler.is_compiling() and torch.compiler.is_exporting()
        return max(sample.sum(), timestep.float())

    call = Watcher(with_body(body), *inputs()).call()
    assert export(call, dynamic=False, lift=False).program
    assert torch.compiler.is_compiling() is False


def process_wide_state():
    state = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in ("torch", "builtins", "math"):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                state[f"{module_name}.{name}"] = value
                if issubclass(type(value), type) and value.__module__ == module_name:
                    state |= {f"{module_name}.{name}.{k}": v for k, v in vars(value).items()}
    return state


CONFINED = """max min pow _is_compiling_flag _is_exporting_flag _is_fx_tracing_flag trace
    _ignore_backend_decomps _compiling_state_context _override_builtin_ops print __bool__
    _select_conv_backend _conv_determine_backend_memory_format canonicalize _compute_slice_index"""
READ_ONLY_BY_TRACERS = """next_id _is_in_torch_dispatch_mode current_meta DESCRIBER_NEXT_ID
    _CURRENT_MAKE_FX_TRACER CURRENT_DECOMPOSITION_TABLE _EXPORT_FLAGS _EXPORT_MODULE_HIERARCHY"""


@pytest.mark.filterwarnings("ignore")
def test_export_changes_nothing_that_is_not_known():
    """If a new torch changes more, `isolation.py` must be reviewed."""
    while_another_thread_traces(process_wide_state)  # Imports and lazy set-up are done after this.
    before, during = process_wide_state(), while_another_thread_traces(process_wide_state)
    changed = {name for name, value in before.items() if during.get(name, value) is not value}
    known = tuple(f".{name}" for name in (*CONFINED.split(), *READ_ONLY_BY_TRACERS.split()))
    assert "builtins.max" in changed
    assert [name for name in changed if not name.endswith(known)] == []
