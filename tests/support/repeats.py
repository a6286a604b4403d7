"""Modules whose blocks are large enough to be compiled once, and a look at whether they were."""

import contextlib

import pytest
import torch
from torch import nn

from warmpipe.graph.compiler import client


def _on_a_cpu(scan, tensor):
    """There a scan is a call into torch. On a GPU it is a kernel that the stand-in can't run."""
    return scan(tensor) if tensor.is_cpu else tensor


class Long(nn.Module):
    """A block with a kernel of its own, a call into torch, and a view as its output."""

    def __init__(self, gain=0.5, ending=lambda hidden, given: hidden + given):
        super().__init__()
        self.table = nn.Embedding(4, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.gain, self.ending = str(gain), ending  # A number would be an input of the graph.

    def forward(self, given, labels):
        hidden = given + _on_a_cpu(lambda rows: rows.cummax(-1).values, self.table(labels))
        for layer in self.layers:
            hidden = layer(hidden).softmax(-1).sin() * float(self.gain) + hidden.flip(-1)
        return self.ending(hidden, given).transpose(0, 1).transpose(0, 1)


class Wrapper(nn.Module):
    """Has the very operations of its block."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *given):
        return self.block(*given)


class Chain(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, hidden, labels):
        hidden = _on_a_cpu(lambda rows: rows.cummin(-1).values, hidden)
        for block in self.blocks:
            hidden = block(hidden, labels)
        return _on_a_cpu(lambda rows: rows.logcumsumexp(0), hidden)


class Copying(Long):
    """Returns two copies of a tensor, neither of which the compiler makes."""

    def forward(self, given, labels):
        hidden = super().forward(given, labels) * 2
        return hidden.clone(), hidden.clone()


class Collecting(Chain):
    def forward(self, hidden, labels):
        copies = []
        for block in self.blocks:
            hidden, copy = block(hidden, labels)
            copies.append(copy)
        return torch.stack([hidden, *copies])


def chain(gains=(0.5, 0.5, 2.0, 0.5, 2.0), **options):
    torch.manual_seed(0)
    return Chain(Long(gain, **options) for gain in gains).eval().requires_grad_(False)


def chain_inputs(rows=6, device="cpu"):
    hidden = torch.randn(rows, 16, generator=torch.Generator().manual_seed(rows))
    return hidden.to(device), torch.arange(rows, device=device) % 4


@contextlib.contextmanager
def blocks_spared():
    """Lists, for each compile, how many blocks needed no code of their own."""
    found, compile_program = [], client.compile_program

    def noting(*arguments):
        package, reply = compile_program(*arguments)
        found.append(reply.blocks_spared)
        return package, reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "compile_program", noting)
        yield found
