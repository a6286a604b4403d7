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
_CASTING = f"{_DIFFUSERS_HOOKS}.layerwise_casting"
_CONTEXT_PARALLEL = f"{_DIFFUSERS_HOOKS}.context_parallel"
_SHARDING_HOOKS = ("ContextParallelSplitHook", "ContextParallelGatherHook")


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
    """A hook with no lasting effect, expressed as a function that calls what the hook wraps."""

    run: Callable[..., Any]
    """It takes this object, the module, the wrapped `forward`, and the arguments for that."""
    dtypes: tuple[torch.dtype, ...] = ()
    """For layerwise casting, the storage dtype and the compute dtype."""
    sources: tuple[object, ...] = ()
    """The objects of diffusers that it was read from, which must be watched for changes."""
    settings: tuple[Any, ...] = ()
    """For context parallelism, the hook's class, its plan and its config."""


def pure_hooks(forward: Any) -> tuple[tuple[PureHook, ...], Any]:
    """Unwraps the outermost pure hooks of a `forward`. Returns them and what they wrap."""
    forward = see_through(forward)
    if type(forward) is functools.partial and forward.func is _run_inside:
        return forward.keywords["_hooks"], forward.args[1]
    found = []
    while (link := _link_of(forward)) and (hook := _as_pure(link)):
        found.append(hook)
        forward = see_through(getattr(link, _inner_name(link)))
    return tuple(found), forward


def stand_in(module: torch.nn.Module, hooks: tuple[PureHook, ...], inner: Forward) -> Forward:
    """A `forward` that computes what the hooks and `inner` do, and changes no shared weight."""
    bare = tuple(hook._replace(sources=()) for hook in hooks)
    return functools.partial(_run_inside, module, inner, _hooks=bare)


def _run_inside(
    module: torch.nn.Module, inner: Forward, /, *args: Any, _hooks: Any, **kwargs: Any
) -> Any:
    for hook in reversed(_hooks):
        inner = functools.partial(hook.run, hook, module, inner)
    return inner(*args, **kwargs)


def _casting(hook: PureHook, module: Any, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with _cast(module, hook.dtypes[1]):
        return inner(*args, **kwargs)


def _keeping_dtypes(_: PureHook, module: Any, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with sys.modules[_CASTING].disable_input_dtype_casting(module):
        return inner(*args, **kwargs)


def _sharding(hook: PureHook, module: Any, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Splits or gathers with a new hook, since one notes its arguments' positions on first use."""
    cls, plan, config = hook.settings
    own = cls(plan, config)
    own.initialize_hook(module)
    args, kwargs = own.pre_forward(module, *args, **kwargs)
    return own.post_forward(module, inner(*args, **kwargs))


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
    sources = link, hook
    if cls.__module__ == _CASTING and cls.__name__ == "LayerwiseCastingHook":
        return PureHook(_casting, (hook.storage_dtype, hook.compute_dtype), sources)
    if cls.__module__ == _CASTING and cls.__name__ == "PeftInputAutocastDisableHook":
        return PureHook(_keeping_dtypes, (), (link,))
    if cls.__module__ == _CONTEXT_PARALLEL and cls.__name__ in _SHARDING_HOOKS:
        return PureHook(_sharding, (), sources, (cls, hook.metadata, hook.parallel_config))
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
