"""Stores convolution weights channels-last, which spares a graph converting them on each call."""

import weakref

import torch


class ChannelsLast:
    """Converts weights in place, and remembers which, to convert them back."""

    def __init__(self) -> None:
        self._converted: list[weakref.ref[torch.nn.Parameter]] = []

    def convert(self, module: torch.nn.Module) -> None:
        for weight in module.parameters():
            plain = type(weight) is torch.nn.Parameter and weight.dim() == 4
            if plain and weight.stride() != _strides(weight, torch.channels_last):
                weight.data = weight.data.clone(memory_format=torch.channels_last)
                self._converted.append(weakref.ref(weight))

    def undo(self) -> None:
        while self._converted:
            if (weight := self._converted.pop()()) is not None:
                weight.data = weight.data.clone(memory_format=torch.contiguous_format)


def _strides(weight: torch.Tensor, layout: torch.memory_format) -> tuple[int, ...]:
    return torch.empty(weight.shape, device="meta", memory_format=layout).stride()
