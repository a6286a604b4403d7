"""Makes each eager CUDA operator compute, by running its CPU twin on the same memory."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from cuda_stand_in import counting, driver, streams

aten = torch.ops.aten

# These launch no kernel, so torch's own code runs.
_BOOKKEEPING = (
    *("empty", "resize", "_resize", "set_", "as_strided", "view", "_reshape_alias", "unfold"),
    *("is_set_to", "is_pinned", "_pin", "_efficientzero", "_nested", "_local_scalar", "_fused_sdp"),
)
_READ_BY_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_MILLISECONDS = 20  # More than a Triton kernel takes, so that autotuning picks Triton's.

_registry = torch.library.Library("aten", "IMPL")


def install() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        wanted = namespace == "aten" and not name.startswith(_BOOKKEEPING)
        if wanted and has_kernel(qualified, "CUDA") and has_kernel(qualified, "CPU"):
            replace(name, partial(_run_twin, name))
    replace("copy_", _copy)
    replace("_foreach_copy_", _copy_each)
    replace("cudnn_convolution", partial(run, _cudnn_convolution))
    replace("_fused_rms_norm", aten._fused_rms_norm.default.decompose)


def replace(name: str, kernel: Callable[..., Any]) -> None:
    if counting.IS_ON:
        kernel = partial(counting.counted, name, kernel)

    def unobserved(*args: Any, **kwargs: Any) -> Any:
        """A real kernel is native code, which neither a mode nor Python's hooks see into."""
        tracer, profiler = sys.gettrace(), sys.getprofile()
        sys.settrace(None)
        sys.setprofile(None)
        try:
            with torch._C.DisableTorchFunction():
                return kernel(*args, **kwargs)
        finally:
            sys.settrace(tracer)
            sys.setprofile(profiler)

    with warnings.catch_warnings(action="ignore"):
        _registry.impl(name, unobserved, "CUDA")


def on_host(value: Any) -> Any:
    """What a CPU function gets in place of the value. If work is only counted, it has no data."""
    if counting.IS_ON and isinstance(value, torch.device):
        return torch.device("meta")
    if counting.IS_ON and isinstance(value, torch.Tensor) and value.is_cuda:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return _with_data(value)


def _with_data(value: Any) -> Any:
    """A CPU tensor at a CUDA tensor's address, which does not keep it alive."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return _next_generator(value)
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage, cpu = value.untyped_storage(), torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    tensor = torch.empty(0, dtype=value.dtype, device=cpu)
    tensor.set_(alias, value.storage_offset(), value.shape, value.stride())
    return tensor.conj() if value.is_conj() else tensor


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs a CPU function that changes no argument, and returns its results on the device."""
    device = _device_of(args, kwargs)
    stream = streams.current(device)
    args, kwargs = tree_map(on_host, (args, kwargs))
    work = partial(function, *args, **kwargs)
    # In a capture, this only tells the shapes.
    found = work() if streams.capture_of(stream) else streams.execute(work)
    results = tree_map_only(torch.Tensor, partial(torch.empty_like, device=device), found)
    targets = tree_map(on_host, results)
    if streams.capture_of(stream):
        streams.submit(stream, lambda: _fill(targets, work()))
    else:
        _fill(targets, found)
    return results


def _run_twin(name: str, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")
    schema, device = operator._schema, _device_of(args, kwargs)
    if not torch._C._should_allow_numbers_as_tensors(packet.rstrip("_")):
        args = tuple(map(_as_declared, args, schema.arguments))
    driver.clock.value += _MILLISECONDS
    if _READ_BY_HOST & set(operator.tags) and packet != "index":
        streams.host_waits_for(device)
        if counting.IS_ON:  # Its result depends on the data.
            found = operator(*tree_map(_with_data, args), **kwargs)
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), found)
    if any(argument.name == "generator" and argument.kwarg_only for argument in schema.arguments):
        kwargs["generator"] = kwargs.get("generator") or torch.cuda.default_generators[device.index]
    if not schema.is_mutable:
        return run(operator, *args, **kwargs)

    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [given[argument.name] for argument in schema.arguments if argument.is_write]
    outs = {argument.name for argument in schema.arguments if argument.is_out}
    if any(given[name].numel() == 0 for name in outs):  # The operator chooses their sizes.
        blanks = {name: on_host(given[name]).new_empty(0) for name in outs}
        operator(*tree_map(on_host, args), **tree_map(on_host, kwargs) | blanks)
        for name, blank in blanks.items():
            given[name].resize_(blank.shape)
    args, kwargs = tree_map(on_host, (args, kwargs))
    streams.submit(streams.current(device), partial(operator, *args, **kwargs))
    returned = tuple(written[: len(schema.returns)])
    return returned[0] if len(returned) == 1 else returned or None


def _as_declared(value: Any, argument: Any) -> Any:
    """A number that torch had wrapped in a tensor comes to a Python kernel as a number again."""
    is_wrapped = isinstance(value, int | float) and str(argument.type) == "Tensor"
    return torch.tensor(value, device="cpu") if is_wrapped else value


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    source = torch.as_tensor(source)
    device = target.device if target.is_cuda else source.device
    if target.is_cuda != source.is_cuda and not non_blocking:
        streams.host_waits_for(device)
    values = on_host(source) if target.is_cuda else _with_data(source)
    streams.submit(streams.current(device), partial(on_host(target).copy_, values))
    return target


def _copy_each(targets: Any, sources: Any, non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        _copy(target, source, non_blocking)


def _cudnn_convolution(
    sample: torch.Tensor, weight: torch.Tensor, padding: Any, stride: Any, dilation: Any, *rest: Any
) -> torch.Tensor:
    """torch's own code has chosen cuDNN, and says which layout that returns."""
    cudnn = torch._C._ConvBackend.Cudnn
    layout = torch._C._conv_determine_backend_memory_format(sample, weight, cudnn)
    result = aten.convolution(sample, weight, None, stride, padding, dilation, False, [0], rest[0])
    return result.contiguous(memory_format=layout)


def _device_of(*arguments: Any) -> torch.device:
    leaves = tree_leaves(arguments)
    devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    return devices.pop() if devices else next(x for x in leaves if isinstance(x, torch.device))


def _next_generator(generator: torch.Generator) -> torch.Generator:
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)))


def _fill(targets: Any, values: Any) -> None:
    for target, value in zip(tree_leaves(targets), tree_leaves(values), strict=True):
        if isinstance(target, torch.Tensor):
            target.copy_(value)
