"""Graphs are compiled side by side, and one that fails takes no other with it."""

import json
import os
from unittest.mock import Mock

import pytest
import torch
from click.testing import CliRunner

import warmpipe
from support import scripts
from support.forks import failing
from support.models import Pair
from support.modules import stack, stack_input
from support.twins import Twins
from warmpipe.cli.app import app
from warmpipe.graph.compiler import client

pytestmark = pytest.mark.compiles


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """Compiles a graph only once two are under way, and kills the child that has `$FATAL`."""
    script = tmp_path_factory.mktemp("meeting") / "g++"
    script.write_text(
        """#!/bin/sh
        for word; do case $word in *.kernel.cpp) source=$word ;; esac; done
        if [ -n "$source" ]; then
            touch "$MEETING/$PPID"
            for _ in $(seq 1200); do [ "$(ls "$MEETING" | wc -l)" -ge 2 ] && break; sleep 0.1; done
            [ "$(ls "$MEETING" | wc -l)" -ge 2 ] || touch "$MEETING/../alone"
            [ -n "$FATAL" ] && grep -q "$FATAL" "$source" && kill -9 $PPID
        fi
        exec g++ "$@"
        """
    )
    script.chmod(0o755)
    return script


@pytest.fixture
def meeting(compiler, tmp_path, monkeypatch):
    client._keeper.stop()  # A kept child would go to an earlier test's meeting.
    (tmp_path / "meeting").mkdir()
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MEETING", str(tmp_path / "meeting"))
    monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", str(compiler.parent / "prebuilt"))
    yield
    assert not (tmp_path / "alone").exists()


def set_apart(module):
    """Gives a module another structure, and so a graph of its own."""
    module.add_module("spare", torch.nn.Linear(2, 2).eval())
    return module


@pytest.mark.wide
def test_a_plans_variants_are_built_at_once_and_a_failed_one_loses_no_other(meeting, tmp_path):
    job = "--factory", "support.models:Pair", "--components", "first", "--device", "cpu"
    options = "--batch", 1, "--batch", 37, "--batch", 2, "--cache-dir", tmp_path / "cache", "--json"
    done = scripts.cachectl("build", *job, *options, "--jobs", 2, status=1, FATAL="(37L)")
    report = json.loads(done.stdout)
    assert [graph["compiled"] for graph in report["graphs"]] == [True, True]
    (problem,) = report["problems"]
    assert "37" in problem["job"]
    assert "killed" in problem["message"]
    cache = warmpipe.Cache(tmp_path / "cache")
    assert (len(cache.entries()), cache.stats().hits) == (2, 0)


def test_a_graph_that_a_full_disk_refuses_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing())
    monkeypatch.setattr(client, "compile_program", compiler := Mock(wraps=client.compile_program))
    job = "--factory", "support.models:Pair", "--components", "first", "--device", "cpu"
    done = CliRunner().invoke(app, ["build", *job, "--cache-dir", str(tmp_path), "--jobs", "2"])
    assert done.exit_code == 1 and "No space left" in done.output
    assert compiler.call_count == 1


def test_warm_builds_a_pipelines_graphs_at_once(meeting, tmp_path):
    options = {"cache_dir": tmp_path / "cache", "components": ["first", "second"], "jobs": 2}
    twins = Twins(Pair, lambda pipe: pipe(), **options)
    twins.cached.warm()
    assert (twins.cached.stats.compiles, twins.cached.stats.eager_calls) == (2, 0)
    assert len(client._keeper.children) == 1
    twins.same_graph()


@pytest.mark.wide
def test_dynamic_graphs_that_are_built_at_once_serve_other_sizes(meeting, tmp_path):
    def make():
        pipe = Pair()
        set_apart(pipe.second)
        return pipe

    options = {"cache_dir": tmp_path / "cache", "components": ["first", "second"], "jobs": 2}
    twins = Twins(make, lambda pipe, batch: pipe(batch), dynamic=True, **options)
    twins.cached.warm(2)
    assert (twins.cached.stats.compiles, twins.cached.stats.eager_calls) == (2, 0)
    twins.same_graph(batch=2)
    twins.same_graph(batch=5)


@pytest.mark.wide
@pytest.mark.parametrize("regional", [True, False], ids=["by choice", "for want of a whole graph"])
def test_unlike_parts_are_built_at_once_and_equal_ones_once(meeting, tmp_path, regional):
    def make():
        module = stack(moody=not regional)
        module._repeated_blocks = ["Block"]
        module.blocks.append(set_apart(stack(seed=1).blocks[0]))
        return module

    options = {"cache_dir": tmp_path / "cache", "regional": regional, "jobs": 2}
    twins = Twins(make, lambda module: module(stack_input()), **options)
    with torch.no_grad():
        twins.cached.warm(stack_input())
    assert twins.cached.stats.compiles == 2
    rise = twins.agree()
    assert (rise.compiles, rise.loads, rise.compiled_calls) == (0, 0, 4 if regional else 3)
