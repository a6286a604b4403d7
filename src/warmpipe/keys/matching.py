"""Decides whether a cached graph serves a request, and names every reason why not.

These are pure functions of keys, so the rules for any machine can be tested on any other.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from warmpipe.errors import Difference
from warmpipe.keys import conditions
from warmpipe.keys.key import CallKey, Key, MachineKey, ModuleKey, Request, TensorKey
from warmpipe.keys.recipe import RecipeKey

ABSENT = "absent"

# An entry has only the digest of a reading, so there is no value to show.
_AS_BUILT, _OTHER = "what the build read", "something else"

# Code built for an older one of these runs on a newer one.
_UPWARD_COMPATIBLE = ("cpu_level", "libc", "libstdcxx")


def differences(cached: Key, request: Request) -> list[Difference]:
    """Every reason why the graph does not serve the request. The revision is ignored."""
    wanted = request.key
    found = [
        *_unequal("component", cached.model.component, wanted.model.component),
        *_unequal("force_upcast", cached.model.force_upcast, wanted.model.force_upcast),
        *module_differences(cached.module, wanted.module),
        *_call_differences(cached.call, _written_like(cached.call, request)),
        *machine_differences(cached.machine, wanted.machine),
        *recipe_differences(cached.recipe, wanted.recipe),
    ]
    return found or list(broken_conditions(cached.call.conditions, request.variables))


def module_differences(cached: ModuleKey, wanted: ModuleKey) -> Iterator[Difference]:
    yield from _unequal("class", cached.class_name, wanted.class_name)
    yield from mapping_differences(cached.libraries, wanted.libraries, "{} version")
    yield from _unequal("weights dtype", cached.dtype, wanted.dtype)
    yield from _unequal("structure", cached.structure, wanted.structure)


def machine_differences(cached: MachineKey, here: MachineKey) -> Iterator[Difference]:
    """Why code built on `cached` can't run `here`."""
    for name, built in msgspec.structs.asdict(cached).items():
        offered = getattr(here, name)
        if name == "gpu_capability" and built == cached.compute_capability:
            offered = here.compute_capability
        if built != offered and not (name in _UPWARD_COMPATIBLE and _is_older(built, offered)):
            yield Difference(name.replace("_", " "), built, offered)


def recipe_differences(cached: RecipeKey, wanted: RecipeKey) -> Iterator[Difference]:
    """Compares how graphs are compiled. A tuned graph serves every mode. oneDNN is optional."""
    yield from _unequal("fingerprint version", cached.fingerprint, wanted.fingerprint)
    if cached.mode == "default":
        yield from _unequal("mode", cached.mode, wanted.mode)
    has, wants = (each.tuned().without_onednn().options for each in (cached, wanted))
    yield from mapping_differences(has, wants, "option {}")


def mapping_differences(
    cached: Mapping[str, object], wanted: Mapping[str, object], label: str = "{}"
) -> Iterator[Difference]:
    for name in {**cached, **wanted}:
        yield from _unequal(label.format(name), cached.get(name, ABSENT), wanted.get(name, ABSENT))


def _written_like(cached: CallKey, request: Request) -> CallKey:
    """The request's call, with a pattern for each value for which the graph has that pattern."""
    shared = {
        name: cached.values[name]
        for name, pattern in request.patterns.items()
        if cached.values.get(name) in (pattern.exact, pattern.dynamic)
    }
    call = request.key.call
    return msgspec.structs.replace(call, values=call.values | shared) if shared else call


def _call_differences(cached: CallKey, wanted: CallKey) -> Iterator[Difference]:
    shared = [name for name in cached.tensors if name in wanted.tensors]
    for name in shared:
        yield from _tensor_differences(name, cached.tensors[name], wanted.tensors[name])

    def others(call: CallKey) -> dict[str, str]:
        tensors = {name: describe(t) for name, t in call.tensors.items() if name not in shared}
        return {**tensors, **call.values}

    yield from mapping_differences(others(cached), others(wanted))
    yield from mapping_differences(cached.switches, wanted.switches)


def _tensor_differences(name: str, cached: TensorKey, wanted: TensorKey) -> Iterator[Difference]:
    if not set(wanted.dtypes) <= set(cached.dtypes):
        yield Difference(f"{name} dtype", " or ".join(cached.dtypes), " or ".join(wanted.dtypes))
    if len(cached.shape) != len(wanted.shape) or any(
        size not in (None, asked) for size, asked in zip(cached.shape, wanted.shape, strict=True)
    ):
        yield Difference(f"{name} shape", cached.shape, wanted.shape)
    yield from _unequal(f"{name} device", cached.device, wanted.device)


def broken_conditions(
    required: Iterable[conditions.Expression], values: Mapping[str, float]
) -> Iterator[Difference]:
    """A difference for each condition that the values do not meet."""
    for condition in required:
        if conditions.holds(condition, values):
            continue
        names = conditions.variables(condition)
        if conditions.is_reading(condition):
            field = names[0].partition(":")[0] if len(names[0]) > 80 else names[0]
            yield Difference(field, _AS_BUILT, _OTHER)
        else:
            asked = ", ".join(str(values.get(name, ABSENT)) for name in names)
            yield Difference(", ".join(names), conditions.render(condition), asked)


def is_reading(difference: Difference) -> bool:
    return difference.cached == _AS_BUILT


def is_other_release(difference: Difference) -> bool:
    """Whether a library has another version. One that only one side uses is the model's choice."""
    field, cached, requested = difference
    return field.endswith(" version") and ABSENT not in (cached, requested)


def describe(tensor: TensorKey) -> str:
    """A tensor's key as text, such as `float32 [1, 4, *, *]`."""
    return _described(tuple(tensor.dtypes), tuple(tensor.shape))


@functools.lru_cache(maxsize=256)  # The entries of a long listing have most inputs in common.
def _described(dtypes: tuple[str, ...], shape: tuple[int | None, ...]) -> str:
    return f"{' or '.join(dtypes)} {str(list(shape)).replace('None', '*')}"


def _unequal(field: str, cached: object, wanted: object) -> Iterator[Difference]:
    if cached != wanted:
        yield Difference(field, cached, wanted)


def _is_older(built: str, offered: str) -> bool:
    """Compares names that end in a version, such as `glibc 2.36` and `x86-64-v3`."""
    pattern = re.compile(r"(.*[ v])([0-9]{1,9}(?:\.[0-9]{1,9})*)")
    built = "x86-64-v1" if built == "x86-64" else built
    old, new = pattern.fullmatch(built), pattern.fullmatch(offered)
    if not old or not new or old[1] != new[1]:
        return False
    return [*map(int, old[2].split("."))] < [*map(int, new[2].split("."))]
