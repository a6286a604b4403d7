"""The private torch names that a serving process uses. The compiler child has its own."""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

from warmpipe.graph.torch_compat import torch_versions

Run = Callable[[list[torch.Tensor]], list[torch.Tensor]]

CALL_SLOT = "_compiled_call_impl"
"""The attribute that `Module.__call__` runs if it is set. Copies and pickles leave it out."""

STATE_SLOT = "__getstate__"
"""The method that `copy` and `pickle` call on a module. They find it on the instance too."""

MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {CALL_SLOT, STATE_SLOT}
MODULE_CALL_PATH = {
    "__call__": "_wrapped_call_impl",
    "_call_impl": "_call_impl",
    "__getattr__": "__getattr__",
}
"""The members of `Module` that a call goes through, each with the name of torch's function."""

OPERATORS = frozenset(vars(type(torch._C._VariableFunctions)))
TENSOR_METHODS = frozenset(vars(torch._C.TensorBase))

TORCH_NAMESPACES = frozenset({"aten", "prim", "prims", "export", "profiler"})
"""The namespaces of the operators that every process with torch has."""

COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._inductor", "torch._logging")
"""The modules behind `torch.compile`. Flex attention and `torch.cond` run it even in eager code."""

_KEYS_OF_A_GPU = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_is_dynamos_global = re.compile(r"__.*_[0-9]+(_|$)|.*_[0-9]{6,}_c[0-9]+$").match

map_leaves = _pytree.tree_map
leaves = _pytree.tree_leaves

dict_version: Callable[[object], int] | None = getattr(
    torch._C._dynamo.guards, "dict_version", None
)


def call_with_hooks(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def is_dynamo_wrapper(value: object) -> bool:
    """Whether `torch.compile` returned this module or function."""
    return type(value).__name__ == "OptimizedModule" or (
        "_torchdynamo_orig_callable" in getattr(value, "__dict__", ())
        and not getattr(value, "_torchdynamo_disable", False)
    )


def without_dynamos_globals(namespace: dict[str, Any]) -> dict[str, Any]:
    """Returns a module's globals without the numbered ones that `torch.compile` adds."""
    return {name: v for name, v in list(namespace.items()) if not _is_dynamos_global(name)}


def active_mode() -> str | None:
    """Returns the name of any tracer or mode that expects to see this thread's operations."""
    if torch._C._get_tracing_state():
        return "torch.jit.trace"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch._C._len_torch_dispatch_stack():
        return type(torch._C._get_dispatch_stack_at(0)).__name__
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    names = (type(mode).__name__ for mode in modes)
    return next((name for name in names if name != "DeviceContext"), None)


def default_device_type() -> str:
    """Returns the default device type. It skips torch's slow look-up if no mode could set one."""
    return torch.get_default_device().type if torch._C._len_torch_function_stack() else "cpu"


def has_tangents(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether forward-mode differentiation follows any of the tensors."""
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns a test that tensors have the class, dtype, device, shape and strides of these.

    The test keeps none of these tensors alive.
    """
    guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guards is not None:
        with contextlib.suppress(TypeError):
            check: Callable[..., bool] = guards(
                *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
            ).check
            return check

    def layout(t: torch.Tensor) -> object:
        is_plain = t.layout == torch.strided and not (t.is_nested or t.is_conj() or t.is_neg())
        return is_plain and (type(t), t.dtype, t.device, t.shape, t.stride(), t.requires_grad)

    expected = [*map(layout, tensors)]
    return lambda *values: [*map(layout, values)] == expected


def version(tensor: torch.Tensor) -> int:
    """Returns how often the tensor was written to in place."""
    return tensor._version


def write_count(tensor: torch.Tensor) -> int:
    """As `version`, but 0 for an inference tensor, whose writes torch does not count."""
    return 0 if tensor.is_inference() else version(tensor)


@contextlib.contextmanager
def size_one_is_not_special(enabled: bool = True) -> Iterator[None]:
    """Lets a graph that is traced with a batch of 1 serve other batches."""
    config: Any = importlib.import_module("torch.fx.experimental._config")
    with config.patch(backed_size_oblivious=enabled):
        yield


def symbols_in(number: Any) -> set[object]:
    """The symbols that a traced number depends on."""
    return {*number.node.expr.free_symbols}


def depends_on_data(size: torch.SymInt) -> bool:
    """Whether a traced size follows from a tensor's values, and not from the inputs' sizes."""
    return any(map(size.node.shape_env.is_unbacked_symint, symbols_in(size)))


def argument_names(operator: Any) -> list[str]:
    return [item.name for item in operator._schema.arguments]


def arguments(operator: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Returns an operation's arguments by name, defaults included."""
    schema = operator._schema.arguments
    defaults = {item.name: item.default_value for item in schema if item.has_default_value()}
    given = {item.name: value for item, value in zip(schema, args, strict=False)}
    return {**defaults, **given, **kwargs}


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Any) -> list[torch.Tensor]:
    """Returns the tensors that an operation writes to."""
    schema = operator._schema
    if operator.namespace == "c10d" and schema.name.endswith("_"):  # They declare no write.
        return [*leaves(args[0])]
    if not schema.is_mutable and "_norm" not in schema.name:
        return []
    given = arguments(operator, args, kwargs)
    names = [item.name for item in schema.arguments if item.alias_info and item.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):  # Norms don't declare these writes.
        names += ["running_mean", "running_var"]
    return [leaf for leaf in leaves([*map(given.get, names)]) if isinstance(leaf, torch.Tensor)]


def draws_random_numbers(operator: Any, args: Sequence[Any], kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    given = arguments(operator, args, kwargs)
    return all(given.get(name, True) for name in ("train", "training", "p", "dropout_p", "dropout"))


def is_operator(value: object) -> bool:
    return isinstance(value, torch._ops.OpOverload)


def is_aten(value: Any) -> bool:
    """Whether it is one of torch's own operators."""
    return is_operator(value) and value.namespace == "aten"


def calls_custom_operator(frame: FrameType) -> bool:
    """Whether this is the frame in which torch calls a custom operator."""
    if frame.f_code.co_name != "__call__" or frame.f_globals is not vars(torch._ops):
        return False
    operator = frame.f_locals.get("self")
    name = getattr(operator, "_qualified_op_name", None) or getattr(operator, "_name", "")
    return is_custom_name(name)


def is_custom_name(name: str) -> bool:
    """Whether it names an operator that is not torch's own, as "example::attend" does."""
    return "::" in name and name.partition("::")[0] not in TORCH_NAMESPACES


def operator_name(operator: Any) -> tuple[str, str]:
    """Returns the name and the overload, such as `("aten::add", "Tensor")`."""
    return operator._schema.name, operator._overloadname


def find_operator(name: str, overload: str) -> Any:
    namespace, _, name = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def custom_operators(names: Container[str]) -> list[Any]:
    """Returns the custom operators whose namespace and name are both in `names`."""
    split = (full.partition("::") for full in torch._C._dispatch_get_all_op_names())
    return [
        find_operator(f"{namespace}::{name}", overload)
        for namespace, _, rest in sorted(
            parts for parts in split if parts[0] in names and parts[0] not in TORCH_NAMESPACES
        )
        for name, _, overload in [rest.partition(".")]
        if name in names
    ]


def operators_in(namespace: str) -> list[Any]:
    full = (
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith(namespace + ":")
    )
    return [find_operator(*name.partition(".")[::2]) for name in full]


def operators_behind(value: Any) -> list[Any]:
    """Returns the overloads behind an operator, an overload packet or a `custom_op`, else none."""
    if isinstance(value, torch._library.custom_ops.CustomOpDef):
        return [value._opoverload]
    if isinstance(value, torch._ops.OpOverloadPacket):
        return [getattr(value, overload) for overload in value.overloads()]
    return [value] if is_operator(value) else []


def schema_of(operator: Any) -> str:
    return str(operator._schema)


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def returns_views(operator: Any) -> bool:
    return any(r.alias_info and not r.alias_info.is_write for r in operator._schema.returns)


def returns_tensors(operator: Any) -> bool:
    returned = [str(result.type) for result in operator._schema.returns]
    return bool(returned) and all("Tensor" in kind for kind in returned)


def is_composite(operator: Any) -> bool:
    """Whether the operator is written in terms of other operators."""
    return torch._C._dispatch_has_kernel(operator.name()) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    )


def fake_of(operator: Any) -> Any:
    """Returns the function that was registered as an operator's fake implementation."""
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name()):
        return definition._abstract_fn
    kernel = torch._library.simple_registry.singleton.find(operator.name()).fake_impl.kernel
    if kernel is None or not inspect.isfunction(kernel.func):
        return kernel and kernel.func
    return inspect.getclosurevars(kernel.func).nonlocals.get("func", kernel.func)


def python_kernels(operator: Any) -> tuple[object, ...]:
    """Returns what decides which function a `custom_op` runs, or () for other operators."""
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name()):
        return definition._backend_fns, definition._init_fn, definition._disabled_kernel
    return ()


def has_hidden_kernel(operator: Any) -> bool:
    """Whether the GPU kernel is Python code from `Library.impl`, which torch doesn't expose."""
    prefix = operator.name().replace("::", "/")
    return not python_kernels(operator) and any(
        f"{prefix}/{key}" in torch.library._impls for key in _KEYS_OF_A_GPU
    )


def has_own_dispatch(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def handles_functions_now(cls: Any) -> bool:
    """Whether torch would call the class's `__torch_function__`. It won't from inside one."""
    has_handler = cls.__torch_function__ is not torch._C._disabled_torch_function_impl
    return has_handler and torch._C._is_torch_function_enabled()


def with_class(tensor: torch.Tensor, cls: Any) -> torch.Tensor:
    """Returns a tensor of class `cls` in the same memory, without running either class's code."""
    with torch._C.DisableTorchFunction():
        made: torch.Tensor = torch.Tensor._make_subclass(cls, tensor, tensor.requires_grad)
        return made


def outer_layout(wrapper: torch.Tensor) -> dict[str, Any]:
    """Returns the layout that a wrapper subclass reports, whatever the tensors inside it are."""
    with torch._C.DisableTorchFunction():
        return {
            "size": wrapper.shape,
            "strides": wrapper.stride(),
            "dtype": wrapper.dtype,
            "device": wrapper.device,
            "requires_grad": wrapper.requires_grad,
        }


def empty_wrapper(wrapper: torch.Tensor) -> torch.Tensor:
    """Returns a wrapper of the same class and layout, with no attributes."""
    return torch.Tensor._make_wrapper_subclass(type(wrapper), **outer_layout(wrapper))


def forget_example_inputs(program: torch.export.ExportedProgram) -> None:
    """Drops the example inputs, weights included, which `torch.export.save` would pickle."""
    program._example_inputs = None


def chosen_attention_kernels() -> list[Any]:
    """Returns the kernels that an enclosing `sdpa_kernel` allows, in the order they are tried."""
    if torch._C._get_overrideable_sdp_enabled():  # `sdpa_kernel` turns off all that it isn't given.
        return []
    settle_attention_priority()
    kernels: list[Any] = torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)
    return kernels


@functools.cache
def settle_attention_priority() -> None:
    """Makes torch choose a kernel once, since on some GPUs the first choice resets the order."""
    query = torch.empty(1, 1, 8, 64, dtype=torch.float16, device="cuda")
    with contextlib.suppress(RuntimeError):
        torch._fused_sdp_choice(query, query, query)


def position(tensor: torch.Tensor) -> object:
    """Returns a value that is equal for tensors that are the same elements of the same memory."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def extent(tensor: torch.Tensor) -> int:
    """Returns how many elements of memory the tensor spans, gaps included."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor to the start of new memory, keeping its strides even if they leave gaps."""
    tensor = tensor.detach()
    if not tensor.numel():
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    flat = tensor.as_strided([extent(tensor)], [1])
    return flat.clone().as_strided(tensor.shape, tensor.stride())


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of the tensor as integers, in which a NaN equals itself."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real.view(_INTEGERS[real.element_size()])


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies each source to its target. On a GPU, that takes one kernel for each dtype."""
    for dtype in {target.dtype for target in targets}:
        chosen = [index for index, target in enumerate(targets) if target.dtype is dtype]
        torch._foreach_copy_([targets[i] for i in chosen], [sources[i] for i in chosen])


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor at the same address, which does not keep that memory allocated."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def recover_from_capture(failed: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """Frees a failed capture's pool, and ends capture mode in the allocator and the generator."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)  # torch warns of a graph that is empty.
    graph.capture_end()
    if torch_versions.FORGETS_FAILED_CAPTURES:
        torch._C._cuda_releasePool(device.index, pool)
    else:
        failed.reset()


def load_library(library: Path, device: torch.device, instances: int) -> Run | None:
    """Loads a library with torch's private runner, or returns `None` if this torch lacks it.

    That takes milliseconds, while the public loader probes the compiler for seconds.
    """
    try:
        runners: Any = torch._C._aoti
        if device.type == "cpu":
            runner = runners.AOTIModelContainerRunnerCpu(str(library), instances)
        else:  # Single-threaded: otherwise each run waits on the host for the one before.
            places = str(device), str(library.parent)
            runner = runners.AOTIModelContainerRunnerCuda(str(library), instances, *places, True)
        run: Run = runner.run
        return run
    except (AttributeError, TypeError):
        return None


def load_package(package: Path, device: torch.device, instances: int) -> Run:
    """Loads a package with torch's public loader, which is the slow fallback."""
    from torch._inductor.package.package import load_package

    index = -1 if device.index is None else device.index
    model = load_package(
        str(package), run_single_threaded=index >= 0, num_runners=instances, device_index=index
    )
    return lambda inputs: list(model(*inputs))
