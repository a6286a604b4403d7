"""Sets the compiler child up for GPU graphs, with no CUDA toolkit."""

import fcntl
import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config, utils
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.virtualized import V
from torch.utils import cpp_extension

from warmpipe.errors import CompileError
from warmpipe.graph.compiler.patches import fusion
from warmpipe.graph.torch_compat.patching import Patch, for_speed
from warmpipe.system import capacity
from warmpipe.system.toolchain import cuda_header_folders

# Inductor includes these for CUTLASS kernels, which we don't build. They need a wheel that torch
# does not install.
_UNUSED_HEADERS = ("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h")

_MOST_WORKERS = 32  # As in Inductor.
_BYTES_OF_A_WORKER = 512 << 20  # For one of Triton's workers, with its assembler.

_READ_BY_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def prepare(home: Path) -> list[str]:
    """Makes `home` serve as the toolkit. Returns the further flags of each C++ command.

    It takes no memory of the GPU, which the parent needs while it traces.
    """
    _check_no_alignment()
    fusion.prepare()
    # Inductor would go by the machine's cores, and not by the container's limits.
    room = capacity.free_memory() // _BYTES_OF_A_WORKER
    config.compile_threads = max(1, min(capacity.cores(), room, _MOST_WORKERS))
    AsyncCompile.use_process_pool()  # Its workers start while the parent is tracing.

    (home / "include").mkdir(parents=True)
    torch.cuda.init()
    # A driver comes without the name that a linker looks for.
    if driver := re.search(r"/.*/libcuda\.so[.0-9]*$", Path("/proc/self/maps").read_text(), re.M):
        (home / "libcuda.so").symlink_to(driver[0])
    if folders := cuda_header_folders():
        Patch(cpp_extension, "CUDA_HOME", str(home))
        for name in _UNUSED_HEADERS:
            (home / "include" / name).touch()
    return [f"-L{home}", *(f"-isystem{folder}" for folder in folders)]


def claim(device: torch.device, leave_free: int) -> None:
    """Makes this process's context, and limits what it takes of the rest."""
    try:
        torch.cuda.set_device(device)
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        if "busy or unavailable" not in str(error):
            raise
        raise CompileError(
            "the GPU is in exclusive-process mode, and a build needs a second process on it. "
            "Use `cachectl build` on a GPU in the default mode"
        ) from error
    torch.cuda.set_per_process_memory_fraction(max(0, free - leave_free) / total, device)


def take_turns_at_timing(lock: int) -> None:
    """Keeps children that compile side by side from disturbing each other's timings."""

    def in_turn(time_kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The children share one open file, so only a lock that belongs to a process will do.
        fcntl.lockf(lock, fcntl.LOCK_EX)
        try:
            return time_kernel(*args, **kwargs)
        finally:
            fcntl.lockf(lock, fcntl.LOCK_UN)

    for_speed(benchmarker, "benchmark_gpu", lambda timer: functools.partial(in_turn, timer))


def _check_no_alignment() -> None:
    """Drops the library's check of each weight's alignment, which the runner has just made."""

    def unchecked(write_inputs: Any, self: Any) -> None:
        V.graph.inputs_to_check = []
        write_inputs(self)

    for_speed(CppWrapperGpu, "codegen_inputs", lambda write: lambda self: unchecked(write, self))


def stays_on_device(graph: Any) -> bool:
    """Whether a lowered graph only launches kernels, so that a CUDA graph can replay it."""
    return set(graph.device_types) == {"cuda"} and not any(
        node.meta.get("unbacked_bindings") or _is_read_by_host(node.target)
        for module in graph.module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
    )


def _is_read_by_host(operator: Any) -> bool:
    """Whether an operator waits for the device. Indexing does only with a mask."""
    tags = set(getattr(operator, "tags", ()))
    return torch.Tag.cudagraph_unsafe in tags or (
        bool(tags & _READ_BY_HOST) and operator is not torch.ops.aten.index.Tensor
    )


def forget_job() -> None:
    """Drops Inductor's notes of kernel files that are now deleted."""
    utils.clear_caches()
