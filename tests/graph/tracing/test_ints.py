"""Which calls one dynamic trace serves, when sizes pass through Python's ints."""

import builtins
import functools
import math
import numbers
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from support import models
from support.modules import with_body
from support.versions import IS_OLDEST_TORCH
from warmpipe.graph.call import CallDescriber
from warmpipe.graph.eager.reads import Reads
from warmpipe.graph.eager.shadow import Shadow
from warmpipe.graph.tracing import attempts
from warmpipe.graph.tracing.ints import Ints
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.keys.key import ModelKey
from warmpipe.keys.matching import differences

SAMPLE = torch.ones(12, 3)


def describe(module, *arguments):
    describer = CallDescriber(module, CONVENTIONS)
    return describer.describe(ModelKey("", "net", None), module.forward, arguments, {})


def traced(body, *arguments):
    """Returns a function that says whether the trace of this call serves another."""
    module = with_body(body)
    call = describe(module, *arguments)
    key = replace(call.request.key, call=attempts.trace(call, dynamic=True).call)
    assert key.call.dynamic

    def serves(*others):
        request = describe(module, *others).request
        return key.folder in request.folders() and not differences(key, request)

    assert serves(*arguments)
    return serves


@functools.lru_cache
def doubled(n):
    return 2 * n


def hashed_if_possible(n):
    try:
        return hash(n)
    except TypeError:
        return 4


FOLLOWED = {
    "slice": lambda self, x, n: x[:n] * 2,
    "factor": lambda self, x, n: x * n + n // 2,
    "arange": lambda self, x, n: x.sum() + torch.arange(n),
    "as_tensor": lambda self, x, n: x + torch.as_tensor(n),
    "int": lambda self, x, n: x[: int(n)] * 2,
    "max": lambda self, x, n: x[: max(n, 5, 0)] * 2,
    "is None": lambda self, x, n: x * (1 if n is None else n),
    "output": lambda self, x, n: (x * 2, n + 1),
    "unused": lambda self, x, n: x * 2,
}
FIXED = {
    "range": lambda self, x, n: x * sum(range(n)),
    "index": lambda self, x, n: x * [1, 2, 3, 4, 5, 6, 7][n],
    "key": lambda self, x, n: x * {4: 2, 6: 3}.get(n, 1),
    "set": lambda self, x, n: x * (2 if n in {4, 5} else 3),
    "hash": lambda self, x, n: x * hashed_if_possible(n),
    "memoized": lambda self, x, n: x * doubled(n),
    "text": lambda self, x, n: x * (2 if f"{n}" == "6" else 3),
    "text of a quotient": lambda self, x, n: x * len(str(n / 3)),
    "text of a test": lambda self, x, n: x * len(str(n < 5)),
    "format": lambda self, x, n: x * len(f"{n:b}"),
    "sqrt": lambda self, x, n: x * math.sqrt(n),
    "method": lambda self, x, n: x * n.bit_count(),
    "type": lambda self, x, n: x.clamp(max=1e6) * n if type(n) is int else x * n,
    "class": lambda self, x, n: x.clamp(max=1e6) * n if n.__class__ == int else x * n,  # noqa: E721
    "is": lambda self, x, n: x * (2 if n is len("sixsix") else 3),
    "is True": lambda self, x, n: x * (2 if (n > 5) is True else 3),
}


@pytest.mark.parametrize("use", FOLLOWED)
def test_an_int_is_an_input(use):
    serves = traced(FOLLOWED[use], SAMPLE, 4)
    assert serves(SAMPLE, 6) and serves(torch.ones(20, 3), 7)


@pytest.mark.parametrize("use", FIXED)
def test_a_use_that_is_not_followed_fixes_the_int(use):
    serves = traced(FIXED[use], SAMPLE, 4)
    assert serves(torch.ones(20, 3), 4)
    assert not serves(SAMPLE, 6)
    assert type(doubled(4)) is int
    assert (builtins.len.__module__, builtins.isinstance.__module__) == ("builtins", "builtins")


def test_fixing_one_int_leaves_the_others_free():
    serves = traced(lambda self, x, n, m: x[:m] * {"4": 2}[f"{n}"] * {4: 2}[n], SAMPLE, 4, 4)
    assert serves(SAMPLE, 4, 7)
    assert not serves(SAMPLE, 5, 7)


def test_an_int_that_equals_a_size_still_has_its_text():
    def body(self, x, n):
        return (x + torch.ones(n, 1)) * len(str(n - 1))

    assert not traced(body, SAMPLE, 12)(torch.ones(5, 3), 5)


@pytest.mark.parametrize("other", [0, 1, -4, 2**31, True, 4.0, None, (4,)])
def test_other_values_than_sizes_get_other_graphs(other):
    assert not traced(FOLLOWED["unused"], SAMPLE, 4)(SAMPLE, other)


def test_a_comparison_is_a_condition():
    serves = traced(lambda self, x, n: x * n if n > 5 else -x, SAMPLE, 4)
    assert serves(SAMPLE, 5)
    assert not serves(SAMPLE, 6)


def test_an_int_is_tied_to_a_size_only_by_its_use():
    assert traced(FOLLOWED["factor"], SAMPLE, 12)(SAMPLE, 5)
    serves = traced(lambda self, x, sides: x.view(*sides, 3) * 2, SAMPLE, (3, 4))
    assert serves(torch.ones(10, 3), (5, 2))
    assert not serves(SAMPLE, (5, 2))


@pytest.mark.parametrize("cls", [int, numbers.Integral, (str, int)])
def test_a_size_is_an_instance_of_int(cls):
    serves = traced(lambda self, x, n: x if isinstance(n, cls) and n > 5 else -x, SAMPLE, 4)
    assert serves(SAMPLE, 5)
    assert not serves(SAMPLE, 6)


@pytest.mark.parametrize(
    "body", [lambda self, x, n, s: x * (s * n), lambda self, x, n, s: x * (n * s)]
)
def test_a_float_stays_an_input_beside_an_int(body):
    assert traced(body, SAMPLE, 4, 0.5)(torch.ones(5, 3), 4, 0.7)


def test_a_length_is_followed_until_its_value_is_needed():
    assert traced(lambda self, x: x * len(x) + len(x * 2), SAMPLE)(torch.ones(5, 3))
    assert not traced(lambda self, x: x * len(str(len(x))), SAMPLE)(torch.ones(5, 3))


def test_numbers_that_a_function_in_the_arguments_reaches_are_fixed():
    def arguments(n):
        sides = [n]
        return SAMPLE, sides, lambda: sides[0]

    serves = traced(lambda self, x, a, read: x * read(), *arguments(4))
    assert not serves(*arguments(6))
    serves = traced(lambda self, x, a, read: x * read()[0], *arguments((0.5,)))
    assert not serves(*arguments((0.7,)))


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="it gets an exact graph there")
def test_a_mask_that_is_viewed_by_the_samples_batch_is_broadcast():
    def body(self, x, mask):
        return x + mask.view(x.shape[0], -1, mask.shape[1])

    serves = traced(body, torch.ones(2, 5, 3), torch.ones(2, 3))
    assert serves(torch.ones(4, 7, 3), torch.ones(4, 3))
    assert not serves(torch.ones(2, 2, 3), torch.ones(4, 3))


def test_a_trace_changes_nothing_for_another_thread():
    @torch.no_grad()
    def observed():
        call = describe(models.unconditional_unet(), torch.ones(1, 3, 8, 8), 5)
        reads, shadow = Reads(call), Shadow(call)
        with reads.watch_run():
            shadow.run()
        return call.request.key, reads.stable_digests(shadow), len(SAMPLE), max(1, 3, 2)

    call = describe(with_body(FOLLOWED["unused"]), SAMPLE, 1)
    before = observed()
    with Ints(call).following(Shadow(call), []), ThreadPoolExecutor() as other:
        assert other.submit(observed).result() == before


def test_an_exact_request_still_states_its_values():
    request = describe(with_body(FOLLOWED["unused"]), SAMPLE, [4, (0.5, 32)]).request
    assert request.key.call.values == {"n": "list of 2", "n[0]": "4", "n[1]": "(0.5, 32)"}
    assert request.general_key(dynamic=False).call.values["n[1]"] == "(any float, 32)"
    assert request.general_key(dynamic=False).call.values["n[0]"] == "4"
