"""Turns a program's equal blocks into calls of one subgraph, which is then compiled once.

A block is the operations of one call of a submodule. Two are equal when they have the same
operations, constants and wiring, on tensors of the same dtypes, sizes and strides. Names, classes
and weights' values play no part.
"""

import collections
import operator
import sys
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import InvokeSubgraphCache, detect_fake_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.patching import Patch, original
from warmpipe.graph.tracing import submodules

FEWEST_OPERATIONS = 12
"""Smaller blocks are not shared. Nothing is fused across a block's edge, which costs time."""

_PREFIX = "warmpipe_block"
_invoke: Any = torch.ops.higher_order.invoke_subgraph


class _Block(NamedTuple):
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]


def share(program: GraphModule) -> int:
    """Makes equal blocks call one subgraph. Returns how many blocks that spares the compiler."""
    _trace_each_once()
    groups, taken, spared = _equal_blocks(program.graph), set[Node](), 0
    # A block may lie inside another. The one that spares more operations wins.
    for group in sorted(groups, key=lambda group: -(len(group) - 1) * len(group[0])):
        free = [nodes for nodes in group if taken.isdisjoint(nodes)]
        if len(free) > 1 and (body := _function_of(_block(free[0]))):
            name = f"{_PREFIX}{spared}"
            program.add_submodule(name, body)
            for nodes in free:
                taken.update(nodes)
                _replace(_block(nodes), name)
            spared += len(free) - 1
    program.recompile()
    return spared


def _trace_each_once() -> None:
    """Makes torch trace each shared block only once, as it does under `torch.compile`.

    Unpatched, it would also trace a block again to learn that it writes to none of its inputs.
    """
    traces, pure = InvokeSubgraphCache(), torch._C.parse_schema("block() -> ()")
    home, schema_of = sys.modules[type(_invoke).__module__], original(type(_invoke), "gen_schema")

    def gen_schema(body: Any, name: str, *given: Any) -> Any:
        return pure if _PREFIX in str(name) else schema_of(_invoke, body, name, *given)

    Patch(home, "get_invoke_subgraph_cache", lambda: traces)
    Patch(_invoke, "gen_schema", gen_schema)


def _equal_blocks(graph: Graph) -> list[list[list[Node]]]:
    nodes = list(graph.nodes)
    places: dict[int, list[int]] = collections.defaultdict(list)
    for place, node in enumerate(nodes):
        for call in submodules.pop_labels(node):
            places[call].append(place)
    groups: dict[str, list[list[Node]]] = collections.defaultdict(list)
    for first, *_, last in (found for found in places.values() if len(found) >= FEWEST_OPERATIONS):
        while nodes[last + 1].target is operator.getitem:
            last += 1
        block = _block(_without_last_views(nodes[first : last + 1]))
        if _can_stand_alone(block):
            group = groups[_signature(block)]
            # A module that only calls another has the same operations. They are one block.
            if all(map(set(block.nodes).isdisjoint, group)):
                group.append(block.nodes)
    return [group for group in groups.values() if len(group) > 1]


def _without_last_views(nodes: list[Node]) -> list[Node]:
    """Leaves out the views at a block's end, since a subgraph may return only new tensors."""
    kept = {node for node in nodes if node.op == "call_function"}
    for node in reversed(nodes):
        source = node.args[0] if node.target is operator.getitem else node
        target = getattr(source, "target", None)
        is_view = internals.is_operator(target) and internals.returns_views(target)
        if is_view and kept.isdisjoint(node.users):
            kept.discard(node)
    return [node for node in nodes if node in kept]


def _block(nodes: list[Node]) -> _Block:
    own = set(nodes)
    inputs = {each: None for node in nodes for each in node.all_input_nodes if each not in own}
    return _Block(nodes, [*inputs], [node for node in nodes if not own.issuperset(node.users)])


def _can_stand_alone(block: _Block) -> bool:
    given, made = ([node.meta.get("val") for node in each] for each in block[1:])
    tensors: list[Any] = [value for value in (*given, *made) if not isinstance(value, torch.SymInt)]
    return (
        len(block.nodes) >= FEWEST_OPERATIONS
        and all(map(torch.is_tensor, (*tensors, *made)))
        and len({tensor.device for tensor in tensors}) == 1
        and bool(made)
        and not any(_has_own_scope(node) for node in block.nodes)
        and not any(map(free_unbacked_symbols, given))
    )


def _has_own_scope(node: Node) -> bool:
    """Whether it holds a subgraph, or makes a size that only its own graph knows."""
    is_nested = isinstance(node.target, torch._ops.HigherOrderOperator)
    return is_nested or bool(node.meta.get("unbacked_bindings"))


def _signature(block: _Block) -> str:
    numbers = {node: _Number(n) for n, node in enumerate((*block.inputs, *block.nodes))}
    steps = [
        (node.target, torch.fx.map_arg((node.args, node.kwargs), numbers.__getitem__))
        for node in block.nodes
    ]
    given = [_layout(node.meta["val"]) for node in block.inputs]
    return repr((given, steps, [*map(numbers.get, block.outputs)]))


class _Number(NamedTuple):
    """Stands for a node in a signature. No constant has the same text."""

    node: int


def _layout(value: Any) -> object:
    if not torch.is_tensor(value):
        return value
    return value.dtype, value.device, value.shape, value.stride(), value.storage_offset()


def _function_of(block: _Block) -> GraphModule | None:
    """The block as a module, unless it writes to its inputs or returns views."""
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in block.inputs}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta["val"]
    for node in block.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.get, block.outputs)))
    body = GraphModule(torch.nn.Module(), graph)

    given = [node.meta["val"] for node in block.inputs]
    tensors = [*filter(torch.is_tensor, given)]
    versions = [*map(internals.version, tensors)]
    faking: Any = detect_fake_mode(tensors)
    with faking, enable_python_dispatcher():
        made = {tensor.untyped_storage() for tensor in body(*given) if not tensor.storage_offset()}
    new = made.difference(tensor.untyped_storage() for tensor in tensors)
    is_pure = len(new) == len(block.outputs) and versions == [*map(internals.version, tensors)]
    return body if is_pure else None


def _replace(block: _Block, name: str) -> None:
    graph, own = block.nodes[0].graph, set(block.nodes)
    between, node, following = [], block.nodes[0], block.nodes[-1].next
    while (node := node.next) is not following:
        if node not in own and node.op == "call_function":
            between.append(node)
    with graph.inserting_before(following):
        call = graph.call_function(_invoke, (graph.get_attr(name), name, *block.inputs))
        for index, output in enumerate(block.outputs):
            item = graph.call_function(operator.getitem, (call, index))
            item.meta["val"] = output.meta["val"]
            output.replace_all_uses_with(item, lambda user: user not in own)
    for view in between:
        following.prepend(view)
    for node in reversed(block.nodes):
        graph.erase_node(node)
