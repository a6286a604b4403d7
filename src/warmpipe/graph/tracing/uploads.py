"""Finds the tables that a model keeps on the CPU and copies to the GPU in each call.

Such a copy makes the host wait, and no CUDA graph can hold it. So the program takes these tensors
on the GPU, and the runner uploads them once.
"""

import torch
from torch.fx import Node

from warmpipe.graph.call import Call

MOST_BYTES = 32 << 20
"""A model that keeps more than this on the CPU does so to spare the GPU's memory."""

_aten = torch.ops.aten
_COPIES = (_aten.to.device, _aten.to.dtype_layout, _aten._to_copy.default)
_ASSERTION = _aten._assert_tensor_metadata.default


def move_to_device(program: torch.export.ExportedProgram, call: Call) -> list[int]:
    """Changes the program to take such weights on the call's device. Returns their indexes."""
    if call.device.type == "cpu" or not call.weights:
        return []
    inputs = program.graph.find_nodes(op="placeholder")[-len(call.weights) :]
    found = [
        index
        for index, node in enumerate(inputs)
        if call.weights[index].is_cpu
        and index not in call.fingerprint.in_packed_weights
        and _is_only_uploaded(node, call.device)
    ]
    if sum(call.weights[index].nbytes for index in found) > MOST_BYTES:
        return []
    for index in found:
        _take_on(call.device, inputs[index])
    return found


def _is_only_uploaded(node: Node, device: torch.device) -> bool:
    uses = [user for user in node.users if user.target is not _ASSERTION]
    return bool(uses) and all(
        use.target in _COPIES and use.meta["val"].device == device for use in uses
    )


def _take_on(device: torch.device, node: Node) -> None:
    graph, fake = node.graph, node.meta["val"]
    with fake.fake_mode:
        node.meta["val"] = torch.empty_strided(
            fake.shape, fake.stride(), dtype=fake.dtype, device=device
        )
    for user in [*node.users]:
        if user.target is _ASSERTION:
            graph.erase_node(user)
        else:  # `to` would now return the input itself, and the model may write to its copy.
            user.target, user.args = _aten._to_copy.default, (node,)
            layout = user.kwargs.get("memory_format")
            user.kwargs = {"dtype": user.meta["val"].dtype, "memory_format": layout}
