"""What tracing finds out about a model. Nothing here reaches the compiler."""

import contextlib
import math

import pytest
import torch

from support import models
from support.modules import inputs, net, with_body
from warmpipe.graph.call import CallDescriber
from warmpipe.graph.comparison import agreement
from warmpipe.graph.eager import timesteps
from warmpipe.graph.errors import BadCall, ModelFault
from warmpipe.graph.tracing import trial
from warmpipe.graph.tracing.export import export
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.keys import conditions
from warmpipe.keys.key import ModelKey


def observe(module, *args, **kwargs):
    with torch.no_grad():
        return CallDescriber(module, CONVENTIONS).describe(
            ModelKey("r", "unet", None), module.forward, args, kwargs
        )


def trace(body, *args, dynamic=False, **kwargs):
    return export(observe(with_body(body), *args, **kwargs), dynamic=dynamic, lift=True)


RECORDED = []


def count_on_the_class(self, x, extra):
    type(self).total = 1
    return x + 1


@pytest.mark.parametrize(
    ("body", "changed"),
    [
        (lambda self, x, extra: (self.log.append(x.sum()), x + 1)[1], "log"),
        (lambda self, x, extra: (setattr(self, "calls", self.calls + 1), x + 1)[1], "calls"),
        (lambda self, x, extra: (self.offset.add_(1), x + 1)[1], "offset"),
        (lambda self, x, extra: (self.offset[0].zero_(), x + 1)[1], "offset"),
        (lambda self, x, extra: (self.mix.data.mul_(2), x + 1)[1], "mix"),
        (lambda self, x, extra: x.mul_(2), "the argument x"),
        (lambda self, x, extra: x + extra.pop("a"), "the argument extra"),
        (lambda self, x, extra: (RECORDED.append(1), x + 1)[1], "RECORDED"),
        (count_on_the_class, "total"),
    ],
)
def test_a_side_effect_is_named_and_reaches_nothing_of_the_users(body, changed):
    module, (sample, _), extra = with_body(body), inputs(), {"a": 1}
    with pytest.raises(ModelFault, match=f"side effect: it changes .*{changed}"):
        export(observe(module, sample, extra), dynamic=False, lift=True)
    assert (module.log, module.calls, extra, RECORDED) == ([], 0, {"a": 1}, [])
    assert not hasattr(module, "total")
    assert torch.equal(sample, inputs()[0])
    assert torch.equal(module.offset, net().offset)
    assert torch.equal(module.mix, net().mix)


def test_random_numbers_are_refused_and_none_is_drawn():
    module = with_body(lambda self, x: x + torch.randn_like(x))
    state = torch.get_rng_state()
    with pytest.raises(ModelFault, match="draws random numbers"):
        export(observe(module, inputs()[0]), dynamic=False, lift=True)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_weight_that_the_fingerprint_skips_is_not_baked_in():
    module = with_body(lambda self, x: x * self.peft_config)
    vars(module)["peft_config"] = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ModelFault, match="would be baked into the graph"):
        export(observe(module, inputs()[0]), dynamic=False, lift=True)


@pytest.mark.parametrize(
    ("body", "served", "refused"),
    [
        (lambda self, x, s: (1 - s) * x + x / (s * 2) - s, [0.1, -3.0, 9.0], []),
        (lambda self, x, s: x * s if s > 0.25 else x, [0.3, 9.0], [0.25, 0.0]),
        (lambda self, x, s: x * s if s else x, [0.3, -1.0], [0.0]),
        (lambda self, x, s: x * s if isinstance(s, float) else x, [0.3], []),
        (lambda self, x, s: x * math.sqrt(s), [], [0.6]),
        (lambda self, x, s: x * int(s * 10), [], [0.6]),
        (lambda self, x, s: x * s**2, [], [0.6]),
        (lambda self, x, s: x * {0.5: 2}.get(s, 3), [], [0.6]),
        (lambda self, x, s: x * len(f"{s}"), [], [0.55]),
        (lambda self, x, s: x.clamp(max=s), [], [0.6]),
        (lambda self, x, s: x.long() * s, [], [0.6]),
    ],
)
def test_a_number_is_an_input_only_as_far_as_the_trace_holds(body, served, refused):
    needed = trace(body, inputs()[0], 0.5).call.conditions

    def serves(value):
        return all(conditions.holds(condition, {"s": value}) for condition in needed)

    assert all(map(serves, [0.5, *served]))
    assert not any(map(serves, refused))


def test_a_branch_on_a_dynamic_size_becomes_a_condition():
    key = trace(
        lambda self, x: x * 2 if x.shape[0] == 1 or x.shape[1] > 9 else x + 1,
        torch.ones(3, 4),
        dynamic=True,
    ).call

    def serves(*shape):
        sizes = {f"x.shape[{axis}]": size for axis, size in enumerate(shape)}
        return all(conditions.holds(condition, sizes) for condition in key.conditions)

    assert key.tensors["x"].shape == [None, None]
    assert [serves(*shape) for shape in [(2, 9), (7, 1), (1, 4), (3, 10), (0, 4)]] == [
        True,
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("body", "exact"),
    [
        (lambda self, timestep: timestep[None].expand(2).float().sin(), True),
        (lambda self, timestep: (timestep * 0.5).to(timestep.dtype).float(), False),
        (lambda self, timestep: (timestep // 3).float(), False),
        (
            lambda self, timestep: timestep.float() * (1000 if timestep.is_floating_point() else 1),
            False,
        ),
        (lambda self, timestep: self.offset[timestep], False),
        (lambda self, timestep: timestep.double(), False),
    ],
)
def test_timestep_dtypes_share_a_graph_only_where_that_is_exact(body, exact):
    call = observe(with_body(body), torch.tensor(0))
    assert timesteps.converts_exactly(call, "timestep") == exact
    for timestep in (torch.tensor(0), torch.tensor(0.0)):
        call = observe(with_body(body), timestep)
        recorder = timesteps.RunLog(call, "timestep")
        with contextlib.suppress(BadCall):
            trial.attempt(call, recorder)
        assert timesteps.converts_exactly(call, "timestep", recorder) == exact


def test_a_learned_time_embedding_keeps_its_integers():
    unet = models.unconditional_unet(time_embedding_type="learned", num_train_timesteps=9)
    assert not timesteps.converts_exactly(observe(unet, *inputs()), "timestep")


NAN = float("nan")


@pytest.mark.parametrize(
    ("compiled", "eager"),
    [
        (torch.full((9,), 1.01), torch.ones(9)),
        (torch.ones(10_000).index_fill(0, torch.tensor(3), 1.05), torch.ones(10_000)),
        (torch.ones(2), torch.zeros(2)),
        (torch.tensor([1, NAN]), torch.ones(2)),
        (torch.tensor([NAN]), torch.tensor([NAN])),
        (torch.ones(2).half(), torch.ones(2)),
        (torch.tensor([10_000]), torch.tensor([10_001])),
    ],
)
def test_outputs_that_disagree(compiled, eager):
    noise = agreement.Distance(*[5e-4 * eager.is_floating_point()] * 2)
    assert agreement.problem([compiled], [eager], [noise])
