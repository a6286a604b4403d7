"""Emits a shared block as one C++ function. Inductor itself does that only for Python."""

from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.wrapper import EnterSubgraphLine, ExitSubgraphLine
from torch._inductor.virtualized import V

from warmpipe.graph.torch_compat import torch_versions

_ALIGNMENT = 16  # In bytes. GPU kernels assume it of every input.


def emit_call(self: Any, invoke_subgraph: Any) -> None:
    """Takes the place of `codegen_invoke_subgraph`. The first call also defines the function."""
    wrapper, call = self, invoke_subgraph
    subgraph, name = call.subgraph, f"call_{call.subgraph.name}"
    parameters = list(subgraph.graph.graph_inputs.values())
    is_tensor = [isinstance(each, ir.TensorBox) for each in parameters]
    defined = vars(wrapper).setdefault("warmpipe_functions", {})
    if name not in defined:
        defined[name] = subgraph.graph
        _define(wrapper, name, subgraph, is_tensor)
    assert defined[name] is subgraph.graph, "a block was lowered twice"
    arguments = []
    for given, parameter, is_passed in zip(call.inputs, parameters, is_tensor, strict=True):
        if is_passed:  # The function sees its caller's sizes.
            assert _lies_as(given, parameter), "a block was compiled for another layout"
            arguments.append(given.codegen_reference())
    for output in call.outputs:
        assert output.get_layout().offset == 0, "a block returns a view"
        wrapper.writeline(f"RAIIAtenTensorHandle {output.get_name()};")
        arguments.append(output.get_name())
    wrapper.writeline(f"{name}({', '.join(arguments)});")


def _define(wrapper: Any, name: str, subgraph: Any, is_tensor: list[bool]) -> None:
    assert _returns_own_memory(subgraph.graph), "a block's results share memory"
    inputs = [f"{name}_in{index}" for index in range(len(is_tensor))]
    outputs = [f"{name}_out{index}" for index in range(len(subgraph.graph.graph_outputs))]
    declared = [
        f"AtenTensorHandle {each}" for each, kept in zip(inputs, is_tensor, strict=True) if kept
    ]
    declared += [f"RAIIAtenTensorHandle& {each}" for each in outputs]
    torch_versions.share_operator_list(subgraph.graph, V.graph)
    wrapper.writeline(f"auto {name} = [&]({', '.join(declared)}) {{")
    wrapper.writeline(EnterSubgraphLine(wrapper, subgraph.graph))
    wrapper.codegen_subgraph(subgraph, inputs, outputs)
    wrapper.writeline(ExitSubgraphLine(wrapper))
    wrapper.writeline("};")


def _returns_own_memory(graph: Any) -> bool:
    """Whether no result shares memory with another or with an input, as dropped copies cause."""
    used = [*graph.graph_inputs, *graph.constants]
    pending = [output.get_name() for output in graph.graph_outputs]
    while pending:
        if (name := pending.pop()) in used:
            return False
        used.append(name)
        pending += graph.get_buffer(name).get_inputs_that_alias_output()
    return True


def _lies_as(given: Any, parameter: Any) -> bool:
    """Whether the given tensor has the layout that the parameter's kernels were made for."""
    has, wants, known = given.get_layout(), parameter.get_layout(), V.graph.sizevars
    same = known.statically_known_equals
    axes = zip(has.size, wants.size, has.stride, wants.stride, strict=True)
    return (
        has.dtype == wants.dtype
        and all(same(n, m) and (same(n, 1) or same(a, b)) for n, m, a, b in axes)
        and (
            has.device.type == "cpu"
            or known.statically_known_multiple_of(has.offset * has.dtype.itemsize, _ALIGNMENT)
        )
    )
