"""Operators that are registered in Python, and a module that calls them."""

import torch
from torch import nn

behaviour = {"gain": 1.0}
"""What the kernels do. No fingerprint sees it."""


@torch.library.custom_op("example::attend", mutates_args=())
def attend(
    query: torch.Tensor, mask: torch.Tensor | None, scale: float, name: str, sizes: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    if error := behaviour.get("error"):
        raise error
    scores = query @ query.mT * scale
    output = scores.softmax(-1) @ query * behaviour["gain"] * len(name) / sum(sizes)
    return output, scores.logsumexp(-1).view(behaviour.get("shape", -1))


@attend.register_fake
def _(query, mask, scale, name, sizes):
    return torch.empty_like(query), query.new_empty(query.shape[0] * query.shape[1])


@torch.library.custom_op("example::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, parts: list[torch.Tensor]) -> None:
    total += sum(parts)


TABLE = torch.arange(8.0)

library = torch.library.Library("example", "FRAGMENT")
library.define("table(Tensor like, *, ScalarType dtype, Device device) -> Tensor")
library.impl("table", lambda like, *, dtype, device: TABLE, "CPU")  # Not a fresh tensor.
torch.library.register_fake("example::table", lambda like, **to: torch.empty(8, **to), lib=library)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, hidden):
        query = self.layer(hidden)
        output, spread = attend(query, None, 0.5, "flash", [1, hidden.shape[1]])
        accumulate(output[:, 1:], [query[:, 1:], hidden[:, 1:]])
        table = torch.ops.example.table(hidden, dtype=hidden.dtype, device=hidden.device)
        return output @ torch.diag(table.cos()) + spread.view(*hidden.shape[:2], 1)


def attention():
    torch.manual_seed(0)
    return Attention().eval().requires_grad_(False)


def run(module, batch=2, tokens=5):
    return module(torch.linspace(-1, 1, batch * tokens * 8).view(batch, tokens, 8))
