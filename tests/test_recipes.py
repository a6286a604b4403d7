"""The recipes of docs/setups.md, run as they are printed, on small random models.

test_docs.py runs the examples that need no set-up, which are marked `python` and not `py`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import transformers

import warmpipe
from support import in_parts, models, scripts
from support.twins import distance

ROOT = Path(__file__).parent.parent
SETUPS = ROOT / "docs/setups.md"
SIZES, LORAS, PARTS = "One graph for many sizes", "A LoRA for each request", "Serving in parts"
compiles = pytest.mark.compiles


def sections(page):
    _, *pieces = re.split(r"(?m)^##? (\w.*)\n(?=\n)", page.read_text())
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def recipes(heading, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", sections(SETUPS)[heading])


def run(code, **names):
    """Runs Python that is given these names, and returns all of its names."""
    names |= {"torch": torch, "warmpipe": warmpipe}
    exec(code, names)  # noqa: S102
    return names


def run_in_a_shell(commands):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command, environment = ["sh", "-ec", commands], scripts.environment(PATH=path)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr


@pytest.fixture(autouse=True)
def project(shared_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Offline, an old diffusers wants a `weight_name` even for the path of a file.
    monkeypatch.setattr("diffusers.loaders.lora_base.HF_HUB_OFFLINE", False, raising=False)
    monkeypatch.setenv("WARMPIPE_CACHE_DIR", str(shared_cache))


def test_no_recipe_lacks_a_test():
    found = [
        (heading, language)
        for page in (ROOT / "README.md", ROOT / "docs/library.md", SETUPS)
        for heading, text in sections(page).items()
        for language in re.findall(r"(?m)^```(\w+)", text)
        if language not in ("python", "text")
    ]
    assert found == [
        ("warmpipe", "sh"),  # tools/test-install
        *(
            ("Listing, pruning and sharing", kind) for kind in ("console", "sh", "sh")
        ),  # test_docs.py
        ("Starting a fleet without compiling", "sh"),  # cli/test_roll_out.py
        (SIZES, "py"),
        (SIZES, "sh"),
        (LORAS, "py"),
        (LORAS, "py"),
        (LORAS, "sh"),
        (PARTS, "py"),
    ]


@pytest.fixture
def sdxl():
    """Saves a pipeline as `./sdxl`, and returns a loader. Its pictures have 512 pixels a side."""
    pipe = models.sdxl().to(torch.float32)
    levels = {
        "block_out_channels": (4,) * 4,
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
    }
    pipe.vae = models.seeded(diffusers.AutoencoderKL.from_config, 0, pipe.vae.config, **levels)
    pipe.unet.register_to_config(sample_size=64)
    pipe.save_pretrained("sdxl")
    return lambda: diffusers.DiffusionPipeline.from_pretrained("sdxl")


@compiles
@pytest.mark.wide
def test_one_graph_for_many_sizes(sdxl):
    (command,), (code,) = recipes(SIZES, "sh"), recipes(SIZES, "py")
    run_in_a_shell(command)
    pipe, plain = sdxl(), sdxl()
    with run(f"cached = {code}", pipe=pipe)["cached"] as cached:
        for batch, height in (1, 512), (4, 576), (2, 1024):
            sizes = {"num_images_per_prompt": batch, "height": height, "width": 64}
            assert distance(models.picture(pipe, **sizes), models.picture(plain, **sizes)) < 1e-4
    assert (cached.stats.loads, cached.stats.compiles, cached.stats.eager_calls) == (2, 0, 0)


@compiles
@pytest.mark.wide
def test_ranges_in_a_plan(sdxl):
    (line,) = re.findall(r"`(dynamic = .*?)`", sections(SETUPS)[SIZES])
    Path("plan.toml").write_text(f'[[build]]\nmodel = "./sdxl"\n{line}\n')
    scripts.cachectl("build", "--plan", "plan.toml")
    with warmpipe.attach(pipe := sdxl(), on_miss="raise"):
        models.picture(pipe, num_images_per_prompt=3, height=960, width=64)


def save_lora(name, seed, rank, leaving_out="nothing"):
    weights = {
        key.removeprefix("unet."): weight
        for key, weight in models.lora(seed, rank).items()
        if leaving_out not in key
    }
    diffusers.StableDiffusionPipeline.save_lora_weights(name, unet_lora_layers=weights)
    return f"{name}/pytorch_lora_weights.safetensors"


def assert_serves_each_lora(serve):
    """Each picture must be that of a new pipeline, which has loaded only that LoRA."""
    requests = [
        (save_lora("narrow", 1, rank=2), 0.7, 1.0),
        (save_lora("fewer", 2, rank=8, leaving_out="attn1"), 1.0, 0.5),
        (save_lora("unused", 3, rank=4), 0, 1.0),
    ]
    for lora, weight, scale in requests:
        plain = models.stable_diffusion()
        plain.load_lora_weights(lora, adapter_name="only")
        plain.set_adapters(["only"], [weight * scale])
        torch.manual_seed(0)
        expected = plain("a dog").images[0].tobytes()
        torch.manual_seed(0)
        served = serve("a dog", lora, weight, scale).tobytes()
        assert max(abs(a - b) for a, b in zip(served, expected, strict=True)) <= 1


@compiles
def test_a_lora_for_each_request():
    code = recipes(LORAS, "py")[0]
    names = run(code, pipe=models.stable_diffusion(), widest=save_lora("widest", 0, rank=4))
    with names["cached"] as cached:
        assert_serves_each_lora(names["serve"])
    assert (cached.stats.compiles + cached.stats.loads, cached.stats.eager_calls) == (2, 0)


@compiles
@pytest.mark.wide
def test_the_graph_for_loras_is_built_ahead_of_time(tmp_path, monkeypatch):
    (code, factory), (command,) = recipes(LORAS, "py"), recipes(LORAS, "sh")
    monkeypatch.setenv("WARMPIPE_CACHE_DIR", str(tmp_path / "cache"))
    models.stable_diffusion().save_pretrained("sd")
    os.rename(save_lora("widest", 0, rank=4), widest := "widest.safetensors")
    Path("pipelines.py").write_text(factory)
    run_in_a_shell(command)
    monkeypatch.setenv("WARMPIPE_ON_MISS", "raise")
    names = run(code, pipe=diffusers.DiffusionPipeline.from_pretrained("sd"), widest=widest)
    with names["cached"]:
        assert_serves_each_lora(names["serve"])


def flux():
    """It has text encoders, so that it takes a prompt."""
    pipe = in_parts.flux()
    sizes = {"d_model": models.WIDTH, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=54, **sizes)
    pipe.register_modules(
        text_encoder=models.stable_diffusion().text_encoder,
        text_encoder_2=models.seeded(transformers.T5EncoderModel, 0, config),
        tokenizer=models.tokenizer(),
        tokenizer_2=models.tokenizer(),
    )
    pipe.default_sample_size = 8
    return pipe


@compiles
def test_serving_in_parts(capsys):
    (code,) = recipes(PARTS, "py")
    with run(code.replace('"cuda"', '"cpu"'), pipe=(pipe := flux()))["cached"] as cached:
        assert distance(models.picture(pipe), models.picture(flux())) < 1e-4
    printed = capsys.readouterr().out
    assert "transformer: compiled in parts\n  compiled: " in printed
    assert "transformer_blocks.0, transformer_blocks.1" in printed
    assert cached.stats.eager_calls == 0
