"""The runner of `tools/test-gpu first`: one step's trouble loses no other."""

import importlib
import json
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parent.parent / "tools/gpu"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs chains of `{name: code}`. Returns the lines of the results' file."""
    monkeypatch.syspath_prepend(TOOL)
    monkeypatch.setenv("PYTHONPATH", str(TOOL))
    monkeypatch.chdir(tmp_path)
    steps = importlib.import_module("steps")

    def run(*chains, shared=600):
        def step(name, code):
            return steps.Step(name, [sys.executable, "-c", f"from steps import *\n{code}"])

        runner = steps.Run(tmp_path / "out", tmp_path, steps.Limits(600, shared))
        runner.run([[step(*item) for item in chain.items()] for chain in chains])
        return [*map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())]

    return run


def statuses(lines):
    return {line["name"]: line["status"] for line in lines if "status" in line}


def test_results_outlive_a_step_that_fails_or_overruns(run, tmp_path):
    lines = run(
        {"fails": "report(a=1); 1 / 0", "follows": "have_machine_alone(); report(b=2)"},
        {"hangs": "have_machine_alone(1); report(c=3); time.sleep(500)"},
    )
    assert statuses(lines) == {"fails": "failed", "follows": "passed", "hangs": "overran"}
    for line in ({"name": "fails", "a": 1}, {"name": "follows", "b": 2}, {"name": "hangs", "c": 3}):
        assert line in lines
    assert "fails | ZeroDivisionError" in (tmp_path / "out/log.txt").read_text()


def test_a_step_that_never_ends_gives_the_machine_up(run):
    assert statuses(run({"hangs": "time.sleep(500)"}, shared=0.5)) == {"hangs": "overran"}


def test_a_step_is_alone_only_once_the_others_have_ended(run):
    wait = "while not Path({!r}).exists(): time.sleep(0.01)\n"
    busy = (
        "Path('began').touch()\n" + wait.format("asks") + "time.sleep(0.5); Path('ended').touch()"
    )
    timed = wait.format("began") + "Path('asks').touch(); have_machine_alone(); open('ended')"
    assert statuses(run({"busy": busy}, {"timed": timed})) == {"busy": "passed", "timed": "passed"}
