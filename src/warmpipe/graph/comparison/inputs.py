"""A call's tensors as they were when it was made. Its caller may write to them afterwards."""

from collections import Counter
from collections.abc import Mapping

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import pieces
from warmpipe.graph.comparison.weights import stamp
from warmpipe.graph.torch_compat import internals


class TracedInputs:
    """Copies of the tensors. Large ones, such as a video VAE's carried state, are only watched."""

    def __init__(self, call: Call, others: Mapping[str, torch.Tensor] | None) -> None:
        """`others` replace the call's tensors. At their sizes, the module may write to any."""
        given = others or call.arguments.tensors
        users = Counter(tensor.untyped_storage() for tensor in (*given.values(), *call.weights))
        self._stamps = {
            name: stamp(given[name])
            for name in (() if others else pieces.too_large(given))
            if name not in call.written and users[given[name].untyped_storage()] == 1
        }
        self.tensors = {name: tensor.detach() for name, tensor in given.items()}
        self.tensors |= copies({name: given[name] for name in given.keys() - self._stamps.keys()})

    def have_changed(self) -> bool:
        """Whether a tensor that was not copied has been written to."""
        return any(stamp(self.tensors[name]) != before for name, before in self._stamps.items())


def copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: internals.clone_with_strides(tensor.detach()) for name, tensor in tensors.items()}
