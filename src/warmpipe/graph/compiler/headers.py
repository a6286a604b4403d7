"""AOTInductor's C++ runtime: the headers and the code that every graph's library needs."""

from pathlib import Path
from typing import NamedTuple

import torch

WRAPPER_HEADER = "torch/csrc/inductor/aoti_include/{}.h"
KERNEL_HEADER = "torch/csrc/inductor/cpp_prefix.h"

_TORCH = Path(torch.__file__).parent
# Inductor pastes this into each wrapper, where it is most of a small graph's build time.
_CODE = _TORCH / "_inductor/codegen/aoti_runtime/interface.cpp"
_MODEL_BASE = "torch::aot_inductor::AOTInductorModelBase<torch::aot_inductor::AOTInductorModel>"

_CONTAINER = "model_container.h"  # Only the common code uses it, and it is slow to compile.

# GCC would declare the instructions of every x86 CPU, though it can use only those of the level.
_INTRINSICS = {
    "1": "x86gpr mm xmm emm pmm tmm smm avx avx2 fma f16c",
    "defined(__AVX512F__)": "avx512f avx512cd avx512vl avx512bw avx512dq avx512vlbw avx512vldq",
}


class CommonCode(NamedTuple):
    """Text that every graph's source repeats, and a template that every graph instantiates."""

    text: str
    template: str

    def definition(self) -> str:
        # It would print a line for each bad request, whose caller gets eager code's own error.
        quiet = self.text.replace("std::cerr <<", "if (false) std::cerr <<")
        return f"{quiet}\ntemplate class {self.template};\n"

    def declaration(self) -> str:
        lines = (line for line in self.text.splitlines() if _CONTAINER not in line)
        includes = [line for line in lines if line.startswith("#include")]
        return "\n".join([*includes, f"extern template class {self.template};"])


def common_code() -> CommonCode | None:
    return CommonCode(_CODE.read_text().strip(), _MODEL_BASE) if _CODE.exists() else None


def header_to_precompile(name: str) -> str:
    """Its text. If a compiler or a torch can't do with so few intrinsics, no command uses it."""
    lines = [
        "#if defined(__x86_64__) && !defined(__clang__) && __has_include(<x86gprintrin.h>)",
        "#define _IMMINTRIN_H_INCLUDED",
        "#define _X86INTRIN_H_INCLUDED",
    ]
    for condition, kinds in _INTRINSICS.items():
        includes = (f"#include <{kind}intrin.h>" for kind in kinds.split())
        lines += [f"#if {condition}", *includes, "#endif"]
    return "\n".join([*lines, "#endif", f"#include <{name}>", ""])
