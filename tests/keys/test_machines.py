"""Which machine may run which graph, on recorded facts."""

import pytest
import torch
from msgspec.structs import replace

from support.entries import CPU, make_key
from warmpipe import UsageError
from warmpipe.graph.device.machine import cpu_level, machine_key
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.literals import literal
from warmpipe.keys import conditions
from warmpipe.keys.key import Request
from warmpipe.keys.matching import differences, machine_differences

NEHALEM = {"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"}
HASWELL = NEHALEM | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
SKYLAKE = HASWELL | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
A100 = replace(
    CPU, torch_version="2.13.0+cu130", device="cuda", gpu_capability="8.0", cuda_version="13.0"
)
TUNED_ON_A100 = replace(A100, gpu_capability="8.0 with 108 multiprocessors")


@pytest.mark.parametrize(
    ("flags", "cap", "level"),
    [
        (set(), None, "x86-64"),
        (NEHALEM, None, "x86-64-v2"),
        (HASWELL, "x86-64-v4", "x86-64-v3"),
        (HASWELL | {"avx512f", "avx512cd"}, None, "x86-64-v3"),
        (SKYLAKE - {"fma"}, None, "x86-64-v2"),
        (SKYLAKE, None, "x86-64-v4"),
        (SKYLAKE, "x86-64-v3", "x86-64-v3"),
    ],
)
def test_cpu_level(flags, cap, level):
    assert cpu_level("x86_64", flags, cap) == level


def test_unknown_levels_and_machines_are_named():
    with pytest.raises(UsageError, match="one of x86-64-v2, x86-64-v3"):
        cpu_level("x86_64", SKYLAKE, "avx2")
    with pytest.raises(Unsupported, match="not for s390x"):
        cpu_level("s390x", set())
    with pytest.raises(Unsupported, match="not for mps"):
        machine_key(torch.device("mps"))


@pytest.mark.parametrize(
    ("built", "here", "refused"),
    [
        (
            CPU,
            {"cpu_level": "x86-64-v4", "libc": "glibc 2.40", "libstdcxx": "libstdc++ 6.0.33"},
            [],
        ),
        (CPU, {"cpu_level": "x86-64-v2"}, ["cpu level"]),
        (CPU, {"libc": "glibc 2.9"}, ["libc"]),
        (CPU, {"libc": "unknown"}, ["libc"]),
        (CPU, {"libstdcxx": "libstdc++ 6.0.28"}, ["libstdcxx"]),
        (CPU, {"torch_version": "2.13.1+cpu"}, ["torch version"]),
        (CPU, {"platform": "linux-aarch64", "cpu_level": "armv8-a"}, ["platform", "cpu level"]),
        (A100, {}, []),
        (replace(A100, cpu_level="x86-64"), {"cpu_level": "x86-64-v2"}, []),
        (A100, {"cpu_level": "x86-64"}, ["cpu level"]),
        (A100, {"gpu_capability": "9.0"}, ["gpu capability"]),
        (A100, {"gpu_capability": "8.0 with 108 multiprocessors"}, []),
        (A100, {"gpu_capability": "9.0 with 132 multiprocessors"}, ["gpu capability"]),
        (TUNED_ON_A100, {}, []),
        (TUNED_ON_A100, {"gpu_capability": "8.0 with 14 multiprocessors"}, ["gpu capability"]),
        (A100, {"cuda_version": "13.2"}, ["cuda version"]),
        (A100, {"device": "cpu", "gpu_capability": None}, ["device", "gpu capability"]),
    ],
)
def test_machine_rules(built, here, refused):
    assert [found.field for found in machine_differences(built, replace(built, **here))] == refused


def test_the_device_index_is_not_in_the_key():
    assert literal(torch.device("cuda:0")) == literal(torch.device("cuda:3"))


@pytest.mark.parametrize(
    "condition",
    [
        ["==", "unknown", 1],
        ["exec", "1"],
        ["==", ["/", 1, 0], 1],
        ["<", 0, ["**", 9, 10**9]],
        [],
        None,
        1,
    ],
)
def test_a_condition_that_cannot_be_evaluated_refuses(condition):
    assert not conditions.holds(condition, {})
    assert differences(make_key(conditions=[condition]), Request(make_key()))
