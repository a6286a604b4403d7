"""Compilers with launchers and flags, and paths that a shell would take apart."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from support import scripts
from warmpipe.errors import CompileError, StoreError
from warmpipe.store import doctor
from warmpipe.store.tree import Tree
from warmpipe.system.scratch import Scratch
from warmpipe.system.toolchain import require_c_compiler, require_compiler

ODD = """my "files", it's $HOME \\ é日本"""


@pytest.fixture
def odd(tmp_path):
    """A folder of an odd name, with a compiler in it."""
    folder = tmp_path / ODD
    folder.mkdir()
    (folder / "c++").symlink_to(shutil.which("g++"))
    return folder


@pytest.mark.compiles
def test_a_build_where_everything_is_odd(odd):
    # The links put torch where a virtual environment of that name would have it.
    for name in ("torch", "torchgen"):
        (odd / name).symlink_to(Path(torch.__file__).parent.with_name(name))
    built = scripts.run(
        """
        from support.graphs import library_of
        from support.modules import inputs, net
        cached = warmpipe.attach(module := net())
        error = distance(module(*inputs()), net()(*inputs()))
        cache = warmpipe.Cache()
        library = library_of(cache, *cache.entries())
        report(cached, error=error, torch=torch.__file__, has_path=b"$HOME" in library)
        """,
        cwd=odd,
        TMPDIR=odd,
        WARMPIPE_CACHE_DIR=odd / "cache",
        CXX=f"env -u UNUSED {shlex.quote(str(odd / 'c++'))} -pipe -O0",
    )
    assert (built["compiles"], built["compiled_calls"]) == (1, 1), built["log"]
    assert built["error"] < 1e-5
    assert built["torch"].startswith(str(odd))
    assert not built["has_path"]


@pytest.mark.parametrize(
    ("variable", "require"), [("CXX", require_compiler), ("CC", require_c_compiler)]
)
@pytest.mark.parametrize("command", ["{odd}/c++", "./c++", "nice -n 1 ./c++ -Wall", " env g++ "])
def test_a_command_runs_as_one_program_from_any_folder(
    odd, monkeypatch, variable, require, command
):
    monkeypatch.chdir(odd)
    monkeypatch.setenv(variable, command.format(odd=odd))
    require().write_script(odd / "script")
    ran = subprocess.run([odd / "script", "-dumpversion"], cwd="/", capture_output=True)
    assert ran.stdout == subprocess.check_output(["g++", "-dumpversion"])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("g++ -ffast-math", "the flag -ffast-math"),
        ("env g++ -pipe -march=native", "the flag -march=native"),
        ("g++ -Ofast", "the flag -Ofast"),
        ("g++ -mavx512f", "the flag -mavx512f"),
        ("g++ -Wp,-ffast-math", "the flag -Wp,-ffast-math"),
        ("g++ @/dev/null", "the flag @/dev/null"),
        ("no-such-launcher g++", "no-such-launcher was not found"),
        ("env no-such-g++", "env no-such-g++ does not run"),
        ("env 'g++", "No closing quotation"),
    ],
)
def test_the_build_and_the_doctor_refuse_alike(tmp_path, monkeypatch, command, cause):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(CompileError, match="CXX") as refusal:
        require_compiler()
    assert cause in str(refusal.value)
    (check,) = (each for each in doctor.examine(Tree(tmp_path)) if each.name == "compiler")
    assert check.status == "warning"
    assert str(refusal.value) in check.detail


def test_a_temporary_folder_that_the_loader_would_rename_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_TMPDIR", str(tmp_path / "my $LIB"))
    with pytest.raises(StoreError, match=r"replace \$LIB .*WARMPIPE_TMPDIR"):
        Scratch()


def test_a_compiler_that_failed_once_is_asked_again(tmp_path, monkeypatch):
    compiler = tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\ntest -e {tmp_path}/mended && exec g++ "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(CompileError, match="does not run"):
        require_compiler()
    (tmp_path / "mended").touch()
    assert require_compiler().words == (str(compiler),)


@pytest.mark.compiles
def test_a_build_in_a_process_with_many_open_files(tmp_path):
    script = """
        import os, resource
        from support.modules import inputs, net
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        while os.open(os.devnull, os.O_RDONLY) < 1100:
            pass
        cached = warmpipe.attach(module := net(), cache_dir=sys.argv[1])
        module(*inputs())
        report(cached)
    """
    built = scripts.run(script, tmp_path)
    assert (built["compiles"], built["compiled_calls"]) == (1, 1), built["log"]
