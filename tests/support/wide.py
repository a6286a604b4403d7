"""Layers that are wide enough for a CPU graph to use oneDNN, and edits of their weights."""

import numpy
import safetensors.torch
import torch
from torch import nn


class Wide(nn.Module):
    """Has a layer for each way to compute a product, and an output for each."""

    def __init__(self):
        super().__init__()
        self.direct = nn.Conv2d(32, 40, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1))
        self.patches = nn.Conv2d(32, 176, (3, 4), stride=(5, 4), padding=(1, 2), dilation=(1, 2))
        self.one_pixel = nn.Conv2d(32, 80, 1, bias=False)
        self.video = nn.Conv3d(8, 24, (2, 3, 3), padding=(0, 1, 1), bias=False)
        self.video_patches = nn.Conv3d(8, 200, (3, 4, 4), stride=(2, 8, 8), padding=1)
        self.plain = nn.Linear(384, 48)
        self.swapped = nn.Linear(384, 520)
        self.transposed = nn.Linear(32, 64)

    def forward(self, image, tokens):
        video = image.unflatten(1, (8, 4))
        return (
            self.direct(image),
            self.patches(image),
            self.one_pixel(image),
            self.video(video),
            self.video_patches(video),
            self.plain(tokens),
            self.swapped(tokens),
            self.transposed(image.flatten(2).mT),
        )


def wide(dtype=torch.float32):
    torch.manual_seed(0)
    return Wide().eval().requires_grad_(False).to(dtype)


def wide_inputs(dtype=torch.float32, batch=2, height=20, width=18, tokens=35):
    generator = torch.Generator().manual_seed(batch * height)
    sizes = (batch, 32, height, width), (batch, tokens, 384)
    return tuple(torch.randn(size, generator=generator).to(dtype) for size in sizes)


class Editor:
    """Changes each weight of a module in ways that torch does and does not notice."""

    def __init__(self, module, file):
        self._module, self._file = module, file
        safetensors.torch.save_file(module.state_dict(), file)

    def edits(self):
        """Makes one edit at a time, and yields its name."""
        self._map_a_raw_file()
        yield "mapping a file"
        self._mapping[self._mapping.size // 2 :] *= -1
        yield "writing to the mapped file"
        self._use(safetensors.torch.load_file(self._file))
        yield "loading a checkpoint"
        ways = self._in_place, self._data, self._numpy, self._reordering, self._fusing
        for place in "mapped", "owned":
            for way in ways:
                for name, weight in self._module.named_parameters():
                    way(name, weight)
                yield f"{way.__name__} of {place} weights"
            self._use({name: -weight for name, weight in self._module.state_dict().items()})
            yield "replacing the weights"

    def _map_a_raw_file(self):
        weights = self._module.state_dict()
        flat = self._file.with_suffix(".raw")
        torch.cat([weight.flatten() for weight in weights.values()]).numpy().tofile(flat)
        self._mapping = numpy.memmap(flat, numpy.float32, "r+")
        mapped = torch.from_file(str(flat), shared=False, size=self._mapping.size)
        pieces = mapped.split([weight.numel() for weight in weights.values()])
        self._use({n: p.view_as(w) for (n, w), p in zip(weights.items(), pieces, strict=True)})

    def _use(self, weights):
        for name, weight in self._module.named_parameters():
            weight.data = weights[name]
        self._views = {name: weight.numpy() for name, weight in weights.items()}

    def _in_place(self, name, weight):
        weight.mul_(-1.5)

    def _data(self, name, weight):
        weight.data[-1].add_(0.5)

    def _numpy(self, name, weight):
        self._views[name].flat[0] += 1

    def _reordering(self, name, weight):
        self._views[name][:] = self._views[name][::-1].copy()

    def _fusing(self, name, weight):
        """As peft fuses a LoRA."""
        rows = torch.linspace(-0.1, 0.1, len(weight))
        weight.data += torch.outer(rows, weight[0].flatten()).view_as(weight)
