"""A copy of a call, which another thread can trace while the module goes on serving."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator

import torch

from warmpipe.graph.call import Call, CallDescriber
from warmpipe.graph.device import gpu_memory, switches
from warmpipe.graph.eager.shadow import Shadow, alias, lasting
from warmpipe.graph.errors import BadMoment, Unsupported
from warmpipe.graph.torch_compat import internals
from warmpipe.system.garbage import Leftovers


class NotTheSame(BadMoment):
    """The copy would not give the graph of the original call, so the caller must trace."""


class FrozenCall:
    """Copies of a module and its arguments. The copied weights share the originals' memory.

    So casting, moving or adding an adapter to the module does not change the copy. Only writing new
    values into a weight does.
    """

    def __init__(self, call: Call) -> None:
        self._weights = [(weight, alias(weight, lasting(call, weight))) for weight in call.weights]
        self._has_copies = call.fingerprint.has_lent_weights
        tensors = call.arguments.tensors.values()
        inputs = [(tensor, internals.clone_with_strides(tensor)) for tensor in tensors]
        self._shadow = Shadow(call, self._weights + inputs)
        self.leftovers = Leftovers([self._shadow, *(own for _, own in self._weights)])
        self._request, self._layout, self.lineage = call.request, call.layout, call.lineage
        self._conventions, self._device = call.fingerprint.conventions, call.device
        on_gpu = call.device.type == "cuda"
        self._stream = torch.cuda.current_stream(call.device) if on_gpu else None

    @contextlib.contextmanager
    def thawed(self) -> Iterator[Call]:
        """Yields the call, with the caller's device and switches. May raise `NotTheSame`."""
        if not gpu_memory.can_spare(self._device, gpu_memory.needed_by_a_call(self._device)):
            raise NotTheSame("the GPU has no room for a run beside a request")
        with contextlib.ExitStack() as stack:
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self._device))
                self._stream.synchronize()
            own_switches = self._request.key.call.switches
            stack.enter_context(switches.applied_to_thread(own_switches, self._device.type))
            stack.enter_context(self.leftovers.kept_young())
            yield self._describe()

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises `NotTheSame`, in place of any other error, if a global switch has changed."""
        try:
            yield
        finally:
            self._describe()

    @contextlib.contextmanager
    def off_the_gpu(self) -> Iterator[None]:
        """Lets go of the weights on a GPU. At the end, it takes the module's present ones."""
        on_gpu = [pair for pair in self._weights if pair[1].is_cuda and not self._has_copies]
        for _, own in on_gpu:
            own.data = own.new_empty(0)
        if on_gpu and self.leftovers.have_aged:
            gc.collect()  # What the trace left holds the weights too.
        yield
        for weight, own in on_gpu:
            own.data = weight.data

    def _describe(self) -> Call:
        shadow, key = self._shadow, self._request.key
        named, positional = dict(shadow.arguments.named), shadow.arguments.positional
        args = tuple(map(named.pop, positional))
        describer = CallDescriber(shadow.module, self._conventions, key.recipe.mode)
        try:
            call = describer.describe(key.model, shadow.forward, args, named)
        except Unsupported as error:
            raise NotTheSame(str(error)) from None
        made, copied = self._request, call.request
        if (made.key, made.numbers, self._layout) != (copied.key, copied.numbers, call.layout):
            raise NotTheSame("a copy of the call has another key")
        return dataclasses.replace(call, lineage=self.lineage)
