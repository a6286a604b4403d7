"""Drives AOTInductor. Only the compiler child imports this, so it may patch Inductor freely."""

import importlib
import os
import re
import shutil
import sys
import traceback
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sympy
import torch
from msgspec.structs import replace
from torch._export.serde.serialize import GraphModuleDeserializer
from torch._inductor import (
    aot_compile,
    config,
    cpp_builder,
    cpu_vec_isa,
    exc,
    sizevars,
)
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.package.package import package_aoti
from torch._inductor.virtualized import V
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.value_ranges import ValueRangeError

from warmpipe.graph import operators
from warmpipe.graph.compiler import cuda, headers
from warmpipe.graph.compiler.cxx import Cxx
from warmpipe.graph.compiler.patches import cpu, functions, fusion, indexes, repeats, strides
from warmpipe.graph.compiler.protocol import CompileJob, CompileReply
from warmpipe.graph.device import gpu_memory, switches
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.torch_compat import internals, torch_versions
from warmpipe.graph.torch_compat.patching import Patch, for_speed, original, refuse
from warmpipe.graph.tracing import backends, shapes
from warmpipe.keys import package
from warmpipe.keys.recipe import SHORTCUTS, UNTIMED, recipe_for
from warmpipe.system import scratch
from warmpipe.system.toolchain import cuda_header_folders

# Inductor would probe the builder's CPU, and use extensions that no level names.
_VECTOR_ISAS = {
    "x86-64-v4": cpu_vec_isa.VecAVX512,
    "x86-64-v3": cpu_vec_isa.VecAVX2,
    "armv8-a": cpu_vec_isa.VecNEON,
}

# The library's own checks of its inputs would repeat ours, and double the build time of a model
# with SDXL's number of weights. In their place, at the start of a run, the library lets go of
# Python's global lock, which torch's runner holds.
_START_OF_A_RUN = """
extern "C" __attribute__((weak)) void* PyEval_SaveThread();
extern "C" __attribute__((weak)) void PyEval_RestoreThread(void*);
struct WarmpipeUnlocked {
  void* thread = PyEval_SaveThread ? PyEval_SaveThread() : nullptr;
  // An exiting interpreter ends a daemon thread that asks for the lock. Unwinding would abort.
  struct Stall {
    bool on = true;
    ~Stall() { while (on) ::pause(); }
  };
  __attribute__((noinline)) void lock() {
    Stall stall;
    PyEval_RestoreThread(thread);
    stall.on = false;
  }
  ~WarmpipeUnlocked() { if (thread) lock(); }
};
static bool _check_aoti_runtime_check_inputs_env() { return false; }
#define __check_inputs_outputs(inputs, outputs) WarmpipeUnlocked warmpipe_unlocked
"""

_GENERATED = re.compile(r"\.(wrapper|kernel)\.cpp:[0-9:]+$")
_SOURCE_SUFFIXES = (".cpp", ".h", ".cu", ".o", ".txt")


class Inductor:
    """AOTInductor, set up for one device and CPU level."""

    def __init__(self, cpu_level: str, device: str, folder: Path, compiler: str) -> None:
        self._output = folder / "output"
        self._device = torch.device(device)
        self._capturable = False
        self._blocks_spared: int | None = None
        _configure(SHORTCUTS | recipe_for("default").inductor_options())
        cuda_flags = []
        if self._device.type == "cuda":
            cuda_flags = cuda.prepare(folder / "cuda")
        else:
            config.compile_threads = 1  # Only Triton's kernels are compiled one by one.
        self._isa = _use_isa(cpu_level)
        self._look_ups = indexes.LookUps(self._device.type)
        self._strides = strides.Checks()
        self._graph: Any = None
        preamble = Patch.counted(
            CppWrapperCpu, "generate_input_output_runtime_checks", _as_method(self._write_preamble)
        )
        Patch(CppWrapperCpu, "codegen_invoke_subgraph", functions.emit_call)
        for choice in (*backends.unconditional_choices(), *torch_versions.deciding_slices()):
            Patch(*choice)
        _expand_indexes()
        _parse_each_size_once()
        # Nothing reads the nodes' stack traces, which take 7% of a dynamic graph's time in Python.
        for_speed(torch.fx.config, "do_not_emit_stack_traces", lambda _: True)
        _know_that_slices_end()
        _leave_quotients_undecided()
        torch_versions.fix_inductor_rounding()
        local_paths = Path(torch.__file__).parent, Path(sys.base_prefix), *cuda_header_folders()
        execute = original(cpp_builder, "run_compile_cmd")
        self._cxx = Cxx(cpu_level, folder, local_paths, cuda_flags, execute, compiler)
        self._called = preamble, Patch.counted(cpp_builder, "run_compile_cmd", self._cxx.run)
        self._prepare_cxx()
        operators.make_traceable()
        importlib.import_module("torch._inductor.compile_fx")  # While the parent is tracing.
        if self._device.type == "cpu":
            cpu.prepare(cpu_level)

    def _write_preamble(self, wrapper: Any) -> None:
        self._graph = V.graph
        self._capturable = cuda.stays_on_device(V.graph)
        wrapper.header.splice(torch_versions.MISSING_INCLUDES)
        wrapper.prefix.splice(_START_OF_A_RUN + strides.HELPER)
        if self._device.type == "cpu":
            wrapper.prefix.splice(cpu.HELPERS)

    def _prove_patches(self) -> None:
        """Raises `CompileError` unless each patch that results depend on has taken effect."""
        graph, self._graph = self._graph, None
        for patch in self._called:
            patch.require_called()
        if (chosen := cpu_vec_isa.pick_vec_isa() or None) is not self._isa:
            refuse(f"chooses the instruction set {chosen} by itself")
        self._look_ups.prove(graph)
        self._strides.prove(graph)

    def _prepare_cxx(self) -> None:
        if self._device.type == "cpu":
            self._cxx.prepare_header(headers.KERNEL_HEADER, self._cxx_command(is_wrapper=False))
        wrapper = self._cxx_command(is_wrapper=True)
        header = headers.WRAPPER_HEADER.format(self._device.type)
        # C++20's headers are larger, and would add 1.3 s to a machine's first build.
        self._cxx.prepare_header(header, wrapper, "-std=c++17")
        if code := headers.common_code():
            self._cxx.prepare_code(code, wrapper)

    def _cxx_command(self, *, is_wrapper: bool) -> str:
        options = cpp_builder.CppTorchDeviceOptions(
            vec_isa=cpu_vec_isa.pick_vec_isa(),
            device_type=self._device.type,
            aot_mode=True,
            compile_only=True,
            min_optimize=is_wrapper,
        )
        builder = cpp_builder.CppBuilder("any", "any.cpp", options, str(self._output))
        return builder.get_command_line()

    def compile(self, job: CompileJob, program_file: Path) -> tuple[bytes, CompileReply]:
        """Compiles a program. If sharing its equal blocks fails, it tries again without that."""
        self._blocks_spared = None
        if self._device.type == "cuda":
            cuda.claim(self._device, job.leave_free)
            if job.recipe.mode == "default" and job.is_beside_requests:
                _configure(UNTIMED)
        try:
            return self._compile(job, program_file)
        except Exception as error:
            if not job.share_blocks or self._blocks_spared == 0:
                raise
            if gpu_memory.is_lacking(error) or scratch.lack_of_room(error, self._output.parent):
                raise
            traceback.print_exc()
        self.clean_up()
        return self._compile(replace(job, share_blocks=False), program_file)

    def _compile(self, job: CompileJob, program_file: Path) -> tuple[bytes, CompileReply]:
        _configure(job.recipe.inductor_options(), required=True)
        with (
            torch.no_grad(),
            switches.applied_to_process(job.switches, self._device.type),
            internals.size_one_is_not_special(job.dynamic),
        ):
            program = torch.export.load(program_file)
            inputs = shapes.user_inputs(program)
            options = {"aot_inductor.output_path": str(self._output)}
            module = torch_versions.unguarded_module(program)
            if self._device.type == "cuda":
                fusion.drop_assertions(module)
            self._blocks_spared = spared = repeats.share(module) if job.share_blocks else 0
            indexes.insert(module)
            files: Any = self._generate(module, inputs, options)
        if gpu_memory.has_run_out(self._device):
            raise MemoryError  # Inductor has passed over a kernel that may be the best.
        conditions = shapes.size_conditions(dict(zip(job.tensors, inputs, strict=False)))
        return self._package(files), CompileReply(conditions, self._capturable, spared)

    def _generate(self, module: Any, inputs: list[torch.Tensor], options: dict[str, str]) -> Any:
        for patch in self._called:
            patch.calls = 0
        self._strides.seen.clear()
        try:
            files = aot_compile(module, tuple(inputs), options=options)
        except Exception as error:
            if "warmpipe_conform" in str(error):
                self._called[0].require_called()  # If not, the model is not to blame.
            raise
        self._prove_patches()
        return files

    def clean_up(self) -> None:
        """Leaves nothing of the last job for the next."""
        self._cxx.wait()
        shutil.rmtree(self._output, ignore_errors=True)
        if self._device.type == "cuda":
            cuda.forget_job()

    def _package(self, files: list[str]) -> bytes:
        """Packs the library, without its sources, which are large and hold local paths."""
        kept: list[Any] = [file for file in files if not file.endswith(_SOURCE_SUFFIXES)]
        for file in files:
            if file.endswith("wrapper.cpp"):  # torch 2.11's public loader goes by this file's name.
                Path(file).write_text("")
                kept.append(file)
        archive = self._output / "model.pt2"
        package_aoti(str(archive), kept)
        with zipfile.ZipFile(archive) as packed:
            # No loader reads these two, and they differ between builds of an equal library.
            varying = (".kernel_metadata.json", "/serialization_id")
            names = [name for name in packed.namelist() if not name.endswith(varying)]
            return package.pack({name: packed.read(name) for name in names})


def is_model_fault(error: BaseException) -> bool:
    """Whether the error would occur on every machine. In doubt, this machine is blamed."""
    cause = getattr(error, "inner_exception", error)
    lowering = (exc.LoweringException, exc.OperatorIssue, NotImplementedError, ModelFault)
    # The compiler has read torch's headers, so an error in the generated text is not its own.
    first_error = re.search(r"(\S*): (fatal )?error:", str(cause))
    is_bad_code = bool(first_error and not first_error[2] and _GENERATED.search(first_error[1]))
    # Inductor wraps what it raises while it works on a graph.
    is_refused = isinstance(cause, lowering) or (
        cause is not error and type(cause) is AssertionError
    )
    return is_bad_code or (is_refused and "memory" not in str(cause).lower())


def _configure(options: dict[str, object], *, required: bool = False) -> None:
    for name, value in options.items():
        section, _, option = name.rpartition(".")
        owner = getattr(config, section) if section else config
        if hasattr(owner, option):
            setattr(owner, option, value)
        elif required:
            refuse(f"lacks the Inductor option {name}")


def _as_method(function: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda self: function(self)


def _expand_indexes() -> None:
    """Has Inductor only expand its indexes. Simplifying them is a third of a dynamic build."""
    quicker = types.SimpleNamespace(**vars(sympy) | {"simplify": sympy.expand})
    for_speed(sizevars, "sympy", lambda _: quicker)


def _parse_each_size_once() -> None:
    """A saved program repeats a few sizes' texts thousands of times, and sympy parses slowly."""

    def remembering(parse: Callable[..., Any]) -> Callable[..., Any]:
        def parse_once(self: Any, expr_str: Any, hint: Any = None) -> Any:
            if type(expr_str) is not str:
                return parse(self, expr_str, hint)
            parsed = vars(self).setdefault("warmpipe_parsed", {})
            if (expr_str, hint) not in parsed:
                parsed[expr_str, hint] = parse(self, expr_str, hint)
            return parsed[expr_str, hint]

        return parse_once

    for_speed(GraphModuleDeserializer, "_parse_sym_expr", remembering)


def _know_that_slices_end() -> None:
    """Teaches Inductor that a dynamic size is below the open end of a slice such as `x[1:]`."""
    smaller = original(sizevars.SizeVarAllocator, "evaluate_min")

    def evaluate_min(self: Any, left: Any, right: Any) -> Any:
        return right if left == sys.maxsize else smaller(self, left, right)

    Patch(sizevars.SizeVarAllocator, "evaluate_min", evaluate_min)


def _leave_quotients_undecided() -> None:
    """Makes torch answer "unknown" where it can't bound a quotient of sizes, instead of raising.

    Inductor asks whether one stride divides another, as before a convolution of a padded video.
    """
    decide = original(symbolic_shapes, "_maybe_evaluate_static_worker")

    def decide_if_possible(*args: Any, **kwargs: Any) -> Any:
        try:
            return decide(*args, **kwargs)
        except ValueRangeError:
            return None

    Patch(symbolic_shapes, "_maybe_evaluate_static_worker", decide_if_possible)


def _use_isa(cpu_level: str) -> object:
    os.environ.pop("ATEN_CPU_CAPABILITY", None)
    kind = _VECTOR_ISAS.get(cpu_level)
    isas = [kind()] if kind else []
    if kind:
        Patch(kind, "__bool__", lambda self: True)
    Patch(cpu_vec_isa, "valid_vec_isa_list", lambda: isas)
    return next(iter(isas), None)
