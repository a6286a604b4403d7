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

_DEVICE_BY_REGEX = """\
  std::regex re("(cpu|cuda|xpu|mps)(:([0-9]+))?");
  std::smatch sm;
  bool matched = std::regex_match(device_str, sm, re);
"""
_DEVICE_BY_COLON = """\
  struct Part { std::string text; bool matched; const std::string& str() { return text; } };
  const size_t colon = device_str.find(':');
  const Part kind{device_str.substr(0, colon), true};
  Part sm[4] = {{}, kind, {}, {device_str.substr(colon + 1), colon != std::string::npos}};
  const bool matched = true;
"""
_INCLUDED_BY_REGEX = ("algorithm", "cstring", "deque", "functional", "map", "memory", "sstream")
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


def lighter_headers() -> dict[str, str]:
    """Headers to use in place of torch's, by name.

    One reads a device's name with `std::regex`, whose code would be a third of an entry's size.
    """
    includes = "\n".join(f"#include <{name}>" for name in _INCLUDED_BY_REGEX)
    top = _TORCH / "include"
    headers = {path: path.read_text() for path in top.glob("torch/csrc/inductor/aoti_runtime/*.h")}
    return {
        str(path.relative_to(top)): text.replace(_DEVICE_BY_REGEX, _DEVICE_BY_COLON).replace(
            "#include <regex>", includes
        )
        for path, text in headers.items()
        if _DEVICE_BY_REGEX in text and text.count("std::regex ") == 1
    }
