"""Random modules that write to their arguments or ask about them, and calls with aliases."""

import torch
from torch import nn

SHAPE = 4, 4


def _put(holder, key, value):
    holder[key] = value


# Each takes the module, the value so far, and the call's other arguments.
READS = {
    "linear": lambda m, v, other, cache, past: m.linear(v),
    "other": lambda m, v, other, cache, past: v + other.cos(),
    "keys": lambda m, v, other, cache, past: v + cache["keys"],
    "past": lambda m, v, other, cache, past: v - past[0],
    "last": lambda m, v, other, cache, past: v * cache["last"].tanh(),
    "buffer": lambda m, v, other, cache, past: v + m.empty,
    "view of other": lambda m, v, other, cache, past: other.t(),
}
WRITES = {
    "fill": lambda m, v, other, cache, past: cache["keys"].copy_(v),
    "fill a row": lambda m, v, other, cache, past: _put(cache["keys"], 1, v[0]),
    "add in place": lambda m, v, other, cache, past: cache["keys"].add_(v.sin()),
    "replace": lambda m, v, other, cache, past: _put(cache, "last", cache["last"] + v),
    "take turns": lambda m, v, other, cache, past: _put(cache, "turn", 1 - cache["turn"]),
    "keep": lambda m, v, other, cache, past: setattr(m, "empty", m.empty / 2 + v),
}
# A graph can follow these.
QUESTIONS = {
    "is the buffer": lambda m, v, other, cache, past: other is m.empty,
    "is the keys": lambda m, v, other, cache, past: other is cache["keys"],
    "is a parameter": lambda m, v, other, cache, past: isinstance(other, nn.Parameter),
    "needs gradients": lambda m, v, other, cache, past: other.requires_grad,
    "is for inference": lambda m, v, other, cache, past: other.is_inference(),
}
# These need Python.
FROZEN_QUESTIONS = {
    "version": lambda m, v, other, cache, past: other.is_inference() or other._version,
    "offset": lambda m, v, other, cache, past: other.storage_offset(),
    "base": lambda m, v, other, cache, past: other._base is None,
    "id": lambda m, v, other, cache, past: id(other) == id(m.empty),
}


class Stateful(nn.Module):
    def __init__(self, steps, enters_inference):
        super().__init__()
        self.linear = nn.Linear(*SHAPE)
        self.register_buffer("empty", torch.randn(SHAPE))
        self.steps, self.enters_inference = steps, enters_inference

    def forward(self, sample, other, cache, past):
        value = sample
        with torch.inference_mode() if self.enters_inference else torch.no_grad():
            for kind, step in self.steps:
                result = step(self, value, other, cache, past)
                if kind == "read":
                    value = result
                elif kind == "question" and result:
                    value = value + 1
        return value


def program(rng):
    """Returns a module, and the names of its steps."""
    names = [*rng.sample([*WRITES], rng.randint(0, 3)), *rng.sample([*READS], 3)]
    names.append(rng.choice([*QUESTIONS, *QUESTIONS, *FROZEN_QUESTIONS]))
    rng.shuffle(names)
    names += ["past", "other"][: rng.randint(0, 2)]
    kinds = {"read": READS, "write": WRITES, "question": QUESTIONS | FROZEN_QUESTIONS}
    steps = [(kind, own[name]) for name in names for kind, own in kinds.items() if name in own]
    return Stateful(steps, rng.random() < 0.3).eval(), names


def _for_inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


# Each takes a new tensor.
_KEYS = [
    *[lambda new: new] * 4,
    lambda new: new.t(),
    lambda new: new[:1].expand(SHAPE),
    lambda new: torch.cat([new, new])[2:6],
    _for_inference,
    _for_inference,
]
# Each takes a new tensor, the sample, the keys and the module's buffer.
_OTHERS = [
    *[lambda new, sample, keys, buffer: new] * 3,
    lambda new, sample, keys, buffer: new.add_(1),
    lambda new, sample, keys, buffer: new.requires_grad_(),
    lambda new, sample, keys, buffer: nn.Parameter(new, requires_grad=False),
    lambda new, sample, keys, buffer: _for_inference(new),
    lambda new, sample, keys, buffer: torch.cat([new, new])[4:],
    lambda new, sample, keys, buffer: sample[:],
    lambda new, sample, keys, buffer: keys[:],
    lambda new, sample, keys, buffer: torch.from_numpy(keys.numpy()),
    lambda new, sample, keys, buffer: buffer[:],
]
# Each of these needs a graph of its own, so one program's calls have only one of them.
ALIASES = ["past is the keys", "other is the keys", "other is the buffer", "other is the sample"]


def arguments(rng, module, alias=None, *, is_plain=False):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    sample, other, keys, last, past = (torch.randn(SHAPE, generator=generator) for _ in range(5))
    if not is_plain:
        keys = rng.choice(_KEYS)(keys)
        other = rng.choice(_OTHERS)(other, sample, keys, module.empty)
    aliases = dict(zip(ALIASES[1:], (keys, module.empty, sample), strict=True))
    past = keys if alias == "past is the keys" else past
    return sample, aliases.get(alias, other), {"keys": keys, "last": last, "turn": 0}, (past,)
