"""Which sizes one dynamic graph serves: tiles, sizes of 1, and ranges that users state."""

import diffusers
import pytest
import torch

import warmpipe
from support import models, scripts
from support.modules import Net, inputs, net
from support.twins import Twins
from support.versions import IS_OLDEST_TORCH

pytestmark = pytest.mark.compiles


def tiling_vae():
    """Its tiles are 8 latents wide, and 6 apart."""
    vae = models.vae()
    vae.enable_tiling()
    return vae


def decode(vae, batch=1, height=13, width=13):
    torch.manual_seed(0)
    return vae.decode(torch.randn(batch, 4, height, width)).sample


@pytest.mark.wide
def test_one_decoder_graph_serves_all_tiles_and_batches(tmp_path):
    twins = Twins(tiling_vae, decode, cache_dir=tmp_path / "cache")
    rise = twins.agree()  # The last tiles have a side of 1.
    assert (rise.compiles, rise.compiled_calls) == (1, 9)
    twins.same_graph(batch=2, height=20, width=7)
    twins.same_graph(batch=17, height=3, width=5)

    warmpipe.save_pipe(twins.target, tmp_path / "saved")
    with warmpipe.load_pipe(vae := tiling_vae(), tmp_path / "saved") as loaded, torch.no_grad():
        decode(vae, height=16, width=19)
    assert (loaded.stats.loads, loaded.stats.compiled_calls) == (1, 12)


@pytest.mark.wide
def test_the_encoder_of_a_deeper_vae_is_tiled_with_one_graph(tmp_path):
    def make():
        torch.manual_seed(0)
        levels = {"block_out_channels": (8,) * 3, "norm_num_groups": 2, "sample_size": 32}
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            **levels,
        ).eval()
        vae.enable_tiling()
        return vae

    def encode(vae, batch=1, height=52, width=52):
        torch.manual_seed(0)
        return vae.encode(torch.randn(batch, 3, height, width)).latent_dist.mean

    twins = Twins(make, encode, cache_dir=tmp_path)
    assert twins.agree().compiles == 1  # The last tiles become 1 latent wide.
    twins.same_graph(batch=2, height=77, width=30)


@pytest.mark.wide
def test_a_tiling_pipeline_is_built_checked_and_started_warm(tmp_path):
    factory = "import support.models\ndef make():\n    pipe = support.models.stable_diffusion()\n"
    (tmp_path / "tiled.py").write_text(f"{factory}    pipe.vae.enable_tiling()\n    return pipe\n")
    job = ["--factory", "tiled:make", "--size", "32x32", "--arg", "num_inference_steps=2"]
    cache = warmpipe.Cache(tmp_path / "cache")
    place = {"cwd": tmp_path, "WARMPIPE_CACHE_DIR": cache.dir}
    scripts.cachectl("check", *job, status=1, **place)
    scripts.cachectl("build", *job, **place)
    assert sorted(entry.component for entry in cache.entries()) == ["unet", "vae.decoder"]
    scripts.cachectl("check", *job, **place, **scripts.NO_COMPILER)


class Fussy(Net):
    def forward(self, sample, timestep):
        hidden = self.conv(sample)
        if sample.shape[2] % 2 or sample.shape[3] == 1:
            return -hidden
        return hidden


def run(module, batch=1, height=8, width=8):
    torch.manual_seed(0)
    return module(torch.randn(batch, 3, height, width), torch.tensor(5))


def test_stated_ranges_are_covered_or_the_condition_is_named(tmp_path, warnings_logged):
    cache, module = warmpipe.Cache(tmp_path), net(cls=Fussy)
    for ranges, condition in [
        ({"height": (4, 64)}, r"needs \(sample.shape\[2\] % 2\) == 0.*shape\[2\] = 5"),
        ({"Fussy.sample.shape[3]": (1, 9)}, r"needs sample.shape\[3\] != 1"),
        ({"sample.shape[1]": (3, 4)}, r"needs sample.shape\[1\] == 3"),
    ]:
        with pytest.raises(warmpipe.CompileError, match=condition):
            cache.compile(module, inputs(), dynamic=ranges)
    with pytest.raises(warmpipe.UsageError, match="has 4 axes"):
        cache.compile(module, inputs(), dynamic={"sample.shape[4]": (1, 2)})

    # A request is told once, and is then served as well as it can be.
    twins = Twins(lambda: net(cls=Fussy), run, cache_dir=tmp_path, dynamic={"height": (4, 64)})
    twins.agree(eager=True)
    assert "no one graph covers the ranges" in warnings_logged()[0]
    assert twins.agree(moved=False).compiles == 1

    ranges = {"batch": (1, 40), "height": (2, 512, 2), "width": (2, 512)}
    (entry,) = cache.entries()
    assert cache.compile(module, inputs(), dynamic=ranges).id == entry.id
    twins = Twins(lambda: net(cls=Fussy), run, cache_dir=tmp_path, dynamic=ranges, on_miss="raise")
    twins.agree(batch=40, height=2, width=512)
    twins.same_graph(batch=1, height=512, width=2)
    warmpipe.attach(module, cache_dir=tmp_path, dynamic={"width": (1, 8)}, on_miss="raise")
    with pytest.raises(warmpipe.ArtifactMismatch, match=r"shape\[3\] != 1, requested 1"):
        run(module)


@pytest.mark.wide
def test_a_pipelines_ranges_are_in_pictures_pixels_and_tokens(tmp_path):
    def picture(pipe, size=16, batch=1, tokens=7):
        torch.manual_seed(0)
        text = torch.randn(2, batch, tokens, models.WIDTH)
        prompts = {"prompt": None, "prompt_embeds": text[0], "negative_prompt_embeds": text[1]}
        return models.picture(pipe, height=size, width=16, **prompts)

    def make():
        return models.stable_diffusion(unet=models.deep_unet())

    cached = warmpipe.attach(make(), cache_dir=tmp_path, dynamic={"batch": (1, 32)})
    with pytest.raises(warmpipe.CompileError, match=r"unet.*sample.shape\[0\] = 64"):
        cached.warm("a cat", num_inference_steps=1)
    ranges = {"batch": (1, 8), "height": (8, 64, 8), "text": (1, 154)}
    twins = Twins(make, picture, cache_dir=tmp_path, dynamic=ranges)
    assert twins.agree().compiles == 2
    twins.same_graph(size=64, batch=8, tokens=154)
    twins.same_graph(size=8, batch=1, tokens=1)


class Diagonal(Net):
    """Inductor can lower it only for known sizes."""

    def forward(self, sample, timestep):
        return sample.diagonal(0, 2, 3) * self.gain


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="its Inductor can lower this")
@pytest.mark.parametrize("on_miss", ["compile", "background"])
def test_an_exact_graph_follows_a_dynamic_one_that_fails(on_miss, tmp_path, warnings_logged):
    twins = Twins(lambda: net(cls=Diagonal), run, cache_dir=tmp_path, dynamic=True, on_miss=on_miss)
    for _ in range(2 if on_miss == "background" else 0):
        twins.agree(width=9, eager=True, moved=False)
        assert twins.cached.wait()
    twins.agree(width=9, moved=False)
    (entry,) = warmpipe.Cache(tmp_path).entries()
    assert entry.inputs["sample"] == "float32 [1, 3, 8, 9]"
    (warning,) = warnings_logged()
    assert "gets an exact graph" in warning
    if on_miss == "compile":
        assert twins.agree(width=10).compiles == 1
