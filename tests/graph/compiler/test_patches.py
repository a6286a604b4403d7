"""Each patch of Inductor that saves build time still takes effect under this torch."""

import inspect
import subprocess

import pytest
from torch._inductor.codegen import cpp_wrapper_cpu

import warmpipe
from support import scripts
from support.graphs import library_of
from support.modules import inputs, net
from support.twins import Twins
from support.versions import IS_OLDEST_TORCH
from warmpipe.graph.compiler import client, headers


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """A graph's library and the C++ commands that made it, for two compiler processes in turn."""
    folder = tmp_path_factory.mktemp("logged")
    compiler, log, found = folder / "compiler", folder / "log", []
    compiler.write_text(f'#!/bin/sh\necho "$*" >> {log}\nexec g++ -H "$@" 2>> {folder}/headers\n')
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        patch.setenv("WARMPIPE_PREBUILT_DIR", str(folder / "prebuilt"))
        for name in ("first", "second"):
            cache = warmpipe.Cache(folder / name)
            library = library_of(cache, cache.compile(net(), inputs()))
            found.append((library, log.read_text().splitlines(), (folder / "headers").read_text()))
            client._keeper.stop()
            log.unlink()
            (folder / "headers").unlink()
        cache.prune(all=True)
    return found


@pytest.fixture
def build(builds):
    return builds[1]


@pytest.mark.compiles
def test_a_second_process_prepares_nothing_and_builds_the_same_library(builds):
    first, second = ([line for line in build[1] if "-MD" in line.split()] for build in builds)
    assert (len(first), len(second)) == (3, 0)
    assert builds[0][0] == builds[1][0]
    assert "bits/stl_vector.h" in builds[0][2]
    assert "bits/stl_vector.h" not in builds[1][2], "a kept header was parsed again"


def test_the_runtime_needs_no_regular_expressions():
    (header,) = headers.lighter_headers().values()
    assert "regex" not in header


@pytest.mark.compiles
def test_kernels_that_are_compiled_in_pieces_make_one_library(tmp_path):
    """As on a machine with many cores. The child reads `sitecustomize`."""
    (tmp_path / "sitecustomize.py").write_text(
        "from warmpipe.graph.compiler import cxx\n"
        "cxx._PIECE_CHARACTERS, cxx.capacity.cores = 1, lambda: 4\n"
        "split = cxx._split_off\n"
        f"cxx._split_off = lambda *a: [open('{tmp_path}/split', 'w') and p for p in split(*a)]\n"
    )
    client._keeper.stop()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        Twins(net, lambda module: module(*inputs()), cache_dir=tmp_path / "cache").agree()
    client._keeper.stop()
    assert (tmp_path / "split").exists()


SHORTCUTS = """
    import cProfile, io, sympy
    from torch._inductor import lowering, sizevars
    from warmpipe.graph.compiler import inductor
    from warmpipe.graph.tracing.isolation import confined_to_this_thread

    def calls(name, action):
        with cProfile.Profile() as profile:
            action()
        return sum(e.callcount for e in profile.getstats() if name in str(e.code))

    def export():
        return torch.export.export(torch.nn.SiLU(), (torch.ones(2),), strict=False)

    def traces():
        return sum(bool(node.meta.get("stack_trace")) for node in export().graph.nodes)

    def in_the_parent():
        saving = calls("object canonicalize", lambda: torch.export.save(export(), io.BytesIO()))
        return {"saving": saving, "stack traces in the parent": traces()}

    def in_the_child():
        i, n = sympy.Dummy(integer=True), sympy.Dummy(integer=True)
        return {"indexes": calls("simplify/simplify.py", lambda: sizevars.stride_at(i * n, i))}

    before = in_the_parent() | in_the_child()
    with confined_to_this_thread():
        after = in_the_parent()
    inductor._expand_indexes()
    in_the_child()
    report(before=before, after=after | in_the_child())
"""


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="it has less to save there")
def test_each_shortcut_spares_work_that_torch_would_do():
    found = scripts.run(SHORTCUTS)
    assert all(found["before"].values()), found["before"]
    assert not any(found["after"].values()), found["after"]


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
def test_the_library_names_torchs_own(build, tmp_path):
    (tmp_path / "graph.so").write_bytes(build[0])
    assert b"[libtorch_cpu.so]" in subprocess.check_output(["readelf", "-d", tmp_path / "graph.so"])


@pytest.mark.compiles
def test_only_the_wrapper_is_compiled_as_the_older_standard(build):
    older = [line for line in build[1] if "-std=c++17 -include" in line]
    assert ["wrapper.cpp" in line for line in older] == [True]


@pytest.mark.compiles
@pytest.mark.wide
def test_a_wrapper_that_needs_the_newer_standard_gets_it(tmp_path, monkeypatch):
    compiler, refused = tmp_path / "compiler", tmp_path / "refused"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *wrapper.cpp*"-std=c++17 -include"*)\n'
        f'touch {refused}; exit 1;; esac\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", "off")
    Twins(net, lambda module: module(*inputs()), cache_dir=tmp_path / "cache").agree()
    client._keeper.stop()
    assert refused.exists()


@pytest.mark.compiles
def test_the_library_has_no_checks_of_its_inputs(build):
    assert b"unmatched dtype" not in build[0]
    assert "unmatched dtype" in inspect.getsource(cpp_wrapper_cpu)
