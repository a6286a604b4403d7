"""Modules whose blocks are large enough to be compiled once, and a look at whether they were."""

import contextlib

import pytest
import torch
from torch import nn

from warmpipe.graph.compiler import client


class Long(nn.Module):
    """A block with a kernel of its own, a call into torch, and a view as its output."""

    def __init__(self, gain=0.5, ending=lambda hidden, given: hidden + given):
        super().__init__()
        self.table = nn.Embedding(4, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.gain, self.ending = str(gain), ending  # A number would be an input of the graph.

    def forward(self, given, labels):
        hidden = given + self.table(labels).cummax(-1).values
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
        hidden = hidden.cummin(-1).values
        for block in self.blocks:
            hidden = block(hidden, labels)
        return hidden.logcumsumexp(0)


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
