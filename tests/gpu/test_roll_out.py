"""The way from a recorded program to a fresh node, and the other features of a fleet, on a GPU."""

import json
import os
import shutil
import sys

import diffusers
import pytest
import torch
import transformers

import warmpipe
from support import gpu, models, scripts
from support.gpu_memory import peak_of, settle
from warmpipe.graph.fingerprint.fingerprint import Fingerprint
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.plan.loading import weightless

pytestmark = [pytest.mark.gpu, pytest.mark.compiles]

APP = """
import sys, diffusers, torch
from support import models
from support.gpu_memory import MARGIN, limited_to, taken
pipe = diffusers.DiffusionPipeline.from_pretrained("sd").to("cuda", torch.float16)
with taken(4 << 30), limited_to((4 << 30) * MARGIN):
    torch.save(models.picture(pipe), sys.argv[1])
"""


def test_record_build_without_weights_and_pass_the_gate(tmp_path):
    def machine(cache, **settings):
        common = {"cwd": tmp_path, "WARMPIPE_CACHE_DIR": tmp_path / cache}
        return lambda *words, **more: scripts.cachectl(*words, **common | settings | more)

    models.stable_diffusion().save_pretrained(tmp_path / "sd")
    (tmp_path / "app.py").write_text(APP)
    old = machine("old", WARMPIPE_ON_MISS="eager")
    old("run", "--", sys.executable, "app.py", "eager.pt")
    (tmp_path / "plan.toml").write_text(old("plan").stdout)

    builder = machine("builder")
    shutil.copytree(tmp_path / "sd", tmp_path / "weights")
    for file in tmp_path.glob("sd/*/*.safetensors"):
        file.unlink()
    builder("keygen", "team")
    builder("build", "--plan", "plan.toml", "--no-weights", "--lock", "warmpipe.lock")
    builder("push", "./remote", "--lock", "warmpipe.lock", "--sign-key", "team")
    shutil.copytree(tmp_path / "weights", tmp_path / "sd", dirs_exist_ok=True)

    trust = {"WARMPIPE_TRUST_KEYS": tmp_path / "team.pub"}
    node = machine("node", WARMPIPE_ON_MISS="raise", **trust, **scripts.NO_COMPILER)
    node("pull", "./remote", "--lock", "warmpipe.lock")
    assert json.loads(node("check", "--lock", "warmpipe.lock", "--json").stdout)["ok"]
    if "CUDA_STAND_IN" in os.environ:
        refusal = node("check", "--lock", "warmpipe.lock", status=1, CUDA_STAND_IN_DRIVER=11080)
        assert "this node has one for CUDA 11.8\nUpgrade NVIDIA's driver" in refusal.stderr
    node("run", "--", sys.executable, "app.py", "compiled.pt")
    pictures = [torch.load(tmp_path / f"{way}.pt") for way in ("compiled", "eager")]
    assert pictures[1].std() > 0.01
    torch.testing.assert_close(*pictures, atol=0.02, rtol=0)
    totals = warmpipe.Cache(tmp_path / "node").stats()
    assert {each.outcome for each in totals.calls} == {"compiled"}
    assert [(each.outcome, each.times) for each in totals.comparisons] == [("agreed", 1)] * 2


def test_a_made_up_text_encoder_takes_little_memory_and_has_the_real_ones_key(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=512, d_ff=2048, num_layers=24)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    real = transformers.T5EncoderModel.from_pretrained(str(tmp_path), dtype=torch.float16).cuda()
    before, size = settle(), sum(weight.nbytes for weight in real.parameters())
    arguments = type(real), "text_encoder", str(tmp_path), torch.float16, "cuda"
    peak, made = peak_of(lambda: weightless.made_up_model(*arguments).cuda())
    assert peak - before < size / 4
    assert all(weight.is_cuda and weight.any() for weight in made.parameters())
    keys = [Fingerprint(model, model.forward, CONVENTIONS).key for model in (made, real)]
    assert keys[0] == keys[1]


VIDEO = """
    import diffusers
    from support import models, parallel
    from support.gpu_memory import MARGIN, limited_to, taken
    call = parallel.pipeline("wan")[1]
    call["prompt_embeds"] = call["prompt_embeds"].cuda()
    load = diffusers.WanPipeline.from_pretrained
    pipe, plain = (load("wan", text_encoder=None, tokenizer=None).to("cuda") for _ in range(2))
    cached = warmpipe.attach(pipe, on_miss="raise", mode="reduce-overhead")
    calls = [call | {"num_frames": frames} for frames in (5, 9)]
    with taken(4 << 30), limited_to((4 << 30) * MARGIN):
        errors = [distance(models.picture(pipe, **c), models.picture(plain, **c)) for c in calls]
    report(cached, error=max(errors), states=[each.state for each in cached.report()])
"""


def test_a_range_of_frames_and_a_vae_that_carries_state(tmp_path):
    models.wan(16).save_pretrained(tmp_path / "wan")
    job = "./wan", "--size", 16, "--no-guidance", "--shapes", f"prompt_embeds=1x8x{models.WIDTH}"
    call = "--arg", "num_inference_steps=2", "--arg", "num_frames=7", "--range", "frames=5:9:2"
    here = {"cwd": tmp_path, "WARMPIPE_CACHE_DIR": "cache"}
    scripts.cachectl("build", *job, *call, "--no-weights", **here)
    assert len(warmpipe.Cache(tmp_path / "cache").entries(filters=["component=transformer"])) == 1
    ran = scripts.run(VIDEO, **here, **scripts.NO_COMPILER)
    assert (ran["states"], ran["eager_calls"]) == (["whole", "whole", "unused"], 0)
    assert (ran["error"] < 2e-3, ran["uncaptured_calls"]) == (True, 0)


def test_another_key_with_the_same_program_needs_no_compiler(shared_cache, monkeypatch):
    def relabelled():
        module = gpu.net()
        module.note = "no code reads this"
        return module

    gpu.twins(shared_cache).agree()
    monkeypatch.setenv("CXX", "/bin/false")
    twins = gpu.twins(shared_cache, relabelled, mode="reduce-overhead")
    rise = twins.agree()
    assert (rise.compiles, rise.reuses, gpu.way(twins.agree(scale=2.0))) == (0, 1, "replayed_calls")


@pytest.mark.wide
def test_a_step_cache_is_served_in_parts(shared_cache):
    def make():
        pipe = models.flux(1, 2).to("cuda")
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
        return pipe

    def run(pipe, seed):
        arguments = models.embedded_prompt() | {"num_inference_steps": 3}
        arguments |= {name: value.cuda() for name, value in arguments.items() if "embeds" in name}
        return models.picture(pipe, seed, **arguments)

    twins = gpu.twins(shared_cache, make, run, components=["transformer"], mode="reduce-overhead")
    twins.agree(seed=0)
    assert gpu.way(twins.agree(seed=1)) == "replayed_calls"
    assert [each.state for each in twins.cached.report()] == ["parts"]
