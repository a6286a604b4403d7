"""A call's tensors as they were when it was made. Its caller may write to them afterwards."""

from collections import Counter
from collections.abc import Iterable, Mapping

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
        large = set() if others else pieces.too_large(given) - call.written
        shared = shared_storages([*given.values(), *call.weights]) if large else set()
        watched = (name for name in large if given[name].untyped_storage() not in shared)
        self._stamps = {name: stamp(given[name]) for name in watched}
        self.tensors = {name: tensor.detach() for name, tensor in given.items()}
        self.tensors |= copies({name: given[name] for name in given.keys() - self._stamps.keys()})

    def have_changed(self) -> bool:
        """Whether a tensor that was not copied has been written to."""
        return any(stamp(self.tensors[name]) != before for name, before in self._stamps.items())


def shared_storages(tensors: Iterable[torch.Tensor]) -> set[torch.UntypedStorage]:
    """The storages that more than one of these tensors use."""
    users = Counter(tensor.untyped_storage() for tensor in tensors)
    return {storage for storage, count in users.items() if count > 1}


def copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: internals.clone_with_strides(tensor) for name, tensor in tensors.items()}
