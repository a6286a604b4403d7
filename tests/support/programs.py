"""Small random modules, inputs and changes, each made from a seed."""

import collections
import copy
import dataclasses

import torch
from diffusers.utils import BaseOutput
from torch import nn
from torch.nn import functional

CHANNELS, CLASSES = 4, 6

# Each takes the module, two earlier values, the labels and a float.
STEPS = {
    "conv": lambda m, a, b, n, s: m.conv(a),
    "linear": lambda m, a, b, n, s: m.linear(a.movedim(1, -1)).movedim(-1, 1),
    "norm": lambda m, a, b, n, s: m.norm(a + 1 / 3) if a[0].numel() > 15 else a,
    "add": lambda m, a, b, n, s: a + b,
    "gate": lambda m, a, b, n, s: a * b.sigmoid(),
    "scale": lambda m, a, b, n, s: a * s + m.shift,
    "branch": lambda m, a, b, n, s: a.tanh() if s > 0 else a,
    "gain": lambda m, a, b, n, s: a * m.gain,
    "times one": lambda m, a, b, n, s: a * 1,
    "times zero": lambda m, a, b, n, s: a + b * 0,
    "shift": lambda m, a, b, n, s: (c := a + 1).copy_(c.roll(1, -1)).add_(c.flip(-1)),
    "remainder": lambda m, a, b, n, s: a.fmod(1000.5),
    "own attention": lambda m, a, b, n, s: (a @ b.mT / 2 + b[..., :1]).softmax(-1) @ b,
    "in place": lambda m, a, b, n, s: (a + 1).mul_(b),
    "assign": lambda m, a, b, n, s: a.clone().index_fill_(1, n[:1] % CHANNELS, 2),
    "clone": lambda m, a, b, n, s: a.clone(),
    "contiguous": lambda m, a, b, n, s: a.contiguous(),
    "channels last": lambda m, a, b, n, s: a.contiguous(memory_format=torch.channels_last),
    "cast": lambda m, a, b, n, s: a.float(),
    "widen": lambda m, a, b, n, s: a.double(),
    "detach": lambda m, a, b, n, s: a.detach(),
    "transpose": lambda m, a, b, n, s: a.transpose(-1, -2),
    "view": lambda m, a, b, n, s: a.view(a.shape[0], -1),
    "reshape": lambda m, a, b, n, s: a.flatten(2),
    "slice": lambda m, a, b, n, s: a[..., 1:],
    "skip": lambda m, a, b, n, s: a[..., ::2],
    "chunk": lambda m, a, b, n, s: a.chunk(2, 1)[1],
    "diagonal": lambda m, a, b, n, s: a.diagonal(0, -1, -2),
    "unfold": lambda m, a, b, n, s: a.unfold(-1, 2, 1),
    "expand": lambda m, a, b, n, s: a[:, :1].expand_as(a),
    "empty": lambda m, a, b, n, s: a[:, :0],
    "cat": lambda m, a, b, n, s: torch.cat([a, b], -1),
    "flip": lambda m, a, b, n, s: a.flip(-1),
    "roll": lambda m, a, b, n, s: a.roll(1, -1),
    "pad": lambda m, a, b, n, s: functional.pad(a, (1, 2, 0, 1), "reflect"),
    "pool": lambda m, a, b, n, s: functional.avg_pool2d(a, 2, ceil_mode=True),
    "upsample": lambda m, a, b, n, s: functional.interpolate(a, scale_factor=1.3),
    "resize": lambda m, a, b, n, s: functional.interpolate(a, (5, 4), mode="bilinear"),
    "mean": lambda m, a, b, n, s: a.mean(-1, keepdim=True),
    "total": lambda m, a, b, n, s: a.square().mean(),
    "softmax": lambda m, a, b, n, s: a.softmax(-1),
    "cumsum": lambda m, a, b, n, s: a.cumsum(-1),
    "attention": lambda m, a, b, n, s: functional.scaled_dot_product_attention(a, b, b),
    "rotate": lambda m, a, b, n, s: torch.view_as_real(torch.complex(a, b) * 1j)[..., 0],
    "mask": lambda m, a, b, n, s: a[n > 2],
    "weight": lambda m, a, b, n, s: m.shift,
    "weight view": lambda m, a, b, n, s: m.table.weight[1:].t(),
    "embed": lambda m, a, b, n, s: a + m.table(n)[..., None, None],
    "index": lambda m, a, b, n, s: a * m.table.weight[n][..., None, None],
    "select": lambda m, a, b, n, s: m.table.weight.index_select(0, n) * a.mean(),
    "gather": lambda m, a, b, n, s: m.table.weight[:, 0].gather(0, n),
    "scatter": lambda m, a, b, n, s: m.table.weight[:, 0].scatter(0, n, 1.5),
    "count": lambda m, a, b, n, s: m.table.weight[:, 0].index_add(0, n, n.to(m.shift.dtype)),
    "put": lambda m, a, b, n, s: m.table.weight.index_put((n,), m.shift.sum()),
    "one hot": lambda m, a, b, n, s: functional.one_hot(n, CLASSES) * a.mean(),
    "divide": lambda m, a, b, n, s: a * (60 // n + 7 % n)[:, None, None, None],
}

Pair = collections.namedtuple("Pair", ["first", "rest"])


@dataclasses.dataclass
class Doubled:
    first: torch.Tensor
    rest: list

    def __post_init__(self):
        self.first = self.first * 2
        self.count = len(self.rest)


@dataclasses.dataclass
class Sample(BaseOutput):
    first: torch.Tensor
    absent: torch.Tensor | None = None
    rest: tuple | None = None


def _edited(first, rest):
    output = Sample(first)
    output.rest = tuple(rest)  # An attribute, and no key.
    return output


PACKS = {
    "tuple": lambda first, rest: (first, *rest, first),
    "dict": lambda first, rest: {"first": first, "rest": rest, "note": None},
    "pair": Pair,
    "doubled": Doubled,
    "sample": lambda first, rest: Sample(first, rest=tuple(rest)),
    "edited": _edited,
}


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.linear = nn.Linear(CHANNELS, CHANNELS)
        self.norm = nn.GroupNorm(1, CHANNELS)
        self.table = nn.Embedding(CLASSES, CHANNELS)
        self.register_buffer("shift", torch.randn(CHANNELS, 1, 1))
        self.gain, self.steps, self.pack = 2, [], PACKS["tuple"]

    def values(self, sample, other, labels, scale):
        values = [sample, other]
        for _, step, a, b in self.steps:
            values.append(step(self, values[a], values[b], labels, scale))
        return values

    def forward(self, sample, other, labels, scale):
        *rest, last = self.values(sample, other, labels, scale)
        return self.pack(last, rest[1:])


@torch.no_grad()
def program(rng, arguments, length):
    """A module of steps that work on these arguments."""
    module = Program().eval()
    module.pack = rng.choice(list(PACKS.values()))
    while len(module.steps) < length:
        count = len(module.steps) + 2
        module.steps.append(
            (*rng.choice(list(STEPS.items())), rng.randrange(count), rng.randrange(count))
        )
        try:
            if not module.values(*arguments)[-1].isfinite().all():
                module.steps.pop()
        except (RuntimeError, IndexError, ValueError, NotImplementedError, TypeError):
            module.steps.pop()
    return module


LAYOUTS = [
    lambda t: t,
    lambda t: t.contiguous(memory_format=torch.channels_last),
    lambda t: t.mT.contiguous().mT,
    lambda t: t.repeat(1, 1, 1, 2)[..., ::2],
    lambda t: torch.cat([t, t])[len(t) :],
    lambda t: t[:1].expand_as(t),
]


def shape(rng):
    return rng.randint(1, 4), CHANNELS, rng.randint(2, 12), rng.randint(2, 12)


def arguments(rng, size, *, may_be_bad):
    sample, other = (rng.choice(LAYOUTS)(torch.randn(size)) for _ in range(2))
    labels = torch.randint(1, CLASSES, size[:1])
    if may_be_bad and rng.random() < 0.4:
        labels[-1] = rng.choice([0, -1, CLASSES, -CLASSES - 1, 10**12])
    return sample, other, labels, rng.choice([0.5, 1.0, 3.25])


def _replace_a_weight(module):
    module.table.weight = nn.Parameter(module.table.weight.flip(0))


def _edit_through_numpy(module):
    module.linear.weight.detach().numpy()[0] *= -1


def _edit_a_copy(module):
    twin = copy.copy(module)
    twin.gain = 5
    return twin


KEEPING_THE_GRAPH = [
    lambda module: None,
    lambda module: module.shift.add_(1),
    lambda module: module.conv.weight.data.mul_(-1),
    lambda module: module.double().float(),
    _replace_a_weight,
    _edit_through_numpy,
]
COPIES = [_edit_a_copy, copy.deepcopy]
NEEDING_ANOTHER = [
    lambda module: setattr(module, "gain", 3),
    lambda module: module.to(memory_format=torch.channels_last),
    lambda module: setattr(module.conv, "padding_mode", "replicate"),
]
