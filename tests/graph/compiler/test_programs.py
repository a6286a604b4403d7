"""The digest of a traced program, by which two entries share a library."""

import io
import random

import pytest
import torch
from msgspec.structs import replace

from support import fault_subjects, faults
from support.keys import Watcher
from support.modules import inputs, with_body
from support.versions import IS_OLDEST_TORCH
from warmpipe.graph.compiler import programs
from warmpipe.graph.compiler.protocol import CompileJob
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.tracing.export import export
from warmpipe.keys.recipe import recipe_for

JOB = CompileJob("cpu", "x86-64-v3", recipe_for("default"), {}, ["sample"], False, False)


@torch.no_grad()
def traced(module, *arguments, dynamic=False):
    return export(Watcher(module, *arguments).call(), dynamic=dynamic, lift=False).program


def digest_of(body, *arguments, **options):
    return programs.digest(JOB, traced(with_body(body), *(arguments or inputs()), **options))


def test_the_way_that_code_is_written_does_not_count():
    def spelled_out(self, picture, timestep):
        hidden = self.conv.forward(picture)
        return torch.mul(hidden, 2)

    assert digest_of(spelled_out) == digest_of(lambda self, picture, t: self.conv(picture) * 2)


def test_programs_that_differ_slightly_differ_in_their_digest():
    bodies = [
        lambda self, x, t: x * 0.0,
        lambda self, x, t: x * -0.0,
        lambda self, x, t: x * 0,
        lambda self, x, t: x * False,
        lambda self, x, t: x * 0.1,
        lambda self, x, t: x * 0.10000000000000002,
        lambda self, x, t: x * torch.tensor([1.0]),
        lambda self, x, t: x * torch.tensor([1.0000001]),
        lambda self, x, t: x * torch.tensor([1065353216], dtype=torch.int32),
        lambda self, x, t: x - t,
        lambda self, x, t: t - x,
        lambda self, x, t: (x + 1, x + 2),
        lambda self, x, t: (x + 1, x + 2)[::-1],
        lambda self, x, t: x.cumsum(1),
        lambda self, x, t: x.cumsum(2),
    ]
    if not IS_OLDEST_TORCH:  # It can't trace or save these.
        bodies += [
            lambda self, x, t: torch.cond(t > 0, torch.sin, torch.cos, (x,)),
            lambda self, x, t: torch.cond(t > 0, torch.sin, torch.exp, (x,)),
            lambda self, x, t: x * float("inf"),
            lambda self, x, t: x * float("nan"),
        ]
    digests = [*map(digest_of, bodies)]
    sample, timestep = inputs()
    for other in inputs(batch=2), (sample.double(), timestep):
        digests.append(digest_of(bodies[0], *other))
    digests.append(digest_of(bodies[0], dynamic=True))
    assert len(set(digests)) == len(digests)


def test_what_the_compiler_is_asked_for_counts():
    program = traced(with_body(lambda self, x, t: x + t), *inputs())
    changes = {
        "recipe": recipe_for("max-autotune"),
        "switches": {"autocast": "bfloat16"},
        "tensors": ["other"],
        "dynamic": True,
    }
    jobs = [JOB, *(replace(JOB, **{name: value}) for name, value in changes.items())]
    assert len({programs.digest(job, program) for job in jobs}) == len(jobs)


@pytest.mark.parametrize(
    ("subject", "count"),
    [("vae", 8), *(pytest.param(n, 100, marks=pytest.mark.wide) for n in ("sd", "flux", "vae"))],
)
def test_no_planted_fault_keeps_the_digest(subject, count):
    model, (arguments, *_) = getattr(fault_subjects, subject)()
    weights, sound = len(Watcher(model, *arguments).call().weights), traced(model, *arguments)

    def saved_again(spoil):
        program, saved = torch.export.load(io.BytesIO(sound)), io.BytesIO()
        fault = spoil(program.graph)
        internals.forget_example_inputs(program)
        torch.export.save(program, saved)
        return programs.digest(JOB, saved.getvalue()), str(program.graph), fault

    digest, text, _ = saved_again(lambda graph: None)
    assert saved_again(lambda graph: None)[0] == digest
    rng, spoiled = random.Random(0), 0
    for number in range(count):
        other, other_text, fault = saved_again(lambda g, n=number: faults.plant(g, weights, n, rng))
        if other_text != text:  # A weight may have been exchanged with itself.
            assert other != digest, fault
            spoiled += 1
    assert spoiled > 0.7 * count
