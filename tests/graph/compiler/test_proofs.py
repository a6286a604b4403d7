"""A patch of torch that results depend on takes effect, or nothing is built."""

import pytest
import torch
from torch.export import _trace

from support import scripts
from support.keys import Watcher
from support.modules import inputs, net
from warmpipe.errors import CompileError
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.torch_compat import patching
from warmpipe.graph.tracing import callbacks, export, isolation


class Library:
    def emit(self, wrapper):
        return "torch's"


def test_a_patch_needs_its_target_and_the_same_parameters():
    with pytest.raises(CompileError, match=r"has no Library\.write"):
        patching.Patch(Library, "write", lambda self, wrapper: None)
    with pytest.raises(CompileError, match=r"Library\.emit\(self, wrapper\), not \(self, code\)"):
        patching.Patch(Library, "emit", lambda self, code: None)
    assert not patching.for_speed(Library, "write", lambda old: old)
    patch = patching.Patch(Library, "emit", lambda self, *rest: "ours")
    assert Library().emit(None) == "ours"
    patch.undo()
    assert Library().emit(None) == "torch's"


def trace(module=None):
    return export.export(Watcher(module or net(), *inputs()).call(), dynamic=False, lift=False)


def test_a_renamed_function_of_export(monkeypatch):
    monkeypatch.delattr(_trace, "_ignore_backend_decomps")
    with pytest.raises(CompileError, match=r"has no .*_ignore_backend_decomps") as caught:
        trace()
    assert not isinstance(caught.value, ModelFault)


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("_ignore_backend_decomps", "changes .* switch"),
        ("_compiling_state_context", "changes is_compiling"),
        ("_override_builtin_ops", "changes max"),
        ("trace", "changes Module.__call__"),
        ("__bool__", "does not call SymBool.__bool__"),
    ],
)
def test_a_patch_of_export_that_has_no_effect(name, finding, monkeypatch):
    functions = isolation._functions
    monkeypatch.setattr(isolation, "_functions", lambda: (f for f in functions() if f[1] != name))
    with pytest.raises(CompileError, match=finding):
        trace()


def test_operators_that_get_past_the_recorder(monkeypatch):
    class Odd(torch.nn.Module):
        def forward(self, sample, timestep):
            return sample.erfinv()

    monkeypatch.setattr(callbacks, "intercept", lambda *_: None)
    with pytest.raises(CompileError, match="erfinv"):
        trace(Odd().eval())


IN_A_CHILD = """
    import io, pathlib
    from torch._inductor import cpp_builder, cpu_vec_isa, ir, lowering
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from warmpipe.graph.compiler import inductor
    from warmpipe.graph.compiler.protocol import CompileJob
    from warmpipe.graph.device.machine import machine_key
    from warmpipe.keys.recipe import recipe_for
    from warmpipe.system.toolchain import require_compiler

    class Model(torch.nn.Module):
        def forward(self, x, weight, labels):
            return torch.conv2d(x, weight).sin(), torch.embedding(x[0, 0], labels)

    given = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 1, 1), torch.tensor([1])
    torch.export.save(torch.export.export(Model(), given, strict=False), "program.pt2")
    embedding, inputs = torch.ops.aten.embedding.default, "generate_input_output_runtime_checks"
    places = {
        "strides": (ir.ExternKernel, "codegen_size_asserts"),
        "preamble": (CppWrapperCpu, inputs),
        "commands": (cpp_builder, "run_compile_cmd"),
    }
    torchs = {name: getattr(*place) for name, place in places.items()}
    lowered = lowering.lowerings[embedding]
    level = machine_key(torch.device("cpu")).cpu_level
    child = inductor.Inductor(level, "cpu", pathlib.Path.cwd(), require_compiler().identity)
    job = CompileJob("cpu", level, recipe_for("default"), {}, [], False, False)

    def outcome():
        try:
            child.compile(job, pathlib.Path("program.pt2"))
        except Exception as error:
            return str(error), inductor.is_model_fault(error)
        finally:
            child.clean_up()

    from unittest import mock
    lapses = {name: mock.patch.object(*place, torchs[name]) for name, place in places.items()}
    lapses["look-ups"] = mock.patch.dict(lowering.lowerings, {embedding: lowered})
    lapses["instructions"] = mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: [])
    found = {"sound": outcome()}
    for name, lapse in lapses.items():
        with lapse:
            found[name] = outcome()
    report(**found)
"""


@pytest.mark.compiles
def test_patches_of_inductor_that_have_no_effect(tmp_path):
    found = scripts.run(IN_A_CHILD, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor")
    assert found["sound"] is None
    for name, finding in {
        "strides": "does not let the strides of",
        "preamble": "does not call CppWrapperCpu.generate_input_output_runtime_checks",
        "commands": "does not call torch._inductor.cpp_builder.run_compile_cmd",
        "look-ups": "generates aten.embedding.default by itself",
        "instructions": "chooses the instruction set",
    }.items():
        assert found[name] and finding in found[name][0], name
        assert not found[name][1], f"{name} is blamed on the model"
