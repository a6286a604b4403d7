"""Drives AOTInductor. Only the compiler child imports this, so it may patch Inductor freely."""

import functools
import importlib
import os
import shutil
import sys
import types
import typing
import zipfile
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._inductor import (
    aot_compile,
    config,
    cpp_builder,
    cpu_vec_isa,
    dtype_propagation,
    exc,
    sizevars,
)
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.package.package import package_aoti

from warmpipe import package
from warmpipe.conditions import Expression
from warmpipe.graph import internals, switches
from warmpipe.graph.compiler.cxx import CommonCode, Cxx
from warmpipe.graph.compiler.protocol import Job
from warmpipe.graph.failures import ModelFault
from warmpipe.graph.tracing import shapes

_OPTIONS = {
    "aot_inductor.package": True,
    # The wrapper only calls kernels. Optimizing it takes long and gains nothing.
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.precompile_headers": False,
    # Round where eager code rounds: a bfloat16 timestep must not be more exact than it was.
    "emulate_precision_casts": True,
    # Use as many threads as the caller has, with loops split finely enough for many.
    "cpp.dynamic_threads": True,
    "cpp.threads": 32,
    "cpp.min_chunk_size": 32,
    "cpp.vec_isa_ok": True,
    "compile_threads": 1,
    "size_asserts": False,
}

# Inductor would probe the builder's CPU, and use extensions that no level names.
_VECTOR_ISAS = {
    "x86-64-v4": cpu_vec_isa.VecAVX512,
    "x86-64-v3": cpu_vec_isa.VecAVX2,
    "armv8-a": cpu_vec_isa.VecNEON,
}

_WRAPPER_HEADERS = [
    "torch/csrc/inductor/aoti_include/cpu.h",
    "torch/csrc/inductor/aoti_runtime/model_container.h",
]
_KERNEL_HEADERS = ["torch/csrc/inductor/cpp_prefix.h"]
# Inductor pastes its runtime into each wrapper, where it is most of a small graph's build time.
_RUNTIME = Path(cpp_builder.__file__).parent / "codegen/aoti_runtime/interface.cpp"
_MODEL_BASE = "torch::aot_inductor::AOTInductorModelBase<torch::aot_inductor::AOTInductorModel>"

_SOURCE_SUFFIXES = (".cpp", ".h", ".cu", ".o", ".txt")


class Inductor:
    def __init__(self, cpu_level: str, folder: Path) -> None:
        self._output = folder / "output"
        for name, value in _OPTIONS.items():
            _configure(name, value)
        _use_isa(cpu_level)
        # The program's reader works out a class's hints anew for each of its many thousand objects.
        typing.get_type_hints = _memoized(typing.get_type_hints)
        # Our checks come before the library's, which take more C++ than the model does.
        CppWrapperCpu.generate_input_output_runtime_checks = _no_input_checks  # type: ignore[method-assign]
        # A singleton that sets itself up again each time it is asked for, at every operation.
        handler: Any = dtype_propagation.DtypePropagationOpsHandler
        handler.__init__ = functools.cache(handler.__init__)
        # Finding strides takes a quarter of a dynamic build. Indexes need no more than expanding.
        indexes: Any = sizevars
        indexes.sympy = types.SimpleNamespace(**vars(sympy) | {"simplify": sympy.expand})
        local_paths = Path(torch.__file__).parent, Path(sys.base_prefix)
        self._cxx = Cxx(cpu_level, folder, local_paths, cpp_builder.run_compile_cmd)
        cpp_builder.run_compile_cmd = self._cxx.run
        self._prepare_cxx()
        importlib.import_module("torch._inductor.compile_fx")  # While the parent is tracing.

    def _prepare_cxx(self) -> None:
        wrapper, kernels = self._cxx_command(is_wrapper=True), self._cxx_command(is_wrapper=False)
        self._cxx.prepare_headers(_WRAPPER_HEADERS, wrapper)
        self._cxx.prepare_headers(_KERNEL_HEADERS, kernels)
        if _RUNTIME.exists():
            self._cxx.prepare_code(CommonCode(_RUNTIME.read_text().strip(), _MODEL_BASE), wrapper)

    def _cxx_command(self, *, is_wrapper: bool) -> str:
        options = cpp_builder.CppTorchDeviceOptions(
            vec_isa=cpu_vec_isa.pick_vec_isa(),
            device_type="cpu",
            aot_mode=True,
            compile_only=True,
            min_optimize=is_wrapper,
        )
        builder = cpp_builder.CppBuilder("any", "any.cpp", options, str(self._output))
        return builder.get_command_line()

    def compile(self, job: Job, program_file: Path) -> tuple[bytes, list[Expression]]:
        device = torch.device(job.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        switches.apply_to_process(job.switches, device.type)
        try:
            with (
                torch.no_grad(),
                switches.autocast(job.switches, device.type),
                internals.size_one_is_not_special(job.dynamic),
            ):
                program = torch.export.load(program_file)
                inputs = shapes.user_inputs(program)
                options = {"aot_inductor.output_path": str(self._output)}
                files: Any = aot_compile(
                    program.module(check_guards=False), tuple(inputs), options=options
                )
            conditions = shapes.size_conditions(dict(zip(job.tensors, inputs, strict=False)))
            return self._package(files), conditions
        finally:
            self._cxx.wait()
            shutil.rmtree(self._output, ignore_errors=True)

    def _package(self, files: list[str]) -> bytes:
        """Leaves out the sources, which are large and hold local paths."""
        kept: list[Any] = [file for file in files if not file.endswith(_SOURCE_SUFFIXES)]
        for file in files:
            if file.endswith("wrapper.cpp"):  # torch 2.11's public loader goes by this file's name.
                Path(file).write_text("")
                kept.append(file)
        archive = self._output / "model.pt2"
        package_aoti(str(archive), kept)
        with zipfile.ZipFile(archive) as packed:
            return package.pack({name: packed.read(name) for name in packed.namelist()})


def is_model_fault(error: BaseException) -> bool:
    """Only what would fail on every machine. In doubt, it is this machine's trouble."""
    cause = getattr(error, "inner_exception", error)
    lowering = (exc.LoweringException, exc.OperatorIssue, NotImplementedError, ModelFault)
    return isinstance(cause, lowering) and "memory" not in str(cause).lower()


def _configure(name: str, value: object) -> None:
    section, _, option = name.rpartition(".")
    owner = getattr(config, section) if section else config
    if hasattr(owner, option):  # Older versions lack some of those that only save time.
        setattr(owner, option, value)


def _use_isa(cpu_level: str) -> None:
    os.environ.pop("ATEN_CPU_CAPABILITY", None)
    kind: Any = _VECTOR_ISAS.get(cpu_level)
    isas = [kind()] if kind else []
    if kind:
        kind.__bool__ = lambda _: True
    cpu_vec_isa.valid_vec_isa_list = lambda: isas  # type: ignore[assignment]


def _memoized(get_type_hints: Any) -> Any:
    known: dict[type, Any] = {}

    def get(subject: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(subject, "__module__", "") != "torch._export.serde.schema":
            return get_type_hints(subject, *args, **kwargs)
        if subject not in known:
            known[subject] = get_type_hints(subject, *args, **kwargs)
        return known[subject]

    return get


def _no_input_checks(wrapper: Any) -> None:
    wrapper.prefix.splice(
        "static bool _check_aoti_runtime_check_inputs_env() { return false; }\n"
        "static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}"
    )
