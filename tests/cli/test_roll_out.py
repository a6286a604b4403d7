"""The README's roll-out, from a program that knows nothing of warmpipe to a fresh node."""

import json
import os
import shutil
import sys
import tomllib

import numpy
import pytest

import warmpipe
from support import models, scripts

APP = sys.executable, scripts.TESTS / "support/plain_app.py"


@pytest.mark.compiles
@pytest.mark.wide
@pytest.mark.parametrize("model", ["small", "published"])
def test_record_plan_build_pull_and_check(model, tmp_path, request):
    if model == "small":
        models.ddpm().save_pretrained(name := tmp_path / "ddpm")
    else:
        name = request.getfixturevalue("ddpm_name")

    def machine(cache, **settings):
        common = {"cwd": tmp_path, "MODEL": name, "WARMPIPE_CACHE_DIR": tmp_path / cache}
        return lambda *words, **more: scripts.cachectl(*words, **common | settings | more)

    old = machine("old", WARMPIPE_ON_MISS="eager")
    old("run", "--", *APP, "eager.npy", 1)
    (tmp_path / "plan.toml").write_text(plan := old("plan").stdout)
    assert "# 2 calls\n" in plan

    builder = machine("builder")
    builder("keygen", "team")
    if model == "small":  # The builder has the configs alone.
        shutil.copytree(name, tmp_path / "weights")
        os.remove(name / "unet/diffusion_pytorch_model.safetensors")
    builder("build", "--plan", "plan.toml", "--no-weights", "--lock", "warmpipe.lock")
    builder("push", tmp_path / "remote", "--lock", "warmpipe.lock", "--sign-key", "team")
    if model == "small":
        shutil.copytree(tmp_path / "weights", name, dirs_exist_ok=True)
    (locked,) = tomllib.loads((tmp_path / "warmpipe.lock").read_text())["entry"]

    trust = {"WARMPIPE_TRUST_KEYS": tmp_path / "team.pub"}
    node = machine("node", WARMPIPE_ON_MISS="raise", **trust, **scripts.NO_COMPILER)
    assert "is not in" in node("check", "--lock", "warmpipe.lock", status=1).stderr
    node("pull", tmp_path / "remote", "--lock", "warmpipe.lock")
    assert json.loads(node("check", "--lock", "warmpipe.lock", "--json").stdout)["ok"]
    node("run", "--", *APP, "compiled.npy")
    pictures = [numpy.load(tmp_path / f"{way}.npy") for way in ("compiled", "eager")]
    assert pictures[1].std() > 0.01
    numpy.testing.assert_allclose(*pictures, atol=2e-3)
    totals = warmpipe.Cache(tmp_path / "node").stats()
    assert [(each.outcome, each.times) for each in totals.calls] == [("compiled", 2)]
    assert [(each.outcome, each.times) for each in totals.comparisons] == [("agreed", 1)]
    assert (totals.hits, totals.compiles) == (1, 0)
    calls, _, comparisons = node("stats").stdout.partition("COMPARISONS")
    assert "agreed" in comparisons and "agreed" not in calls
    if model == "published":  # A Hub model's revision is known without its weights.
        assert [entry.id for entry in warmpipe.Cache(tmp_path / "node").entries()] == [locked["id"]]
        builder("check", "--plan", "plan.toml", "--no-weights", **scripts.NO_COMPILER)


@pytest.mark.wide
@pytest.mark.compiles
def test_two_builders_write_the_same_lock_file(tmp_path):
    models.ddpm().save_pretrained(tmp_path / "ddpm")
    for name in ("first", "second"):
        job = "ddpm", "--no-weights", "--arg", "num_inference_steps=2", "--device", "cpu"
        scripts.cachectl("build", *job, "--lock", f"{name}.lock", "--cache-dir", name, cwd=tmp_path)
    assert (tmp_path / "first.lock").read_text() == (tmp_path / "second.lock").read_text()
