"""The hooks of accelerate and diffusers, which wrap a module's `forward`.

A module's own hooks run around its graph. A submodule's hooks would have to run inside the graph,
which is possible only for pure hooks: those that have no lasting effect.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from warmpipe.graph.fingerprint.packages import home_of
from warmpipe.graph.fingerprint.passthrough import Forward, patched, see_through
from warmpipe.graph.torch_compat import internals

ACCELERATE_HOOK = "_hf_hook"
ACCELERATE_FORWARD = "_old_forward"
REGISTRY = "_diffusers_hook"
GROUP_OFFLOAD = "group_offloading"

_DIFFUSERS_HOOKS = "diffusers.hooks"


def forward_place(attributes: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The dict and the key that hold a module's own `forward`, underneath all hooks."""
    is_hooked = ACCELERATE_HOOK in attributes and ACCELERATE_FORWARD in attributes
    holder, name = attributes, ACCELERATE_FORWARD if is_hooked else "forward"
    while link := _link_of(holder.get(name)):
        holder, name = vars(link), _inner_name(link)
    return holder, name


def own_forward(module: torch.nn.Module) -> Forward:
    holder, name = forward_place(vars(module))
    return patched(module, see_through(holder.get(name)))


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether torch or diffusers runs anything around the module's own `forward`."""
    attributes = vars(module)
    registry = attributes.get(REGISTRY)
    return any(map(attributes.get, internals.MODULE_HOOKS)) or bool(registry and registry.hooks)


def is_offloaded(modules: Iterable[torch.nn.Module]) -> bool:
    """Whether any module is moved to its device for each use, which changes its addresses."""
    for attributes in map(vars, modules):
        hook, registry = attributes.get(ACCELERATE_HOOK), attributes.get(REGISTRY)
        if (hook and getattr(hook, "offload", True)) or (
            registry and GROUP_OFFLOAD in registry.hooks
        ):
            return True
    return False


def is_machinery(value: object) -> bool:
    """Whether it is one of diffusers' hooks, or of the objects that chain them."""
    return any(cls.__module__ == f"{_DIFFUSERS_HOOKS}.hooks" for cls in type(value).__mro__)


class PureHook(NamedTuple):
    """A hook with no lasting effect, expressed as a context manager around `forward`."""

    context: Callable[..., contextlib.AbstractContextManager[object]]
    dtypes: tuple[torch.dtype, ...] = ()
    """For layerwise casting, the storage dtype and the compute dtype."""
    sources: tuple[object, ...] = ()
    """The objects of diffusers that it was read from, which must be watched for changes."""


def pure_hooks(forward: Any) -> tuple[tuple[PureHook, ...], Any]:
    """Unwraps the outermost pure hooks of a `forward`. Returns them and what they wrap."""
    forward = see_through(forward)
    if type(forward) is functools.partial and forward.func is _run_inside:
        return forward.keywords["_hooks"](), forward.args[1]
    found = []
    while (link := _link_of(forward)) and (hook := _as_pure(link)):
        found.append(hook)
        forward = see_through(getattr(link, _inner_name(link)))
    return tuple(found), forward


def stand_in(module: torch.nn.Module, hooks: tuple[PureHook, ...], inner: Forward) -> Forward:
    """A `forward` that computes what the hooks and `inner` do, and changes no shared weight."""
    return functools.partial(_run_inside, module, inner, _hooks=lambda: hooks)


def _run_inside(
    module: torch.nn.Module, inner: Forward, /, *args: Any, _hooks: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        for hook in _hooks():
            stack.enter_context(hook.context(module, *hook.dtypes[1:]))
        return inner(*args, **kwargs)


@contextlib.contextmanager
def _cast(module: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Acts like `module.to(dtype)` and back, but swaps in copies and changes no tensor."""
    stored = [
        (members, name, tensor)
        for layer in module.modules()
        for members in map(vars(layer).__getitem__, internals.MODULE_MEMBERS)
        for name, tensor in members.items()
        if torch.is_tensor(tensor) and tensor.is_floating_point()
    ]
    try:
        for members, name, tensor in stored:
            members[name] = tensor.to(dtype)
        yield
    finally:
        for members, name, tensor in stored:
            members[name] = tensor


def _as_pure(link: Any) -> PureHook | None:
    hook: Any = getattr(link.pre_forward, "__self__", None)
    cls = type(hook)
    if cls.__module__ != f"{_DIFFUSERS_HOOKS}.layerwise_casting":
        return None
    if cls.__name__ == "LayerwiseCastingHook":
        return PureHook(_cast, (hook.storage_dtype, hook.compute_dtype), (link, hook))
    if cls.__name__ == "PeftInputAutocastDisableHook":
        return PureHook(sys.modules[cls.__module__].disable_input_dtype_casting, (), (link,))
    return None


def _link_of(forward: object) -> Any:
    """If this is diffusers' wrapper for a hook, returns the link that records what it wraps."""
    function = forward.func if type(forward) is functools.partial else None
    if not isinstance(function, types.FunctionType) or not function.__closure__:
        return None
    if home_of(function) != f"{_DIFFUSERS_HOOKS}.hooks":
        return None
    return function.__closure__[0].cell_contents


def _inner_name(link: Any) -> str:
    replaces = isinstance(getattr(link.forward, "func", None), types.MethodType)
    return "original_forward" if replaces and link.original_forward else "forward"
