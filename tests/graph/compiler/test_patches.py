"""Each patch of Inductor that saves build time still takes effect under this torch."""

import inspect

import pytest
from torch._inductor import sizevars
from torch._inductor.codegen import cpp_wrapper_cpu

import warmpipe
from support.graphs import library_of
from support.modules import inputs, net
from support.versions import IS_OLDEST_TORCH


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """A graph's library, and the C++ commands that made it."""
    folder = tmp_path_factory.mktemp("logged")
    compiler = folder / "compiler"
    compiler.write_text(
        f'#!/bin/sh\necho "$*" >> {folder}/log\nexec g++ -Werror=invalid-pch "$@"\n'
    )
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        cache = warmpipe.Cache(folder / "cache")
        library = library_of(cache, cache.compile(net(), inputs()))
    return library, (folder / "log").read_text().splitlines()


@pytest.mark.compiles
@pytest.mark.parametrize("source", ["wrapper.cpp", "kernel.cpp"])
def test_headers_are_precompiled(build, source):
    (command,) = (line for line in build[1] if source in line)
    assert "-include" in command.split()


@pytest.mark.compiles
def test_the_runtime_is_compiled_once_and_linked_in(build):
    (link,) = (line for line in build[1] if "wrapper.so" in line)
    assert "/common0.o" in link


@pytest.mark.compiles
def test_the_library_has_no_checks_of_its_inputs(build):
    assert b"unmatched dtype" not in build[0]
    assert "unmatched dtype" in inspect.getsource(cpp_wrapper_cpu)


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="it has nothing to save there")
def test_strides_are_still_found_by_simplifying():
    assert "sympy.simplify(" in inspect.getsource(sizevars)
