"""`tools/test-models`, on a checkout of models that misbehave."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.scripts import environment

TOOL = Path(__file__).parent.parent / "tools/models/main.py"
MODELS = """
import os, time, torch
from diffusers.utils.import_utils import is_something_new_available

class Good(torch.nn.Linear):
    def forward(self, input):
        return super().forward(input).tanh()

class Crashes(Good):
    def forward(self, input):
        os._exit(7)

class Hangs(Good):
    def forward(self, input):
        time.sleep(600)

class Fickle(Good):
    def __call__(self, input):
        return super().__call__(input) * (2 if "forward" in vars(self) else 1)

class TestOlderStyle:
    model_class = Good

    def prepare_init_args_and_inputs_for_common(self):
        return {"in_features": 4, "out_features": 4}, {"input": torch.randn(2, 4)}

for cls in (Crashes, Hangs, Fickle):
    globals()[f"Test{cls.__name__}"] = type("Test", (TestOlderStyle,), {"model_class": cls})
"""


@pytest.mark.wide
@pytest.mark.compiles
def test_each_model_gets_its_row_and_a_run_resumes(tmp_path):
    (tmp_path / "tests/models").mkdir(parents=True)
    (tmp_path / "tests/__init__.py").touch()
    (tmp_path / "tests/testing_utils.py").touch()
    (tmp_path / "tests/models/test_some.py").write_text(MODELS)

    def run(*options):
        command = [sys.executable, TOOL, tmp_path, "--out", tmp_path / "out", "--jobs", "1"]
        return subprocess.run(
            [*command, *options], env=environment(), capture_output=True, text=True
        )

    assert run("--only", "Hangs", "--timeout", "1").returncode == 1
    whole = run()
    assert whole.returncode == 1
    assert "[3/3]" in whole.stderr
    for row in (
        "| Crashes | CRASHED |  |  |  | its process ended with status 7 |",
        "| Fickle | WRONG |",
        "| Good | right | whole | 100% | 1 |  |",
        "| Hangs | TIMED OUT |",
    ):
        assert row in whole.stdout
