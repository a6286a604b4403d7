"""The smallest modules that show a rule."""

import torch
from torch import nn


class Net(nn.Module):
    """Has the weights that Inductor likes to bake in: a 0-d one, and a short 1-d one."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.mix = nn.Parameter(torch.rand(()) + 0.5)
        self.offset = torch.randn(4, 1, 1)
        self.gain = 2.0

    def forward(self, sample, timestep, scale=1.0):
        if not torch.is_tensor(timestep):
            timestep = torch.tensor([timestep], dtype=torch.float32, device=sample.device)
        hidden = self.conv(sample) * self.mix + self.offset
        return hidden * self.gain * scale + (timestep.float() / 7).sin()


def net(seed=0, cls=Net):
    torch.manual_seed(seed)
    return cls().eval().requires_grad_(False)


def with_body(body):
    module = net(cls=type("Custom", (Net,), {"forward": body}))
    module.log, module.calls = [], 0
    return module


def inputs(batch=1, size=8, timestep=5):
    generator = torch.Generator().manual_seed(batch * size)
    return torch.randn(batch, 3, size, size, generator=generator), torch.tensor(timestep)


class Labelled(nn.Module):
    """Large enough for its kernels to use threads."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 256)
        self.layer = nn.Linear(256, 256)

    def forward(self, hidden, labels):
        return self.layer(nn.functional.silu(hidden + self.table(labels)[:, None]))


def labelled_inputs(label=2):
    return torch.linspace(-1, 1, 2 * 512 * 256).view(2, 512, 256), torch.tensor([1, label])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class MoodyBlock(Block):
    def forward(self, hidden):
        return super().forward(hidden if hidden.sum() > 0 else -hidden)


class Stack(nn.Module):
    """The smallest module that has parts."""

    def __init__(self, moody):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), MoodyBlock() if moody else Block(), Block()])
        self.head = nn.Linear(16, 4)

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def stack(seed=0, cls=Stack, moody=False):
    torch.manual_seed(seed)
    return cls(moody).eval()


def stack_input(rows=5):
    return torch.randn(rows, 16, generator=torch.Generator().manual_seed(rows))
