"""The most memory that `cachectl build --no-weights` takes for FLUX.1 at its full size."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import psutil
import torch
import transformers
from start import family_memory

from support import models

T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}


def write_configs(folder):
    """Writes the pipeline without any weight file. Returns the number of each model's weights."""
    with torch.device("meta"):
        t5 = transformers.T5Config(feed_forward_proj="gated-gelu", **T5_XXL)
        parts = {
            "transformer": diffusers.FluxTransformer2DModel(guidance_embeds=True),
            "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP_L)),
            "text_encoder_2": transformers.T5EncoderModel(t5),
            "vae": diffusers.AutoencoderKL(
                block_out_channels=(128, 256, 512, 512),
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                layers_per_block=2,
                latent_channels=16,
                shift_factor=0.1159,
            ),
        }
    small = dict.fromkeys(("tokenizer", "tokenizer_2"), models.stable_diffusion().tokenizer)
    small["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    index = {"_class_name": "FluxPipeline"}
    for name, part in (parts | small).items():
        index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
        if hasattr(part, "save_config"):
            part.save_config(folder / name)
        else:
            getattr(part, "config", part).save_pretrained(folder / name)
    (folder / "model_index.json").write_text(json.dumps(index))
    return {name: part.num_parameters() for name, part in parts.items()}


def main():
    parser = argparse.ArgumentParser(prog="tools/bench weightless", description=__doc__)
    parser.add_argument("--size", default="32x32")
    parser.add_argument("--tokens", default=8)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = write_configs(Path(folder, "flux"))
        command = [sys.executable, "-m", "warmpipe", "build", f"{folder}/flux", "--no-weights"]
        command += ["--dtype", options.dtype, "--size", options.size, "--device", "cpu", "-j", "1"]
        command += ["--arg", f"max_sequence_length={options.tokens}", "--cache-dir", f"{folder}/c"]
        started, peak, process = time.monotonic(), 0, psutil.Popen(command)
        while process.poll() is None:
            peak = max(peak, family_memory(process))
            time.sleep(0.2)
    assert process.returncode == 0
    gigabytes = getattr(torch, options.dtype).itemsize / 1e9
    print(f"weights of the transformer: {counts['transformer'] * gigabytes:.1f} GB")
    print(f"weights of the pipeline: {sum(counts.values()) * gigabytes:.1f} GB")
    print(f"peak memory, with the compiler: {peak / 1e9:.2f} GB")
    print(f"time: {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
