"""Code that Inductor would rewrite in a way that holds only for the values of a first call."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import warmpipe
from support.likeness import assert_same_outcome

pytestmark = pytest.mark.compiles

INF = float("inf")


class Rewritten(nn.Module):
    def forward(self, x, skip, q, segments, chance):
        heads = q.permute(0, 2, 1, 3)
        scores = torch.matmul(heads / 4.0, heads.transpose(-2, -1))
        padding = (segments == 0).view(2, 1, 1, 6).expand_as(scores)
        written = x.sin()
        for start in (0, 1):
            written[:, torch.arange(start, 8, 3)] = skip[:, start:8:3].cos()
        return {
            "times zero": x.sin() + skip * 0,
            "attention": scores.masked_fill(padding, torch.full((), -INF)).softmax(-1) @ heads,
            "loss": functional.binary_cross_entropy(chance, chance.round(), reduction="none"),
            "remainder": x % skip,
            "a single number": x[0, 0] // skip[0, 0],
            "signs": x * (-1) ** segments[0, :1].long(),
            "written twice": written.cos() @ written.mT.sin(),
            "resized": functional.interpolate(x[None, None, :3], scale_factor=1.3),
        }


def arguments(**changes):
    torch.manual_seed(0)
    usual = {
        "x": torch.randn(4, 8),
        "skip": torch.randn(4, 8),
        "q": torch.randn(2, 6, 4, 16),
        "segments": torch.tensor([[1.0, 1, 1, 1, 0, 0]] * 2),
        "chance": torch.rand(4, 8),
    }
    return [*(usual | changes).values()]


@pytest.mark.parametrize(
    "changes",
    [
        {"skip": torch.full((4, 8), INF)},
        {"segments": torch.tensor([[1.0, 1, 2, 2, 2, 0]] * 2)},
        {"segments": torch.zeros(2, 6)},
        {"chance": torch.full((4, 8), 2.0)},
    ],
    ids=["an infinity", "two segments", "a row that is all masked", "out of range"],
)
def test_a_later_call(changes, shared_cache):
    module = Rewritten().eval()
    cached = warmpipe.attach(module, cache_dir=shared_cache)
    assert_same_outcome(module, Rewritten(), arguments())
    assert_same_outcome(module, Rewritten(), arguments(**changes))
    assert cached.stats.compiled_calls == (1 if "chance" in changes else 2)
